"""A program as a list of PyTorch operations, whose vectors take turns in a few buffers."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dtypes import LARGEST_FLOAT32, Precision, saturates
from ..graph import Symbol
from ..ops import OPERATIONS
from ..program import Program
from ..schedule import Schedule
from . import functions
from .functions import BUFFERED, FUNCTIONS, PROMOTING, REDUCTIONS
from .guards import EXPANSIONS, without_idle_guards
from .narrowing import in_range, narrow_nodes, narrowed
from .terms import Call, Cover


class Register(NamedTuple):
    """A node's value in a dtype; or, if it has a `role`, something else that belongs to that node."""

    node: int
    dtype: torch.dtype
    role: str = ""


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

    Args:
        on_cpu: Other devices convert an operation's operands and result inside its kernel, at no cost.
        narrows: Keep what can be in float32, and read values to raise `OutOfRange` where it cannot.
    """

    def __init__(self, program: Program, wide: torch.dtype, *, on_cpu: bool, narrows: bool) -> None:
        schedule = Schedule(without_idle_guards(program), EXPANSIONS)
        goals = [schedule.valid, *(piece.value for piece in schedule.pieces)]
        self._graph, self._on_cpu = schedule.graph, on_cpu
        self._precision = Precision(program.dtype if wide == torch.float64 else wide, wide)
        self._narrow = narrow_nodes(program, schedule) if narrows else set()
        # A norm rounds twice more than a sum of squares, which shows only beside float64 inputs.
        dtypes = [operand.dtype for operand in program.operands.values() if operand.size > 1]
        self._takes_norms = on_cpu and wide == torch.float64 and torch.float64 not in dtypes
        self._cover = Cover(schedule.nodes, goals, on_cpu=on_cpu)
        # The results that nothing else reads, and the dtypes in which they are stored.
        self._last = {
            piece.value.number: operand.dtype
            for piece in schedule.pieces
            if self._cover.uses[piece.value.number] == 1
            and (operand := program.operands[piece.name]).dtype.is_floating_point
            and not (on_cpu or operand.summed)
        }
        # The registers that Python fills.
        self._lifted: dict[Register, Symbol] = {}
        self._inputs: dict[Register, tuple[str, int, int]] = {}
        self._held: dict[int, list[torch.dtype]] = {}
        self._instructions: list[_Instruction] = []
        for node in schedule.nodes:
            if node.operation == "input":
                self._read(node, program.operands[node.detail[0]].dtype)
        for node, call in self._cover.calls:
            self._compute(node, call)
        self._results = [self._register(goals[0], torch.bool)]
        self._results += [self._register(g, self._held.get(g.number, [self._dtype(g)])[0]) for g in goals[1:]]
        self._floats = self._graph.needed_for(self._lifted.values())
        registers = [*self._lifted, *self._inputs, *(step.target for step in self._instructions)]
        # While it runs, a register is a place in a list.
        self._places = {register: place for place, register in enumerate(registers)}
        self._steps = _with_buffers(self._instructions, self._results, self._places)

    def _read(self, node: Symbol, dtype: torch.dtype) -> None:
        register, (name, start) = Register(node.number, dtype), node.detail
        self._inputs[register], self._held[node.number] = (name, start, node.width), [dtype]
        if self._narrow and dtype == torch.float64:
            # A recorded sum tells how large the vectors are.
            self._instructions.append(_Instruction(in_range, [register], register._replace(role="check")))

    def _dtype(self, node: Symbol) -> torch.dtype:
        dtype = self._precision.of(node)
        return torch.float32 if node.number in self._narrow and dtype.is_floating_point else dtype

    def _compute(self, node: Symbol, call: Call) -> None:
        dtypes, result = self._precision.of_inputs(node), Register(node.number, self._dtype(node))
        if node.number in self._narrow:
            dtypes = [torch.float32 if kind.is_floating_point else kind for kind in dtypes]
        source = call.sources[0]
        if call.operation == "dot" and source is call.sources[1] and self._takes_norms:
            function = functions.square_in_range if self._narrow else functions.square
            self._emit(function, [self._register(source, result.dtype)], result)
        elif call.operation in REDUCTIONS:
            (each, reduce), terms = REDUCTIONS[call.operation], Register(node.number, dtypes[0], "terms")
            self._call(Call(each, call.sources), dtypes, terms, source.width)
            is_stored = self._last.get(node.number) == terms.dtype
            self._emit(reduce, [terms], terms._replace(role=""), 1 if is_stored else None)
        else:
            dtypes = dtypes if call.operation == node.operation else dtypes[-1:] * len(call.sources)
            width = node.width if node.width > 1 and call.operation in BUFFERED else None
            if node.number in self._last and call.operation in PROMOTING and call.operation in BUFFERED:
                result, width = Register(node.number, self._last[node.number]), node.width
            self._call(call, dtypes, result, width)

    def _call(self, call: Call, dtypes: list[torch.dtype], target: Register, width: int | None) -> None:
        dtype = dtypes[-1]
        if not self._on_cpu and call.operation in PROMOTING:
            if call.operation == "mul" and not any(self._has(source, dtype) for source in call.sources):
                # This widens both factors, with no copy of either.
                call = Call("add_product", [self._graph.lift(-0.0), *call.sources], [self._graph.lift(1.0)])
            dtypes = self._as_held(call.sources, dtype)
        registers = list(map(self._register, call.sources, dtypes))
        registers += [self._lift(number, dtype, role="float") for number in call.numbers]
        self._emit(FUNCTIONS[call.operation], registers, target, width)

    def _emit(
        self, function: Any, sources: list[Register], target: Register, width: int | None = None
    ) -> None:
        """With a `width`, the function takes a buffer of that width for its result."""
        room = None if width is None else (target.dtype, width)
        self._instructions.append(_Instruction(function, sources, target, room))
        if not target.role:
            self._held.setdefault(target.node, []).append(target.dtype)

    def _has(self, node: Symbol, dtype: torch.dtype) -> bool:
        return self._cover.is_float(node) or dtype in self._held[node.number]

    def _as_held(self, sources: Sequence[Symbol], dtype: torch.dtype) -> list[torch.dtype]:
        """The dtypes in which to pass `sources`. One of `dtype` makes PyTorch work in that or a wider one."""
        found = [dtype if self._has(source, dtype) else self._held[source.number][0] for source in sources]
        found = [dtype if kind is torch.bool else kind for kind in found]
        return found if dtype in found else [dtype, *found[1:]]

    def _lift(self, node: Symbol, dtype: torch.dtype, role: str = "") -> Register:
        self._lifted[register := Register(node.number, dtype, role)] = node
        return register

    def _register(self, node: Symbol, dtype: torch.dtype) -> Register:
        """Where the value of `node` is in this dtype, after whatever it takes to put it there."""
        if self._cover.is_float(node):
            return self._lift(node, dtype)
        register, held = Register(node.number, dtype), self._held[node.number]
        if dtype not in held:
            function: Callable[..., Tensor] = functools.partial(functions.convert, dtype)
            if saturates(node, held[0], dtype):
                function = narrowed if self._narrow else functions.saturate
            self._emit(
                function, [Register(node.number, held[0])], register, node.width if node.width > 1 else None
            )
        return register

    def shared_values(self, constants: Sequence[float], fill: Callable[..., Tensor]) -> list[Any]:
        """What depends on no tensor: a call's numbers, and the rest as `fill(value, width, dtype)`."""
        numbers: dict[int, float] = {}
        for node in self._floats:
            if node.inputs:
                numbers[node.number] = _on_numbers(node.operation, [numbers[n.number] for n in node.inputs])
            elif node.operation == "constant":
                numbers[node.number] = constants[node.detail]
            else:
                numbers[node.number] = 1.0 if node.operation == "ones" else node.detail
        values = []
        for (number, dtype, role), node in self._lifted.items():
            value = float(numbers[number])
            if dtype == torch.float32 and abs(value) > LARGEST_FLOAT32:
                value = math.copysign(math.inf, value)
            values.append(value if role else fill(value, node.width, dtype))
        return values

    def __call__(
        self,
        operands: dict[str, Tensor],
        batch: tuple[int, ...],
        shared: Sequence[Any],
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
        direct = {places[r]: t for r, t in pairs if t is not None and t.dtype == r.dtype}
        for function, sources, target, buffer, finished in self._steps:
            arguments = [values[source] for source in sources]
            if buffer is not None and any(type(a) is not float and a.shape[:-1] == batch for a in arguments):
                out = direct.get(target)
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
            buffer = occupied[instruction.target] = free[room].pop() if free[room] else (room, i)
        sources, done = ([places[r] for r in registers] for registers in (instruction.sources, finished))
        steps.append(_Step(instruction.function, sources, places[instruction.target], buffer, done))
    return steps
