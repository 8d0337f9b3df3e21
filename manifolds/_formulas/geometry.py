"""What an optimiser or a fused integrator needs of a manifold, as bare formulas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from riemopt._compiler import ops
from riemopt._compiler.ops import Value
from riemopt._support.devices import wide_dtype as wide_dtype


class Geometry:
    """Formulas on points that fill the last `ndim` axes, with no checks and no casts.

    A geometry that is `fusable` is a dataclass written in `ops`. Its fields are its numerical
    constants, which a kernel takes at run time.
    """

    ndim: int = 1
    flat: ClassVar[bool] = False
    # Whether the metric is a multiple of the coordinates' own inner product.
    conformal: ClassVar[bool] = False
    # Whether `egrad2rgrad` takes any finite gradient and limits it in the metric, as it must where the
    # coordinates have no scale of their own.
    bounds_gradients = False
    # Whether `move` may combine float32 vectors in float32, given float64 inner products.
    keeps_precision: ClassVar[bool] = False
    # The maps whose terms cancel so little that they may be combined in float32; and those for which
    # that holds only of the gradients.
    gentle_maps: ClassVar[tuple[str, ...]] = ()
    gentle_gradients: ClassVar[tuple[str, ...]] = ()
    # Whether the PyTorch path evaluates the formulas in float64, as kernels do.
    wide: ClassVar[bool] = True
    # Whether its maps are written in `ops`, with constants of one number for each point at most.
    traceable: ClassVar[bool] = True

    @property
    def is_vector(self) -> bool:
        """Whether the formulas are the same for a point's coordinates in a row, whatever its shape."""
        return self.flat or self.ndim == 1

    def fusable(self, point_shape: Sequence[int]) -> bool:
        return not self.head_shape()

    def head_shape(self) -> tuple[int, ...]:
        """The shape of a constant that differs from head to head; empty if each constant is one number."""
        shapes = [tuple(v.shape) for v in vars(self).values() if isinstance(v, torch.Tensor) and v.dim()]
        return shapes[0] if shapes else ()

    def at(self, x: Value) -> "Geometry":
        """The same geometry, for a few formulas in a row that can share their work on the point `x`."""
        return self

    def inner(self, x: Value, u: Value, v: Value) -> Value:
        """The metric, one value for each point."""
        return ops.dot(u, v, self.ndim)

    def square(self, x: Value, u: Value) -> Value:
        """What a second moment averages."""
        return self.inner(x, u, u)

    def projx(self, x: Value) -> Value:
        return x

    def proju(self, x: Value, u: Value) -> Value:
        return u

    def egrad2rgrad(self, x: Value, gradient: Value) -> Value:
        return self.proju(x, gradient)

    def tangent_noise(self, x: Value, noise: Value) -> Value:
        """Turn standard normal coordinates into a standard normal tangent vector."""
        return self.proju(x, noise)

    def outward(self, x: Value) -> Value | None:
        """The gradient of half the squared distance from the origin; None on a compact manifold."""
        return None

    def after_reshaping(self) -> "Geometry":
        """The geometry whose `projx` brings back points that a change of its constants has left out."""
        return self

    def retr(self, x: Value, u: Value) -> Value:
        raise NotImplementedError

    def transp(self, x: Value, y: Value, v: Value) -> Value:
        return self.proju(y, v)

    def move(self, x: Value, u: Value, vectors: Sequence[Value]) -> tuple[Value, list[Value]]:
        """Retract along `u`, and carry `vectors` to the new point."""
        y = self.retr(x, u)
        return y, [self.transp(x, y, v) for v in vectors]

    def flow(self, x: Value, v: Value, t: Value) -> tuple[Value, Value]:
        """Position and velocity after following the geodesic for time `t`."""
        raise NotImplementedError

    def chord(self, x: Value, y: Value) -> Value:
        """A vector of coordinates that points from `x` to `y`."""
        return y - x


@dataclass(frozen=True)
class FlatGeometry(Geometry):
    """Flat space whose points are single numbers."""

    ndim = 0
    flat = True
    keeps_precision = True
    wide = False

    def square(self, x: Value, u: Value) -> Value:
        return u * u

    def outward(self, x: Value) -> Value:
        return x

    def retr(self, x: Value, u: Value) -> Value:
        return x + u

    def flow(self, x: Value, v: Value, t: Value) -> tuple[Value, Value]:
        return x + t * v, v


def saturation(dtype: torch.dtype) -> float:
    """The norm at which a metric that enlarges gradients must stop, so that state can hold its square."""
    return torch.finfo(dtype).max ** 0.5 / 16


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """`dtype.to_real()`, which the compiler cannot trace."""
    return {torch.complex64: torch.float32, torch.complex128: torch.float64}.get(dtype, dtype)
