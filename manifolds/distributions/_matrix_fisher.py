"""The matrix Fisher distribution on the rotations of three dimensions.

For the rotation R of a unit quaternion q, tr(FᵀR) is a quadratic form qᵀBq. So q has a Bingham law, which
gives both the normaliser and the draws.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from riemopt._support import devices

from ..rotations import SpecialOrthogonal
from ._base import ManifoldDistribution, Shape, checked_matrices
from ._bingham import bingham_draws
from ._supports import FiniteMatrices, Rotations, widened
from ._uniform import log_volume_of_rotations


def _talbot_rule(count: int) -> tuple[Tensor, Tensor]:
    """Nodes z and weights w for which Re Σ w·f(z) inverts the Laplace transform f at time 1.

    It gives z³, z², z and 1, and then w, each with its real and imaginary parts on the first axis.
    This is the upper half of the cotangent contour of Trefethen, Weideman and Schmelzer (2006), whose
    error falls as 3.89 to the power of −`count`.
    """
    angle = (np.arange(count // 2) + 0.5) * 2 * np.pi / count
    cotangent = 1 / np.tan(0.6407 * angle)
    nodes = count * (0.5017 * angle * cotangent - 0.6122 + 0.2645j * angle)
    slopes = 0.5017 * (cotangent - 0.6407 * angle * (1 + cotangent**2)) + 0.2645j
    powers, weights = nodes ** np.arange(3, -1, -1)[:, None], -2j * np.exp(nodes) * slopes
    return torch.from_numpy(np.stack([powers.real, powers.imag])), torch.from_numpy(
        np.stack([weights.real, weights.imag])
    )


def _quaternion_products() -> Tensor:
    """The T with R = Σ T[:, :, a, b]·q[a]·q[b], from R = (w² − v·v)I + 2vvᵀ + 2w[v]× for q = (w, v)."""
    identity = np.eye(3)
    products = np.einsum("ij,ab->ijab", identity, np.diag([1.0, -1.0, -1.0, -1.0]))
    outer = np.einsum("ia,jb->ijab", identity, identity)
    products[:, :, 1:, 1:] += outer + outer.swapaxes(2, 3)
    products[:, :, 0, 1:] = products[:, :, 1:, 0] = -np.cross(identity[:, None], identity[None])
    return torch.from_numpy(products)


_POWERS, _WEIGHTS = _talbot_rule(28)
_PRODUCTS = _quaternion_products()


class MatrixFisher(ManifoldDistribution):
    """The density proportional to exp tr(FᵀR) on 3×3 rotations, against `SpecialOrthogonal`'s volume.

    With F = κM for a rotation M, the mode is M, and a large κ gives a deviation of 1/√(2κ) radians about
    each axis. `log_prob` is differentiable in F to any order, also where singular values repeat or vanish.
    Draws are exact, and have no derivative.

    Args:
        parameter: F: any real matrices of shape `(..., 3, 3)`.
        validate_args: Whether to check the values of arguments, as in `torch.distributions`.

    Examples:
        >>> MatrixFisher(20 * torch.eye(3)).sample((5,)).shape
        torch.Size([5, 3, 3])
    """

    arg_constraints = {"parameter": FiniteMatrices()}  # noqa: RUF012
    support = Rotations(SpecialOrthogonal())
    has_rsample = False
    _batched = ("parameter",)

    def __init__(self, parameter: Tensor, *, validate_args: bool | None = None) -> None:
        parameter = checked_matrices("parameter", parameter)
        if parameter.shape[-1] != 3:
            raise ValueError(f"parameter must have shape (..., 3, 3), not {tuple(parameter.shape)}")
        # The normaliser is integrated once for each matrix given, however far `expand` repeats it.
        self.parameter = self._parameter = parameter
        super().__init__(parameter.shape[:-2], parameter.shape[-2:], validate_args)

    @property
    def mode(self) -> Tensor:
        """The rotation nearest to F."""
        return self.support.manifold.projx(self.parameter)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density at rotations of shape `(..., 3, 3)`."""
        value = self._checked(value)
        exponent = (widened(self.parameter) * widened(value)).sum((-2, -1))
        density = exponent - self._log_mean_exponential() - log_volume_of_rotations(3)
        return density.to(torch.promote_types(value.dtype, self.parameter.dtype))

    @torch.no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Exact draws of shape `(*sample_shape, *batch_shape, 3, 3)`."""
        form = self._quadratic_form()
        quaternion = bingham_draws(form, (*sample_shape, *self.batch_shape, 4))
        rotation = torch.einsum("ijab,...a,...b->...ij", _PRODUCTS.to(form), quaternion, quaternion)
        return rotation.to(self.parameter.dtype)

    def _quadratic_form(self) -> Tensor:
        parameter = widened(self._parameter)
        return (parameter[..., None, None] * _PRODUCTS.to(parameter)).sum((-4, -3))

    def _log_mean_exponential(self) -> Tensor:
        """log E exp(qᵀBq) for a uniform q, whose Laplace transform is det(zI − B)^(−1/2).

        Complex numbers are held as two parts, which the compiler of densities can follow.
        """
        form = self._quadratic_form()
        values = devices.eigvalsh(form.detach().nan_to_num(0, 0, 0))
        top, powers, weights = values[..., -1:], _POWERS.to(form), _WEIGHTS.to(form)
        # Eigenvalues give the root, as the logarithm of its size and its phase, and so choose its branch.
        real, imaginary = powers[0, -2] + (top - values).unsqueeze(-1), powers[1, -2]
        size, phase = -torch.hypot(real, imaginary).log().sum(-2) / 2, -imaginary.atan2(real).sum(-2) / 2
        # The determinant is smooth where they repeat. Its change, which is zero, carries the derivatives.
        shifted = top.unsqueeze(-1) * torch.eye(4, dtype=form.dtype, device=form.device) - form
        coefficients = _symmetric_polynomials(shifted)
        change = ((coefficients - coefficients.detach())[..., None, :, None] * powers).sum(-2)
        along, across = ((2 * size).exp().unsqueeze(-2) * change).unbind(-2)
        cos, sin = (2 * phase).cos(), (2 * phase).sin()
        real, imaginary = 1 + along * cos - across * sin, along * sin + across * cos
        size, phase = size - (real.square() + imaginary.square()).log() / 4, phase - imaginary.atan2(real) / 2
        return (
            top[..., 0] + (size.exp() * (weights[0] * phase.cos() - weights[1] * phase.sin())).sum(-1).log()
        )


def _symmetric_polynomials(matrix: Tensor) -> Tensor:
    """The coefficients of z³, z², z and 1 in det(zI + M), for a symmetric 4×4 M, by Newton's identities."""
    square = matrix @ matrix
    p1, p2 = (power.diagonal(0, -2, -1).sum(-1) for power in (matrix, square))
    p3, p4 = ((square * power).sum((-2, -1)) for power in (matrix, square))
    e2 = (p1 * p1 - p2) / 2
    e3 = (e2 * p1 - p1 * p2 + p3) / 3
    return torch.stack([p1, e2, e3, (e3 * p1 - e2 * p2 + p1 * p3 - p4) / 4], -1)
