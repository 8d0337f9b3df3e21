"""Naming the nodes of layouts that tell them apart by their place: paths, levels, nested JSON and Newick."""

from collections import Counter
from collections.abc import Iterable

from .._graph.collector import EdgeCollector

TOP = -1
DEEPEST = 10_000
# Longer paths would make the names take more than linear memory.
_LONGEST_PATH_NAME = 300


class TitledTree:
    """Nodes that are numbered as they are met, each after its parent.

    A node is named by its id if it has one, and otherwise by its title. Where nodes share a title, each is
    named by its path, as in `Plants > Trees > Other`. Failing all these, a name ends in a number: `#12`.
    """

    def __init__(self, deepest: int = DEEPEST) -> None:
        self.deepest = deepest
        self.parents: list[int] = []
        self.titles: list[str] = []
        self.ids: dict[int, str] = {}
        self.lengths: dict[int, float] = {}
        self._depths: list[int] = []
        self._children: dict[tuple[int, str], int] = {}
        self._codes: set[tuple[int, str]] = set()

    def add(self, parent: int, title: str) -> int:
        """A new node below `parent`, which is `TOP` for a root."""
        self._depths.append(0 if parent == TOP else self._depths[parent] + 1)
        if self._depths[-1] > self.deepest:
            raise ValueError(f"the tree is nested more than {self.deepest:,} levels deep, which is the limit")
        self.parents.append(parent)
        self.titles.append(title)
        return len(self.titles) - 1

    def descend(self, titles: Iterable[str], node: int = TOP) -> int:
        """The node at the end of a path, which is added where it is new."""
        for title in titles:
            if (node, title) not in self._children:
                self._children[node, title] = self.add(node, title)
            node = self._children[node, title]
        return node

    def give_id(self, node: int, code: str) -> None:
        """Name a node by the code beside it. The codes count as ids only if they match nodes one to one."""
        if code and node != TOP:
            self._codes.add((node, code))
            self.ids[node] = code

    def collect(self, collector: EdgeCollector) -> str:
        """Add the edges, and say how the nodes are named."""
        if len(self._codes) > min(len(self.ids), len(set(self.ids.values()))):
            self.ids.clear()
            collector.notes.append("ignored the codes, since they do not match the nodes one to one")
        names = self._names(collector)
        for node, parent in enumerate(self.parents):
            if self.titles[node]:
                collector.entitle(names[node], self.titles[node])
            if parent != TOP:
                collector.add(names[node], names[parent], self.lengths.get(node, 1.0))
        collector.dropped["lone node"] += sum(name not in collector.index for name in names)
        return f"nodes are named by {'id' if self.ids else 'title'}"

    def _names(self, collector: EdgeCollector) -> list[str]:
        taken = set(self.ids.values())
        uses = Counter(title for node, title in enumerate(self.titles) if node not in self.ids)
        unique_titles = {title for title, count in uses.items() if title and count == 1} - taken
        taken |= unique_titles
        names, shared = [], []
        for node, title in enumerate(self.titles):
            name = self.ids.get(node, title)
            if node not in self.ids and title not in unique_titles:
                name = self._path(node) or f"{title} #{node + 1}".lstrip()
                while name in taken:
                    name += f" #{node + 1}"
                taken.add(name)
                shared += [name] if title else []
            names.append(name)
        if shared:
            collector.notes.append(f"nodes that share a title have longer names, such as {shared[-1][:80]!r}")
        return names

    def _path(self, node: int) -> str:
        """The titles from the root down, or nothing if one is missing or they are too long."""
        titles: list[str] = []
        while node != TOP and 4 * len(titles) <= _LONGEST_PATH_NAME:
            titles, node = [self.titles[node][:_LONGEST_PATH_NAME], *titles], self.parents[node]
        return path if all(titles) and len(path := " > ".join(titles)) + 3 <= _LONGEST_PATH_NAME else ""
