"""SIMD pieces for the numba kernel, made with the library's formula compiler.

numba calls the C library for each asinh and exponential, one number at a time, and its loops over a
row of ten spend more on their own set-up than on the row. Both cost several times the whole step.
"""

from collections.abc import Callable
from typing import Any

from numba import extending, types
from numba.core import cgutils

from riemopt._compiler.graph import Graph
from riemopt._compiler.llvm.functions import EXPANSIONS
from riemopt._compiler.llvm.simd import F64, I64, Builder, literal
from riemopt._compiler.schedule import copy_nodes

# Scratch arrays have a multiple of LANES columns, and `vectors` a multiple of ROW_LANES.
LANES = 16
ROW_LANES = 4

# numba supplies an intrinsic's first argument, which type checkers cannot know.
intrinsic: Any = extending.intrinsic
Formula = Callable[..., tuple[Any, ...]]
_PAIR = types.UniTuple(types.float64, 2)


def _emitter(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> tuple[Any, Any]:
    """What numba wants of an intrinsic, for `emit(builder, *values)` with arrays unpacked."""

    def generate(context: Any, outer: Any, signature: Any, values: Any) -> Any:
        builder = Builder(outer.block)
        unpacked = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(arguments, values, strict=True)
        ]
        made = emit(builder, *unpacked)
        outer.position_at_end(builder.block)
        return context.get_dummy_value() if made is None else context.make_tuple(outer, result, made)

    return result(*arguments), generate


def _row(b: Builder, matrix: Any, index: Any) -> Any:
    return b.at(matrix.data, b.mul(index, b.extract_value(matrix.shape, 1)))


def _read(b: Builder, row: Any, offset: Any) -> Any:
    return b.convert(b.read(b.at(row, offset), ROW_LANES), F64)


def _apply(b: Builder, formula: Formula, arguments: list[Any]) -> list[Any]:
    """Trace `formula`, and emit it for these vectors."""
    inputs = {f"argument {i}": argument for i, argument in enumerate(arguments)}
    graph = Graph()
    results = formula(*map(graph.input, inputs))
    # Functions are expanded only now, since a formula may take their derivatives.
    expanded = Graph(EXPANSIONS)
    copies = copy_nodes(graph.needed_for(results), expanded)
    outputs, values = [copies[node.number] for node in results], {}
    for node in expanded.needed_for(outputs):
        if node.operation == "literal":
            values[node.number] = literal(F64, arguments[0].type.count, node.detail)
        elif node.operation == "input":
            values[node.number] = inputs[node.detail[0]]
        else:
            values[node.number] = b.compute(node.operation, [values[n.number] for n in node.inputs], F64)
    return [values[node.number] for node in outputs]


def _splats(b: Builder, numbers: Any, lanes: int) -> list[Any]:
    return [b.splat(number, lanes) for number in cgutils.unpack_tuple(b, numbers)]


def evaluate(formula: Formula) -> Any:
    """Make `f(numbers)`, which gives the two results of `formula(*numbers)`."""

    def emit(b: Builder, numbers: Any) -> list[Any]:
        return [b.extract_element(result, I64(0)) for result in _apply(b, formula, _splats(b, numbers, 1))]

    return intrinsic(lambda _, numbers: _emitter(_PAIR, (numbers,), emit))


def columnwise(formula: Formula, reads: tuple[int, ...], writes: tuple[int, ...]) -> Any:
    """Make `f(work, count, constants)`, which runs `formula` on the first `count` columns of `work`.

    The formula takes the rows `reads` and then the tuple of `constants`, and gives the rows `writes`.
    """

    def emit(b: Builder, work: Any, count: Any, constants: Any) -> None:
        # Two registers for each value hide latency, and more would spill.
        lanes = 2 * b.register_lanes(F64)
        shared, rows = _splats(b, constants, lanes), {row: _row(b, work, I64(row)) for row in reads + writes}
        with b.loop(I64(0), count, lanes) as column:
            loaded = [b.read(b.at(rows[row], column), lanes) for row in reads]
            for row, result in zip(writes, _apply(b, formula, loaded + shared), strict=True):
                b.write(result, b.at(rows[row], column))

    return intrinsic(lambda _, work, count, constants: _emitter(types.void, (work, count, constants), emit))


@intrinsic
def measure_row(_: Any, table: Any, index: Any, vectors: Any) -> Any:
    """|y|² and |y − x|², where y is `table[index]` and x is `vectors[0]`."""

    def emit(b: Builder, table: Any, index: Any, vectors: Any) -> list[Any]:
        row, totals = _row(b, table, index), [b.reserve(F64, ROW_LANES) for _ in range(2)]
        for total in totals:
            b.write(literal(F64, ROW_LANES, 0.0), total)
        with b.loop(I64(0), b.extract_value(vectors.shape, 1), ROW_LANES) as k:
            y, x = (_read(b, source, k) for source in (row, vectors.data))
            for total, term in zip(totals, (y, b.fsub(y, x)), strict=True):
                b.write(b.fadd(b.read(total, ROW_LANES), b.fmul(term, term)), total)
        sums = b.fold_rows([b.read(total, ROW_LANES) for total in totals], b.fadd)
        return [b.extract_element(sums, I64(i)) for i in range(2)]

    return _emitter(_PAIR, (table, types.int64, vectors), emit)


@intrinsic
def blend_row(_: Any, table: Any, index: Any, vectors: Any, factors: Any) -> Any:
    """With `factors` p, q, r and e = y − x: add r·e to `vectors[1]`, and make y into p·y + q·e."""

    def emit(b: Builder, table: Any, index: Any, vectors: Any, factors: Any) -> None:
        p, q, r = _splats(b, factors, ROW_LANES)
        rows = _row(b, table, index), vectors.data, _row(b, vectors, I64(1))
        with b.loop(I64(0), b.extract_value(vectors.shape, 1), ROW_LANES) as k:
            y, x, total = (_read(b, row, k) for row in rows)
            e = b.fsub(y, x)
            b.write(b.fadd(b.fmul(p, y), b.fmul(q, e)), b.at(rows[0], k))
            b.write(b.fadd(total, b.fmul(r, e)), b.at(rows[2], k))

    return _emitter(types.void, (table, types.int64, vectors, factors), emit)


@intrinsic
def prefetch_row(_: Any, matrix: Any, index: Any) -> Any:
    """Start to fetch `matrix[index]`."""

    def emit(b: Builder, matrix: Any, index: Any) -> None:
        b.prefetch(_row(b, matrix, index))

    return _emitter(types.void, (matrix, types.int64), emit)
