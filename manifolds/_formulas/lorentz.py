"""Formulas of the hyperboloid, arranged to stay accurate far from its origin."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from riemopt._compiler import ops
from riemopt._compiler.ops import Value

from .ball import BallGeometry, margin, step_limit
from .geometry import saturation
from .vector import VectorGeometry

# `steepest` bounds one coordinate, so it leaves room for a sum over a million of them.
_LIMITS = {
    dtype: (1 / (1 - step_limit(dtype)), saturation(dtype) / 1e3) for dtype in (torch.float32, torch.float64)
}


def space_of(x: Value) -> Value:
    return ops.where(ops.first(x), 0.0, x)


def time_of(x: Value) -> Value:
    return ops.dot(x, ops.first(x))


def _without_time(x: Value) -> Value:
    return ops.split(x, (1, x.shape[-1] - 1))[1]


def _with_time(space: Value, time: Value) -> Value:
    return ops.where(ops.first(space), time, space)


class _Place:
    """A point, read from its spatial coordinates s alone, with the origin's frame carried to it.

    Minkowski products of ambient coordinates cancel, and lose precision as x₀². These lose it as x₀.
    """

    def __init__(self, space: Value, k: Value) -> None:
        self.s, self.radius, self.reach2 = space, ops.sqrt(k), ops.dot(space, space)
        self.time = ops.sqrt(k + self.reach2)
        self.inverse = 1 / (self.time + self.radius)

    def point(self) -> Value:
        return _with_time(self.s, self.time)

    def tangent(self, space: Value) -> Value:
        return _with_time(space, ops.dot(self.s, space) / self.time)

    def to_frame(self, u: Value) -> Value:
        return space_of(u) - (ops.dot(self.s, u) * self.inverse / self.time) * self.s

    def from_frame(self, w: Value) -> Value:
        time = ops.dot(self.s, w) / self.radius
        return _with_time(w + (time * self.inverse) * self.s, time)

    def in_ball(self) -> Value:
        return (self.radius * self.inverse) * self.s

    def margin(self) -> Value:
        """1 − c|p|² for the point p of the ball, without the subtraction."""
        return 2 * self.radius * self.inverse


@dataclass(frozen=True)
class _Pair(BallGeometry):
    """The ball's formulas for two points whose margins and difference are known."""

    a: Value
    b: Value
    e: Value

    def _pair(self, x: Value, y: Value) -> tuple[Value, Value, Value, Value]:
        return self.a, self.b, self.e, ops.dot(self.e, self.e)


