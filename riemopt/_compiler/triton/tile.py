"""How a kernel divides its points among Triton's programs, and how a point finds its rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..graph import Extent
from ..program import Piece, Program
from ..walk import Walk

WARPS = 4
_THREADS = 32 * WARPS
# A thread loads this many bytes at once if it knows them to be aligned, which are four float32 numbers.
ALIGNMENT, _VECTOR = 16, 4
# What a thread may hold of its tile's vectors, in bytes. That leaves half of its registers for the rest.
_ROOM = 416
# Threads that share a row read 32 bytes together, unless rows are so short that others fill the sector.
_SECTOR = 8
# Triton's time to compile grows with the square of the number of blocks.
_MOST_BLOCKS, _LOOP_BLOCK = 9, 1024
_LONGEST_UNSHARED, _SHORTEST_SHARE, _MOST_SHARES = 16384, 4096, 1024


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Tiling(NamedTuple):
    """The part of the work that one program takes.

    Attributes:
        points: How many points it takes. Each thread does the arithmetic of one of them.
        shares: How many programs share a row.
        vector: How many coordinates a thread loads at once.
        resident: The longest row that stays in registers. A longer one is read again in each sweep.
    """

    points: int
    shares: int
    vector: int
    resident: int

    @classmethod
    def of(cls, program: Program, aligned: bool) -> "Tiling":
        inputs = [node for node in program.nodes if node.operation == "input"]
        read = {node.detail[0] for node in inputs if node.extent == Extent.COORDINATE}
        widest = max(
            [1, *(piece.width for piece in program.pieces), *(program.operands[name].size for name in read)]
        )
        # A thread's arithmetic on its point is then spread over about as many coordinates at any width.
        resident = _THREADS * max(_ROOM // (max(len(read), 3) * program.dtype.itemsize), 1)
        points = min(power_of_two(resident // widest + 1) // 2, _THREADS) or 1
        shares = 1 if widest <= _LONGEST_UNSHARED else min(math.ceil(widest / _SHORTEST_SHARE), _MOST_SHARES)
        itemsize = max([4, *(program.operands[name].dtype.itemsize for name in read)])
        # With no inner products, little is read twice, and a loop compiles far sooner than many blocks.
        has_products = any(node.operation == "dot" for node in program.nodes)
        return cls(points, shares, ALIGNMENT // itemsize if aligned else 1, resident * has_products)

    def programs(self, count: int) -> int:
        return -(-count // self.points) * self.shares

    def is_resident(self, width: int) -> bool:
        return width <= self.resident and self.shares == 1

    def block(self, width: int) -> int:
        """How many coordinates of a row are taken at once. Sums are cheaper the fewer threads share them."""
        narrowest = _SECTOR // 2 if width <= 2 * _SECTOR else _SECTOR * min(self.vector, 2)
        size = max(_THREADS * self.vector // self.points, narrowest, math.ceil(width / _MOST_BLOCKS))
        if not self.is_resident(width):
            size = max(_LOOP_BLOCK // self.points, narrowest)
        return power_of_two(min(size, width))


def vector_places(program: Program) -> list[int] | None:
    """Which operands hold vectors, if each stretch of those keeps the alignment of its tensor; else None."""
    inputs = [Piece(n.detail[0], n.detail[1], n.width, n) for n in program.nodes if n.operation == "input"]
    stretches = [piece for piece in [*inputs, *program.pieces] if piece.width > 1]
    if any(n % _VECTOR for s in stretches for n in (s.start, s.width, program.operands[s.name].size)):
        return None
    names = {stretch.name for stretch in stretches}
    return [place for place, name in enumerate(program.operands) if name in names] or None


def are_aligned(places: Sequence[int] | None, tensors: Sequence[Tensor]) -> bool:
    return places is not None and not any(tensors[place].data_ptr() % ALIGNMENT for place in places)


class Pattern(NamedTuple):
    """What a kernel's source knows of a walk. It serves all walks that agree with it.

    Attributes:
        rank: The number of axes.
        strides: For each strided operand and axis: 0, the operand's size, or None for any other stride.
    """

    rank: int = 0
    strides: tuple[tuple[str, tuple[int | None, ...]], ...] = ()

    @classmethod
    def of(cls, program: Program, walk: Walk) -> "Pattern":
        strides = [
            (name, tuple(step if step in (0, operand.size) else None for step in walk.strides[name]))
            for name, operand in program.operands.items()
            if operand.strided
        ]
        return cls(len(walk.sizes), tuple(strides))

    def pooled(self, program: Program) -> dict[str, int]:
        """The summed operands that have one row, and where each starts in a tile's partial sums."""
        starts, start = {}, 0
        for name, strides in self.strides:
            if program.operands[name].summed and set(strides) == {0}:
                starts[name], start = start, start + program.operands[name].size
        return starts

    def arguments(self, walk: Walk) -> list[int]:
        """The sizes and strides that the source leaves open."""
        strides = [walk.strides[name][axis] for name, axis in self.open_strides()]
        return [*walk.sizes[1:], *strides]

    def open_strides(self) -> list[tuple[str, int]]:
        return [(name, axis) for name, steps in self.strides for axis, s in enumerate(steps) if s is None]

    def keeps_alignment(self, program: Program, walk: Walk) -> bool:
        strides = [(name, walk.strides[name][axis]) for name, axis in self.open_strides()]
        return not any(stride % _VECTOR for name, stride in strides if program.operands[name].size > 1)
