"""Stepping many small parameters as one table, where each step would take hundreds of PyTorch operations."""

import dataclasses
import itertools
from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch

from riemopt._compiler import backend, backend_for, overlapping, split_constants
from riemopt._params.groups import Group
from riemopt._support.modes import is_dense, is_eager
from riemopt._support.tensors import write_mark
from riemopt.manifolds._foreign.protocol import geometry_of

from ._rule import Rule
from ._selection import ALL_ROWS, Selection
from ._stepper import Stepper

Tensor = torch.Tensor

# For more numbers than this, copying in and out costs more than the operations that it saves.
_LARGEST = 1 << 15
# Off the CPU, matrices of any size gain from a stack. This bounds its memory.
_LARGEST_STACK = 1 << 26


# One parameter's step: its stepper, group, rule, the rule's numbers, the rows to move and their gradient.
Work = tuple[Stepper, Group, Rule, list[float] | None, Selection, Tensor]


def step_small_ones(work: list[Work], moved: list[Any], curvatures: Container[Tensor]) -> list[Work]:
    """Step the small parameters that have no kernel a kind at a time. Returns the work that is left."""
    kinds: dict[Any, list[Work]] = {}
    uses_kernels = backend.chosen() == "auto"
    for item in work:
        if item[0].fused and uses_kernels:
            continue
        stepper, group, rule, _, selection, gradient = item
        # A curvature must wait for its points.
        if is_eager() and not (group.get("differentiable") or stepper.p in curvatures):
            kind = _kind_of(stepper, selection, gradient)
            kinds.setdefault((id(group), id(rule), kind), []).append(item)
    done = set()
    for (*_, kind), items in kinds.items():
        _, group, rule, *_ = items[0]
        for members in _stacks([item[0] for item in items]) if kind is not None else ():
            if len(members) > 1 and _step_together(members, rule):
                done.update(members)
                moved += [(group, member, ALL_ROWS) for member in members if group.get("stabilize")]
    return [item for item in work if item[0] not in done] if done else work


def _stacks(steppers: list[Stepper]) -> list[list[Stepper]]:
    """Without those that begin in another's memory, since a stack would write only one of their steps."""
    apart = list(itertools.compress(steppers, ~overlapping([stepper.p for stepper in steppers])))
    count = max(_LARGEST_STACK // max(stepper.p.numel() for stepper in steppers), 1)
    return [apart[start : start + count] for start in range(0, len(apart), count)]


def _kind_of(stepper: Stepper, selection: Selection, gradient: Tensor) -> Hashable | None:
    """The same value for parameters that can share a step; None for one that is better stepped alone."""
    p, layout = stepper.p, stepper.layout
    if (stepper.fused and backend_for(p)) or stepper.split or stepper.drifted or not stepper.is_ordinary:
        return None
    if getattr(stepper.geometry, "fills_tensor", False):
        return None
    largest = _LARGEST if p.is_cpu or stepper.geometry.is_vector else _LARGEST_STACK
    is_small_table = 0 < p.numel() <= largest and layout.units_per_row == 1 and p.is_contiguous()
    if not (is_small_table and selection.is_everything and gradient.dtype is p.dtype):
        return None
    # Muon's geometry of frames calls the manifold, whose own geometry says which others are like it.
    is_frame = getattr(stepper.manifold, "orthonormal", False)
    geometry = geometry_of(stepper.manifold, p) if is_frame else stepper.current_geometry()
    if (
        not (dataclasses.is_dataclass(geometry) and is_dense(p) and is_dense(gradient))
        or geometry.head_shape()
    ):
        return None
    structure, constants = split_constants(geometry)
    owner = id(stepper.manifold) if any(isinstance(c, Tensor) for c in constants) else tuple(constants)
    return structure, owner, layout.unit_shape, p.dtype, p.device


@torch.no_grad()
def _step_together(members: Sequence[Stepper], rule: Rule) -> bool:
    """Step parameters of one kind. Changes nothing, and returns False, if a row is known to be invalid."""
    first = members[0]

    def tables(tensors: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        row = like.shape[len(first.layout.counts_shape) :]
        return [tensor.reshape(-1, *row) for tensor in tensors]

    points = tables([member.p for member in members], first.p)
    states = {name: tables([m.state[name] for m in members], first.state[name]) for name in first.slots}
    gradient = torch.cat(tables([member.p.grad for member in members], first.p))  # type: ignore[misc]
    joint = Stepper(torch.cat(points), first.manifold, [rule], name=first.name, fused=False)
    joint.state = {name: torch.cat(parts) for name, parts in states.items()}
    name = f"{first.name} or the like parameters stepped with it"
    joint.skipped = first.skipped.ledger.tally(name, first.p.device)
    if joint.step(rule, None, ALL_ROWS, gradient, differentiable=False)[0]:
        return False
    rows = [len(part) for part in points]
    for whole, parts in zip([joint.p, *joint.state.values()], [points, *states.values()], strict=True):
        torch.split_with_sizes_copy(whole, rows, out=parts)
        torch.autograd.graph.increment_version(parts)
    for member in members:
        member.mark = write_mark(member.p)
    return True
