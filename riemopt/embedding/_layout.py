"""Laying a graph out on the disk: for a picture, and as the start of a two-dimensional embedding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# Unless told otherwise, the picture puts nine nodes in ten within this distance of the centre.
_COMFORTABLE_DISTANCE = 3.4
_FARTHEST_START = 14.0


@dataclass
class Outline:
    """A spanning forest of a graph.

    Attributes:
        direct: The graph without the edges that two others imply.
        parents: Each node's parent in the forest, or −1.
        order: The nodes, each after its parent.
        sizes: The number of nodes in each one's subtree.
    """

    direct: Any
    parents: np.ndarray
    order: np.ndarray
    sizes: np.ndarray

    def subtree_sums(self, values: np.ndarray) -> np.ndarray:
        sums = values.copy()
        for node in self.order[::-1]:
            if self.parents[node] >= 0:
                sums[self.parents[node]] += sums[node]
        return sums

    def wedges(self) -> np.ndarray:
        """Complex points that give each subtree a wedge of its own, as wide as its share of the nodes.

        A node lies where the points that are nearer to it than to the centre about fill its wedge.
        """
        starts, filled = np.zeros(len(self.sizes)), np.zeros(len(self.sizes) + 1)
        for node in self.order:
            starts[node] = filled[self.parents[node]]
            filled[self.parents[node]] += self.sizes[node]
            filled[node] = starts[node] + 0.5
        shares = self.sizes / len(self.sizes)
        distances = np.minimum(-2 * np.log(shares), _FARTHEST_START)
        return np.tanh(distances / 2) * np.exp(2j * np.pi * (starts / len(starts) + shares / 2))

    def branches(self, count: int) -> np.ndarray:
        """For each node, which of the `count` main branches holds it; −1 for none."""
        trunk = self.sizes > 0.35 * len(self.sizes)
        heads = np.flatnonzero(~trunk & ((self.parents < 0) | trunk[self.parents]))
        heads = heads[np.argsort(-self.sizes[heads], kind="stable")[:count]]
        branch = np.full(len(self.sizes), -1)
        branch[heads] = np.arange(len(heads))
        for node in self.order:
            if branch[node] < 0 <= self.parents[node]:
                branch[node] = branch[self.parents[node]]
        return branch


def outline(matrix: Any, centrality: np.ndarray) -> Outline:
    """A breadth-first forest from the roots. Of a cycle, the most central node is the root."""
    from scipy import sparse
    from scipy.sparse import csgraph

    size, graph = len(centrality), matrix.astype(bool)
    component = csgraph.connected_components(graph, connection="strong")[1]
    rising = graph.tocoo(copy=True)
    rising.data = component[rising.row] != component[rising.col]
    rising.eliminate_zeros()
    direct = graph > rising.tocsr() @ rising.tocsr()
    inward = np.argsort(-centrality, kind="stable")
    roots = inward[np.unique(component[inward], return_index=True)[1]]
    roots = roots[~np.isin(component[roots], component[rising.row])]
    # One more node, above all the roots, lets a single search find every tree.
    child, parent = direct.tocoo().coords
    ends = np.r_[parent, np.full(len(roots), size)].astype(np.int32), np.r_[child, roots].astype(np.int32)
    downward = sparse.csr_array((np.ones(len(ends[0])), ends), shape=(size + 1, size + 1))
    order, parents = csgraph.breadth_first_order(downward, size)
    forest = Outline(direct, np.where(parents == size, -1, parents)[:size], order[1:], np.ones(size))
    forest.sizes = forest.subtree_sums(forest.sizes)
    return forest


def positions(
    points: np.ndarray, forest: Outline, shown: np.ndarray, scale: float | None
) -> tuple[np.ndarray, float]:
    """The `shown` nodes as complex numbers, and the factor on their distances from the centre."""
    lengths = np.linalg.norm(points[shown], axis=1)
    distances = 2 * np.arctanh(lengths)
    if scale is None:
        scale = float(
            f"{_COMFORTABLE_DISTANCE / max(np.quantile(distances, 0.9), _COMFORTABLE_DISTANCE):.2g}"
        )
    if points.shape[1] == 2 or len(shown) == 1:
        angles = np.arctan2(points[shown, -1], points[shown, 0])
    else:
        turns = np.zeros(len(points), complex)
        turns[shown] = _around_a_circle(points[shown] / np.maximum(lengths, 1e-300)[:, None])
        angles = np.angle(forest.subtree_sums(turns)[shown])
    return np.tanh(scale * distances / 2) * np.exp(1j * angles), scale


def _around_a_circle(directions: np.ndarray) -> np.ndarray:
    """Evenly spaced unit numbers, in an order that keeps each cluster of directions together.

    A linear projection to the plane would lay unrelated branches over one another.
    """
    from scipy.cluster.hierarchy import leaves_list, linkage

    places = np.argsort(leaves_list(linkage(directions, "average")))
    return np.exp(2j * np.pi * places / len(places))


def geodesics(starts: np.ndarray, ends: np.ndarray, samples: int = 17) -> np.ndarray:
    """Points along the arc between each pair: a straight line, once its start is moved to the centre."""
    a, b = starts[:, None], ends[:, None]
    line = (b - a) / (1 - a.conj() * b)
    reach = np.minimum(np.abs(line), 1 - 1e-15)
    line = np.exp(1j * np.angle(line)) * np.tanh(np.linspace(0, 1, samples) * np.arctanh(reach))
    return (line + a) / (1 + a.conj() * line)
