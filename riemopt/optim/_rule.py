"""The one path that every step takes: gradient, rule, retraction and transport.

It is written in `manifolds._ops`, so the same code runs on tensors and is traced into kernels.
"""

import enum
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from manifolds import _ops as ops
from manifolds._geometry import Geometry
from manifolds._ops import Value

State = dict[str, Value]


class Slot(enum.Enum):
    """The kinds of state that a rule can keep."""

    TANGENT = "a tangent vector, which travels with its point"
    SQUARE = "a second moment: one number per point, or per coordinate in flat space"
    COORDINATE = "one number per coordinate, which stays put"
    FLAG = "one boolean per coordinate"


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

    def displacement(self, geometry: Geometry, x: Value, gradient: Value, state: State) -> Value:
        """The tangent vector to move along. Replaces entries of `state`, whose `"step"` counts this one."""
        raise NotImplementedError


def number(value: Any) -> Value:
    """A setting as a rule holds it."""
    return value.reshape(()) if isinstance(value, torch.Tensor) else float(value)


def unless_zero(value: Any) -> Value | None:
    if isinstance(value, torch.Tensor):
        return number(value)
    return float(value) if value else None


def gradient_limit(rule: Rule, geometry: Geometry, dtype: torch.dtype, point_size: int) -> float:
    """The size at which a gradient's coordinates saturate, so that no state can overflow."""
    largest = torch.finfo(dtype).max
    if geometry.flat:
        return largest**0.5 / 2 if rule.squares else largest * 1e-4
    return (largest / point_size) ** 0.5 / 16


def advance(
    geometry: Geometry, rule: Rule, x: Value, gradient: Value, state: State, limit: Value, unit_ndim: int
) -> tuple[Value, State, Value]:
    """The new point and state, and whether they may be written, for each unit of `unit_ndim` axes."""
    size = ops.peak(gradient, unit_ndim)
    valid = size < float("inf")
    if rule.maximize:
        gradient = -gradient
    if not geometry.flat:
        gradient = geometry.egrad2rgrad(x, ops.shrink(size, limit) * gradient)
        # This also catches a point that is not finite, or has left the ball.
        valid = valid & (geometry.square(x, gradient) < float("inf"))
    if rule.max_grad_norm is not None:
        gradient = _clip(geometry, x, gradient, rule.max_grad_norm)
    outward = None if rule.weight_decay is None else geometry.outward(x)
    if outward is not None and not rule.decoupled:
        gradient = gradient + rule.weight_decay * outward
    if geometry.flat:
        gradient = ops.at_most(ops.at_least(gradient, -limit), limit)

    state = {**state, "step": state["step"] + 1}
    displacement = rule.displacement(geometry, x, gradient, state)
    if outward is not None and rule.decoupled:
        displacement = displacement - (rule.lr * rule.weight_decay) * outward
    tangents = tangent_slots(rule, geometry)
    y, carried = geometry.move(x, displacement, [state[name] for name in tangents])
    state.update(zip(tangents, carried, strict=True))
    return y, state, valid


def _clip(geometry: Geometry, x: Value, gradient: Value, longest: Value) -> Value:
    if geometry.ndim == 0:
        return ops.at_most(ops.at_least(gradient, -longest), longest)
    if geometry.flat:
        # Nothing has bounded a flat gradient yet, and no coordinate may exceed the norm anyway.
        gradient = ops.shrink(ops.peak(gradient, geometry.ndim), longest) * gradient
    return ops.shrink(ops.root(geometry.inner(x, gradient, gradient)), longest) * gradient


def tangent_slots(rule: Rule, geometry: Geometry) -> list[str]:
    return [name for name, slot in rule.slots(geometry.flat).items() if slot is Slot.TANGENT]


def settle(geometry: Geometry, x: Value, tangents: State) -> tuple[Value, State, Value]:
    """Undo rounding drift in a point and its tangent state; with the same results as `advance`."""
    y = geometry.projx(x)
    valid = ops.peak(y, geometry.ndim) < float("inf")
    return y, {name: geometry.proju(y, vector) for name, vector in tangents.items()}, valid
