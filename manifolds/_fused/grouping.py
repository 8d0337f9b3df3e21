"""Adding up the repeated rows of a sparse gradient by hashing: several times faster than sorting them.

This is LLVM code rather than a numba function because loading numba would add a second to the first step.
"""

import ctypes
import functools
from typing import Any

import torch
from llvmlite import ir

from .kernel import compile_source
from .simd import F32, F64, I32, I64, Builder

Tensor = torch.Tensor

_LANES = 8
# An odd number near 2⁶⁴ over the golden ratio, which spreads consecutive rows over the high bits.
_SPREAD = 0x9E3779B97F4A7C15 - 2**64


def sum_by_row(index: Tensor, values: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The distinct entries of `index`, which must lie below `length`, and the sum of `values` for each."""
    index, values = index.contiguous(), values.detach().contiguous()
    bits = max(min(4 * len(index), length) - 1, 1).bit_length()
    # A table with a slot for every row needs no hash, and has no collisions.
    factor, shift = (1, 0) if length <= 1 << bits else (_SPREAD, 64 - bits)
    places = index.new_full((1 << bits,), -1, dtype=torch.int32)
    rows, sums = torch.empty_like(index), torch.empty_like(values)
    pointers = [tensor.data_ptr() for tensor in (index, places, rows, values, sums)]
    sizes = [len(index), values.numel() // len(index), length, factor, shift, len(places) - 1]
    job = (ctypes.c_int64 * 12)(-1, *pointers, *sizes)
    _kernel(values.dtype)(job)
    if job[0] < 0:
        raise IndexError(f"a sparse gradient names a row outside its {length} rows")
    return rows[: job[0]], sums[: job[0]]


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    """A function of the job above, which leaves the number of distinct rows in its first word."""
    module, element = ir.Module("riemopt"), {torch.float32: F32, torch.float64: F64}[dtype]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "kernel")
    b, job = Builder(function.append_basic_block()), function.args[0]
    words = [b.load(b.at(job, i)) for i in range(1, 12)]
    kinds = zip(words, (I64, I32, I64, element, element), strict=False)
    index, places, rows, values, sums = (b.inttoptr(word, kind.as_pointer()) for word, kind in kinds)
    entries, width, length, factor, shift, last_slot = words[5:]
    count, slot = b.alloca(I64), b.alloca(I64)
    b.store(I64(0), count)

    with b.loop(I64(0), entries, 1) as entry:
        row = b.load(b.at(index, entry))
        with b.if_then(b.icmp_unsigned(">=", row, length), likely=False):
            b.ret_void()

        # Probe until a slot is empty or holds this row.
        b.store(b.lshr(b.mul(row, factor), shift), slot)
        probe = b.append_basic_block("probe")
        b.branch(probe)
        b.position_at_end(probe)
        cell = b.at(places, b.load(slot))
        found = b.sext(b.load(cell), I64)
        seen = b.icmp_signed(">=", found, I64(0))
        place = b.select(seen, found, b.load(count))
        with b.if_then(b.and_(seen, b.icmp_signed("!=", b.load(b.at(rows, place)), row))):
            b.store(b.and_(b.add(b.load(slot), I64(1)), last_slot), slot)
            b.branch(probe)
        b.store(b.trunc(place, I32), cell)
        b.store(row, b.at(rows, place))
        b.store(b.add(b.load(count), b.zext(b.not_(seen), I64)), count)

        with b.loop(I64(0), width, _LANES) as offset:
            mask = b.first_lanes(b.sub(width, offset), _LANES)
            term = b.read(b.at(values, b.add(b.mul(entry, width), offset)), _LANES, mask)
            total = b.at(sums, b.add(b.mul(place, width), offset))
            with b.if_else(seen) as (repeated, first):
                with repeated:
                    b.write(b.fadd(b.read(total, _LANES, mask), term), total, mask)
                with first:
                    b.write(term, total, mask)
    b.store(b.load(count), job)
    b.ret_void()
    return compile_source(str(module))
