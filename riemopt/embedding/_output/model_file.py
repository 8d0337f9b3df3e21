"""The model file, which is also the checkpoint: a NumPy archive with a JSON header."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from riemopt._support.archive import Archive
from riemopt._support.atomic import PathLike

from .._graph.collector import Collected
from .._graph.edges import Edges
from .._graph.sparse import csr
from .._is_a import IsAThreshold

# Version 2 added the labels, the threshold, the distances and the strains.
_MODEL_FILE = Archive("riemopt-embedding", 2, "a model file", "; `riemopt embed` writes those")
_STATE = ("halfway", "rivals", "strains", "laid_out")


@dataclass
class Snapshot:
    """What a model file holds.

    Attributes:
        edges: The edges as they were given, before any closure.
        losses: One for each epoch done so far, of `epochs` planned.
        state: The trainer's own arrays, kept until it has finished.
        threshold: That of `is_a`, if it was fitted on held-out edges.
        distances: The `scale` and `distortion` of a model that was fitted to distances.
    """

    settings: dict[str, Any]
    edges: Edges
    vectors: np.ndarray
    losses: list[float]
    epochs: int
    state: dict[str, np.ndarray] = field(default_factory=dict)
    threshold: IsAThreshold | None = None
    distances: dict[str, float] | None = None


def save_snapshot(snapshot: Snapshot, path: PathLike) -> None:
    header = {
        "settings": snapshot.settings,
        "epochs": snapshot.epochs,
        "names": snapshot.edges.names,
        "labels": snapshot.edges.labels,
        "turned": snapshot.edges.turned,
        "threshold": snapshot.threshold and asdict(snapshot.threshold),
        "distances": snapshot.distances,
    }
    matrix = snapshot.edges.matrix
    arrays: dict[str, Any] = {
        "vectors": snapshot.vectors,
        "losses": np.array(snapshot.losses, np.float64),
        "edge_starts": matrix.indptr,
        "edge_parents": matrix.indices,
        "edge_weights": matrix.data,
        **snapshot.state,
    }
    _MODEL_FILE.write(path, header, arrays)


def load_snapshot(path: PathLike) -> Snapshot:
    header, arrays = _MODEL_FILE.read(path)
    try:
        return _checked_snapshot(header, arrays)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise _MODEL_FILE.damaged(path, error) from None


def _checked_snapshot(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Snapshot:
    """The kernels index with these arrays unchecked, so everything is checked here."""
    names, settings, vectors = list(header["names"]), dict(header["settings"]), arrays["vectors"]
    matrix = csr(arrays["edge_weights"], arrays["edge_parents"], arrays["edge_starts"])
    state: dict[str, np.ndarray] = {key: arrays[key] for key in _STATE if key in arrays}
    if matrix.shape[0] != len(names):
        raise ValueError("the edges do not match the names")
    for points in (vectors, state.get("halfway", vectors)):
        if points.shape != (len(names), settings["dim"]) or not (np.square(points).sum(1) < 1).all():
            raise ValueError("the vectors are not one point of the ball for each name")
    rivals = state.get("rivals", np.zeros((len(names), 0)))
    strains = state.get("strains", np.zeros(len(names)))
    if (
        strains.shape != (len(names),)
        or len(rivals) != len(names)
        or ((rivals < 0) | (rivals >= len(names))).any()
    ):
        raise ValueError("the training state does not match the names")
    labels, turned = dict(header.get("labels", {})), bool(header.get("turned"))
    edges = Edges(Collected(names, matrix, labels=labels, turned=turned))
    threshold = IsAThreshold(**header["threshold"]) if header.get("threshold") else None
    progress = arrays["losses"].tolist(), int(header["epochs"]), state
    return Snapshot(settings, edges, vectors, *progress, threshold, header.get("distances"))
