"""A program in one back end's operations, split into sweeps over the coordinates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .graph import REDUCTIONS, Expansions, Extent, Graph, Matrix, Symbol
from .ops import Value
from .program import Piece, Program


class Sweep(NamedTuple):
    """One pass along vectors of one width, which either finishes some reductions or writes some pieces."""

    depth: int
    width: int
    reductions: list[Symbol]
    pieces: list[Piece]

    @property
    def goals(self) -> list[Symbol]:
        wanted = [source for node in self.reductions for source in node.inputs]
        return list({node.number: node for node in wanted + [p.value for p in self.pieces]}.values())


class Schedule:
    """What to compute when.

    The sweeps of depth k finish every reduction of depth k + 1, and those of the last depth write. If it is
    `unrolled`, each coordinate becomes a per-point number, and there are no sweeps.

    Attributes:
        kept: The vectors that two sweeps need, which are worth keeping between them.
        guarded: For each "rarely" node, what only its rare choice needs.
        from_counts: The per-point nodes that depend on nothing but step counts and shared values.
    """

    def __init__(self, program: Program, expansions: Expansions, unrolled: bool = False) -> None:
        self.graph = Graph(expansions)
        lowered = copy_nodes(program.nodes, self.graph, unrolled)
        self.valid = lowered[program.valid.number]
        self.is_always_valid = self.valid.operation == "literal" and bool(self.valid.detail)
        self.pieces = [piece._replace(value=lowered[piece.value.number]) for piece in program.pieces]
        if unrolled:
            self.pieces = [entry for piece in self.pieces for entry in _entries(piece)]
        results = [self.valid, *(piece.value for piece in self.pieces)]
        self.nodes = self.graph.needed_for(results)
        self.depth = max(node.depth for node in self.nodes)
        self.sweeps = self._sweeps()
        self.kept = _needed_twice(self.sweeps)
        self.always = _always_needed(self.nodes, results)
        self.guarded = {
            node.number: [n for n in self.graph.needed_for([node.inputs[1]]) if n.number not in self.always]
            for node in self.nodes
            if node.operation == "rarely"
        }
        inputs = [node for node in self.nodes if node.operation == "input"]
        self.counts = [node for node in inputs if program.operands[node.detail[0]].is_count]
        self.from_counts = _determined_by(self.counts, [n for n in self.nodes if n.number in self.always])

    def _sweeps(self) -> list[Sweep]:
        found: dict[tuple[int, int], Sweep] = {}

        def sweep(depth: int, width: int) -> Sweep:
            return found.setdefault((depth, width), Sweep(depth, width, [], []))

        for node in self.nodes:
            if node.operation in REDUCTIONS:
                sweep(node.depth - 1, node.inputs[0].width).reductions.append(node)
        for piece in self.pieces:
            if piece.width > 1:
                sweep(self.depth, piece.width).pieces.append(piece)
        return [found[key] for key in sorted(found)]


def copy_nodes(nodes: Sequence[Symbol], graph: Graph, unrolled: bool = False) -> dict[int, Value]:
    """`nodes`, by their numbers, recorded again under the expansions of `graph`."""
    copies: dict[int, Value] = {}
    for node in nodes:
        if node.inputs:
            copy = Symbol.apply(node.operation, *[copies[source.number] for source in node.inputs])
        else:
            copy = graph.leaf(node.operation, node.extent, node.detail, node.width)
            if unrolled and node.width > 1:
                copy = Matrix(np.array(copy.split([1] * node.width), dtype=object))
        copies[node.number] = copy
    return copies


def _entries(piece: Piece) -> list[Piece]:
    values = piece.value.entries if isinstance(piece.value, Matrix) else [piece.value] * piece.width
    return [Piece(piece.name, piece.start + i, 1, value) for i, value in enumerate(values)]


def _needed_twice(sweeps: Sequence[Sweep]) -> list[Symbol]:
    computed: set[int] = set()
    kept: dict[int, Symbol] = {}
    for sweep in sweeps:
        earlier, pending = set(computed), sweep.goals
        while pending:
            node = pending.pop()
            if node.extent != Extent.COORDINATE or not node.inputs:
                continue
            if node.number in earlier:
                kept[node.number] = node
            elif node.number not in computed:
                computed.add(node.number)
                pending.extend(node.inputs)
    return list(kept.values())


def _always_needed(nodes: Sequence[Symbol], results: Sequence[Symbol]) -> set[int]:
    """Only arithmetic on numbers can be skipped, so that is all that a rare choice may have to itself."""
    needed = {node.number for node in results}
    for node in reversed(nodes):
        if not node.inputs or node.operation in REDUCTIONS:
            needed.add(node.number)
        if node.number in needed:
            sources = node.inputs[::2] if node.operation == "rarely" else node.inputs
            needed.update(source.number for source in sources)
    return needed


def _determined_by(sources: Sequence[Symbol], nodes: Sequence[Symbol]) -> list[Symbol]:
    known, found = {node.number for node in sources}, []
    for node in nodes:
        is_plain = node.extent == Extent.POINT and node.operation not in ("input", "rarely")
        if is_plain and all(n.extent == Extent.SHARED or n.number in known for n in node.inputs):
            known.add(node.number)
            found.append(node)
    return found
