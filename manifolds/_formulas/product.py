"""The geometry of a product whose factors have any shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from riemopt._compiler import ops

from .._foreign.protocol import geometry_of
from .geometry import Geometry


def join_parts(parts: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> Tensor:
    """The parts side by side along one axis, with their leading axes broadcast."""
    return ops.join([flatten_part(part, len(shape)) for part, shape in zip(parts, shapes, strict=True)])


def flatten_part(part: Tensor, axes: int) -> Tensor:
    return part.flatten(-axes) if axes else part[..., None]


def per_part(t: float | Tensor, axes: int) -> float | Tensor:
    """A number for each point of the product, shaped to broadcast against a part with so many axes."""
    return t.reshape((*t.shape[:-1], *[1] * axes)) if isinstance(t, Tensor) and t.dim() else t


class ProductGeometry(Geometry):
    """`PartsGeometry` for factors of any shape, in PyTorch operations alone."""

    def __init__(self, manifold: Any, dtype: torch.dtype) -> None:
        self.manifold, self.dtype = manifold, dtype

    def fusable(self, point_shape: Sequence[int]) -> bool:
        return False

    def _each(self, *tensors: Tensor) -> list[tuple[Any, ...]]:
        """For each factor: its geometry, which is read afresh since a curvature may change, and its parts."""
        like = tensors[0].new_empty(0, dtype=self.dtype)
        return [(geometry_of(factor, like), *parts) for factor, *parts in self.manifold._each(*tensors)]

    def _map(self, method: str, *tensors: Tensor) -> Tensor:
        return join_parts(
            [getattr(g, method)(*parts) for g, *parts in self._each(*tensors)], self.manifold.shapes
        )

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._map("inner", x, u, v).sum(-1, keepdim=True)

    def projx(self, x: Tensor) -> Tensor:
        return self._map("projx", x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._map("proju", x, u)

    def egrad2rgrad(self, x: Tensor, gradient: Tensor) -> Tensor:
        return self._map("egrad2rgrad", x, gradient)

    def tangent_noise(self, x: Tensor, noise: Tensor) -> Tensor:
        return self._map("tangent_noise", x, noise)

    def outward(self, x: Tensor) -> Tensor | None:
        return self.manifold._outward(x)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._map("retr", x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._map("transp", x, y, v)

    def move(self, x: Tensor, u: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        moves = [g.move(x, u, rest) for g, x, u, *rest in self._each(x, u, *vectors)]
        y, *carried = self.manifold._join_each([(y, *rest) for y, rest in moves])
        return y, carried

    def flow(self, x: Tensor, v: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
        parts = zip(self._each(x, v), self.manifold.shapes, strict=True)
        y, w = self.manifold._join_each([g.flow(x, v, per_part(t, len(shape))) for (g, x, v), shape in parts])
        return y, w
