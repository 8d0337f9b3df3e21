"""The parts of a closure that are plain trees, and their layout, which needs no training.

A node's *cap* is the set of directions in which far points are nearer to it than to the centre. Its angular
radius has the cosine tanh(r/2), where r is the node's distance from the centre, and that is the length of its
point. A tree is embedded well if each cap holds the node's descendants and nothing else. So directions take a
random walk down the tree, in steps that shrink, and each cap is a little wider than what is left of the walk.
"""

from typing import Any

import numpy as np

from .halfway import halved
from .jit import jit

# Widths are the sines of angles. The narrowest cap is that of a node at distance 14.8 from the centre.
_NARROWEST = 1.2e-3
# The logarithm of a width falls by this much from parent to child, and by `_SHARE` times what would give the
# child its share of the volume. Where there is room, it falls up to `_EASE` times as far.
_LEAST_NARROWING = 0.1
_SHARE = 3.0
_EASE = 2.0
# Below a trained node, the walk keeps to this part of its cap, since training fitted the cap to others.
_TRAINED_PART = 0.5
# A core also takes this many of the largest nodes, or a few tangled ones would have no rivals to learn from.
_LARGEST = 1000

_NO_PARENT, _TANGLED = -1, -2


@jit
def _find_parents(starts: np.ndarray, above: np.ndarray, parents: np.ndarray) -> None:
    """Find for each node the ancestor whose own ancestors are exactly the others. Rows must be sorted."""
    for node in range(len(parents)):
        first, last = starts[node], starts[node + 1]
        parent = _TANGLED if first < last else _NO_PARENT
        for other in above[first:last]:
            if starts[other + 1] - starts[other] == last - first - 1:
                parent = other
        if parent >= 0:
            theirs = starts[parent]
            for other in above[first:last]:
                if other != parent:
                    if above[theirs] != other:
                        parent = _TANGLED
                        break
                    theirs += 1
        parents[node] = parent


class Trees:
    """A graph, split into a core and the trees that hang from it or stand alone.

    Attributes:
        tangled: The nodes whose ancestors are not those of one parent and that parent.
        core: Those, the largest nodes, and all above them. It is empty if no node is tangled.
    """

    def __init__(self, matrix: Any) -> None:
        size, depths = matrix.shape[0], np.diff(matrix.indptr)
        self._parents = np.empty(size, np.int32)
        _find_parents(
            matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), self._parents
        )
        self.tangled = np.flatnonzero(self._parents == _TANGLED)
        # Arrays have one more place at the end, for a node above all the roots.
        self._sizes = np.r_[1 + np.bincount(matrix.indices, minlength=size), size].astype(np.float32)
        in_core = np.zeros(size + 1, bool)
        in_core[self.tangled] = True
        if len(self.tangled):
            in_core[np.argsort(-self._sizes[:-1], kind="stable")[:_LARGEST]] = True
        in_core[matrix[in_core[:-1]].indices] = True
        order = np.flatnonzero(self._parents != _TANGLED)
        order = order[np.argsort(depths[order], kind="stable")].astype(np.int32)
        levels = np.split(order, np.flatnonzero(np.diff(depths[order])) + 1)
        for level in reversed(levels):
            in_core[self._parents[level[in_core[level]]]] = True
        self.core = np.flatnonzero(in_core[:-1])
        self._levels = [level[~in_core[level]] for level in levels]

    def carried(self) -> np.ndarray:
        """For each node of the core, how many hang from it."""
        counts = np.zeros(len(self._sizes))
        for level in self._levels:
            np.add.at(counts, self._parents[level], self._sizes[level])
        return counts[self.core]

    def lay_out(self, halfway: np.ndarray, generator: np.random.Generator) -> None:
        """Fill in the halfway points of the trees, given those of the core."""
        size, dim = halfway.shape
        directions, widths = np.zeros((size + 1, dim), np.float32), np.ones(size + 1)
        lengths = np.linalg.norm(halfway[self.core].astype(np.float64), axis=1)
        directions[self.core] = halfway[self.core] / np.maximum(lengths, 1e-30)[:, None]
        widths[self.core] = _TRAINED_PART * (1 - lengths**2) / (1 + lengths**2)

        wanted, needed = [], np.zeros(size + 1)
        for level in reversed(self._levels):
            parents = self._parents[level]
            shares = self._sizes[level].astype(np.float64) / self._sizes[parents]
            wanted.append(np.where(parents < 0, 1e-6, _LEAST_NARROWING) - _SHARE * np.log(shares) / (dim - 1))
            np.maximum.at(needed, parents, wanted[-1] + needed[level])

        for level, narrowing in zip(self._levels, reversed(wanted), strict=True):
            parents = self._parents[level]
            # What room is left is shared out along the path that needs most.
            room = np.maximum(np.log(widths[parents] / _NARROWEST), 0.1)
            narrowing = narrowing * np.minimum(room / (narrowing + needed[level]), _EASE)
            widths[level] = widths[parents] * np.exp(-narrowing)
            # The cosines of independent turns multiply.
            cosines = np.sqrt((1 - widths[parents] ** 2) / (1 - widths[level] ** 2))
            directions[level] = turned = _turned(directions[parents], cosines, generator)
            # A cap takes some of the gap between its own walk and its parent's.
            caps = np.maximum(widths[level] * np.exp(0.3 * np.minimum(narrowing, 0.7)), _NARROWEST)
            halfway[level] = halved(turned * np.sqrt(1 - caps**2)[:, None])


def _turned(directions: np.ndarray, cosines: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Each unit vector, turned a random way by the angle with that cosine."""
    aside = generator.normal(size=directions.shape)
    aside -= directions * np.einsum("ij,ij->i", aside, directions)[:, None]
    aside *= np.sqrt((1 - cosines**2) / np.einsum("ij,ij->i", aside, aside))[:, None]
    aside += directions * cosines[:, None]
    return aside / np.linalg.norm(aside, axis=1, keepdims=True)
