"""The step that the optimisers share."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from riemopt._compiler import read_constants
from riemopt._params import shaping
from riemopt._params.groups import Group
from riemopt._params.rows import Rows
from riemopt._support.checks import check_number
from riemopt._support.hot_path import with_hooks
from riemopt._support.modes import is_eager_cpu
from riemopt._support.tensors import write_mark
from riemopt.manifolds.fixed_rank import FixedRank

from . import _skips, _together
from ._bundled import Bundles
from ._curvature import CurvatureOptimizer
from ._factors import as_matrices
from ._pairs import stacked_factors, step_pair
from ._rule import Rule, number, unless_zero
from ._saved import read_state
from ._selection import ALL_ROWS, Selection, check_fit
from ._stepper import Stepper

Tensor = torch.Tensor

_SWITCHES = (
    "maximize",
    "lazy",
    "fused",
    "differentiable",
    "nesterov",
    "amsgrad",
    "centered",
    "decoupled_weight_decay",
)


def check_non_negative(group: Group, *names: str) -> None:
    for name in names:
        check_number(name, group[name], lambda value: value >= 0, "0 or more")


def check_pair(group: Group, name: str) -> tuple[Any, Any]:
    if not isinstance(group[name], tuple | list) or len(group[name]) != 2:
        raise TypeError(f"{name} must be a pair of numbers, got {group[name]!r}")
    return group[name][0], group[name][1]


def shared_settings(group: Group) -> dict[str, Any]:
    """The fields of `Rule` itself."""
    return {
        "lr": number(group["lr"]),
        "weight_decay": unless_zero(group.get("weight_decay", 0)),
        "decoupled": bool(group.get("decoupled_weight_decay", False)),
        "maximize": bool(group.get("maximize")),
        "max_grad_norm": unless_zero(group.get("max_grad_norm")),
    }


class _Plan(NamedTuple):
    """A group's checked rules, the numbers in each, and the options that they were made from."""

    options: Group | None
    rules: list[Rule]
    key: tuple[Any, ...]
    constants: list[list[float] | None]


def _is_mutable(option: Any) -> bool:
    if isinstance(option, tuple):
        return any(map(_is_mutable, option))
    return isinstance(option, Tensor | list | np.ndarray)


