"""Kernels on many tensors in one launch, or in one for each stage if some rows are long.

The code has a branch for each kind of member. A table on the device has an entry for each member: its first
program, its kind, and then the arguments that a launch of its own would take.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from riemopt._support.modes import has_values, mark_written

from ..memory import Proof, UnfitTensor, proven_address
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
_codes = Recent(16)
# A CUDA graph goes on using the table and notes of a bundle that it captured, and does not say when it ends.
_captured: list[object] = []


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
    """The stages for members of these kinds. They serve once `has_passed`."""

    def __init__(self, kinds: Sequence[Kind]) -> None:
        self.kinds, self.has_passed = list(kinds), False
        self.emitters = [TritonEmitter(kernel.program, Pattern(), aligned) for kernel, aligned in kinds]
        firsts = [emitter.stages[0] for emitter in self.emitters]
        self.entry_size = _HEAD + max(len(stage.pointers) + len(stage.integers) for stage in firsts)
        self.stages: list[Function] = []

    def build(self, device: torch.device) -> "_Code":
        stages = range(max(len(emitter.stages) for emitter in self.emitters))
        self.stages = [Function(self._source(stage).as_kernel(), device) for stage in stages]
        return self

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

    def compare(self, samples: Sequence[Member]) -> None:
        """Raise unless each kind, of which these are a member each, matches PyTorch's CPU operations."""
        trials, members = [], []
        for sample, emitter in zip(samples, self.emitters, strict=True):
            trials.append(trial := check.Trial(emitter.program, Pattern(), emitter.tiling, sample.tensors))
            members.append(sample._replace(points=trial.count, tensors=trial.tensors, tally=trial.tally))
        bundle = Bundle(self, members, range(len(members)))
        bundle.run([t for m in members for t in m.tensors], [c for m in members for c in m.constants])
        for sample, trial in zip(samples, trials, strict=True):
            trial.judge(sample.constants)


class Bundle:
    """Members whose tensors keep their layout from one launch to the next, though not their addresses."""

    def __init__(self, code: _Code, members: Sequence[Member], kinds: Sequence[int]) -> None:
        tensors = [tensor for member in members for tensor in member.tensors]
        self.code, self._proof, self._device = code, Proof(tensors), tensors[0].device
        self._entries = np.zeros((len(members), code.entry_size), dtype=np.int64)
        # For each stage, how many programs it has. Members that need more stages come first.
        self._programs = [0] * max(len(code.emitters[kind].stages) for kind in kinds)
        self._held: list[Tensor] = []
        order = sorted(range(len(members)), key=lambda i: -len(code.emitters[kinds[i]].stages))
        for entry, i in zip(self._entries, order, strict=True):
            self._enter(entry, members[i], kinds[i])
        # Where the table takes each address and each constant; and which tensors are written, or aligned.
        addresses: list[int] = []
        constants: list[int] = []
        self._written, aligned = [], []
        for member, kind, row in zip(members, kinds, np.argsort(order).tolist(), strict=True):
            kernel, is_aligned = code.kinds[kind]
            self._written += [len(addresses) + place for place in kernel.written]
            aligned += [len(addresses) + place for place in kernel.vector_places or () if is_aligned]
            start = row * code.entry_size + _HEAD
            addresses += range(start, end := start + len(member.tensors))
            constants += range(end + _FIXED, end + _FIXED + len(member.constants))
        self._addresses, self._constants, self._aligned = (
            np.array(places, dtype=np.int64) for places in (addresses, constants, aligned)
        )
        self._written_bytes = np.array([tensors[place].nbytes for place in self._written])
        self._sent: tuple[object, ...] = ()
        self._table: Any = None

    def _enter(self, entry: np.ndarray, member: Member, kind: int) -> None:
        emitter, end = self.code.emitters[kind], _HEAD + len(member.tensors)
        notes = torch.empty(member.points * emitter.notes_size, dtype=F64, device=self._device)
        self._held += [member.tally, notes]
        entry[:_HEAD] = self._programs[0], kind
        entry[end : end + _FIXED] = proven_address(member.tally), proven_address(notes), member.points
        for stage in range(len(emitter.stages)):
            self._programs[stage] += emitter.tiling.programs(member.points)

    def run(self, tensors: Sequence[Tensor], constants: Sequence[float]) -> bool:
        """Launch on all members' tensors and constants. Does nothing, and returns False, if they misfit."""
        is_captured, table = not has_values(tensors[0]), self._table
        if not self._proof.covers(tensors) or (is_captured and table is None):
            return False
        addresses = [*map(proven_address, tensors)]
        if (addresses, constants) != self._sent:
            starts, entries = np.array(addresses, dtype=np.int64), self._entries.copy()
            if (starts[self._aligned] % ALIGNMENT).any() or self._overlap(starts[self._written]):
                return False
            entries.put(self._addresses, starts)
            entries.put(self._constants, np.array(constants, dtype=np.float64).view(np.int64))
            if is_captured:
                table = self._amended(entries)
            else:
                self._entries, self._sent = entries, (addresses, constants)
                table = self._table = self._send(entries)
        if is_captured:
            _captured.append((self, self._table))
        for stage, programs in zip(self.code.stages, self._programs, strict=False):
            stage(programs, table, len(self._entries))
        mark_written([tensors[place] for place in self._written])
        return True

    def _overlap(self, starts: np.ndarray) -> bool:
        """Members that write the same memory must take turns."""
        order = starts.argsort()
        return bool((np.diff(starts[order]) < self._written_bytes[order[:-1]]).any())

    def _send(self, entries: np.ndarray) -> Tensor:
        """A copy from pinned memory waits for nothing."""
        table = torch.from_numpy(entries.ravel())
        return table if self._device.type == "cpu" else table.pin_memory().to(self._device, non_blocking=True)

    def _amended(self, entries: np.ndarray) -> Tensor:
        """The table for a CUDA graph, which cannot take memory on the host while it is captured."""
        table = self._table.clone()
        for place in np.flatnonzero(entries != self._entries).tolist():
            table[place].fill_(int(entries.flat[place]))
        return table


def bundle_of(members: Sequence[Member], earlier: Bundle | None) -> Bundle:
    """Raises `UnfitTensor` if no code can serve. That of an `earlier` bundle serves if it has every kind."""
    like = members[0].tensors[0]
    for member in members:
        member.kernel.check_fit(member.points, member.tensors)
        if not (member.kernel.can_be_built(like) and member.tensors[0].device == like.device):
            raise UnfitTensor("these kernels cannot be built together now")
    samples = {member.kind(): member for member in members}
    key = (*samples, like.device)
    code = earlier.code if earlier and samples.keys() <= set(earlier.code.kinds) else _codes.get(key)
    if code is None:
        code = _Code(list(samples))
        built = check.checked(
            like.device, lambda: code.build(like.device), lambda c: c.compare([*samples.values()])
        )
        _codes.add(key, code).has_passed = built is not None
    if not code.has_passed:
        raise UnfitTensor("this kernel has not passed its check")
    return Bundle(code, members, [code.kinds.index(member.kind()) for member in members])
