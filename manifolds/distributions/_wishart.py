"""The Wishart and inverse Wishart distributions, as densities against the affine-invariant volume."""

from __future__ import annotations

import math
import warnings

import torch
from torch import Tensor
from torch.distributions import constraints

from riemopt._support import devices
from riemopt._support.modes import has_values

from ..spd import SymmetricPositiveDefinite, require_affine_volume
from ._base import ManifoldDistribution, Shape, broadcast_with, checked_matrices
from ._supports import DefiniteMatrices, widened


class _WishartFamily(ManifoldDistribution):
    support = DefiniteMatrices(SymmetricPositiveDefinite())
    _batched = ("df", "scale")

    def __init__(self, df: Tensor | float, scale: Tensor, *, validate_args: bool | None = None) -> None:
        # The scale is factorised once for each matrix given, however many distributions share it.
        self._scale = scale = checked_matrices("scale", scale)
        df, batch_shape = broadcast_with("df", df, scale, scale.shape[:-2])
        self.df, self.scale = df.expand(batch_shape), scale.expand(*batch_shape, -1, -1)
        super().__init__(batch_shape, scale.shape[-2:], validate_args)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:  # type: ignore[override]
        """The scale is positive definite, and there are more than n − 1 degrees of freedom."""
        return {"df": constraints.greater_than(self.event_shape[0] - 1), "scale": self.support}

    def _checked(self, value: Tensor) -> Tensor:
        require_affine_volume(getattr(value, "manifold", None), type(self).__name__)
        return super()._checked(value)

    def _log_density(self, below: Tensor, above: Tensor) -> Tensor:
        """The density as a function of `below`⁻¹·`above`, which both laws share."""
        n, half_df = self.event_shape[0], widened(self.df) / 2
        ratio = torch.linalg.solve_triangular(_factor(below), _factor(above), upper=False)
        log_determinant = 2 * ratio.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        log_gamma = (half_df.unsqueeze(-1) - self._ranks() / 2).lgamma().sum(-1)
        # Each of the n(n−1)/2 entries below the diagonal is √2 long under the metric.
        constant = n * (n - 1) / 4 * math.log(2 * math.pi)
        density = half_df * (log_determinant - n * math.log(2)) - ratio.square().sum((-2, -1)) / 2
        return (density - log_gamma - constant).to(torch.promote_types(below.dtype, above.dtype))

    def _ranks(self) -> Tensor:
        return widened(torch.arange(self.event_shape[0], device=self.df.device))

    def _bartlett_factor(self, sample_shape: Shape) -> Tensor:
        """The Cholesky factor of a Wishart draw with the identity for its scale."""
        shapes = (widened(self.df).unsqueeze(-1) - self._ranks()) / 2
        diagonal = (2 * devices.gamma_draws(shapes.expand(*sample_shape, *shapes.shape))).sqrt().diag_embed()
        return diagonal + torch.randn_like(diagonal).tril(-1)

    def _square(self, root: Tensor) -> Tensor:
        square = root @ root.mT
        draws = ((square + square.mT) / 2).to(self.scale.dtype)
        if has_values(draws) and (count := int((~self.support.check(draws.detach())).sum())):
            warnings.warn(
                f"{count} of {draws.shape[:-2].numel()} draws are too near to singular for {draws.dtype}, "
                "and are not positive definite. Use more degrees of freedom, or float64.",
                RuntimeWarning,
                stacklevel=3,
            )
        return draws


class Wishart(_WishartFamily):
    """The sum of `df` outer products of Gaussian vectors whose covariance is `scale`.

    The draws are those of `torch.distributions.Wishart`, but the density is against the volume of
    `SymmetricPositiveDefinite`, so it is the one to use for a parameter on that manifold. `log_prob` and
    `rsample` are differentiable in both parameters.

    Args:
        df: The degrees of freedom, above n − 1: it broadcasts with `scale.shape[:-2]`.
        scale: Positive definite matrices of shape `(..., n, n)`.
        validate_args: Whether to check the values of arguments, as in `torch.distributions`.

    Examples:
        >>> Wishart(8, torch.eye(2)).mean
        tensor([[8., 0.],
                [0., 8.]])
    """

    @property
    def mean(self) -> Tensor:
        """The mean of the entries, `df · scale`."""
        return self.df[..., None, None] * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density at matrices of shape `(..., n, n)`."""
        value = self._checked(value)
        return self._log_density(self._scale, value)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Exact draws of shape `(*sample_shape, *batch_shape, n, n)`."""
        return self._square(_factor(self._scale) @ self._bartlett_factor(sample_shape))


class InverseWishart(_WishartFamily):
    """The inverse of a `Wishart` draw whose scale is the inverse of `scale`: the prior for a covariance.

    The density is against the volume of `SymmetricPositiveDefinite`. `log_prob` and `rsample` are
    differentiable in both parameters.

    Args:
        df: The degrees of freedom, above n − 1: it broadcasts with `scale.shape[:-2]`.
        scale: Positive definite matrices of shape `(..., n, n)`.
        validate_args: Whether to check the values of arguments, as in `torch.distributions`.
    """

    @property
    def mean(self) -> Tensor:
        """The mean of the entries, `scale / (df − n − 1)`; NaN unless `df` exceeds n + 1."""
        excess = self.df[..., None, None] - self.event_shape[0] - 1
        return torch.where(excess > 0, self.scale / excess, math.nan)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density at matrices of shape `(..., n, n)`."""
        value = self._checked(value)
        # Inversion is an isometry, so it brings no Jacobian.
        return self._log_density(value, self._scale)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Exact draws of shape `(*sample_shape, *batch_shape, n, n)`."""
        bartlett = self._bartlett_factor(sample_shape)
        return self._square(torch.linalg.solve_triangular(bartlett, _factor(self._scale).mT, upper=False).mT)


def _factor(matrix: Tensor) -> Tensor:
    """The Cholesky factor; NaN where the matrix is not positive definite."""
    factor, failed = torch.linalg.cholesky_ex(widened(matrix))
    return torch.where(failed[..., None, None] == 0, factor, math.nan)
