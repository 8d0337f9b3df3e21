"""Reverse-mode differentiation of a graph, by the rules in the table of operations.

The slope of a vector is kept as a linear combination of vectors that the formula already has. Its inner
products then come from theirs, so the backward pass seldom needs more sweeps than the forward one.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

from . import ops
from .graph import Extent, Joined, Symbol
from .ops import OPERATIONS, Value


def gradients(objective: Symbol, widths: Mapping[str, int]) -> dict[str, Value]:
    """The derivative of one point's `objective` by each of the operands that `widths` names."""
    graph = objective.graph
    nodes, made_before = graph.needed_for([objective]), len(graph.nodes)
    varying = _varying(nodes, widths)
    found: dict[str, Value] = {name: Joined(graph, [(width, 0.0)]) for name, width in widths.items()}
    shares: dict[int, list[Symbol]] = {objective.number: [graph.lift(1.0)]}
    for node in reversed(nodes):
        if node.number not in varying or node.number not in shares:
            continue
        slope = _collected(shares[node.number], made_before)
        if node.operation == "input":
            name, start = node.detail
            pieces = [(start, 0.0), (node.width, slope), (widths[name] - start - node.width, 0.0)]
            found[name] = found[name] + Joined(graph, [piece for piece in pieces if piece[0]])
            continue
        derivative = OPERATIONS[node.operation].derivative
        assert derivative is not None
        for source, share in zip(node.inputs, derivative(slope, node, *node.inputs), strict=True):
            if share is not None and source.number in varying:
                # A number that was broadcast along a vector has a share in every coordinate.
                share = graph.filled(share, max(node.width, source.width))
                is_broadcast = source.width < share.width
                shares.setdefault(source.number, []).append(
                    _total(share, made_before) if is_broadcast else share
                )
    return found


def slopes(objective: Symbol, inputs: Sequence[Symbol]) -> list[Value]:
    """The derivatives of `objective` by operands that hold one number for each point."""
    found = gradients(objective, {number.detail[0]: 1 for number in inputs})
    return [objective.graph.lift(slope.piece(0, 1)) for slope in found.values()]


def _varying(nodes: Iterable[Symbol], names: Mapping[str, int]) -> set[int]:
    """The nodes through which a derivative can flow to the named operands."""
    found: set[int] = set()
    for node in nodes:
        if node.operation == "input":
            varies = node.detail[0] in names
        else:
            varies = any(n.number in found for n in node.inputs) and bool(
                OPERATIONS[node.operation].derivative
            )
        if varies:
            found.add(node.number)
    return found


def _sum(terms: Iterable[Symbol]) -> Symbol:
    repeats: dict[int, list[Symbol]] = {}
    for term in terms:
        repeats.setdefault(term.number, []).append(term)
    return functools.reduce(operator.add, [len(same) * same[0] for same in repeats.values()])


def _terms(vector: Symbol, made_before: int, factor: Symbol | None = None) -> Iterator[tuple[Symbol, Symbol]]:
    """`factor · vector` as coefficients and vectors. The formula's own sums may cancel, so stay whole."""
    factor = vector.graph.lift(1.0) if factor is None else factor
    if vector.is_scaled_vector:
        scale, unscaled = sorted(vector.inputs, key=lambda node: node.extent)
        yield from _terms(unscaled, made_before, factor * scale)
    elif vector.operation == "add" and vector.number >= made_before:
        for term in vector.inputs:
            yield from _terms(term, made_before, factor)
    else:
        yield factor, vector


def _collected(shares: list[Symbol], made_before: int) -> Symbol:
    """The sum of `shares`, with each vector in it once."""
    if shares[0].extent != Extent.COORDINATE:
        return _sum(shares)
    coefficients: dict[int, list[Symbol]] = {}
    for share in shares:
        for coefficient, vector in _terms(share, made_before):
            coefficients.setdefault(vector.number, []).append(coefficient)
    return _sum(_sum(terms) * shares[0].graph.nodes[number] for number, terms in coefficients.items())


def _total(share: Symbol, made_before: int) -> Symbol:
    """The sum of a vector's coordinates. That of a product is an inner product."""
    totals = []
    for coefficient, vector in _terms(share, made_before):
        left, right = vector.inputs if vector.operation == "mul" else (vector, vector.graph.lift(1.0))
        for a, u in _terms(left, made_before, coefficient):
            totals += [b * ops.dot(u, v) for b, v in _terms(right, made_before, a)]
    return _sum(totals)
