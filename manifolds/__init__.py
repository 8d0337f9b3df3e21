"""Manifolds, and parameters that live on them."""

from ._errors import ConvergenceError
from ._geoopt_names import (
    BirkhoffPolytope,
    BoundedDomain,
    CanonicalStiefel,
    EuclideanStiefel,
    EuclideanStiefelExact,
    PoincareBallExact,
    Scaled,
    SphereExact,
    SphereProjection,
    SphereProjectionExact,
    Stereographic,
    StereographicExact,
    StereographicProductManifold,
    UpperHalf,
)
from .ball import PoincareBall
from .base import Manifold
from .checks import ManifoldReport, check_manifold
from .euclidean import Euclidean
from .grassmann import Grassmann
from .lorentz import Lorentz
from .mean import frechet_mean
from .parameter import ManifoldParameter, ManifoldTensor
from .product import ProductManifold
from .rotations import SpecialOrthogonal
from .spd import SymmetricPositiveDefinite
from .sphere import Sphere
from .stiefel import Stiefel

__all__ = [
    "BirkhoffPolytope",
    "BoundedDomain",
    "CanonicalStiefel",
    "ConvergenceError",
    "Euclidean",
    "EuclideanStiefel",
    "EuclideanStiefelExact",
    "Grassmann",
    "Lorentz",
    "Manifold",
    "ManifoldParameter",
    "ManifoldReport",
    "ManifoldTensor",
    "PoincareBall",
    "PoincareBallExact",
    "ProductManifold",
    "Scaled",
    "SpecialOrthogonal",
    "Sphere",
    "SphereExact",
    "SphereProjection",
    "SphereProjectionExact",
    "Stereographic",
    "StereographicExact",
    "StereographicProductManifold",
    "Stiefel",
    "SymmetricPositiveDefinite",
    "UpperHalf",
    "check_manifold",
    "frechet_mean",
]
