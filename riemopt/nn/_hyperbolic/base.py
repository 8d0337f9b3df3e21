"""What every hyperbolic layer shares: its manifold, the checks of its inputs, and its fused formulas."""

from typing import Any

import torch
from torch import Tensor

from riemopt._compiler import evaluate
from riemopt._support.devices import wide_dtype
from riemopt.manifolds import Lorentz, PoincareBall
from riemopt.manifolds._foreign.twins import native
from riemopt.manifolds._formulas.layers import LayerFormulas

from .._module import ManifoldModule
from .matching import Source, difference, note_source, source_of

Hyperbolic = PoincareBall | Lorentz


class HyperbolicLayer(ManifoldModule):
    """A module on one hyperbolic manifold. Its sizes count dimensions, so Lorentz's points are one wider."""

    def __init__(self, manifold: Hyperbolic | None) -> None:
        super().__init__()
        self.manifold = PoincareBall() if manifold is None else manifold
        if not isinstance(native(self.manifold), PoincareBall | Lorentz):
            raise TypeError(f"{self._name}: manifold must be a PoincareBall or a Lorentz, got {manifold!r}")
        if not self._takes_heads() and native(self.manifold)._stored().numel() > 1:
            raise ValueError(f"{self._name} takes one curvature, but {manifold!r} has one for each head")

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _time(self) -> int:
        """How many coordinates a point has beyond its dimensions."""
        return int(isinstance(self.manifold, Lorentz))

    def _takes_heads(self) -> bool:
        return False

    def _refuse(self, wanted: str, given: Tensor) -> ValueError:
        return ValueError(f"{self._name} expects {wanted}, got shape {tuple(given.shape)}")

    def _check_axis(self, x: Tensor, dim: int) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            given = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{self._name} expects a floating-point tensor, got {given}")
        if not -x.dim() <= dim < x.dim():
            raise self._refuse(f"coordinates along axis {dim}", x)

    def _check_rank(self, x: Tensor, *layouts: str) -> None:
        """Each layout has a letter for each axis."""
        if isinstance(x, Tensor) and x.dim() not in [len(layout) for layout in layouts]:
            raise self._refuse(" or ".join([f"({', '.join(layout)})" for layout in layouts]), x)

    def _check_points(self, x: Tensor, features: int | None, dim: int = -1) -> None:
        self._check_axis(x, dim)
        if (source := source_of(x)) is not None:
            self._check_source(source)
        if features is not None and x.shape[dim] != features + self._time:
            parts = f" ({features} of space, and Lorentz's time)" if self._time else ""
            raise self._refuse(f"points with {features + self._time} coordinates{parts} along axis {dim}", x)
        if x.shape[dim] <= self._time:
            raise self._refuse(f"points with more than {self._time} coordinates along axis {dim}", x)

    def _check_source(self, source: Source) -> None:
        how = difference(source.manifold, self.manifold)
        if how is None:
            return
        origin = "" if source.layer is None else f" from {source.layer}"
        raise ValueError(
            f"{self._name} is on {self.manifold!r}, but its input{origin} is on {source.manifold!r}: "
            f"{how}. Give both the same manifold, or put a ChangeManifold between them"
        )

    def _points(self, x: Tensor, features: int | None = None, dim: int = -1) -> Tensor:
        """Checked points, in float32 at least, with their coordinates along the last axis."""
        self._check_points(x, features, dim)
        return full(x.movedim(dim, -1))

    def _result(self, points: Tensor, dim: int = -1) -> Tensor:
        """`points` with their coordinates moved back to `dim`, and known to be on this manifold."""
        points = points if dim == -1 else points.movedim(-1, dim)
        note_source(points, Source(self.manifold, self._name))
        return points

    def _map(self, formula: str, *operands: Any, dtype: torch.dtype | None = None) -> Tensor:
        """One of the `LayerFormulas`. Its result has the first operand's dtype, unless another is given."""
        first = operands[0]
        dtype = first.dtype if dtype is None else dtype
        like = first if dtype is first.dtype else first.new_empty(0, dtype=dtype)
        return evaluate(LayerFormulas(native(self.manifold)._geometry(like)), formula, operands, dtype)

    def _midpoint_terms(self, x: Tensor) -> Tensor:
        """Weighted sums of these give centroids. They are wide, since far from the origin they cancel."""
        return self._map("midpoint_terms", x, dtype=wide_dtype(x))


def full(x: Tensor, *others: Tensor | None) -> Tensor:
    """`x` in float32 at least, and as precise as the `others`."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    for other in others:
        dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
    return x.to(dtype)
