"""Covering a graph with few of PyTorch's operations, of which one can give c + k·a·b or c + k·a/b."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import Symbol


class Call(NamedTuple):
    """One operation on the values of `sources`, and then on `numbers` that Python computes."""

    operation: str
    sources: Sequence[Symbol]
    numbers: Sequence[Symbol] = ()


class _Term(NamedTuple):
    """`scale` times the factors `above`, over those `below`."""

    scale: Symbol
    above: tuple[Symbol, ...]
    below: tuple[Symbol, ...] = ()


def _is_doubled(node: Symbol) -> bool:
    return node.operation == "add" and node.inputs[0] is node.inputs[1]


def _is_product(node: Symbol) -> bool:
    return node.operation in ("mul", "div", "neg", "evaluated") or _is_doubled(node)


class Cover:
    """The `calls` that compute the `goals`, by node and in order.

    Args:
        on_cpu: There a point's factor is rounded before it scales a vector, and so must be whole.
    """

    def __init__(self, nodes: Sequence[Symbol], goals: Sequence[Symbol], *, on_cpu: bool) -> None:
        self.uses = collections.Counter(source.number for node in nodes for source in node.inputs)
        self.uses.update(goal.number for goal in goals)
        self._of_tensors: set[int] = set()
        for node in nodes:
            if node.operation == "input" or not all(map(self.is_float, node.inputs)):
                self._of_tensors.add(node.number)
        self._graph, self._on_cpu = nodes[0].graph, on_cpu
        self._one = self._graph.lift(1.0)
        needed, calls = {goal.number for goal in goals}, []
        for node in reversed(nodes):
            if node.number in needed and node.inputs and not self.is_float(node):
                calls.append((node, self._call(node)))
                needed.update(source.number for source in calls[-1][1].sources)
        self.calls: list[tuple[Symbol, Call]] = []
        # A product with one use waits for it, and so holds its memory briefly.
        self._waiting = {node.number: (node, call) for node, call in calls}
        self._schedule([*(node for node, _ in reversed(calls) if not self._is_private(node)), *goals])

    def _schedule(self, nodes: Sequence[Symbol]) -> None:
        for node in nodes:
            if (entry := self._waiting.pop(node.number, None)) is not None:
                self._schedule(entry[1].sources)
                self.calls.append(entry)

    def is_float(self, node: Symbol) -> bool:
        """Whether it depends on no tensor."""
        return node.number not in self._of_tensors

    def _is_number(self, node: Symbol) -> bool:
        return self.is_float(node) and node.width == 1

    def _call(self, node: Symbol) -> Call:
        if not _is_product(node):
            ways = {"add": self._sum, "sub": self._sum, "where": self._choice}
            return ways[node.operation](node) if node.operation in ways else Call(node.operation, node.inputs)
        term = self._product(node)
        factors = [*term.above, *term.below]
        if len(factors) == 1 or term.scale is self._one:
            return Call("div" if term.below else "mul", [term.scale, *factors][-2:])
        # Adding −0 changes nothing, not even the sign of a zero.
        return self._added(self._graph.lift(-0.0), term)

    def _sum(self, node: Symbol) -> Call:
        (a, b), sign = node.inputs, -1.0 if node.operation == "sub" else 1.0
        ways = [(a, b, sign)]
        if sign > 0 or self.is_float(b):
            ways.append((b if sign > 0 else -b, a, 1.0))
        best, most = Call(node.operation, node.inputs), 0
        for whole, part, by in ways:
            if not self.is_float(part) and not (self._on_cpu and part.extent != node.extent):
                is_open = self._is_private(part) and part.extent == node.extent
                term = self._product(part) if is_open else self._scaled(part)
                factors = [*term.above, *term.below]
                if (gain := len(factors) * (factors[0] is not part)) > most:
                    best, most = self._added(whole, term._replace(scale=term.scale * by)), gain
        return best

    def _choice(self, node: Symbol) -> Call:
        """Some need no comparison of their own. That saves a launch, but no time on the CPU."""
        test, chosen, other = node.inputs
        if test.operation == "<" and not self._on_cpu:
            x, bound = test.inputs
            if self._is_number(bound) and self._is_number(chosen) and x.width == other.width:
                if other is x:
                    return Call("replace_below", [x], [bound, chosen])
                if chosen is self._graph.lift(0.0):
                    return Call("zero_below", [other, x], [bound])
            if other is self._one and chosen.operation == "div":
                limit, length = chosen.inputs
                # This is `ops.shrink_root`.
                square = self._graph.lift(limit.detail**2) if limit.operation == "literal" else limit * limit
                if x is square and length.operation == "sqrt" and length.inputs[0] is bound:
                    return Call("least_number", [chosen, other])
        return Call("where", node.inputs)

    def _added(self, whole: Symbol, term: _Term) -> Call:
        if term.below:
            return Call("add_quotient", [whole, *(term.above or [self._one]), *term.below], [term.scale])
        return Call("add_product" if term.above[1:] else "add_scaled", [whole, *term.above], [term.scale])

    def _is_private(self, node: Symbol) -> bool:
        """Whether it is a product with one use. Any other must have one rounding for all of its uses."""
        return _is_product(node) and self.uses[node.number] == 1

    def _rescaling(self, node: Symbol) -> _Term | None:
        """`node` as a multiple of one of its inputs, or of its inverse."""
        numbers = list(map(self._is_number, node.inputs))
        if _is_doubled(node):
            return _Term(self._graph.lift(2.0), (node.inputs[0],))
        if node.operation in ("neg", "evaluated"):
            return _Term(self._graph.lift(-1.0 if node.operation == "neg" else 1.0), (*node.inputs,))
        if node.operation == "mul" and any(numbers):
            scale, other = node.inputs if numbers[0] else node.inputs[::-1]
            return _Term(scale, (other,))
        if node.operation == "div" and numbers[0]:
            return _Term(node.inputs[0], (), (node.inputs[1],))
        if node.operation == "div" and numbers[1]:
            return _Term(1 / node.inputs[1], (node.inputs[0],))
        return None

    def _scaled(self, node: Symbol, *, may_invert: bool = True) -> _Term:
        """`node` as a term of one factor."""
        term = None if self.is_float(node) else self._rescaling(node)
        if term is None or (term.below and not may_invert):
            return _Term(self._one, (node,))
        if term.below:
            return term
        inner = self._scaled(term.above[0], may_invert=may_invert)
        # A product takes its scale for nothing, which then serves every use.
        if inner.above and self._is_private(inner.above[0]) and self._rescaling(inner.above[0]) is None:
            return _Term(self._one, (node,))
        return inner._replace(scale=term.scale * inner.scale)

    def _product(self, node: Symbol) -> _Term:
        """A product or a quotient as a term of up to two factors, of which at most one divides."""
        if (term := self._rescaling(node)) is not None:
            if term.below:
                return term
            (other,) = term.above
            inner = self._product(other) if self._is_private(other) else self._scaled(other)
            return inner._replace(scale=term.scale * inner.scale)
        a, b = node.inputs
        if node.operation == "div":
            left = self._factor(a, node, may_invert=False)
            return _Term(left.scale, left.above, (b,))
        left = self._factor(a, node, may_invert=True)
        right = self._factor(b, node, may_invert=not left.below)
        return _Term(left.scale * right.scale, left.above + right.above, left.below + right.below)

    def _factor(self, factor: Symbol, product: Symbol, *, may_invert: bool) -> _Term:
        if self._on_cpu and factor.extent != product.extent:
            return _Term(self._one, (factor,))
        return self._scaled(factor, may_invert=may_invert)
