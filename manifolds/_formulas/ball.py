"""Formulas of the Poincaré ball of curvature −c, arranged to stay accurate near its boundary.

Throughout, a = 1 − c|x|² and b = 1 − c|y|² are the margins of two points, and e = y − x. Nothing
subtracts nearly equal numbers except the margins themselves, which are taken in float64.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from riemopt._compiler import ops
from riemopt._compiler.ops import Value

from .vector import VectorGeometry

_LEAST_MARGIN = 2.0**-53
# Far outside any ball, and with a square that even float32 can add up.
_HUGE = 1e15


def radius_limit(dtype: torch.dtype) -> float:
    """The largest √c·|x| that stays below 1 when it is rounded to `dtype` and measured again."""
    return 1 - torch.finfo(dtype).eps * (16 if dtype == torch.float64 else 4)


def step_limit(dtype: torch.dtype) -> float:
    """The √c·|x| at which an optimiser stops: further out, small steps would round to nothing."""
    return 1 - 80 * torch.finfo(dtype).eps


_LIMITS = {dtype: (radius_limit(dtype), step_limit(dtype)) for dtype in (torch.float32, torch.float64)}


def margin(norm2: Value, c: Value, slack: Value = 1e-6) -> Value:
    """1 − c|x|², or NaN for a point that is further outside the ball than rounding by `slack` explains."""
    exact = 1 - c * norm2
    return ops.at_least(ops.where(exact < -slack, math.nan, exact), _LEAST_MARGIN)


@dataclass(frozen=True)
class BallGeometry(VectorGeometry):
    c: Value
    limit: Value
    step_limit: Value

    # In units of 1/√c.
    longest_step = 10.0
    conformal = True
    keeps_precision = True
    gentle_maps = ("logmap", "transp")
    gentle_gradients = (
        *("projx", "expmap0", "logmap0", "dist0", "transp0", "transp0back"),
        *("mobius_add", "mobius_sub", "expmap", "dist", "dist2"),
    )

    @classmethod
    def of(cls, c: Value, dtype: torch.dtype) -> "BallGeometry":
        return cls(c, *(_LIMITS.get(dtype) or (radius_limit(dtype), step_limit(dtype))))

    def margin(self, x: Value) -> Value:
        return margin(ops.dot(x, x), self.c, 0.1 * (1 - self.step_limit))

    def inner(self, x: Value, u: Value, v: Value) -> Value:
        inverse = 1 / self.margin(x)
        return 4 * (inverse * inverse) * ops.dot(u, v)

    def projx(self, x: Value) -> Value:
        return x * ops.shrink_root(self.c * ops.dot(x, x), self.limit)

    def after_reshaping(self) -> "BallGeometry":
        return _ShrunkBallGeometry(self.c, self.limit, self.step_limit)

    def egrad2rgrad(self, x: Value, gradient: Value) -> Value:
        a = self.margin(x)
        return (0.25 * a * a) * gradient

    def tangent_noise(self, x: Value, noise: Value) -> Value:
        return (0.5 * self.margin(x)) * noise

    def outward(self, x: Value) -> Value:
        return self.margin(x) * self.logmap0(x)

    def expmap(self, x: Value, u: Value) -> Value:
        a = self.margin(x)
        inverse = 1 / a
        half_length2 = self.c * ops.dot(u, u) * (inverse * inverse)
        tanhc, sech2 = ops.tanhc_sech2(half_length2)
        w = (tanhc * inverse) * u
        scale = a / (a * sech2 + self.c * ops.dot(x + w, x + w))
        return self.projx(x + scale * (w + (tanhc * tanhc * half_length2) * x))

    def retr(self, x: Value, u: Value) -> Value:
        return self.move(x, u, [])[0]

    def move(self, x: Value, u: Value, vectors: Sequence[Value]) -> tuple[Value, list[Value]]:
        """`expmap` and `transp` from the inner products of the arguments alone: one sweep in a kernel.

        With y = x ⊕ w, transport is the gyration gyr[x, w], scaled. Expanding |x + w|² costs a factor
        of exp(2·length) in precision, which is why the length of a step is capped.
        """
        c, a, norm2 = self.c, self.margin(x), self.c * ops.dot(x, x)
        inverse = 1 / a
        half_length2 = c * ops.dot(u, u) * (inverse * inverse)
        cut = ops.shrink_root(half_length2, self.longest_step / 2)
        half_length2 = half_length2 * cut * cut
        tanhc = ops.short_tanhc(half_length2)
        w, tanh2 = (cut * tanhc * inverse) * u, tanhc * tanhc * half_length2
        overlap = c * ops.dot(x, w)
        scale = 1 / (1 + 2 * overlap + norm2 * tanh2)
        b = a * (1 - tanh2) * scale

        # A point that was put well beyond the step limit is not dragged back to it.
        is_beyond = ops.where(a < 1 - self.step_limit, ops.sign(a), 0.0)
        limit = self.step_limit + is_beyond * (self.limit - self.step_limit)
        usual, least = ((1 - reach) * (1 + reach) for reach in (self.step_limit, self.limit))
        reach2 = norm2 + (a - b)
        clip = ops.shrink_root(reach2, limit)
        y = x + ((clip - 1 + clip * a * scale * tanh2) * x + (clip * a * scale) * w)
        stretch = ops.at_least(b, usual + is_beyond * (least - usual)) * inverse

        def carry(v: Value) -> Value:
            along_x, along_w, turn = c * ops.dot(x, v), c * ops.dot(w, v), 2 * stretch * scale
            of_x, of_w = (1 + 2 * overlap) * along_w - tanh2 * along_x, norm2 * along_w + along_x
            return stretch * v + (turn * of_x) * x - (turn * of_w) * w

        return y, [carry(v) for v in vectors]

    def flow(self, x: Value, v: Value, t: Value) -> tuple[Value, Value]:
        y = self.expmap(x, t * v)
        return y, self.transp(x, y, v)

    def _pair(self, x: Value, y: Value) -> tuple[Value, Value, Value, Value]:
        """a, b, e and |e|²."""
        e = y - x
        return self.margin(x), self.margin(y), e, ops.dot(e, e)

    def transp(self, x: Value, y: Value, v: Value) -> Value:
        a, b, e, gap2 = self._pair(x, y)
        c, along_x, along_e = self.c, ops.dot(x, v), ops.dot(e, v)
        stretch = b * (1 / a)
        scale = 2 * c * stretch / (a * b + c * gap2)
        of_x = a * along_e - c * gap2 * along_x
        of_e = (b + c * gap2) * along_x + c * ops.dot(x, x) * along_e
        return stretch * v + (scale * of_x) * x - (scale * of_e) * e

    def logmap(self, x: Value, y: Value) -> Value:
        a, b, e, gap2 = self._pair(x, y)
        sinh2 = self.c * gap2 / (a * b)
        return ops.asinhc(sinh2) / (b * ops.sqrt(1 + sinh2)) * (a * e - (self.c * gap2) * x)

    def dist(self, x: Value, y: Value) -> Value:
        a, b, _, gap2 = self._pair(x, y)
        return 2 / ops.sqrt(self.c) * ops.asinh(ops.root(self.c * gap2 * (1 / (a * b))))

    def dist2(self, x: Value, y: Value) -> Value:
        a, b, _, gap2 = self._pair(x, y)
        scaled = gap2 / (a * b)
        return 4 * scaled * ops.asinhc(self.c * scaled) ** 2

    def chart(self, x: Value) -> tuple[Value, Value, Value]:
        return x, ops.dot(x, x), ops.sqrt(ops.sqrt(self.c) / self.margin(x))

    def dist_of_chords(self, near2: Value, far2: Value, weight: Value) -> Value:
        return 2 / ops.sqrt(self.c) * ops.asinh(ops.root(near2) * weight)

    def nearest_of_any_size(self, x: Value) -> Value:
        """Shrinking first keeps the square of a huge vector in range."""
        return self.projx(ops.evaluated(x * ops.shrink(ops.peak(ops.detached(x)), _HUGE)))

    def geodesic(self, x: Value, y: Value, t: Value) -> Value:
        return self.expmap(x, t * self.logmap(x, y))

    def geodesic_unit(self, x: Value, u: Value, t: Value) -> Value:
        return self.expmap(x, (t * ops.ratio(1.0, self.norm(x, u))) * u)

    def sproj(self, x: Value) -> Value:
        space, time = ops.split(x, (x.shape[-1] - 1, 1))
        return (1 / (1 + ops.sqrt(self.c) * time)) * space

    def inv_sproj(self, x: Value) -> Value:
        factor = 2 / self.margin(x)
        return ops.join([factor * x, (factor - 1) / ops.sqrt(self.c)])

    def lambda_x(self, x: Value) -> Value:
        return 2 / self.margin(x)

    def expmap0(self, u: Value) -> Value:
        tanhc = ops.tanhc_sech2(self.c * ops.dot(u, u))[0]
        return (tanhc * ops.shrink_root(tanhc * (tanhc * (self.c * ops.dot(u, u))), self.limit)) * u

    def _log_factor(self, x: Value) -> Value:
        """atanh(r)/r, as a smooth function of r² = c|x|²."""
        square = self.c * ops.dot(x, x)
        small = square < ops.SERIES_BELOW
        reach = ops.sqrt(ops.where(small, 1.0, square))
        return ops.where(
            small, 1 + square * (1 / 3 + 0.2 * square), 0.5 * self._twice_atanh(x, reach) * (1 / reach)
        )

    def _twice_atanh(self, x: Value, reach: Value) -> Value:
        """Of `reach` = √c·|x|."""
        return ops.log1p(2 * reach * (1 + reach) * (1 / self.margin(x)))

    def logmap0(self, x: Value) -> Value:
        return self._log_factor(x) * x

    def radius2(self) -> Value:
        return 1 / self.c

    def from_flat(self, v: Value) -> Value:
        """The point at distance |v| from the origin, in the direction of `v`."""
        return self.expmap0(0.5 * v)

    def to_flat(self, x: Value) -> Value:
        return 2 * self.logmap0(x)

    def dist0(self, x: Value) -> Value:
        return self._twice_atanh(x, ops.root(self.c * ops.dot(x, x))) * (1 / ops.sqrt(self.c))

    def transp0(self, y: Value, u: Value) -> Value:
        return self.margin(y) * u

    def transp0back(self, y: Value, u: Value) -> Value:
        return (1 / self.margin(y)) * u

    def _mobius_sum(self, x: Value, y: Value, total: Value) -> Value:
        """x ⊕ ±y, where `total` is x ± y."""
        a, b, total2 = self.margin(x), self.margin(y), self.c * ops.dot(total, total)
        inverse = 1 / (a * b + total2)
        p, q = a * inverse, total2 * inverse
        # Neither term is longer than the ball is wide, so the square can be expanded, which saves a sweep.
        twice_overlap = total2 + self.c * (ops.dot(x, x) - ops.dot(y, y))
        reach2 = p * p * total2 + q * (p * twice_overlap + q * (self.c * ops.dot(x, x)))
        clip = ops.shrink_root(reach2, self.limit)
        return (clip * p) * total + (clip * q) * x

    def mobius_add(self, x: Value, y: Value) -> Value:
        return self._mobius_sum(x, y, x + y)

    def mobius_sub(self, x: Value, y: Value) -> Value:
        return self._mobius_sum(x, y, x - y)

    def mobius_coadd(self, x: Value, y: Value) -> Value:
        a, b = self.margin(x), self.margin(y)
        inverse = 1 / (a + b - a * b)
        return self.projx((b * inverse) * x + (a * inverse) * y)

    def mobius_cosub(self, x: Value, y: Value) -> Value:
        return self.mobius_coadd(x, -y)

    def gyration(self, x: Value, y: Value, z: Value) -> Value:
        return self.transp(-y, x, z) * (self.margin(y) / self.margin(x))

    def mobius_mul(self, x: Value, factor: Value) -> Value:
        """`factor` is one number, or one for each coordinate."""
        return self.mobius_image(x, factor * x)

    def mobius_image(self, x: Value, image: Value) -> Value:
        """The Möbius version of a linear map, at `x`, given the flat `image` of `x`."""
        return self.expmap0(self._log_factor(x) * image)

    def dist2plane(self, x: Value, p: Value, normal: Value, signed: Value, scaled: Value) -> Value:
        e, length = x - p, ops.root(ops.dot(normal, normal))
        height = ops.dot(e, normal) - self.c * ops.dot(e, e) * ops.dot(p, normal) / self.margin(p)
        sinh = 2 * ops.sqrt(self.c) * ops.ratio(height, length) / self.margin(x)
        return _oriented(ops.asinh(sinh), signed) * self._plane_unit(length, scaled)

    def _plane_unit(self, length: Value, scaled: Value) -> Value:
        return (scaled * length + (1 - scaled)) / ops.sqrt(self.c)

    def point_terms(self, x: Value) -> tuple[Value, Value, Value]:
        """What `plane_distance_of_product` needs of a point."""
        return x, ops.dot(x, x), 2 * ops.sqrt(self.c) / self.margin(x)

    def plane_terms(self, p: Value, normal: Value, scaled: Value) -> tuple[Value, Value, Value, Value]:
        """w, offset and bend, where the height in `dist2plane` is w·x − offset − bend·|x|²; and a unit."""
        length = ops.root(ops.dot(normal, normal))
        inverse = ops.ratio(1.0, length)
        along = ops.dot(p, normal) * inverse
        bend = self.c * along / self.margin(p)
        w = inverse * normal + (2 * bend) * p
        return w, along + bend * ops.dot(p, p), bend, self._plane_unit(length, scaled)

    def plane_distance_of_product(
        self,
        product: Value,
        norm2: Value,
        stretch: Value,
        offset: Value,
        bend: Value,
        unit: Value,
        signed: Value,
        tolerance: Value,
    ) -> Value:
        """`dist2plane` from w·x; NaN where the height cancels so far that the result would show it."""
        sinh = (product - offset - bend * norm2) * stretch
        doubtful = 1 + abs(sinh) < (2 * tolerance / self.c) * abs(bend) * stretch
        return ops.where(doubtful, math.nan, _oriented(ops.asinh(sinh), signed) * unit)

    def midpoint_terms(self, x: Value) -> Value:
        """The point on the hyperboloid, with its time last, and a 1 that counts the weights."""
        factor = 2 / self.margin(x)
        return ops.join([factor * x, factor - 1, 0 * factor + 1])

    def midpoint(self, sums: Value) -> Value:
        """Ungar's gyromidpoint, from weighted sums of `midpoint_terms`."""
        space, time, _ = ops.split(sums, (sums.shape[-1] - 2, 1, 1))
        doubled = ops.ratio(1.0, time) * space
        return self.projx((1 / (1 + ops.sqrt(margin(ops.dot(doubled, doubled), self.c)))) * doubled)

    def from_hyperboloid(self, space: Value) -> Value:
        """The point whose `midpoint_terms` begin with `space`."""
        return self.projx((1 / (1 + ops.sqrt(1 + self.c * ops.dot(space, space)))) * space)


def _oriented(distance: Value, signed: Value) -> Value:
    return ops.where(signed != 0, distance, abs(distance))


class NarrowBallGeometry(BallGeometry):
    """Where there is no float64, the rounding of a longer step could take it out of the ball."""

    longest_step = 5.0


@dataclass(frozen=True)
class _ShrunkBallGeometry(BallGeometry):
    def projx(self, x: Value) -> Value:
        """Points left outside land at the step limit, from where they can move again."""
        reach2 = self.c * ops.dot(x, x)
        return x * ops.where(reach2 > self.limit * self.limit, ops.shrink_root(reach2, self.step_limit), 1.0)
