"""The schedule around the kernel: what is drawn in each epoch, how far it steps, and on which threads."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from .._graph.forest import spanning_forest
from .._graph.sparse import pattern
from .halfway import doubled, halved
from .kernel import WORK_ROWS, visit
from .simd import LANES, ROW_LANES

# Up to this many edges of one child share their negatives.
GROUP = 16
RIVALS = 4
NEGLIGIBLE = 3e-3
# The share of the epochs that sort out the large branches, while the step grows.
_OPENING = 0.5
# Threads on a smaller table would spend their time taking rows from each other's caches.
_NODES_PER_THREAD = 2000
_WITNESSES = 8
# A node with no loss is visited as if it had this share of the mean, since others may drift into its way.
_LEAST_STRAIN = 0.05
_UNVISITED = -1.0


class Links(NamedTuple):
    """The graph as the kernel walks it: each node's ancestors above, and its descendants below."""

    above_starts: np.ndarray
    above: np.ndarray
    weights: np.ndarray
    below_starts: np.ndarray
    below: np.ndarray


class Mix(NamedTuple):
    """How many negatives of each kind a step draws.

    A popular node is drawn in proportion to its descendants. A cousin is a descendant of an ancestor,
    and an uncle is an ancestor of a cousin.
    """

    uniform: int
    popular: int = 0
    cousins: int = 0
    uncles: int = 0
    remembered: int = 0


class Pace(NamedTuple):
    """How an epoch steps.

    Attributes:
        negligible: A negative is passed over if its term in the loss is below this for every ancestor.
        focus: A node is visited in proportion to this power of its recent loss.
    """

    lr: float
    sharpness: float
    group: int = GROUP
    negligible: float = 0.0
    focus: float = 0.0


def steps_of(matrix: Any) -> int:
    """How many steps cover every edge once."""
    return int(np.ceil(np.diff(matrix.indptr) / GROUP).sum())


def default_epochs(matrix: Any, most: int = 200) -> int:
    """From 1,000 on a small graph to 100 on a large one, whose hubs get far more steps in each.

    The largest get up to `most`, since their many branches take longer to pass one another.
    """
    steps = steps_of(matrix)
    return int(round(max(min(4500 / steps**0.3, 1000), 100, min(steps / 5000, most)), -1))


