"""The Lorentz, or hyperboloid, model of hyperbolic space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import _ops as ops
from ._ball_geometry import BallGeometry, distance, step_limit
from ._curved import CurvedManifold
from ._geometry import saturation, wide_dtype
from ._ops import Value
from ._vector import VectorGeometry, pairwise_gaps
from .base import Size, Tensor, Verdict, close

__all__ = ["Lorentz"]

# In units of √k.
_LONGEST_STEP = 10.0


def _space(x: Value) -> Value:
    return ops.where(ops.first(x), 0.0, x)


def _time(x: Value) -> Value:
    return ops.dot(x, ops.first(x))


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
        return _space(u) - (ops.dot(self.s, u) * self.inverse / self.time) * self.s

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
    """The ball's formulas for two points whose margins are known."""

    a: Value
    b: Value

    def _pair(self, x: Value, y: Value) -> tuple[Value, Value, Value, Value]:
        return self.a, self.b, y - x, ops.dot(y - x, y - x)


@dataclass(frozen=True)
class LorentzGeometry(VectorGeometry):
    k: Value
    # The |s|/√k at which an optimiser stops, and the longest gradient that it sees.
    step_limit: Value
    steepest: Value

    def place(self, x: Value) -> _Place:
        return _Place(_space(x), self.k)

    def inner(self, x: Value, u: Value, v: Value) -> Value:
        here = self.place(x)
        return ops.dot(here.to_frame(u), here.to_frame(v))

    def projx(self, x: Value) -> Value:
        return self.place(x).point()

    def proju(self, x: Value, u: Value) -> Value:
        """Resets the time coordinate. Unlike the orthogonal projection, this never enlarges a vector much."""
        return self.place(x).tangent(_space(u))

    def _raised(self, here: _Place, gradient: Value) -> Value:
        """The Riemannian gradient in the frame."""
        along = ops.dot(here.s, gradient) * here.inverse + _time(gradient)
        return _space(gradient) + (along / here.radius) * here.s

    def gradient(self, x: Value, gradient: Value) -> Value:
        here = self.place(x)
        return here.from_frame(self._raised(here, gradient))

    def egrad2rgrad(self, x: Value, gradient: Value) -> Value:
        here = self.place(x)
        w = self._raised(here, gradient)
        return here.from_frame(ops.shrink(ops.peak(w), self.steepest) * w)

    def tangent_noise(self, x: Value, noise: Value) -> Value:
        return self.place(x).from_frame(_space(noise))

    def outward(self, x: Value) -> Value:
        here = self.place(x)
        return here.from_frame(ops.asinhc(here.reach2 / self.k) * here.s)

    def flow(self, x: Value, v: Value, t: Value) -> tuple[Value, Value]:
        here, rate2 = self.place(x), self.square(x, v) / self.k
        sinhc, cosh = ops.sinhc_cosh(t * t * rate2)
        there = _Place(cosh * here.s + (t * sinhc) * _space(v), self.k)
        return there.point(), there.tangent(cosh * _space(v) + (t * sinhc * rate2) * here.s)

    def expmap(self, x: Value, u: Value) -> Value:
        return self.flow(x, u, 1.0)[0]

    def retr(self, x: Value, u: Value) -> Value:
        return self.move(x, u, [])[0]

    def move(self, x: Value, u: Value, vectors: Sequence[Value]) -> tuple[Value, list[Value]]:
        here, length2 = self.place(x), self.square(x, u) / self.k
        cut = ops.shrink_root(length2, _LONGEST_STEP)
        sinhc, cosh = ops.sinhc_cosh(length2 * cut * cut)
        space = cosh * here.s + (cut * sinhc) * _space(u)
        # A point that was put beyond the limit is not dragged back to it.
        limit = ops.sqrt(ops.at_least(here.reach2, self.k * self.step_limit * self.step_limit))
        there = _Place(ops.shrink_root(ops.dot(space, space), limit) * space, self.k)
        return there.point(), [self._carry(here, there, v) for v in vectors]

    def _in_ball(self, method: str, here: _Place, there: _Place, *rest: Value) -> Value:
        ball = _Pair(1 / self.k, 1.0, 1.0, here.margin(), there.margin())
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

    def dist_gradients(self, x: Value, y: Value) -> tuple[Value, Value]:
        ends = self.place(x), self.place(y)
        slopes = zip(ends, self._in_ball("dist_gradients", *ends), strict=True)
        dx, dy = (end.to_frame((0.5 * end.margin()) * slope) for end, slope in slopes)
        return dx, dy

    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        here, there = self.place(x), self.place(y)
        gaps = pairwise_gaps(here.in_ball(), there.in_ball())
        return distance(gaps, here.margin(), there.margin().mT, 1 / self.k)


