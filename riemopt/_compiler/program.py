"""A formula, traced on the operands of a kernel. Every back end starts from this."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .graph import Extent, Graph, Matrix, Symbol, common_spans, piece_of
from .ops import Value


@dataclass(frozen=True)
class Operand:
    """A tensor that a kernel reads, writes, or both. By default it is contiguous, and point i has row i.

    Attributes:
        dtype: float32, float64, int64 or bool; or, but for LLVM, half precision.
        shape: What it holds for one point: `()`, `(width,)`, or `(n, p)` for a small matrix.
        index: The int64 operand that gives each point's row in this one.
        strided: Whether a `Walk` gives each point's row instead.
        shared: Whether it is one number for all points.
        summed: Whether it is a strided result in which the points that share a row are added up.
    """

    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    index: str | None = None
    strided: bool = False
    shared: bool = False
    summed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_count(self) -> bool:
        return self.dtype == torch.int64 and self.size == 1


class Result(NamedTuple):
    """New values for operands, by name. Points that are not `valid` are counted and left unwritten."""

    values: Mapping[str, Value]
    valid: Value = True


class Piece(NamedTuple):
    """A stretch of one point's row in an operand, and what is written there."""

    name: str
    start: int
    width: int
    value: Symbol


Formula = Callable[[dict[str, Value], list[Value]], Result]


class Program:
    """What a kernel computes for one point.

    Args:
        formula: Called once, with a symbol for each operand (by name) and a list of constants. It is
            written in `ops`, and returns a `Result`.
        operands: The tensors that the kernel works on.
        constants: How many floats the kernel takes at each call.
        dtype: The precision of arithmetic on coordinates. Dot products and per-point arithmetic are
            always float64.
        rank: The number of axes in the `Walk` of the strided operands.
        mask: A bool operand. Points where it is false are neither written nor counted. Not for LLVM.

    Attributes:
        gentle: Operands on which the results depend through terms that do not cancel much. A back end
            may keep whatever is computed from them in their own dtype, but for their squares.
        is_moderate: Whether the vectors that the formula computes have products within the range of `dtype`.
    """

    def __init__(
        self,
        formula: Formula,
        operands: Mapping[str, Operand],
        *,
        constants: int = 0,
        dtype: torch.dtype = torch.float64,
        rank: int = 0,
        mask: str | None = None,
    ) -> None:
        self.mask = mask
        self.gentle: Collection[str] = ()
        self.is_moderate = False
        self.operands, self.constants, self.dtype, self.rank = operands, constants, dtype, rank
        graph = Graph()
        inputs = {name: operand_symbol(graph, name, operand) for name, operand in operands.items()}
        result = formula(inputs, [graph.leaf("constant", Extent.SHARED, i) for i in range(constants)])
        self.valid = graph.lift(result.valid)
        self.pieces: list[Piece] = []
        for name, value in result.values.items():
            if isinstance(value, Matrix):
                self.pieces += [Piece(name, i, 1, graph.lift(v)) for i, v in enumerate(value.entries.flat)]
                continue
            # With the same cuts in all results, no piece is overwritten before another has read it.
            for start, width in common_spans(result.values.values(), operands[name].size):
                self.pieces.append(Piece(name, start, width, graph.lift(piece_of(value, start, width))))
        self.nodes = graph.needed_for([self.valid, *(piece.value for piece in self.pieces)])
        self.written = list(result.values)

    def is_rough(self, reduction: Symbol) -> bool:
        """Whether `dtype` will do for an inner product, since one of its vectors is rounded already."""
        return self.is_moderate and reduction.operation == "dot" and any(v.inputs for v in reduction.inputs)


def operand_symbol(graph: Graph, name: str, operand: Operand) -> Value:
    if operand.shared:
        return graph.leaf("input", Extent.SHARED, (name, 0))
    if len(operand.shape) < 2:
        return graph.input(name, 0, operand.size)
    entries = [graph.input(name, offset) for offset in range(operand.size)]
    return Matrix(np.array(entries, dtype=object).reshape(operand.shape))
