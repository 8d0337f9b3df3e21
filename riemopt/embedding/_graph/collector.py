"""Numbering the nodes and gathering the edges, whatever they come from."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice
from typing import Any

import numpy as np

from .._messages import counted
from .sparse import distinct_edges


@dataclass
class Collected:
    """The attributes of an `Edges`."""

    names: list[str]
    matrix: Any
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    lengths: np.ndarray | None = None
    turned: bool = False
    is_split: bool = False


class EdgeCollector:
    """Takes edges one at a time.

    Attributes:
        lengths: Whether the number on an edge is its length. It may then be zero, a repeated edge keeps its
            shortest, and every weight is 1.
        both_ways: Whether the edges have no direction.
        direction_stated: Whether the input says which end is the child, and it is not merely the first.
        doubts: Reasons to think that this is not the graph that was meant.
        titles: The titles of nodes. Those of names that no edge mentions are left out.
        retitled: A second title, for each node that was given one.
    """

    def __init__(self, lengths: bool = False) -> None:
        self.lengths, self.both_ways, self.direction_stated = lengths, False, True
        self.index: dict[str, int] = {}
        self.titles: dict[str, str] = {}
        self.retitled: dict[str, str] = {}
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.dropped: Counter[str] = Counter()
        self._ends, self._numbers = array("i"), array("d")

    def node(self, name: str) -> int:
        return self.index.setdefault(name, len(self.index))

    def entitle(self, name: str, title: str) -> None:
        if self.titles.setdefault(name, title) != title:
            self.retitled[name] = title

    def add(self, child: str, parent: str, number: float = 1.0, where: str = "") -> None:
        if not 0 <= number < math.inf:
            fault = "negative" if number < 0 else "not a finite number"
            where = where or f"the edge from {child[:40]!r} to {parent[:40]!r}"
            raise ValueError(f"{where}: the {'length' if self.lengths else 'weight'} {number:g} is {fault}")
        if child == parent:
            self.dropped["self-loop"] += 1
        elif number == 0 and not self.lengths:
            self.dropped["zero-weight edge"] += 1
        else:
            index = self.index
            self._ends.append(index.setdefault(child, len(index)))
            self._ends.append(index.setdefault(parent, len(index)))
            self._numbers.append(number)

    def __len__(self) -> int:
        return len(self._numbers)

    def doubt_lone_ends(self, *, first: bool, last: bool) -> None:
        """A header or a footer that was taken for an edge shares no node with the others, as most do."""
        ends, names = np.array(self._ends).reshape(-1, 2), list(self.index)
        is_lone = (np.bincount(ends.ravel())[ends] == 1).all(1)
        if len(self) < 3 or 2 * is_lone[1:-1].sum() >= len(self) - 2:
            return
        for place, hint in [(0, "give --header or --no-header")] * first + [(-1, "is it a footer?")] * last:
            if is_lone[place]:
                self.doubts.append(f"{tuple(names[i] for i in ends[place])} touches no other edge; {hint}")

    def doubt_numbered_titles(self) -> None:
        """pandas titles columns 0 and 1. Taken for an edge, those would add a node or close a cycle."""
        is_first = list(islice(self.index, 2)) == ["0", "1"]
        if is_first and len(self) > 2 and (len(self) >= len(self.index) or self._ends.count(0) == 1):
            self.doubts.append("its first row, 0 and 1, may be titles; give --header or --no-header")

    def finish(self) -> Collected:
        # The largest of the negated lengths is the shortest.
        numbers = np.array(self._numbers) * (-1 if self.lengths else 1)
        ends = np.array(self._ends).reshape(-1, 2)
        matrix = distinct_edges(ends, numbers, len(self.index))
        self.dropped["repeated edge"] += len(ends) - matrix.nnz
        if self.both_ways:
            matrix = distinct_edges(np.r_[ends, ends[:, ::-1]], np.r_[numbers, numbers], len(self.index))
        dropped = ", ".join(counted(count, kind) for kind, count in self.dropped.items() if count)
        if not matrix.nnz:
            raise ValueError("there are no edges" + (f" after dropping {dropped}" if dropped else ""))
        lengths = None
        if self.lengths:
            lengths, matrix.data = np.abs(matrix.data), np.ones(matrix.nnz)
        labels = {name: title for name, title in self.titles.items() if name in self.index and title != name}
        check_unicode(chain(self.index, labels.values()))
        notes = [*self.notes, *[f"dropped {dropped}"] * bool(dropped), *self.doubts]
        return Collected(list(self.index), matrix, notes, self.doubts, labels, lengths)


def check_unicode(names: Iterable[str]) -> None:
    """Refuse a name that no encoding can write."""
    surrogate = re.compile("[\ud800-\udfff]")
    for name in filterfalse(str.isascii, names):
        if surrogate.search(name):
            raise ValueError(
                f"the name {name[:40]!a} holds a lone surrogate, which is not text; "
                "was it decoded with the wrong encoding?"
            )