class Lorentz(CurvedManifold):
    """Vectors with −x₀² + x₁² + … = −k and x₀ > 0, under the Minkowski product. The curvature is −1/k.

    The time coordinate x₀ comes first. Every formula works it out from the others, and `projx` resets it.
    Errors are about the spacing of the coordinates, eps·x₀, so `retr` keeps to the same limits as the
    Poincaré ball's: steps of up to 10·√k, and no further than 12.2·√k from the origin (32.3 in float64).

    Args:
        k: A positive number, the square of the radius of curvature.
        learnable: Make it `k · exp(log_scale)`, where `log_scale` is a parameter of this module.

    Examples:
        >>> lorentz = Lorentz()
        >>> lorentz.from_ball(torch.tensor([0.5, 0.0]))
        tensor([1.6667, 1.3333, 0.0000])
    """

    name = "Lorentz"
    _symbol, _curvature_formula = "k", "−1/k"

    def __init__(self, k: float | Tensor = 1.0, learnable: bool = False) -> None:
        super().__init__(k, learnable)

    @property
    def k(self) -> Tensor:
        """The square of the radius of curvature."""
        return self._constant()

    def _geometry(self, x: Tensor) -> LorentzGeometry:
        dtype = torch.promote_types(x.dtype, torch.float32)
        # `steepest` bounds one coordinate, so it leaves room for a sum over a million of them.
        limits = 1 / (1 - step_limit(dtype)), saturation(dtype) / 1e3
        return LorentzGeometry(self._constant_for(x), *limits)

    def proju(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """The part of `u` that is tangent at `x`, under the Minkowski product."""

        def project(g: LorentzGeometry, wide_x: Tensor, wide_u: Tensor) -> Tensor:
            here, eps = g.place(wide_x), max(torch.finfo(part.dtype).eps for part in (x, u))
            normal = ops.dot(here.s, wide_u) - here.time * _time(wide_u)
            # Far out, removing a normal part that is only rounding would swamp the vector itself.
            rounding = 8 * eps * here.time * torch.linalg.vector_norm(wide_u.detach(), dim=-1, keepdim=True)
            normal = normal - normal.clamp(-rounding, rounding).detach()
            return here.tangent(_space(wide_u) + (normal / g.k) * here.s)

        return self._evaluate(project, x, u, dim=dim)

    def egrad2rgrad(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """The Riemannian gradient, from the gradient `u` that autograd gives."""
        return self._evaluate(lambda g, x, u: g.gradient(x, u), x, u, dim=dim)

    def _origin_like(self, x: Tensor, dim: int) -> Tensor:
        return self.projx(torch.zeros_like(x), dim=dim)

    def expmap0(self, u: Tensor, *, dim: int = -1) -> Tensor:
        """`expmap` at the origin, where a tangent vector's first coordinate is zero."""
        return self.expmap(self._origin_like(u, dim), u, dim=dim)

    def logmap0(self, y: Tensor, *, dim: int = -1) -> Tensor:
        """`logmap` at the origin."""
        return self.logmap(self._origin_like(y, dim), y, dim=dim)

    def logmap0back(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """`logmap` from `x` to the origin."""
        return self._evaluate(lambda g, x: -g.outward(x), x, dim=dim)

    def dist0(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        """The distance from the origin."""
        return self.dist(self._origin_like(x, dim), x, dim=dim, keepdim=keepdim)

    def transp0(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """Parallel transport from the origin to `y`."""
        return self._evaluate(lambda g, y, u: g.place(y).from_frame(_space(u)), y, u, dim=dim)

    def transp0back(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """Parallel transport from `x` to the origin."""
        return self._evaluate(lambda g, x, u: g.place(x).to_frame(u), x, u, dim=dim)

    def to_ball(self, x: Tensor) -> Tensor:
        """The same points in `PoincareBall(c=1 / k)`, with one coordinate fewer."""

        def project(g: LorentzGeometry, wide: Tensor) -> Tensor:
            ball = BallGeometry.of(1 / g.k, torch.promote_types(x.dtype, torch.float32))
            return ball.projx(g.place(wide).in_ball()[..., 1:])

        return self._evaluate(project, x)

    def from_ball(self, p: Tensor) -> Tensor:
        """The inverse of `to_ball`. A point outside the ball gives NaN."""

        def lift(g: LorentzGeometry, p: Tensor) -> Tensor:
            return g.projx(2 / BallGeometry.of(1 / g.k, p.dtype).margin(p) * p)

        return self._evaluate(lift, torch.nn.functional.pad(p, (1, 0)))

    def origin(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """(√k, 0, …, 0)."""
        return self._attach(self.projx(torch.zeros(self._shape(size), dtype=dtype, device=device)))

    def random(
        self,
        *size: Size,
        mean: float | Tensor = 0.0,
        std: float | Tensor = 1.0,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`expmap0` of Gaussian vectors that lie about `std` from `mean`, whatever the dimension."""
        noise = torch.randn(self._shape(size), dtype=dtype, device=device, generator=generator)
        return self._attach(self.expmap0(mean + noise * (std / math.sqrt(noise.shape[-1] - 1))))

    random_normal = random

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if tuple(shape[-1:]) == (1,):
            return False, f"{name} has one coordinate, but Lorentz needs time and at least one of space"
        return super()._check_shape(shape, name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        time = self._geometry(x).place(x.to(wide_dtype(x))).time
        return close(x[..., :1], time, atol, rtol, "x₀ differs from √(k + x₁² + …)")

    def _read_foreign(self, state_dict: dict[str, Any], prefix: str) -> bool:
        return prefix + "k" in state_dict and prefix + "log_scale" not in state_dict