def schedule(epoch: int, epochs: int, lr: float, sharpness: float, negatives: int) -> tuple[Pace, Mix]:
    """The opening sorts out the large branches, and spends its steps where they are tangled.

    Near relatives must wait for the rest: drawn from the start, they would pin the nodes down.
    """
    done = (epoch + 0.5) / epochs
    if done < _OPENING:
        popular = int(0.85 * negatives)
        mix = Mix(negatives - popular, popular)
        return Pace(lr * done / _OPENING, sharpness, GROUP, NEGLIGIBLE, focus=0.75), mix
    popular, cousins, uncles = (round(share * negatives) for share in (0.14, 0.22, 0.42))
    remembered = min(RIVALS, negatives // 12)
    mix = Mix(negatives - popular - cousins - uncles - remembered, popular, cousins, uncles, remembered)
    return Pace(lr * (1 - done) / (1 - _OPENING), sharpness, GROUP, NEGLIGIBLE, focus=0.2), mix


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that begin on a cache line, and share none with another array."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 128, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


class Training:
    """A table of halfway points, and all that the kernel needs to improve it.

    Everything random in an epoch follows from the seed and the epoch's number, so a run that resumes
    from `state()` repeats an unbroken one.
    """

    def __init__(self, matrix: Any, dim: int, seed: int, threads: int) -> None:
        size, transposed = matrix.shape[0], pattern(matrix).tocsc()
        weights = np.divide(matrix.data, matrix.data.max(), out=np.empty(matrix.nnz, np.float32))
        weights /= weights.mean(dtype=np.float64)
        self.links = Links(
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int32, copy=False),
            weights,
            transposed.indptr.astype(np.int64),
            transposed.indices.astype(np.int32, copy=False),
        )
        self.seed, self.threads = seed, max(1, min(threads, size // _NODES_PER_THREAD))
        generator = np.random.default_rng(seed)
        # A halfway point stays far enough from the boundary for float32, which halves the cache misses.
        self._width = _rounded_up(dim, ROW_LANES)
        self.table = _aligned((size, _rounded_up(self._width + 1, 8)), np.float32)
        self.halfway, self.rates = self.table[:, :dim], self.table[:, -1]
        self.halfway[:] = generator.normal(0, 1e-3, (size, dim))
        if dim == 2:
            self._untangle(matrix)
        self.rivals = generator.integers(size, size=(size, RIVALS), dtype=np.int32)
        # A hub is stepped once for each descendant, and would shake its branch apart at the full rate.
        self.rates[:] = (1 + np.diff(transposed.indptr)) ** -0.7
        self.strains = np.full(size, _UNVISITED, np.float32)
        # Visits are also in proportion to this.
        self.attention = np.ones(size, np.float32)
        self._anchors = np.flatnonzero(np.diff(matrix.indptr))
        self._newcomers: np.ndarray | None = None

    def _untangle(self, matrix: Any) -> None:
        """Start a tree-like graph as a tree, since branches cannot pass one another in a plane."""
        degrees = np.diff(matrix.indptr)
        forest = spanning_forest(matrix, centrality=degrees)
        if forest.direct.nnz <= 3 * len(degrees):
            places = forest.wedges()
            start = halved(np.stack([places.real, places.imag], axis=1))
            self.halfway[:] = start + (1 - np.square(start).sum(1, keepdims=True)) * self.halfway

    @property
    def vectors(self) -> np.ndarray:
        return doubled(self.halfway.astype(np.float64))

    def state(self) -> dict[str, np.ndarray]:
        return {"halfway": self.halfway, "rivals": self.rivals, "strains": self.strains}

    def restore(self, vectors: np.ndarray, state: dict[str, np.ndarray]) -> None:
        self.halfway[:] = state["halfway"] if "halfway" in state else halved(vectors)
        self.rivals[:] = state.get("rivals", self.rivals)
        self.strains[:] = state.get("strains", self.strains)

    def fix(self, vectors: np.ndarray) -> None:
        """Hold the first nodes at `vectors`, and start each of the others beside a neighbour."""
        known, links = len(vectors), self.links
        self.halfway[:known], self.rates[:known] = halved(vectors), 0
        self._newcomers = np.arange(known, len(self.table))
        relatives = links.below[links.below_starts[known] :]
        self._anchors = np.intersect1d(self._anchors, np.union1d(self._newcomers, relatives))
        placed = np.arange(len(self.table)) < known
        # A node has more ancestors than its own ancestors have, so in a closure those come first.
        for node in self._newcomers[np.argsort(np.diff(links.above_starts)[known:], kind="stable")]:
            above = links.above[links.above_starts[node] : links.above_starts[node + 1]]
            below = links.below[links.below_starts[node] : links.below_starts[node + 1]]
            if placed[below].any():
                start = self.halfway[below[placed[below]]].mean(0)
            elif placed[above].any():
                start = max(self.halfway[above[placed[above]]], key=lambda point: point @ point)
            else:
                continue
            self.halfway[node] = start + (1 - start @ start) * self.halfway[node]
            placed[node] = True

    def _by_strain(self, generator: np.random.Generator, focus: float) -> np.ndarray:
        """Visits in proportion to a power of each node's loss, with as many steps as one visit each.

        In a large graph most nodes settle early, and the few that do not would get too few of the steps.
        """
        strains = self.strains[self._anchors].astype(np.float64)
        if strains.min() < 0 or not 0 < strains.mean() < math.inf:
            return self._anchors
        shares = (strains + _LEAST_STRAIN * strains.mean()) ** focus * self.attention[self._anchors]
        steps = np.ceil(np.diff(self.links.above_starts)[self._anchors] / GROUP)
        visits = shares * (steps.sum() / (steps * shares).sum())
        return self._anchors.repeat((visits + generator.random(len(visits))).astype(np.int64))

    def _order(self, generator: np.random.Generator, focus: float) -> np.ndarray:
        if self._newcomers is None:
            return generator.permutation(self._by_strain(generator, focus))
        # A new node must also keep clear of old ones. Some of its relatives are told of it, to check.
        newcomers = witnesses = self._newcomers.repeat(_WITNESSES)
        for starts, targets in (self.links[:2], self.links[3:]):
            degrees = starts[witnesses + 1] - starts[witnesses]
            edges = starts[witnesses] + (generator.random(len(witnesses)) * degrees).astype(np.int64)
            witnesses = np.where(degrees, targets.take(edges, mode="clip"), witnesses)
        self.rivals[witnesses, 0] = newcomers
        return generator.permutation(np.union1d(self._anchors, witnesses))

    def epoch(self, number: int, pace: Pace, mix: Mix) -> float:
        """Take as many steps as cover every edge once, and return the recent mean loss of an edge."""
        generator = np.random.default_rng([self.seed, number, 1])
        order = self._order(generator, pace.focus)
        columns = pace.group + sum(mix)

        def train(nodes: np.ndarray, seed: np.ndarray) -> None:
            state = _aligned((1,), np.uint64)
            state[0] = seed
            scratch = (
                state,
                np.zeros(len(self.table), np.uint8),
                _aligned((columns,), np.int64),
                _aligned((WORK_ROWS, _rounded_up(columns, LANES)), np.float64),
                _aligned((2, self._width), np.float64),
            )
            visit(nodes, self.table, self.rivals, self.strains, self.links, mix, pace, scratch)

        parts, seeds = np.array_split(order, self.threads), generator.integers(2**63, size=self.threads)
        # No thread outlives the epoch, so that a process may fork between any two.
        with ThreadPoolExecutor(self.threads) as pool:
            list((pool.map if self.threads > 1 else map)(train, parts, seeds))
        edges = np.diff(self.links.above_starts)[self._anchors].sum()
        return float(self.strains[self._anchors].sum(dtype=np.float64) / max(1, edges))

    def run(
        self, first: int, epochs: int, *, lr: float | None, sharpness: float | None, negatives: int
    ) -> Iterator[float]:
        """The loss of each epoch from `first` on."""
        moving, dim = np.count_nonzero(self.rates), self.halfway.shape[1]
        # Many nodes get few epochs, and need longer steps. Few dimensions leave no room for those.
        lr = lr or (0.4 if dim < 5 else float(np.clip(0.4 * (moving / 2000) ** 0.3, 0.4, 1.2)))
        # Nor do they leave much to get past a rival, and there a softer loss does better.
        sharpness = sharpness or float(min(max(dim - 1, 1.6), 4))
        for number in range(first, epochs):
            yield self.epoch(number, *schedule(number, epochs, lr, sharpness, negatives))
