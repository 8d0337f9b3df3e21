"""Uniform distributions on the compact manifolds."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from riemopt._support import devices
from riemopt._support.checks import check_count

from .._foreign.twins import native
from ..base import AnyManifold
from ..grassmann import Grassmann
from ..rotations import SpecialOrthogonal
from ..sphere import Sphere
from ..stiefel import Stiefel
from ._base import ManifoldDistribution, Shape, checked_dtype, random_direction
from ._radial import log_sphere_area
from ._supports import OrthonormalColumns, Rotations, UnitVectors

_GRASSMANN = Grassmann()


def _log_volume_of_frames(n: int, p: int, *, canonical: bool) -> float:
    # Each column ranges over the unit sphere of the space that the earlier ones leave.
    log_volume = sum(log_sphere_area(n - column) for column in range(p))
    return log_volume if canonical else log_volume + p * (p - 1) / 4 * math.log(2)


def log_volume_of_rotations(n: int) -> float:
    """The log-volume of `SpecialOrthogonal`, which is half of the orthogonal matrices."""
    return _log_volume_of_frames(n, n, canonical=False) - math.log(2)


class _Uniform(ManifoldDistribution):
    arg_constraints = {}  # noqa: RUF012

    def __init__(
        self,
        event_shape: tuple[int, ...],
        log_volume: float,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
        validate_args: bool | None,
    ) -> None:
        dtype = checked_dtype("dtype", dtype or torch.get_default_dtype())
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._log_volume = log_volume
        super().__init__(torch.Size(), torch.Size(event_shape), validate_args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.event_shape))})"

    def log_prob(self, value: Tensor) -> Tensor:
        """Minus the log of the manifold's volume, with a zero gradient."""
        value = self._checked(value)
        # Tied to the value, so that a density which is only this prior can still be differentiated.
        zero = 0 * value.sum(tuple(range(-len(self.event_shape), 0)))
        return (zero - self._log_volume).expand(torch.broadcast_shapes(zero.shape, self.batch_shape))

    def entropy(self) -> Tensor:
        """The log of the manifold's volume."""
        return self._like.new_full(self.batch_shape, self._log_volume)


class UniformSphere(_Uniform):
    """The uniform distribution on unit vectors with `n` coordinates.

    Args:
        n: The number of coordinates, so 3 for the ordinary sphere.
        dtype: That of the draws; by default, torch's.
        device: That of the draws.
        validate_args: Whether `log_prob` checks that its argument is on the sphere.
    """

    support = UnitVectors(Sphere())

    def __init__(
        self,
        n: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        validate_args: bool | None = None,
    ) -> None:
        n = check_count("n", n, 1)
        super().__init__((n,), log_sphere_area(n), dtype, device, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws of shape `(*sample_shape, *batch_shape, n)`."""
        return random_direction(self._extended_shape(torch.Size(sample_shape)), self._like)


class _UniformFrames(_Uniform):
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws of shape `(*sample_shape, *batch_shape, n, p)`."""
        shape = self._extended_shape(torch.Size(sample_shape))
        q, r = devices.qr(torch.randn(shape, dtype=self._like.dtype, device=self._like.device))
        # LAPACK's choice of signs depends on the matrix; a positive diagonal makes Q uniform.
        return torch.where(r.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) < 0, -q, q)


class UniformStiefel(_UniformFrames):
    """The uniform (Haar) distribution on n×p matrices with orthonormal columns.

    Args:
        n: The number of rows.
        p: The number of columns.
        manifold: The `Stiefel` whose volume the density is against; by default, `Stiefel()`. The embedded
            metric's volume is 2^(p(p−1)/4) times the canonical metric's.
        dtype: That of the draws; by default, torch's.
        device: That of the draws.
        validate_args: Whether `log_prob` checks that its argument is on the manifold.
    """

    def __init__(
        self,
        n: int,
        p: int,
        manifold: AnyManifold | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        validate_args: bool | None = None,
    ) -> None:
        p = check_count("p", p, 1)
        n = check_count("n", n, p)
        self.manifold = Stiefel() if manifold is None else native(manifold)
        if not isinstance(self.manifold, Stiefel):
            raise TypeError(f"manifold must be a Stiefel, not a {type(manifold).__name__}")
        log_volume = _log_volume_of_frames(n, p, canonical=self.manifold.canonical)
        super().__init__((n, p), log_volume, dtype, device, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=2)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        """Matrices with orthonormal columns."""
        return OrthonormalColumns(self.manifold, self.event_shape)


class UniformGrassmann(_UniformFrames):
    """The uniform distribution on subspaces of dimension `p`, each given as an n×p orthonormal basis.

    Args:
        n: The dimension of the surrounding space.
        p: The dimension of the subspaces.
        dtype: That of the draws; by default, torch's.
        device: That of the draws.
        validate_args: Whether `log_prob` checks that its argument has orthonormal columns.
    """

    def __init__(
        self,
        n: int,
        p: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        validate_args: bool | None = None,
    ) -> None:
        p = check_count("p", p, 1)
        n = check_count("n", n, p)
        # A subspace has one basis for each orthogonal p×p matrix.
        log_volume = _log_volume_of_frames(n, p, canonical=True) - _log_volume_of_frames(p, p, canonical=True)
        super().__init__((n, p), log_volume, dtype, device, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=2)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        """Orthonormal bases."""
        return OrthonormalColumns(_GRASSMANN, self.event_shape)


class UniformSpecialOrthogonal(_UniformFrames):
    """The uniform (Haar) distribution on n×n rotations.

    Args:
        n: The size of the matrices.
        dtype: That of the draws; by default, torch's.
        device: That of the draws.
        validate_args: Whether `log_prob` checks that its argument is a rotation.
    """

    support = Rotations(SpecialOrthogonal())

    def __init__(
        self,
        n: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        validate_args: bool | None = None,
    ) -> None:
        n = check_count("n", n, 1)
        super().__init__((n, n), log_volume_of_rotations(n), dtype, device, validate_args)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.event_shape[0]})"

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws of shape `(*sample_shape, *batch_shape, n, n)`."""
        frames = super().rsample(sample_shape)
        signs = torch.linalg.slogdet(frames).sign[..., None, None]
        return torch.cat([signs * frames[..., :1], frames[..., 1:]], -1)