class RiemannianOptimizer(CurvatureOptimizer):
    """A subclass names its options, checks them, and turns a group of them into a `Rule`."""

    # The rule's name in saved state, and the options by which other libraries' state is known to be its.
    _kind: ClassVar[str]
    _hallmarks: ClassVar[set[str]]

    def __init__(self, params: Any, defaults: Group) -> None:
        self._plans: dict[int, _Plan] = {}
        self._steppers: dict[Tensor, Stepper] = {}
        self._ledger, self._bundles = _skips.Ledger(), Bundles()
        super().__init__(params, defaults)

    @staticmethod
    def _options(arguments: dict[str, Any]) -> Group:
        """A group's defaults, from the `locals()` of a constructor that has done nothing else."""
        return {
            name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")
        }

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_plans", "_steppers", "_ledger", "_bundles"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Loading a state dict comes here too, and must not lose a fault that is on its way.
        ledger = getattr(self, "_ledger", None) or _skips.Ledger()
        super().__setstate__(state)
        self._plans, self._steppers, self._ledger, self._bundles = {}, {}, ledger, Bundles()

    _as_matrices = staticmethod(as_matrices)

    def _manifold(self, group: Group, p: Tensor) -> Any:
        """A factor on `FixedRank` has the state of a whole pair's point, in its own shape."""
        manifold = super()._manifold(group, p)
        return stacked_factors(p.dim()) if type(manifold) is FixedRank else manifold

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _rules(self, group: Group) -> list[Rule]:
        """Each parameter is stepped by the first of these that takes it."""
        return [self._rule(group)]

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_non_negative(group, "lr")
        if group.get("max_grad_norm") is not None:
            check_number("max_grad_norm", group["max_grad_norm"], lambda norm: norm > 0, "above 0, or None")
        for name in _SWITCHES:
            if group.get(name) not in (None, True, False):
                raise TypeError(f"{name} must be True or False, got {group[name]!r}")
        if group.get("fused") and group["differentiable"]:
            raise ValueError("a fused kernel is not differentiable; drop fused=True or differentiable=True")

    def _plan(self, group: Group) -> _Plan:
        options = {**group, "params": None}
        plan = self._plans.get(id(group))
        if plan is None or plan.options != options:
            self._check_group(group)
            rules = self._rules(group)
            # An option that can change in place must be read again at every step.
            live = any(_is_mutable(value) for name, value in group.items() if not name.startswith("param"))
            key = (*[rule.structure() for rule in rules], group.get("fused"))
            constants = [None if live else read_constants(rule) for rule in rules]
            plan = self._plans[id(group)] = _Plan(None if live else options, rules, key, constants)
        return plan

    def _stepper(self, group: Group, p: Tensor, plan: _Plan) -> Stepper:
        manifold = self._manifold(group, p)
        stepper = self._steppers.get(p)
        situation = (plan.key, manifold, p.shape, p.dtype, p.device)
        if stepper is None or stepper.situation != situation:
            self._trusted.pop(p, None)
            self._follow_curvatures(group, [p])
            stepper = Stepper(p, manifold, plan.rules, name=self._name(group, p), fused=group.get("fused"))
            stepper.situation, stepper.skipped = situation, self._ledger.tally(stepper.name, p.device)
            self._has_positives |= stepper.is_positive
            self._steppers[p] = stepper
            if len(self._steppers) > sum(len(group["params"]) for group in self.param_groups):
                self._forget_removed()
        return stepper

    def _current_stepper(self, group: Group, p: Tensor) -> Stepper:
        is_tracing = torch.compiler.is_dynamo_compiling()
        return self._steppers[p] if is_tracing else self._stepper(group, p, self._plan(group))

    def _forget_removed(self) -> None:
        """Free the parameters that were swapped out of the groups, and their state."""
        present = {p for group in self.param_groups for p in group["params"]}
        self._steppers = {p: stepper for p, stepper in self._steppers.items() if p in present}
        self._trusted = {p: mark for p, mark in self._trusted.items() if p in present}
        self._bundles = Bundles()

    def _init_group(self, group: Group) -> None:
        """Check everything and make the state, writing to no parameter.

        `torch.compile` runs a method of this name on the real tensors instead of tracing it.
        """
        plan = self._plan(group)
        for p in group["params"]:
            if (gradient := p.grad) is None:
                # A compiled step may have to confine it.
                if self._curvatures.manifolds and p not in self._steppers and p.is_floating_point():
                    self._stepper(group, p, plan)
            else:
                stepper, state = self._stepper(group, p, plan), self.state[p]
                if gradient.shape != stepper.layout.shape:
                    check_fit(gradient, p, stepper.name)
                if stepper.is_curved and stepper.mark != write_mark(p):
                    # Mending on resuming would make the run differ from an unbroken one.
                    is_resuming = len(state) > 0 and p not in self._trusted
                    stepper.drifted |= self._check_start(group, p) and not is_resuming and is_eager_cpu(p)
                stepper.prepare(state, plan.rules[stepper.choice])

    @with_hooks
    def step(self, closure: Callable[[], Any] | None = None, *, rows: Rows | None = None) -> Any:
        """Move every parameter that has a gradient.

        Args:
            closure: Evaluates the loss, calls `backward()` and returns the loss.
            rows: The rows to move: an index, a slice or a boolean mask for every parameter, or a dict
                from parameter to one of those. All other rows keep their value and state.

        Returns:
            What the closure returned.

        Raises:
            NonFiniteGradientError: Once the rows with finite gradients have been stepped. On a GPU or under
                `torch.compile` a later step raises it, so that none waits for the device. A compiled step
                raises before it moves anything.
        """
        chosen = self._resolve_rows(rows)
        loss = None
        if closure is not None:
            if not callable(closure):
                raise TypeError(f"closure must be callable, got {type(closure).__name__}; rows go in rows=")
            with torch.enable_grad():
                loss = closure()

        # Dynamo cannot trace the caches, and needs none.
        tracing = torch.compiler.is_dynamo_compiling()
        work, pairs = [], []
        for group in self.param_groups:
            self._init_group(group)
            plan = self._plans[id(group)]
            rules = self._rules(group) if tracing else plan.rules
            lazy = group.get("lazy", False)
            if type(group.get("manifold")) is FixedRank:
                pairs += self._prepare_pairs(group, plan)
                continue
            for p in group["params"]:
                if p.grad is not None:
                    stepper = self._steppers[p]
                    constants = None if tracing else plan.constants[stepper.choice]
                    selection, gradient = stepper.choose(chosen.get(p) if chosen else None, lazy)
                    work.append((stepper, group, rules[stepper.choice], constants, selection, gradient))
        if self._curvatures.manifolds:
            self._curvatures.put_last(work, lambda item: item[0].p)
        gates = self._ledger.gates() if tracing else None
        if gates:
            work = [(*item[:-1], item[-1] * gates[item[0].p.device]) for item in work]

        faults = [
            left.skipped.names[0] for left, right, rule in pairs if not step_pair(left, right, rule, gates)
        ]
        moved: list[tuple[Group, Stepper, Selection]] = []
        alone = work
        if len(work) > 1 and not tracing:
            alone = self._bundles.step(work, moved, self._curvatures.manifolds)
            alone = _together.step_small_ones(alone, moved, self._curvatures.manifolds)
        for stepper, group, rule, constants, selection, gradient in alone:
            differentiable = group.get("differentiable", False)
            invalid, selection = stepper.step(rule, constants, selection, gradient, differentiable)
            if invalid:
                faults.append(_skips.rows_of(stepper.name, invalid))
            elif group.get("stabilize") is not None:
                moved.append((group, stepper, selection))
        if moved:
            self._stabilize_due(moved)
        if self._curvatures.manifolds or self._has_positives or shaping.foreign_followers:
            self._follow_step([item[0] for item in work], tracing)
        if not tracing and self._ledger.is_in_use:
            faults += self._ledger.faults()
        if faults:
            raise _skips.error_for(faults)
        return loss

    def _prepare_pairs(self, group: Group, plan: _Plan) -> list[tuple[Stepper, Stepper, Rule]]:
        """The pairs that have a gradient. A frozen factor gets state too, for when it thaws."""
        if group.get("differentiable"):
            raise ValueError("a step on FixedRank is not differentiable; drop differentiable=True")
        found = []
        for pair in zip(group["params"][::2], group["params"][1::2], strict=True):
            if any(p.grad is not None for p in pair):
                left, right = (self._stepper(group, p, plan) for p in pair)
                for stepper in (left, right):
                    stepper.prepare(self.state[stepper.p], plan.rules[left.choice])
                left.skipped = self._ledger.tally(f"{left.name} and {right.name}", left.p.device)
                found.append((left, right, plan.rules[left.choice]))
        return found

    def skipped_rows(self) -> int:
        """How often a row was skipped on a GPU or in a compiled step, for a gradient that is not finite.

        Reading it waits for the device, so it includes the last steps, which no error may have told of yet.
        """
        return self._ledger.total()

    def _stabilize_due(self, moved: list[tuple[Group, Stepper, Selection]]) -> None:
        for group in self.param_groups:
            due = [(s, s.due(selection, group["stabilize"])) for g, s, selection in moved if g is group]
            if len(due) == len(group["params"]) and all(rows.is_everything for _, rows in due):
                self.stabilize_group(group)
            else:
                for stepper, rows in due:
                    stepper.settle(stepper.state, rows, stepper.current_geometry())

    def stabilize_group(self, group: Group) -> None:
        """Put a group's points back on their manifolds, and their state back in the tangent spaces."""
        plan = self._plan(group)
        for p in group["params"]:
            if p.is_floating_point() or p.is_complex():
                stepper, state = self._stepper(group, p, plan), self.state.get(p, {})
                if state:
                    stepper.prepare(state, plan.rules[stepper.choice])
                stepper.stabilize(state, ALL_ROWS)

    @property
    def _rule_name(self) -> str:
        return self._kind

    def _read_options(self, stored: Group, group: Group) -> Group:
        options = super()._read_options(stored, group)
        if not self._hallmarks <= stored.keys():
            raise ValueError(
                f"this state was not saved by {self._kind}: its groups lack "
                f"{', '.join(sorted(self._hallmarks - stored.keys()))}"
            )
        options.pop("step", None)
        return options

    def _read_state(self, saved: dict[str, Any], stored: Group, group: Group, p: Tensor) -> dict[str, Any]:
        rules = self._rules(self._read_options(stored, group))
        stepper = Stepper(p, self._manifold(group, p), rules, name=self._name(group, p))
        return read_state(saved, stored, stepper.rule, stepper)
