"""The Grassmann manifold of subspaces."""

from collections.abc import Callable
from dataclasses import dataclass

from riemopt._compiler.matrices.algebra import beside
from riemopt._compiler.ops import Value
from riemopt._support import devices

from ._formulas import subspaces
from ._formulas.squares import identity_like
from ._methods.frames import FrameGeometry, FrameManifold, block_exponential
from ._methods.matrix import minus_product
from .base import Tensor

__all__ = ["Grassmann"]


@dataclass(frozen=True)
class GrassmannGeometry(FrameGeometry):
    """Edelman, Arias and Smith (1998), section 2.5. Its geodesics are those of Stiefel that do not spin."""

    def proju(self, x: Value, u: Value) -> Value:
        return minus_product(u, x, x.mH @ u)

    def transp(self, x: Value, y: Value, v: Value) -> Value:
        # The projector moves by VXᵀ + XVᵀ whatever the basis; that is what is projected.
        return self.proju(y, v @ (x.mH @ y) + x @ (v.mH @ y))

    def is_group(self, x: Tensor) -> bool:
        return False

    def geodesic(self, x: Value, v: Value, t: Value) -> tuple[Value, Callable[[], Value]]:
        gram, both = v.mH @ v, beside(x, v)
        one = identity_like(gram)
        left, right = block_exponential([0 * one, -gram], [one, 0 * one], t)
        return both @ left, lambda: both @ right

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return subspaces.Logmap(x.dtype)(x, y)

    def dist2(self, x: Tensor, y: Tensor) -> Tensor:
        far = subspaces.far_squared_distance(x, y)
        return subspaces.SquaredDistance(x.dtype)(x, y) if far is None else far


class Grassmann(FrameManifold):
    """Subspaces of dimension p, each held as a real or complex orthonormal basis of shape `(..., n, p)`.

    A tangent vector is orthogonal to the subspace, and the distance is the norm of the principal angles.
    A loss or a density must depend on the subspace alone: `f(x @ q) == f(x)` for every orthogonal `q`.

    Examples:
        >>> plane = Grassmann().origin(3, 2)
        >>> Grassmann().dist(plane, plane.flip(-1)).round(decimals=6)
        tensor(0.)
    """

    name = "Grassmann"
    supports_complex = True

    def __init__(self) -> None:
        super().__init__()

    def _formulas(self, x: Tensor) -> GrassmannGeometry:
        return GrassmannGeometry()

    def _rough_mean(self, points: Tensor, shares: Tensor) -> Tensor:
        """The dominant subspace of the mean projector, since an average of bases means nothing."""
        columns = (shares.sqrt() * points).movedim(0, -2).flatten(-2)
        return devices.svd(columns, full_matrices=False)[0][..., : points.shape[-1]]
