"""The Bingham distribution, for axes: directions that mean the same as their opposites."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from riemopt._support import devices

from ..sphere import Sphere
from ._base import ManifoldDistribution, Shape, checked_matrices, draw_by_rejection
from ._supports import FiniteMatrices, UnitVectors, widened

# The upper half of a hyperbola through the saddle point, in widths of the integrand: its real and imaginary
# parts, and then those of the trapezoid rule's weights. It leans left by under 45°, where the integrand falls
# however the eigenvalues lie.
_STEP, _LEAN = 0.06, 0.5
_t = (np.arange(84) + 0.5) * _STEP
_CONTOUR = torch.from_numpy(
    np.stack([_LEAN * (1 - np.cosh(_t)), np.sinh(_t), -_STEP * _LEAN * np.sinh(_t), _STEP * np.cosh(_t)])
)


class Bingham(ManifoldDistribution):
    """The density proportional to exp(xᵀAx) on unit vectors, against the sphere's volume.

    The modes are ± the eigenvector of the greatest eigenvalue. A = κμμᵀ gathers draws round the axis μ, and
    a negative κ round its equator. `log_prob` is twice differentiable in A, also where eigenvalues repeat.
    Draws are exact, and have no derivative.

    Args:
        parameter: A: any real matrices of shape `(..., n, n)`. Only their symmetric part counts.
        validate_args: Whether to check the values of arguments, as in `torch.distributions`.

    Examples:
        >>> Bingham(torch.diag(torch.tensor([20.0, 0.0, 0.0]))).sample((5,)).shape
        torch.Size([5, 3])
    """

    arg_constraints = {"parameter": FiniteMatrices()}  # noqa: RUF012
    support = UnitVectors(Sphere())
    has_rsample = False
    _batched = ("parameter",)

    def __init__(self, parameter: Tensor, *, validate_args: bool | None = None) -> None:
        # The normaliser is integrated once for each matrix given, however far `expand` repeats it.
        self.parameter = self._parameter = checked_matrices("parameter", parameter)
        super().__init__(parameter.shape[:-2], parameter.shape[-1:], validate_args)

    @property
    def mode(self) -> Tensor:
        """One of the two modes."""
        axis = devices.eigh(self._form())[1][..., -1]
        return axis.to(self.parameter.dtype).expand(self.shape())

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density at unit vectors of shape `(..., n)`."""
        value = self._checked(value)
        form, x = self._form(), widened(value)
        # A large eigenvalue would magnify the rounding of the vector's length.
        exponent = ((form @ x.unsqueeze(-1)).squeeze(-1) * x).sum(-1) / x.square().sum(-1)
        density = (exponent - _log_normaliser(form)).to(
            torch.promote_types(value.dtype, self.parameter.dtype)
        )
        return density.expand(torch.broadcast_shapes(density.shape, self.batch_shape))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Exact draws of shape `(*sample_shape, *batch_shape, n)`."""
        return bingham_draws(self._form(), self.shape(sample_shape)).to(self.parameter.dtype)

    def _form(self) -> Tensor:
        parameter = widened(self._parameter)
        return (parameter + parameter.mT) / 2


@torch.no_grad()
def bingham_draws(form: Tensor, shape: Shape) -> Tensor:
    """Unit vectors of this shape, with density proportional to exp(xᵀ·`form`·x); NaN if that is not finite.

    The envelope is the angular central Gaussian of Kent, Ganeiber and Mardia (2013). Any b in (0, n] makes
    it valid, and twice the saddle point makes it tightest.
    """
    values, axes = devices.eigh(form.nan_to_num(0, 0, 0))
    gaps = values[..., -1:] - values + 0 * form.sum(-1)
    n, b = shape[-1], 2 * _saddle(gaps)

    def propose() -> tuple[Tensor, Tensor]:
        candidate = torch.randn(shape, dtype=gaps.dtype, device=gaps.device) * (1 + 2 * gaps / b).rsqrt()
        candidate = candidate / torch.linalg.vector_norm(candidate, dim=-1, keepdim=True)
        energy = (gaps * candidate.square()).sum(-1, keepdim=True)
        return candidate, (n - b) / 2 - energy + n / 2 * ((b + 2 * energy) / n).log()

    draws = draw_by_rejection(propose, b.isfinite().expand(*shape[:-1], 1))
    return (axes @ draws.unsqueeze(-1)).squeeze(-1)


def _saddle(gaps: Tensor) -> Tensor:
    """The z at which Σ 1/(z + gaps) is 2. Newton's method on the sum's reciprocal rises to it from ½."""
    z = torch.full_like(gaps[..., :1], 0.5)
    for _ in range(8):
        terms = 1 / (z + gaps)
        total = terms.sum(-1, keepdim=True)
        z = z + total * (total / 2 - 1) / terms.square().sum(-1, keepdim=True)
    return z


def _log_normaliser(form: Tensor) -> Tensor:
    """The integral over the sphere, which is 2π^(n/2) times that of e^z det(zI − A)^(−1/2) dz / 2πi.

    That is the inverse of a Laplace transform (Kume and Wood 2005). Complex numbers are held as their two
    parts, which the compiler of densities can follow.
    """
    values, axes = devices.eigh(form.detach().nan_to_num(0, 0, 0))
    gaps = values[..., -1:] - values
    saddle = _saddle(gaps)
    reach = saddle + gaps
    width = (2 / reach.pow(-2).sum(-1, keepdim=True)).sqrt()
    across, up, weight_across, weight_up = width * _CONTOUR.to(form).view(4, *[1] * (form.ndim - 2), -1)
    real, imaginary = reach.unsqueeze(-2) + across.unsqueeze(-1), up.unsqueeze(-1)
    square = real.square() + imaginary.square()
    size = across - (square / reach.unsqueeze(-2).square()).log().sum(-1) / 4
    phase = up - torch.atan2(imaginary, real).sum(-1) / 2
    more_size, more_phase = _response(
        axes.mT @ (form - form.detach()) @ axes, real / square, -imaginary / square
    )
    size, phase = size + more_size, phase + more_phase
    integral = (size.exp() * (phase.sin() * weight_across + phase.cos() * weight_up)).sum(-1)
    height = values[..., -1] + saddle[..., 0] - reach.log().sum(-1) / 2
    return height + integral.log() + math.log(2) + (form.shape[-1] / 2 - 1) * math.log(math.pi)


def _response(change: Tensor, real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    """Both parts of −½ log det(I − RE) to second order, for a `change` E of zero and each diagonal R.

    Autograd's second derivatives of eigenvalues are infinite where they repeat, and these are not.
    """
    diagonal, squares = change.diagonal(0, -2, -1).unsqueeze(-2), change.square()
    first, second = real @ squares, imaginary @ squares
    # Its third derivative is NaN, where that of the two terms alone would be wrong.
    guard = change.abs().pow(2.5).sum(-1).sum(-1, keepdim=True)
    return (
        (real * diagonal / 2 + (real * first - imaginary * second) / 4).sum(-1) + guard,
        (imaginary * diagonal / 2 + real * second / 2).sum(-1),
    )
