"""Priors on manifolds, as `torch.distributions` classes. Densities are against the Riemannian volume."""

from ._ball_normals import RiemannianNormal, WrappedNormal
from ._uniform import UniformSphere, UniformStiefel
from ._von_mises_fisher import VonMisesFisher

__all__ = ["RiemannianNormal", "UniformSphere", "UniformStiefel", "VonMisesFisher", "WrappedNormal"]
