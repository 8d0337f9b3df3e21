"""Triton's spelling of types and operations, and the text of a function."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..llvm.functions import EXPANSIONS as CPU_EXPANSIONS

F32, F64 = torch.float32, torch.float64
# The columns, and the tiles' partial sums, that the closing kernel takes at once.
FINISH_COLUMNS, _FINISH_PARTS = 8, 256

TYPES = {
    torch.bool: "tl.int1",
    **{t: str(t).replace("torch", "tl") for t in (torch.float16, torch.bfloat16, F32, F64, torch.int64)},
}
BITS = {F32: "tl.int32", F64: "tl.int64"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_TEMPLATES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    **{sign: f"{{0}} {sign} {{1}}" for sign in ("<", "<=", "==", "!=")},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "sin", "cos")},
    **dict.fromkeys(("where", "rarely"), "tl.where({0}, {1}, {2})"),
    "neg": "-{0}",
    "not": "~{0}",
    "evaluated": "{0}",
    "larger": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "round": "tl.floor({0} + 0.5)",
    "power_of_two": "(({0}.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)",
    "exponent": "(({0}.to(tl.int64, bitcast=True) >> 52) - 1023).to(tl.float64)",
}
# Triton's usual ones only approximate in float32.
_IN_FLOAT32 = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
# Triton has no `expm1`, `asinh` or `atan2` that its interpreter can run, so these are the CPU's series.
EXPANSIONS = {name: expansion for name, expansion in CPU_EXPANSIONS.items() if name not in _TEMPLATES}


def spell(operation: str, dtype: torch.dtype, operands: list[str]) -> str:
    templates = _IN_FLOAT32 if dtype == F32 and operation in _IN_FLOAT32 else _TEMPLATES
    return templates[operation].format(*operands)


def literal(number: float, dtype: torch.dtype) -> str:
    # Triton may take a bare number for a float32.
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full((1,), {text}, {TYPES[dtype]})"


def as_block(scalar: str) -> str:
    """The interpreter takes the comparison of two scalars for a number, once it is broadcast."""
    return f"tl.broadcast_to({scalar}, (1,))"


class TritonSource(NamedTuple):
    """The text of a function with this name, whose parameters are some pointers and then some integers."""

    name: str
    pointers: list[str]
    integers: list[str]
    lines: list[str]
    callees: tuple["TritonSource", ...] = ()

    def __str__(self) -> str:
        parameters = ", ".join([*self.pointers, *(f"{name}: tl.int64" for name in self.integers)])
        return "\n    ".join([f"def {self.name}({parameters}):", *self.lines]) + "\n"

    def as_kernel(self) -> "TritonSource":
        """For lines that expect the variable `program`: those that take it from the launch."""
        return self._replace(lines=["program = tl.program_id(0).to(tl.int64)", *self.lines])


def finishing_source(sums: Mapping[str, tuple[int, torch.dtype]]) -> TritonSource:
    """A kernel that adds up the tiles' partial sums, always in the same order, into rows of these sizes."""
    width = sum(size for size, _ in sums.values())
    lines = [
        f"column = tl.program_id(0) * {FINISH_COLUMNS} + tl.arange(0, {FINISH_COLUMNS})[None, :]",
        f"part = tl.arange(0, {_FINISH_PARTS})[:, None].to(tl.int64)",
        f"sums = tl.full(({_FINISH_PARTS}, {FINISH_COLUMNS}), 0, tl.float64)",
        "first = parts.to(tl.int64) * 0",
        "while first < parts:",
        f"    inside = (first + part < parts) & (column < {width})",
        f"    sums += tl.load(partial + (first + part) * {width} + column, inside, other=0)",
        f"    first += {_FINISH_PARTS}",
        "total = tl.reduce(sums, 0, add, keep_dims=True)",
    ]
    start = 0
    for pointer, (size, dtype) in sums.items():
        inside = f"(column >= {start}) & (column < {start + size})"
        lines.append(f"tl.store({pointer} + (column - {start}), total.to({TYPES[dtype]}), {inside})")
        start += size
    return TritonSource("riemopt_sum", ["partial", *sums], ["parts"], lines)
