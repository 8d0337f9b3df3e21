"""Kernels on many tensors in one launch, or in one for each stage if some rows are long.

The code has a branch for each kind of member. A table on the device has an entry for each member: its first
program, its kind, and then the arguments that a launch of its own would take.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemopt._support.modes import has_values, mark_written

from ..memory import Proof, UnfitTensor, overlapping, overlaps, proven_address
from ..recent import Recent
from . import check
from .emit import TritonEmitter
from .jit import Function
from .kernel import TritonKernel
from .source import F64, TYPES, TritonSource
from .tile import ALIGNMENT, Pattern, are_aligned

# A kernel, and whether its vectors are aligned.
Kind = tuple[TritonKernel, bool]

# An entry's first program and kind; and the tally, notes and count, which follow its tensors.
_HEAD, _FIXED = 2, 3
# Triton's time to compile grows faster than the number of branches.
_MOST_KINDS = 12
_codes = Recent(16)
# A CUDA graph copies its table from the host at each replay, and does not say when it ends.
_captured: list[Tensor] = []

# A member's tensors and constants at one launch.
Call = tuple[Sequence[Tensor], Sequence[float]]


class Member(NamedTuple):
    """The arguments of one call of a kernel."""

    kernel: TritonKernel
    points: int
    tensors: Sequence[Tensor]
    constants: Sequence[float]
    tally: Tensor

    def kind(self) -> Kind:
        return self.kernel, are_aligned(self.kernel.vector_places, self.tensors)


class _Code:
    """The stages for members like these samples, each of another kind. They are None if they cannot serve."""

    def __init__(self, samples: Sequence[Member]) -> None:
        self.kinds = [sample.kind() for sample in samples]
        self.emitters = [TritonEmitter(kernel.program, Pattern(), aligned) for kernel, aligned in self.kinds]
        firsts = [emitter.stages[0] for emitter in self.emitters]
        self.entry_size = _HEAD + max(len(stage.pointers) + len(stage.integers) for stage in firsts)
        device, count = samples[0].tensors[0].device, max(len(emitter.stages) for emitter in self.emitters)
        self.stages = check.checked(
            device,
            lambda: [Function(self._source(stage).as_kernel(), device) for stage in range(count)],
            lambda stages: self._compare(stages, samples),
        )

    def _source(self, stage: int) -> TritonSource:
        lines = [
            "low, high = program * 0, program * 0 + entries",
            "while high - low > 1:",
            "    middle = (low + high) >> 1",
            f"    has_begun = tl.load(table + middle * {self.entry_size}) <= program",
            "    low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)",
            f"entry = table + low * {self.entry_size}",
            "program, kind = program - tl.load(entry), tl.load(entry + 1)",
        ]
        callees = []
        for kind, emitter in enumerate(self.emitters):
            for body in emitter.stages[stage : stage + 1]:
                dtypes = [*(operand.dtype for operand in emitter.program.operands.values()), torch.int64, F64]
                casts = [f".to(tl.pointer_type({TYPES[t]}))" for t in dtypes] + [""] * len(body.integers)
                arguments = [f"tl.load(entry + {place}){cast}" for place, cast in enumerate(casts, _HEAD)]
                callees.append(body._replace(name=f"kind{kind}", integers=[*body.integers, "program"]))
                lines += [f"if kind == {kind}:", f"    kind{kind}({', '.join(arguments)}, program)"]
        return TritonSource("riemopt_bundle", ["table"], ["entries"], lines, tuple(callees))

    def _compare(self, stages: Sequence[Function], samples: Sequence[Member]) -> None:
        """Raise unless each kind matches PyTorch's CPU operations."""
        trials = [
            check.Trial(emitter.program, Pattern(), emitter.tiling, sample.tensors, sample.constants)
            for sample, emitter in zip(samples, self.emitters, strict=True)
        ]
        members = [
            Member(sample.kernel, trial.count, trial.tensors, trial.constants, trial.tally)
            for sample, trial in zip(samples, trials, strict=True)
        ]
        table = _Table(self, stages, members, range(len(members)))
        launch = table.prepare([(member.tensors, member.constants) for member in members])
        assert launch is not None
        launch()
        for trial in trials:
            trial.judge()


