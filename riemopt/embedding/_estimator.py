"""The trainer, as a scikit-learn-style estimator."""

import dataclasses
import inspect
import os
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from riemopt._support.atomic import PathLike, check_writable
from riemopt._support.warn import warn_caller

from ._distances.fit import DEFAULT_STEPS, fit_targets
from ._distances.targets import targets_of
from ._fitting import Checkpoint, place_new_nodes, train, with_seed
from ._graph.edges import MAX_EDGES, Edges
from ._output.model_file import Snapshot, load_snapshot
from ._readers.files import read_edges
from ._scores import thread_count
from ._settings import DEFAULT_NEGATIVES, checked_settings
from ._trained import TrainedEmbedding


class PoincareEmbedding(TrainedEmbedding):
    """Places the nodes of a graph in the Poincaré ball, so that each is nearest to its ancestors.

    The task is that of Nickel and Kiela, "Poincaré embeddings for learning hierarchical
    representations" (2017).

    Args:
        dim: The dimension of the ball.
        closure: Train on the edges from each node to all its ancestors, and not only those given. By
            default it is on, except for undirected or mostly cyclic graphs and the parts of `Edges.split`.
        undirected: Train on every edge in both directions.
        epochs: Passes over the edges. By default from 1,000 on a small graph to 20 on a large tree.
        negatives: Non-ancestors drawn for each step.
        lr: The learning rate at its peak. By default from 0.4 to 1.2, by size.
        sharpness: The loss compares `exp(-sharpness * distance)`. By default from 1.6 to 8, by `dim`.
        max_edges: The largest closure to build.
        seed: By default one is drawn from PyTorch's generator. A run repeats exactly on one thread.
        threads: By default `torch.get_num_threads()`. A graph gets at most one for every 2,000 nodes.
        progress: Show progress bars.

    Attributes:
        names_: The nodes.
        vectors_: A float64 array of points in the unit ball, with a row for each name.
        labels_: The title of each node that has one apart from its name. Methods take either.
        edges_: The edges as they were given.
        loss_curve_: The mean loss of an edge, for each epoch done.
        epochs_: The epochs planned. A checkpoint has done fewer.
        scale_: After `fit_distances`, the distance in the ball that stands for a given distance of 1.
        distortion_: After `fit_distances`, the mean relative error of a distance.

    Examples:
        >>> pairs = [("dog", "mammal"), ("cat", "mammal"), ("mammal", "animal"), ("bird", "animal")]
        >>> PoincareEmbedding(dim=2, seed=0).fit(pairs).score()
        1.0
    """

    def __init__(
        self,
        dim: int = 10,
        *,
        closure: bool | None = None,
        undirected: bool = False,
        epochs: int | None = None,
        negatives: int = DEFAULT_NEGATIVES,
        lr: float | None = None,
        sharpness: float | None = None,
        max_edges: int = MAX_EDGES,
        seed: int | None = None,
        threads: int | None = None,
        progress: bool = False,
    ) -> None:
        self.dim, self.closure, self.undirected, self.epochs = dim, closure, undirected, epochs
        self.negatives, self.lr, self.sharpness, self.max_edges = negatives, lr, sharpness, max_edges
        self.seed, self.threads, self.progress = seed, threads, progress

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in inspect.signature(PoincareEmbedding).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments, for the next `fit`."""
        if unknown := sorted(set(params) - set(self.get_params())):
            raise ValueError(f"there is no parameter {unknown[0]!r}; there are {list(self.get_params())}")
        vars(self).update(params)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(None, TargetTags(required=False), TransformerTags())

    def __repr__(self) -> str:
        defaults = PoincareEmbedding().get_params()
        changed = [
            f"{name}={value!r}" for name, value in self.get_params().items() if value != defaults[name]
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    def fit(
        self, edges: Any, y: None = None, *, checkpoint: PathLike | None = None, resume: bool = False
    ) -> Self:
        """Train on `edges`, which may be anything that `Edges` takes.

        Args:
            edges: The graph.
            y: Ignored.
            checkpoint: A model file to write as training goes, and at the end. If a model is there already,
                it stays until the new one is finished, and progress goes to its name with `.checkpoint`.
            resume: Go on from `checkpoint` if it exists. It must have the same edges and settings,
                though `epochs` may be raised.
        """
        settings, threads = checked_settings(self.get_params()), thread_count(self.threads)
        if checkpoint is not None:
            check_writable(checkpoint)
        elif resume:
            raise ValueError("resume=True needs the checkpoint to resume from")
        is_path = isinstance(edges, str | os.PathLike)
        edges = read_edges(edges, check=not self.undirected) if is_path else Edges(edges)
        for doubt in edges.doubts:
            warn_caller(doubt)
        file = None if checkpoint is None else Checkpoint(checkpoint)
        snapshot = train(edges, settings, threads, self.progress, file, resume)
        self._adopt(snapshot)
        if file:
            file.finish(snapshot)
        return self

    def fit_transform(self, edges: Any, y: None = None) -> np.ndarray:
        """Train, and return a point for each of `names_`."""
        return self.fit(edges).vectors_.copy()

    def fit_distances(self, distances: Any, *, names: Iterable[Any] | None = None) -> Self:
        """Place nodes so that their distances are the given ones times one `scale_`, as nearly as can be.

        Of the settings, this heeds `dim`, `seed`, `progress` and `epochs`, which counts steps (500).

        Args:
            distances: A symmetric matrix, as an array, a tensor or a DataFrame. Or a connected graph whose
                weights are lengths, as a SciPy sparse matrix or anything that `Edges` takes; its distances
                are those of its shortest paths.
            names: The nodes of a matrix. By default a DataFrame's columns, or else 0 to n − 1.

        Examples:
            >>> branches = [("a", "ab", 1.0), ("b", "ab", 2.0), ("ab", "root", 1.0), ("c", "root", 3.0)]
            >>> model = PoincareEmbedding(dim=3, epochs=200, seed=0).fit_distances(branches)
            >>> round(model.distance("b", "c") / model.scale_)
            6
        """
        settings = with_seed(checked_settings(self.get_params()))
        if settings["closure"]:
            raise ValueError("closure does not apply to distances, which are those of the shortest paths")
        settings["closure"] = False
        targets, steps = targets_of(distances, names), settings["epochs"] or DEFAULT_STEPS
        fit = fit_targets(targets, settings["dim"], steps, settings["seed"], self.progress)
        summary = {"scale": fit.scale, "distortion": fit.distortion}
        self._adopt(Snapshot(settings, targets.edges, fit.vectors, fit.losses, steps, distances=summary))
        return self

    def add(self, edges: Any) -> Self:
        """Place the new nodes that `edges` names. The nodes already trained stay exactly where they are."""
        model = self._snapshot()
        if model.distances:
            raise ValueError("this model was fitted to distances; fit them again with the new nodes")
        if len(model.losses) < model.epochs:
            raise ValueError(f"cannot add nodes: this model {_unfinished(model)}")
        model.settings = model.settings | {"max_edges": self.max_edges}
        edges, vectors = place_new_nodes(model, self._part(edges), thread_count(self.threads), self.progress)
        self._adopt(dataclasses.replace(model, edges=edges, vectors=vectors, state={}))
        return self

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a model file. A checkpoint opens too, with a warning that it is unfinished."""
        snapshot = load_snapshot(path)
        if len(snapshot.losses) < snapshot.epochs:
            warn_caller(f"{os.fspath(path)} {_unfinished(snapshot)}")
        return cls._of(snapshot)

    @classmethod
    def _of(cls, snapshot: Snapshot) -> Self:
        model = cls().set_params(**snapshot.settings)
        snapshot.settings = checked_settings(model.get_params())
        model._adopt(snapshot)
        return model


def _unfinished(model: Snapshot) -> str:
    return (
        f"stopped at epoch {len(model.losses)} of {model.epochs}; "
        "finish it with embed --resume (resume=True in Python)"
    )
