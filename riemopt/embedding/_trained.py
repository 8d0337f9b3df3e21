"""What a trained embedding can be asked, and how it is written out."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from riemopt._support.atomic import PathLike
from riemopt._support.checks import check_count
from riemopt.manifolds import PoincareBall, nearest

from ._graph.edges import Edges
from ._graph.lookup import Lookup
from ._graph.shape import is_undirected
from ._is_a import Hierarchy, IsAThreshold
from ._messages import counted
from ._output.export import export
from ._output.model_file import Snapshot, save_snapshot
from ._output.plot import plot_disk
from ._readers.files import read_part
from ._scores import EmbeddingScores, rank_edges
from ._settings import full_graph

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TrainedEmbedding:
    """The half of `PoincareEmbedding` that uses a model. The other half makes one."""

    max_edges: int
    threads: int | None
    progress: bool
    # Older pickles lack these.
    _threshold: IsAThreshold | None = None
    _distances: dict[str, float] | None = None

    @property
    def labels_(self) -> dict[str, str]:
        return self.edges_.labels

    @property
    def scale_(self) -> float | None:
        return self._distances["scale"] if self._distances else None

    @property
    def distortion_(self) -> float | None:
        return self._distances["distortion"] if self._distances else None

    def threshold(self) -> IsAThreshold:
        """That of `is_a`. Until `fit_threshold` is called, it is fitted on the pairs that the edges imply."""
        if self._threshold is None:
            self._threshold = self._hierarchy().fit_threshold()
        return self._threshold

    def transform(self, names: Iterable[Any]) -> np.ndarray:
        """The points of these nodes, a row each; one name gives one point."""
        places = self._lookup.places(names)
        return self.vectors_[places].copy()

    def distance(self, first: Any, second: Any) -> float:
        """The hyperbolic distance between two nodes."""
        return float(PoincareBall().dist(*torch.from_numpy(self.transform([first, second]))))

    def neighbors(self, name: Any, k: int = 10) -> list[tuple[str, float]]:
        """The `k` nodes nearest to one, nearest first, each with its distance."""
        self._require_fitted()
        node, points = self._lookup.find(name), torch.from_numpy(self.vectors_)
        found = nearest(PoincareBall(), points[node], points, min(check_count("k", k, 1) + 1, len(points)))
        pairs = zip(found.indices.tolist(), found.values.tolist(), strict=True)
        return [(self.names_[i], distance) for i, distance in pairs if i != node][:k]

    def is_a(self, children: Any, parents: Any) -> Any:
        """A score for each pair, which is higher the likelier the child is a kind of the parent.

        A positive score means yes: the `threshold()` has been subtracted. A node is a kind of itself.

        Args:
            children: One node, or several.
            parents: One node, or as many as there are children. They may be any ancestors.

        Returns:
            An array, or a float for one pair.
        """
        below, above = self._lookup.places(children), self._lookup.places(parents)
        if below.ndim and above.ndim and len(below) != len(above):
            raise ValueError(f"give one parent or one for each child, got {len(below):,} and {len(above):,}")
        below, above = np.broadcast_arrays(below, above)
        scores = self._hierarchy().scores(below.ravel(), above.ravel(), self.threshold())
        return scores if below.ndim else float(scores[0])

    def fit_threshold(self, held_out: Any) -> Self:
        """Fit the threshold of `is_a` for the best F1 on true edges that were kept out of training."""
        hierarchy, matrix = self._hierarchy(), self._part(held_out)._among(self._lookup.index)
        _refuse_overlap(matrix, self._trained_edges())
        self._threshold = hierarchy.fit_threshold(matrix)
        return self

    def parents(self, name: Any, k: int = 5, *, new: bool = False) -> list[tuple[str, float]]:
        """Where a node belongs: `k` others, each with its `is_a` score.

        Those that it is a kind of come first, the most specific at the top, and then the nearest misses.

        Args:
            name: The node. Its descendants are never suggested.
            k: How many to give.
            new: Leave out the ancestors that the edges already give it.
        """
        count, node = check_count("k", k), self._lookup.find(name)
        others, scores = self._hierarchy().likely_parents(node, self.threshold(), new)
        return [(self.names_[i], float(score)) for i, score in zip(others[:count], scores, strict=False)]

    def evaluate(
        self,
        edges: Any = None,
        *,
        closure: bool | None = None,
        held_out: bool = False,
        sample: int | None = None,
    ) -> EmbeddingScores:
        """Rank the parents in `edges` among all the model's nodes.

        Args:
            edges: By default those that the model was trained on.
            closure: Score the closure of `edges`. By default as in training, unless they are held out.
            held_out: Link prediction: parents seen in training do not count against those in `edges`.
                Edges that the model was trained on are refused.
            sample: Score only this many nodes. Time grows with their number times that of all nodes.
        """
        self._require_fitted()
        if held_out and edges is None:
            raise ValueError("held_out=True needs the edges that were held out")
        given = self.edges_ if edges is None else self._part(edges)
        if closure is None:
            closure = self._settings["closure"] and not held_out and (edges is None or not given.is_split)
        if edges is not None:
            given = self.edges_._with(given._among(self._lookup.index))
        settings = self._settings | {"max_edges": self.max_edges}
        matrix = full_graph(given, settings | {"closure": closure}).matrix
        known = self._trained_edges() if held_out else None
        if held_out:
            _refuse_overlap(matrix, known)
        return rank_edges(self.vectors_, matrix, known, sample, self.threads, self.progress)

    def score(self, edges: Any = None, y: None = None) -> float:
        """The MAP of `evaluate(edges)`."""
        return self.evaluate(edges).map

    def plot(self, path: PathLike | None = None, **options: Any) -> "Figure":
        """Draw the model with `plot_disk`, which takes these `options`."""
        self._require_fitted()
        return plot_disk(self.vectors_, self.edges_, path, **options)

    def export(self, path: PathLike, format: str | None = None) -> None:
        """Write the names and vectors as `npz`, `csv` or `word2vec`; by default as the suffix says."""
        self._require_fitted()
        export(self.names_, self.vectors_, path, format)

    def save(self, path: PathLike) -> None:
        """Write a model file. What was at `path` stays until the new file is whole."""
        save_snapshot(self._snapshot(), path)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "vectors_")

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise RuntimeError("this PoincareEmbedding is not trained; call fit or load first")

    def _adopt(self, snapshot: Snapshot) -> None:
        self.names_, self.vectors_, self.edges_ = snapshot.edges.names, snapshot.vectors, snapshot.edges
        self.loss_curve_, self.epochs_ = snapshot.losses, snapshot.epochs
        self._settings, self._state = snapshot.settings, snapshot.state
        self._threshold, self._distances = snapshot.threshold, snapshot.distances
        vars(self).pop("_lookup", None)

    def _snapshot(self) -> Snapshot:
        self._require_fitted()
        threshold = self._threshold if self._threshold and self._threshold.held_out else None
        progress = self.loss_curve_, self.epochs_, self._state
        return Snapshot(self._settings, self.edges_, self.vectors_, *progress, threshold, self._distances)

    @cached_property
    def _lookup(self) -> Lookup:
        self._require_fitted()
        return Lookup(self.edges_)

    def _part(self, edges: Any) -> Edges:
        """Edges to add or to score, which need not be a hierarchy themselves."""
        return read_part(edges, self.edges_) if isinstance(edges, str | os.PathLike) else Edges(edges)

    def _hierarchy(self) -> Hierarchy:
        self._require_fitted()
        if self._distances or self._settings["undirected"] or is_undirected(self.edges_.matrix):
            cause = "fitted to distances" if self._distances else "trained on undirected edges"
            raise ValueError(f"this model was {cause}, so it cannot tell which node is a kind of which")
        return Hierarchy(self.vectors_, self.edges_.matrix, self._settings["closure"])

    def _trained_edges(self) -> Any:
        return full_graph(self.edges_, self._settings | {"max_edges": self.max_edges}).matrix


def _refuse_overlap(held_out: Any, trained: Any) -> None:
    if seen := held_out.astype(bool).multiply(trained.astype(bool)).nnz:
        raise ValueError(
            f"the model was trained on {seen:,} of the {counted(held_out.nnz, 'held-out edge')}; leave them "
            "out of training, with --no-closure (closure=False in Python) if the closure brought them back"
        )
