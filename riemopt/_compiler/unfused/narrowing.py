"""The part of a float32 map that can stay in float32, which moves half as much memory as float64."""

import torch
from torch import Tensor

from ..graph import Extent, Symbol
from ..program import Program
from ..schedule import Schedule

# Products of two numbers up to this size, and their sums, are well within float32.
_LARGEST = 1e17


class OutOfRange(ArithmeticError):
    """These points need float64 throughout."""


def narrow_nodes(program: Program, schedule: Schedule) -> set[int]:
    """The vectors and inner products of gentle operands, and the results that only scale an input."""
    found: set[int] = set()
    if any(operand.dtype != torch.float32 for operand in program.operands.values() if operand.size > 1):
        return found
    gentle: set[int] = set()
    for node in schedule.nodes:
        is_gentle = node.operation == "input" and node.detail[0] in program.gentle
        if is_gentle or any(source.number in gentle for source in node.inputs):
            gentle.add(node.number)
            if node.extent == Extent.COORDINATE or (node.operation == "dot" and not _squares_input(node)):
                found.add(node.number)
    used = {source.number for node in schedule.nodes for source in node.inputs}
    for piece in schedule.pieces:
        node = piece.value
        scales_input = node.is_scaled_vector and max(node.inputs, key=lambda n: n.extent).operation == "input"
        if scales_input and node.number not in used:
            found.add(node.number)
    # The sum of two inputs is rounded once either way.
    widely_used = {s.number for node in schedule.nodes if node.number not in found for s in node.inputs}
    for node in schedule.nodes:
        joins_inputs = node.operation in ("add", "sub") and all(s.operation == "input" for s in node.inputs)
        if joins_inputs and all(s.width > 1 for s in node.inputs) and node.number in used - widely_used:
            found.add(node.number)
    return found


def _squares_input(dot: Symbol) -> bool:
    return dot.inputs[0] is dot.inputs[1] and dot.inputs[0].operation == "input"


def in_range(numbers: Tensor) -> Tensor:
    """Factors and sums as they are, unless one is NaN, or so large that float32 might not do."""
    least, greatest = numbers.aminmax()
    if not (least.item() > -_LARGEST and greatest.item() < _LARGEST):
        raise OutOfRange
    return numbers


def narrowed(factors: Tensor) -> Tensor:
    return in_range(factors.float())
