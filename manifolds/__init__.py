"""Manifolds, and parameters that live on them."""

from .ball import PoincareBall
from .base import Manifold
from .euclidean import Euclidean
from .parameter import ManifoldParameter, ManifoldTensor
from .sphere import Sphere
from .stiefel import Stiefel

__all__ = [
    "Euclidean",
    "Manifold",
    "ManifoldParameter",
    "ManifoldTensor",
    "PoincareBall",
    "Sphere",
    "Stiefel",
]
