"""The one path that every step takes: gradient, rule, retraction and transport.

It is written in `ops`, so the same code runs on tensors and is traced into kernels.
"""

import enum
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from riemopt._compiler import ops
from riemopt._compiler.ops import Value
from riemopt.manifolds._foreign.protocol import geometry_of
from riemopt.manifolds._formulas.geometry import Geometry
from riemopt.manifolds.base import is_ours

State = dict[str, Value]


class Slot(enum.Enum):
    """The kinds of state that a rule can keep."""

    TANGENT = "a tangent vector, which travels with its point"
    SQUARE = "a second moment: one number per point, or per coordinate in flat space"
    COORDINATE = "one number per coordinate, which stays put"
    FLAG = "one boolean per coordinate"


class Move(NamedTuple):
    """A new point, and the tangent vector that led there if the rule has one."""

    point: Value
    displacement: Value | None = None


@dataclass(frozen=True)
class Rule:
    """An optimiser's arithmetic, with one group's settings.

    Numbers are floats or tensors, and a kernel takes them at run time. An option that is switched
    off is None or False, and leaves no trace in the kernel.
    """

    lr: Value
    weight_decay: Value | None
    decoupled: bool
    maximize: bool
    max_grad_norm: Value | None

    # Whether the rule squares gradients, so that a finite one could overflow its state.
    squares: ClassVar[bool] = False
    # Whether the rule asks the geometry for more than lengths.
    projects: ClassVar[bool] = False
    # Whether its state has a count of steps.
    counts: ClassVar[bool] = True

    def geometry(self, manifold: Any, x: torch.Tensor) -> Geometry | None:
        """The formulas by which the rule moves points like `x`; None if it leaves them to another rule."""
        return (manifold._step_geometry(x) if is_ours(manifold) else None) or geometry_of(manifold, x)

    def structure(self) -> tuple[Any, ...]:
        """What is left of the rule without its numbers."""
        return tuple(
            value if value is None or isinstance(value, bool) else float for value in vars(self).values()
        )

    def slots(self, flat: bool) -> dict[str, Slot]:
        """The state that the rule keeps beside `"step"`, under `torch.optim`'s names."""
        raise NotImplementedError

    def initial(self, slot: str) -> Value:
        return 0

    def has_moderate_steps(self) -> bool:
        """Whether its structure alone shows that the squares of its vectors are within float32's range."""
        return False

    def displacement(self, geometry: Geometry, x: Value, gradient: Value, state: State) -> Value:
        """The tangent vector to move along. Replaces entries of `state`, whose `"step"` counts this one."""
        raise NotImplementedError

    def move(self, geometry: Geometry, x: Value, gradient: Value, state: State, outward: Value) -> Move:
        """Carries `state` to the new point, and applies decoupled decay unless `outward` is None."""
        displacement = self.displacement(geometry, x, gradient, state)
        if outward is not None:
            displacement = displacement - (self.lr * self.weight_decay) * outward
        tangents = tangent_slots(self, geometry)
        y, carried = geometry.move(x, displacement, [state[name] for name in tangents])
        state.update(zip(tangents, carried, strict=True))
        return Move(y, displacement)


def number(value: Any) -> Value:
    """A setting as a rule holds it."""
    return value.reshape(()) if isinstance(value, torch.Tensor) else float(value)


def unless_zero(value: Any) -> Value | None:
    if isinstance(value, torch.Tensor):
        return number(value)
    return float(value) if value else None


class Limit(NamedTuple):
    """The size at which a gradient saturates, so that no state can overflow."""

    size: Value
    # Whether the arithmetic is so much wider than the gradient that its square cannot overflow.
    headroom: bool
    # Whether it is so narrow that the square of a step can, which would spoil the point.
    checks_step: bool = False


def gradient_limit(
    rule: Rule, geometry: Geometry, dtype: torch.dtype, point_size: int, has_float64: bool = True
) -> Limit:
    largest = torch.finfo(dtype).max
    if geometry.flat:
        return Limit(largest**0.5 / 2 if rule.squares else largest * 1e-4, False)
    if geometry.bounds_gradients:
        return Limit(largest, False)
    headroom = geometry.wide and dtype == torch.float32 and has_float64
    return Limit(min((largest / point_size) ** 0.5 / 16, 1e100), headroom, geometry.wide and not has_float64)


def _saturate(gradient: Value, limit: Limit, ndim: int) -> Value:
    if limit.headroom:
        return ops.shrink_root(ops.dot(gradient, gradient, ndim), limit.size) * gradient
    return ops.evaluated(ops.shrink(ops.peak(gradient, ndim), limit.size) * gradient)


def advance(
    geometry: Geometry, rule: Rule, x: Value, gradient: Value, state: State, limit: Limit, unit_ndim: int
) -> tuple[Value, State, Value]:
    """The new point and state, and whether they may be written, for each unit of `unit_ndim` axes."""
    geometry = geometry.at(x)
    if rule.maximize:
        gradient = -gradient
    if geometry.flat:
        gradient = geometry.egrad2rgrad(x, gradient)
        size = ops.peak(gradient, unit_ndim)
    else:
        euclidean = _saturate(gradient, limit, unit_ndim)
        gradient = geometry.egrad2rgrad(x, euclidean)
        # Measuring under the metric also catches a point that has left the ball.
        size = geometry.square(x, euclidean if geometry.conformal else gradient)
    if rule.max_grad_norm is not None:
        gradient = _clip(geometry, x, gradient, rule.max_grad_norm)
    outward = None if rule.weight_decay is None else geometry.outward(x)
    if outward is not None and not rule.decoupled:
        gradient = gradient + rule.weight_decay * outward
    if geometry.flat:
        gradient = ops.at_most(ops.at_least(gradient, -limit.size), limit.size)

    state = {**state, "step": state["step"] + 1} if rule.counts else dict(state)
    y, displacement = rule.move(geometry, x, gradient, state, outward if rule.decoupled else None)
    if limit.checks_step and displacement is not None:
        size = size + geometry.square(x, displacement)
    return y, state, size < float("inf")


def _clip(geometry: Geometry, x: Value, gradient: Value, longest: Value) -> Value:
    if geometry.ndim == 0:
        return ops.at_most(ops.at_least(gradient, -longest), longest)
    if geometry.flat:
        # Nothing has bounded a flat gradient yet, and no coordinate may exceed the norm anyway.
        gradient = _saturate(gradient, Limit(longest, False), geometry.ndim)
    return ops.shrink(ops.root(geometry.inner(x, gradient, gradient)), longest) * gradient


def tangent_slots(rule: Rule, geometry: Geometry) -> list[str]:
    return [name for name, slot in rule.slots(geometry.flat).items() if slot is Slot.TANGENT]


def settle(geometry: Geometry, x: Value, tangents: State) -> tuple[Value, State, Value]:
    """Undo rounding drift in a point and its tangent state; with the same results as `advance`."""
    y = geometry.projx(x)
    valid = ops.peak(y, geometry.ndim) < float("inf")
    return y, {name: geometry.proju(y, vector) for name, vector in tangents.items()}, valid