class _Table:
    """The entries of members whose tensors keep their layout between launches, though not their addresses."""

    def __init__(
        self, code: _Code, stages: Sequence[Function], members: Sequence[Member], kinds: Sequence[int]
    ) -> None:
        tensors = [tensor for member in members for tensor in member.tensors]
        self._stages, self._proof, self._device = stages, Proof(tensors), tensors[0].device
        self._tallies = [member.tally for member in members]
        self._entries = np.zeros((len(members), code.entry_size), dtype=np.int64)
        # Members that need more stages come first, so that each stage takes the first so many programs.
        order = sorted(range(len(members)), key=lambda i: -len(code.emitters[kinds[i]].stages))
        self._programs = [0] * len(code.emitters[kinds[order[0]]].stages)
        self._notes_size = 0
        for entry, i in zip(self._entries, order, strict=True):
            self._enter(entry, members[i], kinds[i], code.emitters[kinds[i]])
        # Where the table takes each address, constant and notes; and which tensors are written, or aligned.
        addresses, constants, notes, aligned, written = (list[int]() for _ in range(5))
        for member, kind, row in zip(members, kinds, np.argsort(order).tolist(), strict=True):
            kernel, is_aligned = code.kinds[kind]
            written += [len(addresses) + place for place in kernel.written]
            aligned += [len(addresses) + place for place in kernel.vector_places or () if is_aligned]
            start = row * code.entry_size + _HEAD
            addresses += range(start, end := start + len(member.tensors))
            notes.append(end + 1)
            constants += range(end + _FIXED, end + _FIXED + len(member.constants))
        self._addresses, self._constants, self._notes, self._aligned = (
            np.array(places, dtype=np.int64) for places in (addresses, constants, notes, aligned)
        )
        self._written, self._written_bytes = written, np.array([tensors[place].nbytes for place in written])
        self._spare: Tensor | None = None

    def _enter(self, entry: np.ndarray, member: Member, kind: int, emitter: TritonEmitter) -> None:
        end = _HEAD + len(member.tensors)
        entry[:_HEAD] = self._programs[0], kind
        entry[end : end + _FIXED] = (
            proven_address(member.tally),
            F64.itemsize * self._notes_size,
            member.points,
        )
        self._notes_size += member.points * emitter.notes_size
        for stage in range(len(emitter.stages)):
            self._programs[stage] += emitter.tiling.programs(member.points)

    def prepare(self, calls: Sequence[Call]) -> Callable[[], None] | None:
        """The launch of these calls, or None if they do not fit. It has memory of its own, on its stream."""
        tensors = [tensor for call in calls for tensor in call[0]]
        if not self._proof.covers(tensors):
            return None
        starts = np.array([*map(proven_address, tensors)], dtype=np.int64)
        if (starts[self._aligned] % ALIGNMENT).any() or overlaps(
            starts[self._written], self._written_bytes
        ).any():
            return None
        if (on_host := self._host_memory(tensors[0])) is None:
            return None
        entries, notes = on_host.numpy(), torch.empty(self._notes_size, dtype=F64, device=self._device)
        entries[:] = self._entries.ravel()
        entries[self._addresses] = starts
        entries.view(np.float64)[self._constants] = [constant for call in calls for constant in call[1]]
        entries[self._notes] += proven_address(notes)

        return functools.partial(self._launch, on_host, tensors, notes)

    def _launch(self, on_host: Tensor, tensors: Sequence[Tensor], notes: Tensor) -> None:
        """It is given the notes so that they outlive the call that made them."""
        table = on_host.to(self._device, non_blocking=True)
        for stage, programs in zip(self._stages, self._programs, strict=False):
            stage(programs, table, len(self._entries))
        mark_written([tensors[place] for place in self._written])

    def _host_memory(self, like: Tensor) -> Tensor | None:
        """Pinned, so that its copy waits for nothing. While a graph is captured, none can be had anew."""
        if not has_values(like):
            spare, self._spare = self._spare, None
            _captured.extend([] if spare is None else [spare])
            return spare
        new = functools.partial(torch.empty, dtype=torch.int64, device="cpu", pin_memory=not like.is_cpu)
        if self._spare is None:
            self._spare = new(self._entries.size)
        return new(self._entries.size)


class Bundle:
    """Launches the members that it was last planned for. Kinds that come later get code of their own."""

    def __init__(self) -> None:
        self._codes: dict[Kind, _Code] = {}
        self._tables: list[tuple[list[int], _Table]] = []

    def plan(self, members: Sequence[Member]) -> None:
        """Take these members, but for those that no code can serve, or that write another's memory."""
        fit = {i: member for i, member in enumerate(members) if _is_fit(member)}
        written = [(i, member.tensors[place]) for i, member in fit.items() for place in member.kernel.written]
        for i, _ in itertools.compress(written, overlapping([tensor for _, tensor in written])):
            fit.pop(i, None)
        kinds = {i: member.kind() for i, member in fit.items()}
        new = list({kind: fit[i] for i, kind in kinds.items() if kind not in self._codes}.values())
        for start in range(0, len(new), _MOST_KINDS):
            samples = new[start : start + _MOST_KINDS]
            key = (*map(Member.kind, samples), samples[0].tensors[0].device)
            code = _codes.get(key) or _codes.add(key, _Code(samples))
            self._codes |= dict.fromkeys(code.kinds, code)
        self._tables = []
        for code in dict.fromkeys(self._codes[kind] for kind in kinds.values()):
            places = [i for i, kind in kinds.items() if self._codes[kind] is code]
            if code.stages is not None:
                branches = [code.kinds.index(kinds[i]) for i in places]
                self._tables.append((places, _Table(code, code.stages, [fit[i] for i in places], branches)))

    def run(self, calls: Sequence[Call]) -> list[int] | None:
        """Which calls it has made. If any no longer fits the plan, it makes none and returns None."""
        launches = [table.prepare([calls[i] for i in places]) for places, table in self._tables]
        if None in launches:
            return None
        for launch in filter(None, launches):
            launch()
        return [i for places, _ in self._tables for i in places]


def _is_fit(member: Member) -> bool:
    try:
        member.kernel.check_fit(member.points, member.tensors)
    except UnfitTensor:
        return False
    return member.kernel.can_be_built(member.tensors[0])
