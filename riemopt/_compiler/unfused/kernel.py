"""A program run as PyTorch operations, on one block of points after another."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from riemopt._support.devices import wide_dtype
from riemopt._support.modes import has_values, is_dense, is_eager_cpu

from ..memory import UnfitTensor, check_rows
from ..program import Program
from ..walk import Walk
from .narrowing import OutOfRange
from .routine import Routine, columns

# Coordinates in a block. A CPU wants them near its cache; elsewhere this only bounds the memory.
_CPU_BLOCK = 1 << 18
_DEVICE_BLOCK = 1 << 26
# With fewer points than this, calling each per-point operation costs more than running it.
_FEWEST_POINTS = 3000


def _filled(device: torch.device, value: float, width: int, dtype: torch.dtype) -> Tensor:
    return torch.full((width,), value, dtype=dtype, device=device)


@functools.lru_cache(1024)
def _kept(stream: object, device: torch.device, bits: str, width: int, dtype: torch.dtype) -> Tensor:
    """Filling one takes a launch. Only the stream that did so is sure to find it done."""
    return _filled(device, float.fromhex(bits), width, dtype)


def _stream_of(device: torch.device) -> object:
    accelerator = torch.accelerator.current_accelerator()
    has_streams = accelerator is not None and accelerator.type == device.type
    return torch.accelerator.current_stream(device) if has_streams else None


class UnfusedKernel:
    """Offers what a compiled kernel does. Off the CPU it reads no value back."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._routines: dict[tuple[torch.dtype, bool, bool], Routine] = {}
        self._last: tuple[Any, ...] = ()
        self._rows = [
            (name, o.dtype, o.size, "" if o.shared else o.index) for name, o in program.operands.items()
        ]
        self._widest = max(operand.size for operand in program.operands.values())

    def __call__(
        self,
        count: int,
        tensors: Sequence[Tensor],
        constants: Sequence[float] = (),
        tally: Tensor | None = None,
    ) -> int:
        """Run on `count` points. Returns how many were invalid; or adds that to `tally`, and returns 0.

        Off the CPU an index may have repeats, if they have equal inputs.
        """
        if not all(is_dense(tensor) and tensor.device == tensors[0].device for tensor in tensors):
            raise UnfitTensor("a program takes ordinary tensors on one device")
        check_rows(self._rows, count, tensors)
        routine, shared = self._prepare(tensors, constants)
        operands, mask = self.program.operands, self.program.mask
        invalid = 0
        buffers: dict[Any, Any] = {}
        with torch.no_grad():
            tables = {
                name: t.view(-1, o.size) for (name, o), t in zip(operands.items(), tensors, strict=True)
            }
            has_index = any(operand.index for operand in operands.values())
            # A row that an index repeats in a later block would be stepped twice.
            is_whole = has_index and not is_eager_cpu(tensors[0])
            for rows in [slice(0, count)] if is_whole else self._blocks(count, 1, tensors[0]):
                block = {name: self._read(tables, name, rows) for name in operands}
                batch = (rows.stop - rows.start,)
                valid, *values = routine(block, batch, shared, buffers.setdefault(batch, {}))
                valid = valid.expand(*batch, 1)
                failed = (~valid if mask is None else ~valid & block[mask]).sum()
                written: Tensor | None = valid if mask is None else valid & block[mask]
                if tally is not None:
                    tally += failed
                elif is_eager_cpu(failed):
                    invalid += int(failed)
                    written = None if mask is None and not failed else written
                self._write(tables, block, rows, values, written)
        return invalid

    def _read(self, tables: dict[str, Tensor], name: str, rows: slice) -> Tensor:
        operand, table = self.program.operands[name], tables[name]
        if operand.index is not None:
            return table.index_select(0, tables[operand.index][rows, 0])
        return table if operand.shared else table[rows]

    def _write(
        self,
        tables: dict[str, Tensor],
        block: dict[str, Tensor],
        rows: slice,
        values: Sequence[Tensor],
        written: Tensor | None,
    ) -> None:
        for piece, value in zip(self.program.pieces, values, strict=True):
            target = columns(block[piece.name], piece.start, piece.width)
            if written is None:
                target.copy_(value)
            else:
                torch.where(written, value.to(target.dtype), target, out=target)
        for name in self.program.written:
            if (index := self.program.operands[name].index) is not None:
                tables[name].index_copy_(0, tables[index][rows, 0], block[name])

    def along(self, walk: Walk) -> "UnfusedLaunch":
        return UnfusedLaunch(self, walk)

    def _prepare(
        self, tensors: Sequence[Tensor], constants: Sequence[float], *, narrows: bool = False
    ) -> tuple[Routine, Any]:
        like, values = tensors[0], tuple(constants)
        key = (wide_dtype(like), like.is_cpu, narrows)
        if key not in self._routines:
            self._routines[key] = Routine(self.program, key[0], on_cpu=like.is_cpu, narrows=narrows)
        routine, device = self._routines[key], like.device
        # A CUDA graph would go on reading a number that was kept, after its memory had been freed.
        if not has_values(like):
            return routine, routine.shared_values(values, functools.partial(_filled, device))
        stream = None if device.type == "cpu" else _stream_of(device)
        last = self._last
        if last[:4] != (routine, values, device, stream):
            shared = routine.shared_values(values, lambda v, *form: _kept(stream, device, v.hex(), *form))
            last = self._last = routine, values, device, stream, shared
        return routine, last[4]

    def _blocks(self, length: int, points_each: int, like: Tensor) -> Iterator[slice]:
        """Nearly equal stretches of an axis, each entry of which holds so many points."""
        points = _DEVICE_BLOCK // self._widest
        if like.is_cpu:
            points = max(_CPU_BLOCK // self._widest, min(_FEWEST_POINTS, 4 * _CPU_BLOCK // self._widest))
        blocks = max(length * points_each // max(points, 1), 1)
        size = max(math.ceil(length / blocks), 1)
        return (slice(start, min(start + size, length)) for start in range(0, length, size))


class UnfusedLaunch:
    """A kernel on one walk. It takes new tensors to write, and inputs laid out as the walk was told."""

    def __init__(self, kernel: UnfusedKernel, walk: Walk) -> None:
        self._kernel, self._walk = kernel, walk.without_padding()

    @torch.inference_mode()
    def __call__(self, tensors: Sequence[Tensor], constants: Sequence[float]) -> None:
        try:
            self._run(tensors, *self._kernel._prepare(tensors, constants, narrows=is_eager_cpu(tensors[0])))
        except OutOfRange:
            self._run(tensors, *self._kernel._prepare(tensors, constants))

    def _run(self, tensors: Sequence[Tensor], routine: Routine, shared: Any) -> None:
        program, (length, *others) = self._kernel.program, self._walk.sizes
        views = {name: self._view(name, t) for name, t in zip(program.operands, tensors, strict=True)}
        sums = {
            name: torch.zeros_like(view, dtype=wide_dtype(view))
            for name, view in views.items()
            if program.operands[name].summed
        }
        buffers: dict[Any, Any] = {}
        for rows in self._kernel._blocks(length, math.prod(others), tensors[0]):
            block, batch = views | sums, (rows.stop - rows.start, *others)
            if batch[0] < length:
                block = {name: t[rows] if t.shape[0] > 1 else t for name, t in block.items()}
            targets = [columns(block[piece.name], piece.start, piece.width) for piece in program.pieces]
            direct = [None if p.name in sums else t for p, t in zip(program.pieces, targets, strict=True)]
            _, *values = routine(block, batch, shared, buffers.setdefault(batch, {}), direct)
            for piece, target, value in zip(program.pieces, targets, values, strict=True):
                if piece.name in sums:
                    target += value.expand(*batch, piece.width).sum_to_size(target.shape)
                elif value is not target:
                    target.copy_(value)
        for name, total in sums.items():
            views[name].copy_(total)

    def _view(self, name: str, tensor: Tensor) -> Tensor:
        """The operand with an axis for each of the walk's, of length 1 where its points share a row."""
        operand, walk = self._kernel.program.operands[name], self._walk
        if operand.strided:
            return tensor.as_strided((*walk.shape(name), operand.size), (*walk.strides[name], 1))
        return tensor.view(1) if operand.shared else tensor.view(*walk.sizes, operand.size)
