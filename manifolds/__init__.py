"""Manifolds, and parameters that live on them."""

from ._errors import ConvergenceError
from .ball import PoincareBall
from .base import Manifold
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
    "ConvergenceError",
    "Euclidean",
    "Grassmann",
    "Lorentz",
    "Manifold",
    "ManifoldParameter",
    "ManifoldTensor",
    "PoincareBall",
    "ProductManifold",
    "SpecialOrthogonal",
    "Sphere",
    "Stiefel",
    "SymmetricPositiveDefinite",
    "frechet_mean",
]