@dataclass(frozen=True)
class LorentzGeometry(VectorGeometry):
    k: Value
    # The |s|/√k at which an optimiser stops, and the longest gradient that it sees.
    step_limit: Value
    steepest: Value

    # In units of √k.
    longest_step = 10.0
    gentle_gradients = ("projx", "expmap0", "logmap0", "dist0")

    @classmethod
    def of(cls, k: Value, dtype: torch.dtype) -> "LorentzGeometry":
        return cls(k, *_LIMITS[torch.float64 if dtype is torch.float64 else torch.float32])

    def place(self, x: Value) -> _Place:
        return _Place(space_of(x), self.k)

    def inner(self, x: Value, u: Value, v: Value) -> Value:
        here = self.place(x)
        return ops.dot(here.to_frame(u), here.to_frame(v))

    def projx(self, x: Value) -> Value:
        return self.place(x).point()

    def proju(self, x: Value, u: Value) -> Value:
        """Resets the time coordinate. Unlike the orthogonal projection, this never enlarges a vector much."""
        return self.place(x).tangent(space_of(u))

    def excess(self, x: Value, u: Value, slack: Value) -> Value:
        """The Minkowski product of `x` and `u`, or zero where it is within `slack` of their sizes' product.

        Far out, removing a normal part that is only rounding would swamp the vector itself. The
        derivative is that of the product everywhere.
        """
        here = self.place(x)
        normal = ops.dot(here.s, u) - here.time * time_of(u)
        is_rounding = normal * normal <= (slack * here.time) * (slack * here.time) * ops.dot(u, u)
        return normal - ops.where(is_rounding, ops.detached(normal), 0.0)

    def orthogonal(self, x: Value, u: Value, slack: Value) -> Value:
        """The part of `u` that is tangent at `x`, under the Minkowski product."""
        here = self.place(x)
        return here.tangent(space_of(u) + (self.excess(x, u, slack) / self.k) * here.s)

    def expmap_of_tangent_part(self, x: Value, u: Value, slack: Value) -> Value:
        return self.expmap(x, self.orthogonal(x, u, slack))

    def retr_of_tangent_part(self, x: Value, u: Value, slack: Value) -> Value:
        return self.retr(x, self.orthogonal(x, u, slack))

    def minkowski(self, u: Value, v: Value) -> Value:
        """−u₀v₀ + u₁v₁ + …, of any two vectors."""
        return ops.dot(space_of(u), v) - time_of(u) * time_of(v)

    def inner0(self, v: Value) -> Value:
        return -ops.sqrt(self.k) * time_of(v)

    def unprojected_expmap0(self, u: Value) -> Value:
        """The length of `u` is its Minkowski one, or zero if that is imaginary, as in geoopt."""
        sinhc, cosh = ops.sinhc_cosh(ops.at_least(self.minkowski(u, u), 0.0) / self.k)
        return _with_time(sinhc * u, cosh * ops.sqrt(self.k) + sinhc * time_of(u))

    def expmap0(self, u: Value) -> Value:
        return self.projx(self.unprojected_expmap0(u))

    def logmap0(self, x: Value) -> Value:
        here = self.place(x)
        return ops.asinhc(here.reach2 / self.k) * here.s

    def logmap0back(self, x: Value) -> Value:
        return -self.outward(x)

    def dist0(self, x: Value) -> Value:
        here = self.place(x)
        return here.radius * ops.asinh(ops.root(here.reach2) / here.radius)

    def transp0(self, y: Value, u: Value) -> Value:
        return self.place(y).from_frame(space_of(u))

    def transp0back(self, x: Value, u: Value) -> Value:
        return self.place(x).to_frame(u)

    def geodesic_unit(self, x: Value, u: Value, t: Value) -> Value:
        sinhc, cosh = ops.sinhc_cosh(t * t / self.k)
        return self.projx(cosh * x + (t * sinhc) * u)

    def lift(self, space: Value) -> Value:
        return ops.join([ops.sqrt(self.k + ops.dot(space, space)), space])

    from_hyperboloid = lift

    def to_ball(self, x: Value, limit: Value) -> Value:
        return BallGeometry(1 / self.k, limit, limit).projx(_without_time(self.place(x).in_ball()))

    def from_ball(self, p: Value) -> Value:
        return self.lift((2 / margin(ops.dot(p, p), 1 / self.k, 0.1 / self.step_limit)) * p)

    def radius2(self) -> Value:
        return self.k

    def from_flat(self, v: Value) -> Value:
        """The point at distance |v| from the origin, in the direction of `v`, which has no time."""
        return self.lift(ops.sinhc_cosh(ops.dot(v, v) / self.k)[0] * v)

    def to_flat(self, x: Value) -> Value:
        return _without_time(self.logmap0(x))

    def mobius_add(self, x: Value, y: Value) -> Value:
        """The ball's sum, carried back. The textbook boost would lose x₀² where `y` is nearly −x."""
        here, there = self.place(x), self.place(y)
        total = here.radius * (there.inverse * (there.s + here.s) + (here.inverse - there.inverse) * here.s)
        pull = ops.dot(total, total) / (self.k * here.margin())
        return _Place((2 / there.margin()) * (total + pull * here.in_ball()), self.k).point()

    def mobius_image(self, x: Value, image: Value) -> Value:
        """The Möbius version of a linear map, at `x`, given the flat `image` of its spatial coordinates."""
        return self.from_flat(ops.asinhc(self.place(x).reach2 / self.k) * image)

    def midpoint_terms(self, x: Value) -> Value:
        """The point, with its time last, and a 1 that counts the weights."""
        time = self.place(x).time
        return ops.join([_without_time(x), time, 0 * time + 1])

    def midpoint(self, sums: Value) -> Value:
        """The point on the ray of a weighted sum of `midpoint_terms` (Law and others, 2019)."""
        space, time, _ = ops.split(sums, (sums.shape[-1] - 2, 1, 1))
        velocity = ops.ratio(1.0, time) * space
        return self.lift(ops.sqrt(self.k / margin(ops.dot(velocity, velocity), 1.0)) * velocity)

    def _raised(self, here: _Place, gradient: Value) -> Value:
        """The Riemannian gradient in the frame."""
        along = ops.dot(here.s, gradient) * here.inverse + time_of(gradient)
        return space_of(gradient) + (along / here.radius) * here.s

    def gradient(self, x: Value, gradient: Value) -> Value:
        here = self.place(x)
        return here.from_frame(self._raised(here, gradient))

    def egrad2rgrad(self, x: Value, gradient: Value) -> Value:
        here = self.place(x)
        w = self._raised(here, gradient)
        return here.from_frame(ops.shrink(ops.peak(w), self.steepest) * w)

    def tangent_noise(self, x: Value, noise: Value) -> Value:
        return self.place(x).from_frame(space_of(noise))

    def outward(self, x: Value) -> Value:
        return self.transp0(x, self.logmap0(x))

    def flow(self, x: Value, v: Value, t: Value) -> tuple[Value, Value]:
        here, rate2 = self.place(x), self.square(x, v) / self.k
        sinhc, cosh = ops.sinhc_cosh(t * t * rate2)
        there = _Place(cosh * here.s + (t * sinhc) * space_of(v), self.k)
        return there.point(), there.tangent(cosh * space_of(v) + (t * sinhc * rate2) * here.s)

    def expmap(self, x: Value, u: Value) -> Value:
        return self.flow(x, u, 1.0)[0]

    def retr(self, x: Value, u: Value) -> Value:
        return self.move(x, u, [])[0]

    def move(self, x: Value, u: Value, vectors: Sequence[Value]) -> tuple[Value, list[Value]]:
        here, length2 = self.place(x), self.square(x, u) / self.k
        cut = ops.shrink_root(length2, self.longest_step)
        sinhc, cosh = ops.sinhc_cosh(length2 * cut * cut)
        space = cosh * here.s + (cut * sinhc) * space_of(u)
        # A point that was put beyond the limit is not dragged back to it.
        limit = ops.sqrt(ops.at_least(here.reach2, self.k * self.step_limit * self.step_limit))
        there = _Place(ops.shrink_root(ops.dot(space, space), limit) * space, self.k)
        return there.point(), [self._carry(here, there, v) for v in vectors]

    def _in_ball(self, method: str, here: _Place, there: _Place, *rest: Value) -> Value:
        # In this form the difference of equal points is exactly zero, even under fused multiply-add.
        # Any `least` gives the same sum, and with the further point's no term is larger than the ball.
        least = ops.detached(ops.at_most(here.inverse, there.inverse))
        e = least * (there.s - here.s) + (there.inverse - least) * there.s - (here.inverse - least) * here.s
        ball = _Pair(1 / self.k, 1.0, 1.0, here.margin(), there.margin(), here.radius * e)
        return getattr(ball, method)(here.in_ball(), there.in_ball(), *rest)

    def _carry(self, here: _Place, there: _Place, v: Value) -> Value:
        carried = self._in_ball("transp", here, there, here.to_frame(v))
        return there.from_frame((here.margin() / there.margin()) * carried)

    def transp(self, x: Value, y: Value, v: Value) -> Value:
        return self._carry(self.place(x), self.place(y), v)

    def logmap(self, x: Value, y: Value) -> Value:
        here = self.place(x)
        return here.from_frame((2 / here.margin()) * self._in_ball("logmap", here, self.place(y)))

    def dist(self, x: Value, y: Value) -> Value:
        return self._in_ball("dist", self.place(x), self.place(y))

    def dist2(self, x: Value, y: Value) -> Value:
        return self._in_ball("dist2", self.place(x), self.place(y))

    def chart(self, x: Value) -> tuple[Value, Value, Value]:
        here = self.place(x)
        p = here.in_ball()
        return _without_time(p), ops.dot(p, p), ops.sqrt(1 / (here.radius * here.margin()))

    def dist_of_chords(self, near2: Value, far2: Value, weight: Value) -> Value:
        return 2 * ops.sqrt(self.k) * ops.asinh(ops.root(near2) * weight)


class NarrowLorentzGeometry(LorentzGeometry):
    """Where there is no float64. A step enlarges the rounding of its own length by exp(2·length)."""

    longest_step = 2.0
