"""The geometry of positive definite matrices under any of their metrics, and what keeps a step in range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from riemopt._compiler import ops
from riemopt._support import devices
from riemopt._support.modes import is_eager_cpu

from .definite import FRAMES, LONGEST_STEP, Frame, factor_of
from .geometry import Geometry, saturation
from .spectral import Spectrum, is_definite, is_surely_definite
from .squares import diagonal, identity_like, is_finite, symmetric_part


def _sizes(x: Tensor) -> Tensor:
    """The diagonal, as a column."""
    return diagonal(x.detach()).real.unsqueeze(-1)


@dataclass(frozen=True)
class DefiniteGeometry(Geometry):
    metric: str
    # How points are stored, which bounds where an optimiser may take them.
    dtype: torch.dtype
    # A point that is factored already.
    known: tuple[Tensor, Frame] | None = None

    ndim = 2
    bounds_gradients = True

    def fusable(self, point_shape: Sequence[int]) -> bool:
        return False

    def _at(self, x: Tensor) -> Frame:
        return self.known[1] if self.known and self.known[0] is x else FRAMES[self.metric].at(x)

    def at(self, x: Tensor) -> "DefiniteGeometry":
        return type(self)(self.metric, self.dtype, (x, self._at(x)))

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        frame = self._at(x)
        w = frame.coordinates(u)
        return ops.dot(w.conj(), w if v is u else frame.coordinates(v), 2).real

    def projx(self, x: Tensor) -> Tensor:
        x = symmetric_part(x)
        definite = is_definite(x.to(self.dtype), self.dtype)
        if is_eager_cpu(x) and definite.all():
            return x
        spectrum = Spectrum.of(x)
        largest = spectrum.radius()
        floor = torch.where(largest > 0, torch.finfo(self.dtype).eps ** 0.5 * largest, 1.0)
        return torch.where(definite, x, spectrum.at_least(floor))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return symmetric_part(torch.broadcast_tensors(x, u)[1])

    def gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Going through the frame loses precision as the condition number, and not as its square."""
        frame = self._at(x)
        return frame.vector(frame.of_gradient(gradient))

    def egrad2rgrad(self, x: Tensor, gradient: Tensor) -> Tensor:
        """`gradient`, cut in the metric to a size that an optimiser's state can hold."""
        frame, steepest = self._at(x), saturation(self.dtype) / x.shape[-1]
        w = frame.of_gradient(gradient)
        if self._is_moderate(x) and torch.linalg.vector_norm(w.detach()).item() <= steepest:
            return frame.vector(w)
        w = torch.where(is_finite(w), w, frame.of_gradient(ops.shrink(ops.peak(gradient, 2), 1.0) * gradient))
        return self._storable(frame, ops.shrink(ops.peak(w, 2), steepest) * w)

    def _is_moderate(self, x: Tensor) -> bool:
        """Whether `x` is known to be so far from the ends of its dtype's range that nothing reaches them."""
        if not (is_eager_cpu(x) and x.numel()):
            return False
        (least, largest), bound = _sizes(x).aminmax(), torch.finfo(self.dtype).max ** 0.3
        return 1 / bound < least.item() and largest.item() < bound

    def _storable(self, frame: Frame, w: Tensor) -> Tensor:
        """The vector with these coordinates, shortened if the dtype could not hold it."""
        size = ops.peak(w.detach(), 2).clamp_min(1)
        vector = frame.vector(w / size)
        return vector * size.minimum(torch.finfo(self.dtype).max / 4 / ops.peak(vector.detach(), 2))

    def tangent_noise(self, x: Tensor, noise: Tensor) -> Tensor:
        return self._at(x).vector(noise)

    def outward(self, x: Tensor) -> Tensor:
        return -self.logmap(x, identity_like(x))

    def flow(self, x: Tensor, v: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
        frame = self._at(x)
        w = frame.coordinates(v)
        end = frame.moved(t * w)
        return end.point(), end.vector(w)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        frame = self._at(x)
        return frame.moved(frame.coordinates(u)).point()

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.carrier(x, u)[0]

    def move(self, x: Tensor, u: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        y, carry = self.carrier(x, u)
        return y, [carry(v) for v in vectors]

    def carrier(self, x: Tensor, u: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The end of a step, and the transport to it."""
        frame = self._at(x)
        w = frame.coordinates(u)
        end = frame.moved(frame.shortening(w) * w)
        y = end.point()
        if self._is_moderate(x) and is_surely_definite(y, margin=self._resolution(y)):
            return y, lambda v: end.vector(frame.coordinates(v))
        y, scale = self._within_range(x, y)
        return y, lambda v: scale.clamp_max(1) * self._storable(end, frame.coordinates(v))

    def _resolution(self, y: Tensor) -> float:
        """The least eigenvalue, beside a unit diagonal, that rounding is sure not to bring to zero."""
        return 32 * y.shape[-1] ** 0.5 * torch.finfo(self.dtype).eps

    def _within_range(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The end of a step from `x`, where the dtype can hold it; and the factors by which it was scaled.

        Its diagonal is raised until it is clearly definite. Rows and columns are then scaled, until the dtype
        holds both it and its inverse, which is the size of a gradient there.
        """
        sizes, floor, largest = _sizes(y), self._resolution(y), torch.finfo(self.dtype).max
        least = Spectrum.of(y * sizes.rsqrt() * sizes.rsqrt().mT).values[..., :1, None]
        y = y + (floor - least).clamp_min(0) * sizes * identity_like(y)
        # The next step must not overflow the dtype in which it is worked out.
        ceiling = _sizes(x).clamp_min(min(largest / 16, torch.finfo(y.dtype).max / 3**LONGEST_STEP))
        scale = (sizes.clamp(4 / (largest * least.clamp_min(floor)), ceiling) / sizes).sqrt()
        return y * (scale * scale.mT), scale * scale.mT

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        frame = self._at(x)
        return frame.vector(frame.towards(y))

    def between(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        frame = self._at(x)
        return frame.moved(t * frame.towards(y)).point()

    def dist2(self, x: Tensor, y: Tensor) -> Tensor:
        w = self._at(x).towards(y)
        return ops.dot(w.conj(), w, 2).real

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        frame = self._at(x)
        return frame.moved(frame.towards(y)).vector(frame.coordinates(v))


class AffineGeometry(DefiniteGeometry):
    def bending(self, x: Tensor, gradient: Tensor) -> Callable[[Tensor], Tensor]:
        """What the connection adds to a Euclidean Hessian-vector product."""
        inverse, gradient = devices.cholesky_inverse(factor_of(x)), symmetric_part(gradient)
        return lambda v: inverse @ v @ gradient
