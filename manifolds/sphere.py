"""The unit sphere."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import _ops as ops
from ._ops import Value
from ._vector import VectorGeometry, VectorManifold, pairwise_gaps
from .base import Size, Tensor, Verdict, close, result_dtype

__all__ = ["Sphere"]


@dataclass(frozen=True)
class SphereGeometry(VectorGeometry):
    conformal = True
    keeps_precision = True

    def projx(self, x: Value) -> Value:
        return x * (1 / ops.sqrt(ops.dot(x, x)))

    def proju(self, x: Value, u: Value) -> Value:
        return u - ops.dot(x, u) * x

    def retr(self, x: Value, u: Value) -> Value:
        return self.projx(x + u)

    def expmap(self, x: Value, u: Value) -> Value:
        sinc, cos = ops.sinc_cos(ops.dot(u, u))
        return self.projx(cos * x + sinc * u)

    def flow(self, x: Value, v: Value, t: Value) -> tuple[Value, Value]:
        speed2 = ops.dot(v, v)
        sinc, cos = ops.sinc_cos(t * t * speed2)
        # Without the projections, rounding errors grow from one call to the next.
        y = self.projx(cos * x + (t * sinc) * v)
        return y, self.proju(y, cos * v - (t * sinc * speed2) * x)

    def transp(self, x: Value, y: Value, v: Value) -> Value:
        middle = x + y
        return v - ops.ratio(2 * ops.dot(y, v), ops.dot(middle, middle)) * middle

    def move(self, x: Value, u: Value, vectors: Sequence[Value]) -> tuple[Value, list[Value]]:
        """`retr` and `transp` from the inner products of the arguments alone: one sweep in a kernel."""
        norm2, overlap = ops.dot(x, x), ops.dot(x, u)
        scale = 1 / ops.sqrt(norm2 + 2 * overlap + ops.dot(u, u))
        turn = scale / (1 + scale * (norm2 + overlap))
        y = scale * x + scale * u
        return y, [v - (turn * (ops.dot(x, v) + ops.dot(u, v))) * (x + y) for v in vectors]

    def _chords(self, x: Value, y: Value) -> tuple[Value, Value]:
        """The straight distances from `y` to `x` and to its antipode."""
        return ops.root(ops.dot(y - x, y - x)), ops.root(ops.dot(y + x, y + x))

    def dist(self, x: Value, y: Value) -> Value:
        return 2 * ops.atan2(*self._chords(x, y))

    def dist_gradients(self, x: Value, y: Value) -> tuple[Value, Value]:
        near, far = self._chords(x, y)
        scale = 2 / (near * near + far * far)
        apart, together = (scale * ops.ratio(far, near)) * (y - x), (scale * ops.ratio(near, far)) * (y + x)
        return -apart - together, apart - together

    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * torch.atan2(pairwise_gaps(x, y), pairwise_gaps(x, -y))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        acute = ops.dot(x, y) >= 0
        direction = self.proju(x, torch.where(acute, y - x, y + x))
        sin2 = ops.dot(direction, direction)
        small, opposite = acute & (sin2 < ops.SERIES_BELOW), ~acute & (sin2 == 0)
        angle_by_sin = self.dist(x, y) / torch.where(small | opposite, 1.0, sin2).sqrt()
        factor = torch.where(small, 1 + sin2 * (1 / 6 + sin2 * (3 / 40)), angle_by_sin)
        return torch.where(opposite, math.pi * self._any_tangent(x.detach()), factor * direction)

    def _any_tangent(self, x: Tensor) -> Tensor:
        axis = torch.arange(x.shape[-1], device=x.device) == x.abs().argmin(-1, keepdim=True)
        return self.projx(self.proju(x, axis.to(x.dtype)))


@dataclass(frozen=True)
class ExactSphereGeometry(SphereGeometry):
    move = VectorGeometry.move

    def retr(self, x: Value, u: Value) -> Value:
        return self.expmap(x, u)


def _as_real(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.view_as_real(x.to(dtype).resolve_conj()).flatten(-2)


class Sphere(VectorManifold):
    """Real or complex unit vectors along the last axis, with the inner product of the surrounding space.

    Args:
        retraction: How an optimiser steps: `"normalize"` scales `x + u` back to unit length, and
            `"exp"` follows the great circle.

    Examples:
        >>> sphere = Sphere()
        >>> sphere.dist(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0]))
        tensor(1.5708)
    """

    name = "Sphere"
    compact = True
    embedded = True
    supports_complex = True

    def __init__(self, *, retraction: str = "normalize") -> None:
        if retraction not in ("normalize", "exp"):
            raise ValueError(f"retraction must be 'normalize' or 'exp', got {retraction!r}")
        super().__init__()
        self.retraction = retraction

    def _geometry(self, x: Tensor) -> SphereGeometry | None:
        if x.is_complex():
            return None
        return ExactSphereGeometry() if self.retraction == "exp" else SphereGeometry()

    def _evaluate(
        self,
        formula: Callable[..., Any],
        *operands: Tensor,
        dim: int = -1,
        keepdim: bool = True,
        **constants: float,
    ) -> Any:
        """The complex sphere is the real one with twice the coordinates."""
        if not any(operand.is_complex() for operand in operands):
            return super()._evaluate(formula, *operands, dim=dim, keepdim=keepdim, **constants)
        if dim >= 0:
            dim -= max(operand.dim() for operand in operands)
        dtype = result_dtype(self, operands)

        def finish(result: Tensor) -> Tensor:
            if result.shape[-1] > 1:
                result = torch.complex(result[..., 0::2], result[..., 1::2])
            return result.movedim(-1, dim) if keepdim else result.squeeze(-1)

        result = super()._evaluate(formula, *[_as_real(part.movedim(dim, -1), dtype) for part in operands])
        return tuple(map(finish, result)) if isinstance(result, tuple) else finish(result)

    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        """All distances between `(..., n, d)` and `(..., m, d)` points, as `(..., n, m)`."""
        dtype = result_dtype(self, (x, y))
        return super().cdist(*[_as_real(part, dtype) if dtype.is_complex else part for part in (x, y)])

    def projx(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """`x` scaled to unit length. A zero vector becomes the first axis."""

        def normalize(geometry: SphereGeometry, x: Tensor) -> Tensor:
            # Scaling first keeps the squares of huge and tiny vectors in range.
            size = ops.peak(x.detach())
            return geometry.projx(ops.ratio(x, size) + ((size == 0) & ops.first(x)))

        return self._evaluate(normalize, x, dim=dim)

    def origin(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """The first axis."""
        x = torch.zeros(self._shape(size), dtype=dtype, device=device)
        x[..., 0] = 1
        return self._attach(x)

    random_uniform = VectorManifold.random

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        length = torch.linalg.vector_norm(x, dim=-1)
        return close(length, torch.ones_like(length), atol, rtol, "the norm of x differs from 1")

    def extra_repr(self) -> str:
        return "" if self.retraction == "normalize" else f"retraction={self.retraction!r}"
