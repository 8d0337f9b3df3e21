"""A program compiled for a GPU, and its launch. Nothing here reads a value back from one."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from riemopt._support.modes import has_values, is_eager_cpu, mark_written

from ..memory import UnfitTensor, check_rows, is_plain
from ..program import Program
from ..unfused.kernel import UnfusedKernel
from ..walk import Walk
from . import check
from .emit import TritonEmitter
from .jit import Function
from .source import F64, FINISH_COLUMNS, finishing_source
from .tile import Pattern, are_aligned, vector_places

# Columns are counted in int32, and a shared row is padded.
WIDEST = 2**31 - 2**21


def bits_of(constants: Sequence[float]) -> tuple[int, ...]:
    """Triton would round a float argument to float32, so constants go as their bits."""
    return struct.unpack(f"{len(constants)}q", struct.pack(f"{len(constants)}d", *constants))


class Variant:
    """A program's code for one pattern of walk and one alignment, on one device."""

    def __init__(self, program: Program, pattern: Pattern, aligned: bool, device: torch.device) -> None:
        emitter = TritonEmitter(program, pattern, aligned)
        self.program, self.pattern, self.device, self.tiling = program, pattern, device, emitter.tiling
        self._stages = [Function(stage.as_kernel(), device) for stage in emitter.stages]
        self._notes_size, self._pooled_size = emitter.notes_size, emitter.pooled_size
        operands = list(enumerate(program.operands.items()))
        self._pooled = [i for i, (name, _) in operands if name in emitter.pooled]
        self._spread = {i: name for i, (name, o) in operands if o.summed and name not in emitter.pooled}
        sums = {f"sum{i}": (o.size, o.dtype) for i, (name, o) in operands if name in emitter.pooled}
        self._finish = Function(finishing_source(sums), device) if sums else None
        # Each pointer keeps its dtype, since Triton would build other code for another.
        self._unread_tally = torch.zeros((), dtype=torch.int64, device=device)
        self._nothing = torch.empty(1, dtype=F64, device=device)

    def _scratch(self, size: int) -> Tensor:
        return torch.empty(size, dtype=F64, device=self.device) if size else self._nothing

    def _run(self, count: int, pointers: Sequence[Tensor], constants: Sequence[float], *walk: int) -> None:
        notes, bits = self._scratch(count * self._notes_size), bits_of(constants)
        for stage in self._stages:
            stage(self.tiling.programs(count), *pointers, notes, count, *bits, *walk)

    def on_rows(
        self, count: int, tensors: Sequence[Tensor], constants: Sequence[float], tally: Tensor | None
    ) -> None:
        self._run(count, [*tensors, self._unread_tally if tally is None else tally], constants)

    def on_walk(self, walk: Walk, tensors: Sequence[Tensor], constants: Sequence[float]) -> None:
        count, pointers = walk.count, list(tensors)
        tiles = -(-count // self.tiling.points)
        partial = self._scratch(tiles * self._pooled_size)
        for i, name in self._spread.items():
            if walk.rows(name) < count:
                pointers[i] = tensors[i].new_empty(*walk.sizes, self.program.operands[name].size)
        self._run(count, [*pointers, partial], constants, *self.pattern.arguments(walk))
        if self._finish is not None:
            sums = [tensors[i] for i in self._pooled]
            self._finish(math.ceil(self._pooled_size / FINISH_COLUMNS), partial, *sums, tiles)
        for i, name in self._spread.items():
            if pointers[i] is not tensors[i]:
                axes = [axis for axis, stride in enumerate(walk.strides[name]) if not stride]
                torch.sum(pointers[i], axes, keepdim=True, out=tensors[i].view(*walk.shape(name), -1))


class TritonKernel:
    """One pass of a program over many points. If it cannot serve, it raises `UnfitTensor` beforehand."""

    def __init__(self, program: Program) -> None:
        self.program, self.vector_places = program, vector_places(program)
        self.written = [i for i, name in enumerate(program.operands) if name in program.written]
        self._variants: dict[tuple[Pattern, bool, torch.device], Variant | None] = {}
        self._rows = [
            (name, o.dtype, o.size, "" if o.shared else o.index) for name, o in program.operands.items()
        ]

    def __call__(
        self,
        count: int,
        tensors: Sequence[Tensor],
        constants: Sequence[float] = (),
        tally: Tensor | None = None,
    ) -> int:
        """Run on `count` points. Returns how many were invalid; or adds that to `tally`, and returns 0.

        An index that is written through must have no repeats among the points that the mask chooses.
        """
        self.check_fit(count, tensors)
        variant = self.variant(Pattern(), are_aligned(self.vector_places, tensors), tensors, constants)
        if variant is None:
            raise UnfitTensor("this kernel has not passed its check")
        is_readable = tally is None and is_eager_cpu(tensors[0])
        invalid = torch.zeros((), dtype=torch.int64, device="cpu") if is_readable else None
        if count:
            variant.on_rows(count, tensors, constants, tally if invalid is None else invalid)
            mark_written([tensors[i] for i in self.written])
        return 0 if invalid is None else int(invalid)

    def check_fit(self, count: int, tensors: Sequence[Tensor]) -> None:
        if not all(tensor.device == tensors[0].device and is_plain(tensor) for tensor in tensors):
            raise UnfitTensor("a kernel takes plain memory on one device")
        check_rows(self._rows, count, tensors)

    def can_be_built(self, like: Tensor) -> bool:
        # Nothing can be checked while a CUDA graph is being captured.
        return has_values(like) and all(operand.size <= WIDEST for operand in self.program.operands.values())

    def along(self, walk: Walk) -> "TritonLaunch":
        return TritonLaunch(self, walk)

    def variant(
        self, pattern: Pattern, aligned: bool, tensors: Sequence[Tensor], constants: Sequence[float]
    ) -> Variant | None:
        """The code for these tensors, which is built and checked at first need; None if it cannot run."""
        key = (pattern, aligned, tensors[0].device)
        if key not in self._variants:
            if not self.can_be_built(tensors[0]):
                return None
            self._variants[key] = check.checked(
                key[-1],
                lambda: Variant(self.program, *key),
                lambda new: check.compare(new, tensors, constants),
            )
        return self._variants[key]


class TritonLaunch:
    """A kernel on one walk. It takes new tensors to write, and plain inputs that are laid out for the walk.

    It always serves: by PyTorch operations, if the kernel cannot.
    """

    def __init__(self, kernel: TritonKernel, walk: Walk) -> None:
        self._kernel, self._walk = kernel, walk.without_padding()
        self._pattern = Pattern.of(kernel.program, self._walk)
        may_be_aligned = self._pattern.keeps_alignment(kernel.program, self._walk)
        self._vector_places = kernel.vector_places if may_be_aligned else None
        self._unfused = UnfusedKernel(kernel.program).along(walk)

    def __call__(self, tensors: Sequence[Tensor], constants: Sequence[float]) -> None:
        aligned = are_aligned(self._vector_places, tensors)
        variant = self._kernel.variant(self._pattern, aligned, tensors, constants)
        if variant is None:
            self._unfused(tensors, constants)
        else:
            variant.on_walk(self._walk, tensors, constants)
