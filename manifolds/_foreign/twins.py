"""geoopt's manifolds, as seen from here."""

from typing import Any

import torch

from .._formulas.geometry import wide_dtype
from ..ball import PoincareBall
from ..base import Tensor, is_ours
from ..euclidean import Euclidean
from ..semi_orthogonal import fitted
from ..sphere import Sphere
from ..stiefel import Stiefel
from .library import geoopt


class _BorrowedBall(PoincareBall):
    """Our ball, reading its curvature from one of geoopt's, which may be learning it."""

    def __init__(self, source: geoopt.PoincareBall) -> None:
        super().__init__()
        self.source = source

    @property
    def c(self) -> Tensor:
        return self.source.c

    def _constant_for(self, x: Tensor) -> Tensor:
        return self.c.to(x.device, wide_dtype(x))

    def _kept_maps(self, x: Tensor) -> None:
        """Kept maps would have the curvature of our own buffer, which is not the one in use."""

    def _geometry_key(self) -> object:
        return self.source.isp_c.item()

    def extra_repr(self) -> str:
        return f"c={self.c.item():g}"


_SPHERES = {geoopt.Sphere: Sphere(), geoopt.SphereExact: Sphere(retraction="exp")}
_STIEFELS = {
    geoopt.EuclideanStiefel: Stiefel(),
    geoopt.EuclideanStiefelExact: Stiefel(retraction="exp"),
    geoopt.CanonicalStiefel: Stiefel(canonical=True, retraction="cayley"),
}
_COMPACT = (geoopt.Sphere, geoopt.Stiefel, geoopt.BirkhoffPolytope, geoopt.SphereProjection)


def native(manifold: Any) -> Any:
    """Our twin of one of geoopt's manifolds; the manifold itself if it is ours or has none.

    Subclasses have no twin, since they may have changed anything.
    """
    kind = type(manifold)
    if kind in _STIEFELS:
        return _STIEFELS[kind]
    if kind in _SPHERES and manifold.projector is None:
        return _SPHERES[kind]
    if kind is geoopt.Euclidean:
        return Euclidean(manifold.ndim)
    if kind in (geoopt.PoincareBall, geoopt.PoincareBallExact) and manifold.isp_c.dim() == 0:
        return _BorrowedBall(manifold)
    # Whoever has not said how many axes a point has gets matrices, so that batches stay batches.
    return fitted(manifold, 2)


def outward(manifold: Any, x: Tensor) -> Tensor | None:
    """The gradient of half the squared distance from the origin; None on a compact manifold."""
    manifold = native(manifold)
    if is_ours(manifold):
        return manifold._outward(x)
    if isinstance(manifold, geoopt.Scaled):
        return outward(manifold.base, x)
    if isinstance(manifold, geoopt.ProductManifold):
        parts = [manifold.take_submanifold_value(x, i) for i in range(manifold.n_manifolds)]
        pulls = [outward(factor, part) for factor, part in zip(manifold.manifolds, parts, strict=True)]
        pulls = [torch.zeros_like(part) if v is None else v for part, v in zip(parts, pulls, strict=True)]
        return manifold.pack_point(*pulls)
    if isinstance(manifold, _COMPACT):
        return None
    return -manifold.logmap(x, manifold.origin(*x.shape).to(x))
