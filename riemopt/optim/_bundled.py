"""Stepping all of a GPU's parameters in one launch, where each would take a launch of its own."""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch

from riemopt._compiler import Bundle, Member, backend, backend_for
from riemopt._support.modes import has_values
from riemopt._support.tensors import write_mark

from ._selection import ALL_ROWS
from ._together import Work

Tensor = torch.Tensor


class Bundles:
    """One optimiser's bundle on each device, and the steppers and kernels for which it was planned."""

    def __init__(self) -> None:
        self._bundles: dict[torch.device, Bundle] = defaultdict(Bundle)
        self._planned: dict[torch.device, list[Any]] = {}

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
            if (len(items) > 1 or not first.fused) and backend_for(first.p) == "triton":
                for stepper, group, *_ in map(items.__getitem__, self._launch(device, items)):
                    done.add(stepper)
                    stepper.mark = stepper.is_curved and write_mark(stepper.p)
                    if stepper.is_curved and group.get("stabilize"):
                        moved.append((group, stepper, ALL_ROWS))
        return [item for item in work if item[0] not in done] if done else work

    def _launch(self, device: torch.device, items: Sequence[Work]) -> list[int]:
        """The places of the items that it has stepped."""
        steps, calls, arranged = [], [], dict[Hashable, Any]()
        for stepper, _, rule, _, _, gradient in items:
            p = stepper.p
            key = id(rule), stepper.limit, stepper.has_constants and (id(stepper.manifold), p.shape, p.dtype)
            if key not in arranged:
                arranged[key] = stepper.arrange("triton", rule, p, ALL_ROWS)
            form, _, live, floats = arranged[key]
            steps.append((stepper, stepper.kernel(form, rule).kernel))
            # The quick test of tensors refuses one that comes twice.
            calls.append(
                ([p, *stepper.state.values(), gradient.contiguous(), *map(Tensor.detach, live)], floats)
            )
        bundle = self._bundles[device]
        done = bundle.run(calls) if steps == self._planned.get(device) else None
        if done is None and has_values(items[0][0].p):
            tallies = items[0][0].skipped.ledger.counts_of([stepper.name for stepper, _ in steps], device)
            bundle.plan(
                [
                    Member(kernel, stepper.p.numel() // stepper.layout.unit_size, *call, tally)
                    for (stepper, kernel), call, tally in zip(steps, calls, tallies, strict=True)
                ]
            )
            self._planned[device], done = steps, bundle.run(calls)
        return done or []


def _is_plain_step(item: Work) -> bool:
    stepper, group, _, _, selection, gradient = item
    is_usual = selection is ALL_ROWS and not (stepper.drifted or group.get("differentiable"))
    return (
        is_usual
        and stepper.can_be_bundled
        and gradient.dtype is stepper.p.dtype
        and stepper.p.is_contiguous()
    )
