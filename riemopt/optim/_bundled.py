"""Stepping all of a GPU's parameters in one launch, where each would take a launch of its own."""

from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch

from riemopt._compiler import Bundle, Member, UnfitTensor, backend, backend_for, bundle_of
from riemopt._support.tensors import write_mark

from ._selection import ALL_ROWS
from ._together import Work

Tensor = torch.Tensor


class Bundles:
    """What one optimiser keeps of its last launch on each device."""

    def __init__(self) -> None:
        self._last: dict[torch.device, tuple[list[Any], Bundle]] = {}

    def step(self, work: list[Work], moved: list[Any], curvatures: Container[Tensor]) -> list[Work]:
        """Take the steps that can share a launch. Returns the work that is left."""
        is_interpreted = backend.chosen() == "triton"
        devices: dict[torch.device, list[Work]] = {}
        for item in work:
            # A curvature must wait for its points.
            if ((p := item[0].p).is_cuda or is_interpreted) and _is_plain_step(item) and p not in curvatures:
                devices.setdefault(p.device, []).append(item)
        done = set()
        for device, items in devices.items():
            first = items[0][0]
            is_worthwhile = len(items) > 1 or not first.fused
            if is_worthwhile and backend_for(first.p) == "triton" and self._launch(device, items):
                for stepper, group, *_ in items:
                    done.add(stepper)
                    stepper.mark = stepper.is_curved and write_mark(stepper.p)
                    if stepper.is_curved and group.get("stabilize"):
                        moved.append((group, stepper, ALL_ROWS))
        return [item for item in work if item[0] not in done] if done else work

    def _launch(self, device: torch.device, items: Sequence[Work]) -> bool:
        calls, arranged = [], dict[Hashable, Any]()
        for stepper, _, rule, _, _, gradient in items:
            p = stepper.p
            key = id(rule), stepper.limit, stepper.has_constants and (id(stepper.manifold), p.shape, p.dtype)
            if key not in arranged:
                arranged[key] = stepper.arrange("triton", rule, p, ALL_ROWS)
            form, _, live, floats = arranged[key]
            operands = [p, *stepper.state.values(), gradient.contiguous(), *live]
            calls.append((stepper.kernel(form, rule).kernel, operands, floats))
        tensors, constants = [t for call in calls for t in call[1]], [c for call in calls for c in call[2]]
        members = [(item[0], call[0]) for item, call in zip(items, calls, strict=True)]
        earlier, bundle = self._last.get(device, (None, None))
        if bundle is not None and members == earlier and bundle.run(tensors, constants):
            return True
        steppers = [item[0] for item in items]
        tallies = steppers[0].skipped.ledger.counts_of([stepper.name for stepper in steppers], device)
        described = [
            Member(kernel, stepper.p.numel() // stepper.layout.unit_size, operands, floats, tally)
            for stepper, (kernel, operands, floats), tally in zip(steppers, calls, tallies, strict=True)
        ]
        try:
            bundle = bundle_of(described, bundle)
        except UnfitTensor:
            return False
        self._last[device] = members, bundle
        return bundle.run(tensors, constants)


def _is_plain_step(item: Work) -> bool:
    stepper, group, _, _, selection, gradient = item
    is_usual = selection is ALL_ROWS and not (stepper.drifted or group.get("differentiable"))
    return (
        is_usual
        and stepper.can_be_bundled
        and gradient.dtype is stepper.p.dtype
        and stepper.p.is_contiguous()
    )
