"""A program as a list of PyTorch operations, whose vectors take turns in a few buffers."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..dtypes import LARGEST_FLOAT32, Precision, saturates
from ..graph import Symbol
from ..ops import OPERATIONS, Value
from ..program import Program
from ..schedule import Schedule
from . import functions
from .functions import BUFFERED, FUNCTIONS, WITH_PRODUCT
from .narrowing import in_range, narrow_nodes, narrowed

# A node's number, and the dtype that its value is held in.
Register = tuple[int, torch.dtype]
_EXPANSIONS: dict[str, Callable[..., Value]] = {"root": ops.sqrt, "detached": lambda x: x}
# These use their buffer only for the terms.
_REDUCTIONS = (functions.dot, functions.peak)


def columns(rows: Tensor, start: int, width: int) -> Tensor:
    return rows if width == rows.shape[-1] else rows.narrow(-1, start, width)


class _Instruction(NamedTuple):
    """`room` is the dtype and width of the buffer that `function` can take as `out`, if any."""

    function: Callable[..., Tensor]
    sources: Sequence[Register]
    target: Register
    room: tuple[torch.dtype, int] | None = None


class _Step(NamedTuple):
    """An instruction on places, with the name of its buffer, and the places that nothing needs after it."""

    function: Callable[..., Tensor]
    sources: list[int]
    target: int
    buffer: Any
    finished: list[int]


class Routine:
    """The operations of `program`, where `wide` is the most precise dtype of the device.

    If it `narrows`, it keeps what it can in float32, and reads values to raise `OutOfRange` where it cannot.
    """

    def __init__(self, program: Program, wide: torch.dtype, narrows: bool = False) -> None:
        schedule = Schedule(program, _EXPANSIONS)
        goals = [schedule.valid, *(piece.value for piece in schedule.pieces)]
        self._precision = Precision(program.dtype if wide == torch.float64 else wide, wide)
        self._narrow = narrow_nodes(program, schedule) if narrows else set()
        # A norm rounds twice more than a sum of squares, which shows only beside float64 inputs.
        dtypes = [operand.dtype for operand in program.operands.values() if operand.size > 1]
        self._takes_norms = wide == torch.float64 and torch.float64 not in dtypes
        self._uses = collections.Counter(source.number for node in schedule.nodes for source in node.inputs)
        self._uses.update(goal.number for goal in goals)
        # The nodes that Python computes, and the registers in which operations want them.
        self._floats: dict[int, Symbol] = {}
        self._lifted: list[Register] = []
        self._inputs: dict[Register, tuple[str, int, int]] = {}
        self._held: dict[int, list[torch.dtype]] = {}
        self._instructions: list[_Instruction] = []
        for node in schedule.nodes:
            self._add(node, program)
        self._results = [self._register(goals[0], torch.bool)]
        self._results += [self._register(goal, self._dtype(goal)) for goal in goals[1:]]
        registers = [
            *self._lifted,
            *self._inputs,
            *(instruction.target for instruction in self._instructions),
        ]
        # While it runs, a register is a place in a list.
        self._places = {register: place for place, register in enumerate(registers)}
        self._steps = _with_buffers(self._instructions, self._results, self._places)

    def _add(self, node: Symbol, program: Program) -> None:
        if node.operation == "input":
            dtype = program.operands[node.detail[0]].dtype
            name, start = node.detail
            self._inputs[node.number, dtype], self._held[node.number] = (name, start, node.width), [dtype]
            if self._narrow and dtype == torch.float64:
                # A recorded sum tells how large the vectors are.
                register = (node.number, dtype)
                self._instructions.append(_Instruction(in_range, [register], (~node.number, dtype)))
        elif all(source.number in self._floats for source in node.inputs):
            self._floats[node.number] = node
        elif not (node.operation == "mul" and self._uses[node.number] == 1):
            self._compute(node)

    def _dtype(self, node: Symbol) -> torch.dtype:
        dtype = self._precision.of(node)
        return torch.float32 if node.number in self._narrow and dtype.is_floating_point else dtype

    def _is_pending(self, node: Symbol) -> bool:
        """A product that is used once waits for its use, which may be able to take it in the same pass."""
        return node.number not in self._held and node.number not in self._floats

    def _compute(self, node: Symbol) -> None:
        function, sources = FUNCTIONS[node.operation], list(node.inputs)
        dtypes, dtype = self._precision.of_inputs(node), self._dtype(node)
        if node.number in self._narrow:
            dtypes = [torch.float32 if kind.is_floating_point else kind for kind in dtypes]
        width = max(source.width for source in sources)
        room = (dtypes[-1], width) if width > 1 and node.operation in BUFFERED else None
        if node.operation == "add" and not self._is_pending(sources[1]):
            sources.reverse()
        last = sources[-1]
        if node.operation in WITH_PRODUCT and self._is_pending(last) and last.extent == node.extent:
            function, sources, dtypes = WITH_PRODUCT[node.operation], [sources[0], *last.inputs], [dtype] * 3
        elif node.operation == "dot" and sources[0] is last and self._takes_norms:
            function, sources, dtypes, room = (
                functions.square_in_range if self._narrow else functions.square,
                [last],
                [dtype],
                None,
            )
        elif node.operation == "peak":
            dtype = dtypes[0]
        registers = list(map(self._register, sources, dtypes))
        self._instructions.append(_Instruction(function, registers, (node.number, dtype), room))
        self._held[node.number] = [dtype]

    def _register(self, node: Symbol, dtype: torch.dtype) -> Register:
        """Where the value of `node` is in this dtype, after whatever it takes to put it there."""
        register = (node.number, dtype)
        if node.number in self._floats:
            self._lifted += [register] * (register not in self._lifted)
            return register
        if self._is_pending(node):
            self._compute(node)
        held = self._held[node.number]
        if dtype not in held:
            function: Callable[..., Tensor] = functools.partial(functions.convert, dtype)
            if saturates(node, held[0], dtype):
                function = narrowed if self._narrow else functions.saturate
            room = (dtype, node.width) if node.width > 1 else None
            self._instructions.append(_Instruction(function, [(node.number, held[0])], register, room))
            held.append(dtype)
        return register

    def shared_values(self, constants: Sequence[float], device: torch.device) -> list[Tensor]:
        """What depends on no tensor."""
        numbers: dict[int, float] = {}
        for number, node in self._floats.items():
            if node.inputs:
                numbers[number] = _on_numbers(node.operation, [numbers[n.number] for n in node.inputs])
            elif node.operation == "constant":
                numbers[number] = constants[node.detail]
            else:
                numbers[number] = 1.0 if node.operation == "ones" else node.detail
        values = []
        for number, dtype in self._lifted:
            value, width = numbers[number], self._floats[number].width
            if dtype == torch.float32 and abs(value) > LARGEST_FLOAT32:
                value = math.copysign(math.inf, value)
            values.append(torch.full((width,), value, dtype=dtype, device=device))
        return values

    def __call__(
        self,
        operands: dict[str, Tensor],
        batch: tuple[int, ...],
        shared: Sequence[Tensor],
        buffers: dict[Any, Tensor],
        targets: Sequence[Tensor | None] = (),
    ) -> list[Tensor]:
        """Which points are valid, then each piece's value, for operands that broadcast to `batch`.

        The values last until `buffers` is used again, for a batch of the same shape. A value is
        written straight to its piece's entry in `targets`, where that saves a copy.
        """
        places = self._places
        inputs = [columns(operands[name], start, width) for name, start, width in self._inputs.values()]
        values: list[Any] = [*shared, *inputs, *[None] * len(self._steps)]
        pairs = zip(self._results[1:], targets, strict=False)
        direct = {places[r]: t for r, t in pairs if t is not None and t.dtype == r[1]}
        for function, sources, target, buffer, finished in self._steps:
            arguments = [values[source] for source in sources]
            if buffer is not None and any(argument.shape[:-1] == batch for argument in arguments):
                out = None if function in _REDUCTIONS else direct.get(target)
                if out is None and buffer not in buffers:
                    (dtype, width), _ = buffer
                    buffers[buffer] = arguments[0].new_empty(*batch, width, dtype=dtype)
                values[target] = function(*arguments, out=buffers[buffer] if out is None else out)
            else:
                values[target] = function(*arguments)
            for place in finished:
                values[place] = None
        # An input that is passed on as it is may be overwritten first.
        return [values[places[r]].clone() if r in self._inputs else values[places[r]] for r in self._results]


def _on_numbers(operation: str, operands: Sequence[float]) -> float:
    try:
        return OPERATIONS[operation].on_numbers(*operands)
    except (ArithmeticError, ValueError):
        # Python raises where a tensor would become infinite or NaN.
        return FUNCTIONS[operation](*torch.tensor(operands, dtype=torch.float64, device="cpu")).item()


def _with_buffers(
    instructions: Sequence[_Instruction], results: Sequence[Register], places: dict[Register, int]
) -> list[_Step]:
    last_use = {source: i for i, instruction in enumerate(instructions) for source in instruction.sources}
    free: dict[Any, list[Any]] = collections.defaultdict(list)
    occupied: dict[Register, Any] = {}
    steps = []
    for i, instruction in enumerate(instructions):
        finished = [s for s in dict.fromkeys(instruction.sources) if last_use[s] == i and s not in results]
        for buffer in [occupied.pop(source) for source in finished if source in occupied]:
            free[buffer[0]].append(buffer)
        room, buffer = instruction.room, None
        if room is not None:
            buffer = free[room].pop() if free[room] else (room, i)
            if instruction.function in _REDUCTIONS:
                free[room].append(buffer)
            else:
                occupied[instruction.target] = buffer
        sources, done = ([places[r] for r in registers] for registers in (instruction.sources, finished))
        steps.append(_Step(instruction.function, sources, places[instruction.target], buffer, done))
    return steps
