"""Whether one node is a kind of another, and where a node belongs.

Training puts a node's ancestors nearer to it than anything else, and the roots near the centre. So a node has
a *reach*, within which its ancestors lie: the distance to the centre, or to the farthest ancestor that it was
trained on if that is greater. A pair scores the child's reach less their distance.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from riemopt.manifolds import PoincareBall

from ._graph.sparse import ancestors_of

_CHILDREN_SAMPLED = 5000
_PAIRS_SAMPLED = 30_000
# As in Ganea and others (2018), each true pair has five false ones for each of its two ends.
_FALSE_PAIRS = 5
# An ancestor that was trained on is within reach, so its margin is 0 or more but for rounding.
_BELOW_TRAINED = -1e-6
_ALLOWANCES = (0.0, 0.1, 0.2, 0.3, 0.4)


@dataclass(frozen=True)
class IsAThreshold:
    """Where `is_a` draws the line between yes and no.

    Attributes:
        value: It is subtracted from every score, so that a positive one means yes.
        allowance: This share of the parent's distance from the centre is added to the score. Training pushes
            away the ancestors that it is not told of, and a specific one moves farthest.
        f1: The F1 score on the pairs that it was fitted on, among ten false pairs for each true one.
        held_out: Whether those pairs were held out, or are implied by the edges that were trained on.
    """

    value: float
    allowance: float
    f1: float
    held_out: bool


class Hierarchy:
    """Trained points, and the sparse matrix of the edges that they were trained on, before any `closure`."""

    def __init__(self, points: np.ndarray, matrix: Any, closure: bool) -> None:
        self.points, self.matrix, self.closure = points, matrix, closure

    def scores(self, children: np.ndarray, parents: np.ndarray, threshold: IsAThreshold) -> np.ndarray:
        return self._margins(children, parents) + threshold.allowance * self._radii(parents) - threshold.value

    def likely_parents(self, node: int, threshold: IsAThreshold, new: bool) -> tuple[np.ndarray, np.ndarray]:
        """Other nodes and their scores: those that pass, most specific first, and then the rest by score."""
        allowed = np.arange(len(self.points)) != node
        allowed[ancestors_of(self.matrix.T.tocsr(), np.array([node])).indices] = False
        if new:
            allowed[ancestors_of(self.matrix, np.array([node])).indices] = False
        others = np.flatnonzero(allowed)
        scores = self.scores(np.full(len(others), node), others, threshold)
        passing = np.flatnonzero(scores > 0)
        generations = np.zeros(len(others))
        generations[passing] = np.diff(ancestors_of(self.matrix, others[passing]).indptr) + 1
        order = np.lexsort((-scores, -generations))
        return others[order], scores[order]

    def fit_threshold(self, held_out: Any = None) -> IsAThreshold:
        """The threshold with the best F1 on the edges of `held_out`, or else on all that the edges imply.

        The latter never denies an edge that was trained on. F1 alone would, where direct parents are few
        among the ancestors.
        """
        generator = np.random.default_rng(0)
        known = self.matrix if held_out is None else self.matrix + held_out
        candidates = np.flatnonzero(np.diff((known if held_out is None else held_out).indptr))
        nodes = generator.permutation(candidates)[:_CHILDREN_SAMPLED]
        ancestors = ancestors_of(known, nodes)
        true = np.stack((ancestors if held_out is None else held_out[nodes]).tocoo().coords, 1)
        true = generator.permutation(true)[:_PAIRS_SAMPLED]
        other_parents, other_children = (true.repeat(_FALSE_PAIRS, 0) for _ in range(2))
        other_parents[:, 1] = generator.integers(len(self.points), size=len(other_parents))
        other_children[:, 0] = generator.integers(len(nodes), size=len(other_children))
        false = np.r_[other_parents, other_children]
        false = false[~ancestors[false[:, 0], false[:, 1]] & (nodes[false[:, 0]] != false[:, 1])]
        rows, parents = np.r_[true, false].T
        margins, radii = self._margins(nodes[rows], parents), self._radii(parents)
        is_true = np.arange(len(rows)) < len(true)
        highest = _BELOW_TRAINED if held_out is None else np.inf
        cuts = {share: best_cut(margins + share * radii, is_true, highest) for share in _ALLOWANCES}
        allowance = max(cuts, key=lambda allowance: cuts[allowance][1])
        return IsAThreshold(cuts[allowance][0], allowance, cuts[allowance][1], held_out is not None)

    def _margins(self, children: np.ndarray, parents: np.ndarray) -> np.ndarray:
        nodes, places = np.unique(children, return_inverse=True)
        trained = (ancestors_of(self.matrix, nodes) if self.closure else self.matrix[nodes]).tocoo()
        reach = self._radii(nodes)
        np.maximum.at(reach, trained.row, self._distances(nodes[trained.row], trained.col))
        return reach[places] - self._distances(children, parents)

    def _radii(self, nodes: np.ndarray) -> np.ndarray:
        return PoincareBall().dist0(torch.from_numpy(self.points[nodes])).numpy()

    def _distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return PoincareBall().dist(*(torch.from_numpy(self.points[ends]) for ends in (first, second))).numpy()


def best_cut(scores: np.ndarray, is_true: np.ndarray, highest: float = np.inf) -> tuple[float, float]:
    """The threshold up to `highest` that gives the best F1, midway between two scores, and that F1."""
    order = np.argsort(-scores, kind="stable")
    falling = np.r_[scores[order], min(scores.min(), highest) - 1]
    f1 = 2 * is_true[order].cumsum() / (np.arange(1, len(scores) + 1) + is_true.sum())
    best = np.where(np.minimum(falling[:-1], highest) > falling[1:], f1, -1).argmax()
    return float(min(falling[best : best + 2].mean(), highest)), float(f1[best])
