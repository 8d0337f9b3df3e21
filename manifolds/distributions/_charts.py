"""Flat coordinates for the manifolds, by which Pyro's automatic guides and `pyro.param` reach them.

Each chart misses only a set of no volume, and its Jacobian is against the manifold's volume.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to
from torch.nn.functional import pad

from riemopt._support import devices

from ..grassmann import Grassmann
from ._radial import log_sinh_ratio
from ._supports import (
    DefiniteMatrices,
    InsideBall,
    OnHyperboloid,
    OrthonormalColumns,
    Rotations,
    UnitVectors,
)


class _Chart(Transform):
    """From vectors. A subclass gives the shape of a point from their length, and their length from that."""

    domain = constraints.real_vector
    bijective = True

    def __init__(self, support: Any) -> None:
        super().__init__()
        self.codomain, self.manifold = support, support.manifold

    def _point_shape(self, length: int) -> tuple[int, ...]:
        raise NotImplementedError

    def _length(self, *point_shape: int) -> int:
        raise NotImplementedError

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size((*shape[:-1], *self._point_shape(shape[-1])))

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size((*shape[: -self.manifold.ndim], self._length(*shape[-self.manifold.ndim :])))


class _Stereographic(_Chart):
    """The sphere, projected from the point opposite the first axis."""

    def _point_shape(self, length: int) -> tuple[int, ...]:
        return (length + 1,)

    def _length(self, *point_shape: int) -> int:
        return point_shape[0] - 1

    def _call(self, x: Tensor) -> Tensor:
        return _unit_vector(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return _projected(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _log_stretch(x)


def _unit_vector(x: Tensor) -> Tensor:
    square = x.square().sum(-1, keepdim=True)
    return torch.cat([1 - square, 2 * x], -1) / (1 + square)


def _projected(y: Tensor) -> Tensor:
    return y[..., 1:] / (1 + y[..., :1])


def _log_stretch(x: Tensor) -> Tensor:
    return x.shape[-1] * (math.log(2) - x.square().sum(-1).log1p())


def _reflected(x: Tensor, columns: Tensor) -> Tensor:
    """By the reflection that swaps the space across the first axis with that across `_unit_vector(x)`."""
    normal = pad(x, (1, 0), value=1.0).unsqueeze(-1)
    return columns - 2 * normal * (normal.mT @ columns) / normal.square().sum(-2, keepdim=True)


class _Frames(_Chart):
    """Each column is a point of the sphere that the earlier ones leave. A square frame is a rotation."""

    def _point_shape(self, length: int) -> tuple[int, ...]:
        if isinstance(self.codomain, Rotations):
            return ((1 + math.isqrt(1 + 8 * length)) // 2,) * 2
        return self.codomain.shape  # type: ignore[attr-defined]

    def _length(self, *point_shape: int) -> int:
        return sum(self._sizes(*point_shape))

    def _sizes(self, n: int, p: int) -> list[int]:
        return list(range(n - 1, n - 1 - p, -1))

    def _pieces(self, x: Tensor) -> Sequence[Tensor]:
        return x.split(self._sizes(*self._point_shape(x.shape[-1])), -1)

    def _call(self, x: Tensor) -> Tensor:
        *earlier, last = self._pieces(x)
        frame = _unit_vector(last).unsqueeze(-1)
        for piece in reversed(earlier):
            rest = _reflected(piece, pad(frame, (0, 0, 1, 0)))
            frame = torch.cat([_unit_vector(piece).unsqueeze(-1), rest], -1)
        return frame

    def _inverse(self, y: Tensor) -> Tensor:
        pieces = []
        while y.shape[-1]:
            pieces.append(_projected(y[..., 0]))
            y = _reflected(pieces[-1], y[..., 1:])[..., 1:, :]
        return torch.cat(pieces, -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        p = y.shape[-1]
        metric = 0.0 if getattr(self.manifold, "canonical", False) else p * (p - 1) / 4 * math.log(2)
        return metric + torch.stack([_log_stretch(piece) for piece in self._pieces(x)]).sum(0)


class _Subspaces(_Chart):
    """The span of the identity with a free matrix below it."""

    def _point_shape(self, length: int) -> tuple[int, ...]:
        return self.codomain.shape  # type: ignore[attr-defined]

    def _length(self, *point_shape: int) -> int:
        return (point_shape[0] - point_shape[1]) * point_shape[1]

    def _basis(self, x: Tensor) -> Tensor:
        n, p = self._point_shape(x.shape[-1])
        return pad(x.unflatten(-1, (n - p, p)), (0, 0, p, 0)) + torch.eye(
            n, p, dtype=x.dtype, device=x.device
        )

    def _call(self, x: Tensor) -> Tensor:
        return devices.qr(self._basis(x))[0]

    def _inverse(self, y: Tensor) -> Tensor:
        p = y.shape[-1]
        return torch.linalg.solve(y[..., :p, :], y[..., p:, :], left=False).flatten(-2)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        basis = self._basis(x)
        return -y.shape[-2] / 2 * (basis.mT @ basis).logdet()


class _Exponential(_Chart):
    """Hyperbolic space, by the velocity at the origin in an orthonormal frame."""

    def __init__(self, support: Any) -> None:
        super().__init__(support)
        self.has_time = isinstance(support, OnHyperboloid)

    def _point_shape(self, length: int) -> tuple[int, ...]:
        return (length + self.has_time,)

    def _length(self, *point_shape: int) -> int:
        return point_shape[0] - self.has_time

    def _call(self, x: Tensor) -> Tensor:
        return self.manifold.expmap0(pad(x, (1, 0)) if self.has_time else x / 2)

    def _inverse(self, y: Tensor) -> Tensor:
        velocity = self.manifold.logmap0(y)
        return velocity[..., 1:] if self.has_time else 2 * velocity

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        curvature = 1 / self.manifold.k if self.has_time else self.manifold.c
        return (x.shape[-1] - 1) * log_sinh_ratio(curvature.to(x.dtype) * x.square().sum(-1))


class _LogCholesky(_Chart):
    """The entries of a Cholesky factor, with the logarithms of its diagonal."""

    def _point_shape(self, length: int) -> tuple[int, ...]:
        return (math.isqrt(2 * length),) * 2

    def _length(self, *point_shape: int) -> int:
        return math.comb(point_shape[0] + 1, 2)

    def _lower(self, x: Tensor) -> Tensor:
        lower = x.new_zeros(self.forward_shape(x.shape))
        lower[..., *torch.tril_indices(*lower.shape[-2:])] = x
        return lower

    def _call(self, x: Tensor) -> Tensor:
        factor = transform_to(constraints.lower_cholesky)(self._lower(x))
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        lower = transform_to(constraints.lower_cholesky).inv(torch.linalg.cholesky(y))
        return lower[..., *torch.tril_indices(*y.shape[-2:])]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        n = y.shape[-1]
        powers = torch.arange(n, device=x.device)
        return n * (n + 3) / 4 * math.log(2) - (powers * self._lower(x).diagonal(0, -2, -1)).sum(-1)


class _Projection(Transform):
    """Onto a compact manifold from the space around it. It has no pole, so it suits optimisation better."""

    def __init__(self, support: Any) -> None:
        super().__init__()
        self.domain, self.codomain = constraints.independent(constraints.real, support.event_dim), support

    def _call(self, x: Tensor) -> Tensor:
        return self.codomain.manifold.projx(x)  # type: ignore[attr-defined]

    def _inverse(self, y: Tensor) -> Tensor:
        return y


def _chart_of_columns(support: OrthonormalColumns) -> Transform:
    if isinstance(support.manifold, Grassmann):
        return _Subspaces(support)
    if support.shape[0] == support.shape[1]:
        raise NotImplementedError("the orthogonal matrices fall into two parts, which no one chart covers")
    return _Frames(support)


biject_to.register(UnitVectors, _Stereographic)
biject_to.register(Rotations, _Frames)
biject_to.register(OrthonormalColumns, _chart_of_columns)
for _compact in (UnitVectors, Rotations, OrthonormalColumns):
    transform_to.register(_compact, _Projection)
for _registry in (biject_to, transform_to):
    _registry.register(InsideBall, _Exponential)
    _registry.register(OnHyperboloid, _Exponential)
    _registry.register(DefiniteMatrices, _LogCholesky)
