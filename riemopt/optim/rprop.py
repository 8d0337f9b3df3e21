"""Resilient backpropagation."""

from dataclasses import dataclass
from typing import Any, ClassVar

from riemopt._compiler import ops
from riemopt._compiler.ops import Value
from riemopt._params.groups import Group
from riemopt._support.checks import check_number
from riemopt.manifolds._formulas.geometry import Geometry

from ._base import RiemannianOptimizer, Tensor, check_pair, shared_settings
from ._rule import Rule, Slot, State, number

__all__ = ["RiemannianRprop"]

_MODERATE = 1e10


@dataclass(frozen=True)
class _RpropRule(Rule):
    shrink: Value
    grow: Value
    smallest: Value
    largest: Value
    moderate: bool

    projects = True

    def slots(self, flat: bool) -> dict[str, Slot]:
        slots = {"prev": Slot.TANGENT, "step_size": Slot.COORDINATE}
        # PyTorch marks a flipped coordinate with a zero in "prev", which transport would not keep.
        return slots if flat else {**slots, "flipped": Slot.FLAG}

    def initial(self, slot: str) -> Value:
        return self.lr if slot == "step_size" else 0

    def has_moderate_steps(self) -> bool:
        return self.moderate

    def displacement(self, geometry: Geometry, x: Value, gradient: Value, state: State) -> Value:
        sign, size = ops.sign(gradient), state["step_size"]
        trend = sign * state["prev"]
        if not geometry.flat:
            trend = ops.where(state["flipped"], 0.0, trend)
        flipped = trend < 0
        size = ops.where(trend > 0, self.grow * size, ops.where(flipped, self.shrink * size, size))
        size = state["step_size"] = ops.at_most(ops.at_least(size, self.smallest), self.largest)
        signed = ops.where(flipped, 0.0, size * sign)
        if geometry.flat:
            state["prev"] = ops.where(flipped, 0.0, gradient)
            return -signed
        state["prev"], state["flipped"] = gradient, flipped
        return _downhill(geometry, x, signed, gradient)


def _downhill(geometry: Geometry, x: Value, signed: Value, gradient: Value) -> Value:
    """A step against the tangent part of `signed`, as long under the metric as that is in coordinates."""
    direction = geometry.proju(x, signed)
    length2 = ops.dot(direction, direction, geometry.ndim)
    if not geometry.conformal:
        # An oblique projection can lengthen a vector, and must not lengthen the step.
        length2 = ops.at_most(length2, ops.dot(signed, signed, geometry.ndim))
        # Signs of coordinates say nothing of the slope under a metric that changes angles.
        direction = ops.where(geometry.inner(x, gradient, direction) > 0, direction, gradient)
    return -ops.root(ops.ratio(length2, geometry.square(x, direction))) * direction


class RiemannianRprop(RiemannianOptimizer):
    """`torch.optim.Rprop` on manifolds, for full-batch gradients.

    Each coordinate has a step size, which grows while the sign of its Riemannian gradient agrees with
    the last one's, transported here. The step is projected onto the tangent space and measured under
    the metric. It takes the arguments of its namesake, and the extra ones of `RiemannianSGD`.

    Examples:
        >>> import riemopt, torch
        >>> x = torch.ones(2, requires_grad=True)
        >>> optimizer = riemopt.RiemannianRprop([x], lr=0.1)
        >>> x.sum().backward()
        >>> optimizer.step(rows=[0])
        >>> x.detach()
        tensor([0.9000, 1.0000])
    """

    _kind = "Rprop"
    _hallmarks: ClassVar[set[str]] = {"etas", "step_sizes"}

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        stabilize: int | None = None,
        lazy: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, self._options(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        shrink, grow = check_pair(group, "etas")
        check_number("etas[0]", shrink, lambda eta: 0 < eta < 1, "above 0 and below 1")
        check_number("etas[1]", grow, lambda eta: eta > 1, "above 1")
        smallest, largest = check_pair(group, "step_sizes")
        check_number("step_sizes[0]", smallest, lambda size: size >= 0, "0 or more")
        check_number("step_sizes[1]", largest, lambda size: size >= smallest, "at least step_sizes[0]")

    def _rule(self, group: Group) -> Rule:
        smallest, largest = map(number, group["step_sizes"])
        are_floats = isinstance(smallest, float) and isinstance(largest, float)
        return _RpropRule(
            **shared_settings(group),
            shrink=number(group["etas"][0]),
            grow=number(group["etas"][1]),
            smallest=smallest,
            largest=largest,
            moderate=are_floats and 1 / _MODERATE < smallest <= largest < _MODERATE,
        )
