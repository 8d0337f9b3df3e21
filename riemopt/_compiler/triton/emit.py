"""Triton source for a `Program`.

Each of Triton's programs takes a tile of points. A per-point number has an entry for each of them, and a
vector is a few blocks of columns side by side, or one block at a time in a loop. Offsets of rows are int64.

Programs cannot wait for each other. So where several share a long row, each sweep is a stage with a launch of
its own, and the stages pass their sums on through the point's `notes`.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..dtypes import LARGEST_FLOAT32, Precision, saturates
from ..graph import REDUCTIONS, Extent, Symbol
from ..program import Piece, Program
from ..schedule import Schedule, Sweep
from .source import BITS, EXPANSIONS, F32, F64, TYPES, TritonSource, as_block, literal, spell
from .tile import ALIGNMENT, Pattern, Tiling, power_of_two


class _Block(NamedTuple):
    """Some coordinates of the tile's rows. `inside` is None unless the block may run past a row's end."""

    columns: str
    inside: str | None


class TritonEmitter:
    """A stage takes the operands, a spare pointer and the notes; then the count, constants' bits and walk.

    With a walk, the spare pointer is to the partial sums, and a summed operand that is not pooled there
    stands for a table with a row for each point. Without one, it is to the tally of invalid points.

    Attributes:
        notes_size: How many float64 numbers of notes a point needs.
        stages: The functions to launch in turn. Their lines expect the variable `program`.
    """

    def __init__(self, program: Program, pattern: Pattern, aligned: bool) -> None:
        self.program, self.pattern, self.aligned = program, pattern, aligned
        self.schedule = schedule = Schedule(program, EXPANSIONS)
        self.precision = Precision(program.dtype, F64)
        self.tiling = Tiling.of(program, aligned)
        self.pooled = pattern.pooled(program)
        self.pooled_size = sum(program.operands[name].size for name in self.pooled)
        self._pointers = {name: f"operand{i}" for i, name in enumerate(program.operands)}
        # Where each node starts in the notes. A point's own numbers are there too, since one program
        # overwrites them while others have yet to start.
        self._notes: dict[int, int] = {}
        self.notes_size = 0
        for node in schedule.nodes if self.tiling.shares > 1 else ():
            if node.operation in REDUCTIONS or (node.operation == "input" and node.extent == Extent.POINT):
                self._notes[node.number] = self.notes_size
                self.notes_size += self.tiling.shares if node.inputs else 1
        self._last_stage = max(schedule.depth, 1) if self._notes else 0
        self.stages = [self._emit_stage(stage) for stage in range(self._last_stage + 1)]

    def _emit_stage(self, stage: int) -> TritonSource:
        self._stage, self._indent = stage, ""
        self._lines: list[str] = []
        self._names = (f"v{i}" for i in itertools.count())
        # The variable that holds each expression, and each node in each block.
        self._expressions: dict[str, str] = {}
        self._values: dict[tuple[int, _Block | None], str] = {}
        self._find_points()
        self._sum_up()
        if stage == self._last_stage:
            self._finish()
        integers = [
            "count",
            *(f"constant{i}" for i in range(self.program.constants)),
            *(f"size{axis}" for axis in range(1, self.pattern.rank)),
            *(self._stride(name, axis) for name, axis in self.pattern.open_strides()),
        ]
        pointers = [*self._pointers.values(), "spare", "notes"]
        return TritonSource("riemopt_kernel", pointers, integers, self._lines)

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def _let(self, expression: str) -> str:
        if expression not in self._expressions:
            name = self._expressions[expression] = next(self._names)
            self._line(f"{name} = {expression}")
        return self._expressions[expression]

    def _find_points(self) -> None:
        points, shares, mask = self.tiling.points, self.tiling.shares, self.program.mask
        self._line(f"tile, share = program // {shares}, (program % {shares}).to(tl.int32)")
        # One of the programs that share a row writes the point's own numbers.
        self._line(f"leads = {as_block('share')} == 0")
        self._line(f"place = tl.arange(0, {points})")
        self._line(f"point = tile * {points} + place")
        self._line("present = point < count")
        if mask is not None:
            self._line(f"present &= tl.load({self._pointers[mask]} + point, present, other=0) != 0")

    def _sum_up(self) -> None:
        """All reductions and per-point arithmetic, as far as this stage can know them."""
        is_shared = self.tiling.shares > 1
        for depth in range((self._stage if is_shared else self.schedule.depth) + 1):
            for node in self.schedule.nodes:
                if node.depth == depth and node.extent != Extent.COORDINATE:
                    value = self._value(node, self.precision.of(node))
                    if node.number in self._notes and self._stage == 0:
                        self._line(f"tl.store({self._note(node)}, {value}, leads)")
            for sweep in self.schedule.sweeps:
                if sweep.depth == depth and sweep.reductions and (depth == self._stage or not is_shared):
                    self._reduce(sweep)

    def _finish(self) -> None:
        schedule = self.schedule
        self._line(f"valid = present & {self._value(schedule.valid, torch.bool)}")
        if schedule.valid.inputs and not self.pattern.rank:
            self._line("invalid = tl.reduce((present & ~valid & leads).to(tl.int64), 0, add)")
            self._line('tl.atomic_add(spare, invalid, mask=invalid > 0, sem="relaxed")')
        for sweep in schedule.sweeps:
            if sweep.pieces:
                with self._blocks(sweep.width) as blocks:
                    self._write(sweep.pieces, blocks)
        self._write([piece for piece in schedule.pieces if piece.width == 1], [None])

    def _note(self, node: Symbol) -> str:
        return self._let(f"notes + point * {self.notes_size} + {self._notes[node.number]}")

    def _stride(self, name: str, axis: int) -> str:
        return f"{self._pointers[name]}_stride{axis}"

    def _row(self, name: str) -> str:
        """A pointer to each point's row in an operand."""
        operand = self.program.operands[name]
        if operand.index is not None:
            row = self._let(f"tl.load({self._pointers[operand.index]} + point, present, other=0)")
            offset = f"{row} * {operand.size}"
        elif operand.strided and not operand.summed:
            terms = [
                f"{self._position(axis)} * {self._stride(name, axis) if step is None else step}"
                for axis, step in enumerate(dict(self.pattern.strides)[name])
                if step != 0
            ]
            offset = " + ".join(terms) or "point * 0"
        else:
            offset = f"point * {operand.size}"
        return self._let(f"{self._pointers[name]} + ({offset})")

    def _position(self, axis: int) -> str:
        """Where each point is along one axis of the walk."""
        position = "point"
        for later in range(self.pattern.rank - 1, axis, -1):
            position = self._let(f"{position} // size{later}")
        return self._let(f"{position} % size{axis}") if axis else position

    def _address(self, name: str, start: int, block: _Block | None) -> str:
        if block is None:
            return f"{self._row(name)} + {start}"
        address = f"{self._row(name)}[:, None] + ({start} + {block.columns})"
        if not self.aligned:
            return address
        step = min(ALIGNMENT, self.tiling.vector * self.program.operands[name].dtype.itemsize)
        return f"tl.multiple_of({address}, (1, {step}))"

    @contextlib.contextmanager
    def _blocks(self, width: int) -> Iterator[list[_Block]]:
        """Blocks that together cover a row; or, inside a loop along a long row, its current block."""
        size, shares = self.tiling.block(width), self.tiling.shares
        lanes = self._let(f"tl.arange(0, {size})[None, :]")

        def block(start: int | str, is_cut: bool) -> _Block:
            columns = self._let(f"{lanes} + {start}")
            return _Block(columns, self._let(f"{columns} < {width}") if is_cut else None)

        if self.tiling.is_resident(width):
            yield [block(start, start + size > width) for start in range(0, width, size)]
            return
        outside, turn = (dict(self._expressions), dict(self._values)), next(self._names)
        turns = math.ceil(width / (size * shares))
        self._line(f"for {turn} in range({turns}):")
        self._indent = "    "
        yield [block(f"({turn} * {shares} + share) * {size}", width % (size * shares) > 0)]
        self._indent = ""
        self._expressions, self._values = outside

    def _mask(self, points: str, block: _Block | None) -> str:
        if block is None:
            return points
        return self._let(f"{points}[:, None]" + ("" if block.inside is None else f" & {block.inside}"))

    def _hand_over(self, value: str) -> str:
        """A per-point number, moved between the threads that hold coordinates and those that hold points.

        Left to itself, Triton would repeat a point's arithmetic in every thread that has one of its
        coordinates. It keeps the two sides of a gather apart.
        """
        return self._let(f"tl.gather({value}, place, 0)")

    def _column(self, value: str, dtype: torch.dtype) -> str:
        """A per-point number, for arithmetic on coordinates."""
        if dtype == torch.bool:
            return self._let(f"{self._column(self._let(f'{value}.to(tl.int32)'), torch.int32)} != 0")
        return self._let(f"{self._hand_over(value)}[:, None]")

    def _value(self, node: Symbol, dtype: torch.dtype, block: _Block | None = None) -> str:
        """The variable that holds `node` as `dtype`."""
        key = (node.number, block if node.extent == Extent.COORDINATE else None)
        if key not in self._values:
            self._values[key] = self._compute(node, key[1])
        value, own = self._values[key], self.precision.of(node)
        if saturates(node, own, dtype):
            largest = self._let(literal(LARGEST_FLOAT32, F64))
            value = self._let(f"tl.where({value} > {largest}, {largest}, {value})")
            value = self._let(f"tl.where({value} < -{largest}, -{largest}, {value})")
        value = self._convert(value, own, dtype)
        return self._column(value, dtype) if block and node.extent == Extent.POINT else value

    def _convert(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        if source == target:
            return value
        if source == F64 and target.itemsize == 2:  # not every back end rounds so far at once
            value = self._convert(value, F64, F32)
        return self._let(f"{value} != 0" if target == torch.bool else f"{value}.to({TYPES[target]})")

    def _compute(self, node: Symbol, block: _Block | None) -> str:
        dtype = self.precision.of(node)
        if node.operation in ("literal", "ones"):
            return self._let(literal(1.0 if node.operation == "ones" else node.detail, dtype))
        if node.operation == "constant":
            return self._let(as_block(f"constant{node.detail}.to(tl.int64).to(tl.float64, bitcast=True)"))
        if node.number in self._notes and self._stage > 0:
            return self._read_note(node)
        if node.operation == "input":
            name, start = node.detail
            operand = self.program.operands[name]
            if operand.shared:
                loaded = self._let(as_block(f"tl.load({self._pointers[name]})"))
            else:
                address = self._address(name, start, block)
                loaded = self._let(f"tl.load({address}, {self._mask('present', block)}, other=0)")
            return self._convert(
                self._let(f"{loaded} != 0") if operand.dtype == torch.bool else loaded, operand.dtype, dtype
            )
        assert node.operation not in REDUCTIONS
        pairs = zip(node.inputs, self.precision.of_inputs(node), strict=True)
        operands = [self._value(source, wanted, block) for source, wanted in pairs]
        return self._let(spell(node.operation, dtype, operands))

    def _read_note(self, node: Symbol) -> str:
        if not node.inputs:
            return self._let(f"tl.load({self._note(node)})")
        shares = self._let(f"tl.arange(0, {power_of_two(self.tiling.shares)})[None, :]")
        inside = f"{shares} < {self.tiling.shares}"
        parts = self._let(f"tl.load({self._note(node)}[:, None] + {shares}, {inside}, other=0)")
        return self._total(node, parts if node.operation == "dot" else _as_bits(parts, F64), F64)

    def _total(self, node: Symbol, terms: str, dtype: torch.dtype) -> str:
        """The reduction of float64 terms, or of the bits of magnitudes in `dtype`."""
        if node.operation == "dot":
            return self._hand_over(f"tl.reduce({terms}, 1, add)")
        return self._hand_over(
            f"tl.reduce({terms}, 1, larger).to({TYPES[dtype]}, bitcast=True).to(tl.float64)"
        )

    def _reduce(self, sweep: Sweep) -> None:
        shape, coordinates = (self.tiling.points, self.tiling.block(sweep.width)), self.precision.coordinates
        totals = [next(self._names) for _ in sweep.reductions]
        for node, total in zip(sweep.reductions, totals, strict=True):
            kind = "tl.float64" if node.operation == "dot" else BITS[coordinates]
            self._line(f"{total} = tl.full({shape}, 0, {kind})")
        with self._blocks(sweep.width) as blocks:
            for block, (node, total) in itertools.product(blocks, zip(sweep.reductions, totals, strict=True)):
                factors = [
                    self._term(source, self.precision.of_inputs(node)[0], block) for source in node.inputs
                ]
                if node.operation == "dot":
                    self._line(f"{total} += {factors[0]} * {factors[1]}")
                else:
                    self._line(f"{total} = tl.maximum({total}, {_as_bits(factors[0], coordinates)})")
        for node, total in zip(sweep.reductions, totals, strict=True):
            result = self._values[node.number, None] = self._total(node, total, coordinates)
            if node.number in self._notes:
                self._line(f"tl.store({self._note(node)} + share, {result})")

    def _term(self, node: Symbol, dtype: torch.dtype, block: _Block) -> str:
        """A vector that is zero beyond the end of its row, as one that was just loaded is."""
        value = self._value(node, dtype, block)
        if block.inside is None or node.operation == "input":
            return value
        return self._let(f"tl.where({block.inside}, {value}, {self._let(literal(0.0, dtype))})")

    def _write(self, pieces: Sequence[Piece], blocks: Sequence[_Block | None]) -> None:
        stores = [self._store(piece, block) for block in blocks for piece in pieces]
        if stores:
            # Several threads may read a number that one of them is about to overwrite.
            self._line("tl.debug_barrier()")
        for store in stores:
            self._line(store)

    def _store(self, piece: Piece, block: _Block | None) -> str:
        """Compute a piece's value, and return the statement that stores it."""
        is_pooled = piece.name in self.pooled
        own = self.precision.of(piece.value)
        dtype = F64 if is_pooled else self.program.operands[piece.name].dtype
        value = self._convert(self._value(piece.value, own, block), own, dtype)
        if block is None or not self.schedule.valid.inputs:
            valid = "valid" if block is None else self._let("valid[:, None]")
        else:
            valid = self._column("valid", torch.bool)
        inside = "leads" if block is None else block.inside
        if not is_pooled:
            mask = valid if inside is None else self._let(f"{valid} & {inside}")
            return f"tl.store({self._address(piece.name, piece.start, block)}, {value}, {mask})"
        terms = f"tl.where({valid}, {value}, {self._let(literal(0.0, F64))})"
        total = self._let(f"tl.reduce({terms}, 0, add, keep_dims=True)")
        address = f"spare + tile * {self.pooled_size} + {self.pooled[piece.name] + piece.start}"
        columns = "tl.arange(0, 1)" if block is None else block.columns
        return f"tl.store({address} + {columns}, {total}, {inside})"


def _as_bits(value: str, dtype: torch.dtype) -> str:
    """Magnitudes are compared by their bits, among which a NaN is the largest of all."""
    return f"tl.abs({value}).to({BITS[dtype]}, bitcast=True)"
