"""From edges and settings to a trained model: a whole run with checkpoints, or placing new nodes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from tqdm.auto import tqdm

from riemopt._support.atomic import PathLike
from riemopt._support.timer import CheckpointTimer

from ._graph.collector import Collected
from ._graph.edges import Edges
from ._output.model_file import Snapshot, load_snapshot, save_snapshot
from ._settings import Settings, full_graph, resumed_settings, with_closure

if TYPE_CHECKING:
    from ._trainer.stages import Stages
    from ._trainer.training import Training

_EPOCHS_TO_ADD = 200


class Checkpoint:
    """Where a run that ends in the model file `path` keeps its progress.

    That is `path` itself, unless a model is there already. That one stays until the new one is finished, and
    the progress goes beside it.
    """

    def __init__(self, path: PathLike) -> None:
        self.path, self.beside = Path(path), Path(f"{os.fspath(path)}.checkpoint")

    def latest(self) -> Path | None:
        """The file to resume from."""
        return next((path for path in (self.beside, self.path) if path.exists()), None)

    def working_file(self, resumed: Snapshot | None) -> Path:
        if resumed and len(resumed.losses) < resumed.epochs:
            return self.latest() or self.path
        return self.beside if self.latest() else self.path

    def finish(self, snapshot: Snapshot) -> None:
        save_snapshot(snapshot, self.path)
        self.beside.unlink(missing_ok=True)


def with_seed(settings: Settings) -> Settings:
    return settings if settings["seed"] is not None else settings | {"seed": int(torch.randint(2**31, ()))}


def train(
    edges: Edges,
    settings: Settings,
    threads: int,
    progress: bool,
    checkpoint: Checkpoint | None,
    resume: bool,
) -> Snapshot:
    from ._trainer.stages import Stages

    latest = checkpoint.latest() if checkpoint and resume else None
    saved = load_snapshot(latest) if latest else None
    settings = with_seed(resumed_settings(settings, edges, saved) if saved else with_closure(settings, edges))
    options = settings["dim"], settings["seed"], threads
    training = Stages(full_graph(edges, settings).matrix, *options, is_closure=settings["closure"])
    epochs = settings["epochs"] or training.default_epochs
    working_file = checkpoint.working_file(saved) if checkpoint else None
    if saved and len(saved.losses) == epochs:
        return Snapshot(settings, edges, saved.vectors, saved.losses, epochs, threshold=saved.threshold)
    if saved:
        training.restore(saved.vectors, saved.state)
    losses, timer = list(saved.losses) if saved else [], CheckpointTimer()
    for loss in _run(training, settings, len(losses), epochs, progress):
        losses.append(loss)
        if working_file and timer.is_due:
            with timer.writing():
                snapshot = Snapshot(settings, edges, training.vectors, losses, epochs, training.state())
                save_snapshot(snapshot, working_file)
    return Snapshot(settings, edges, training.vectors, losses, epochs)


def place_new_nodes(model: Snapshot, edges: Edges, threads: int, progress: bool) -> tuple[Edges, np.ndarray]:
    """The edges of `model` with these added, and its vectors with a row more for each new node."""
    from ._trainer.training import Training

    old, settings = model.edges, model.settings
    index = {name: i for i, name in enumerate(dict.fromkeys(old.names + edges.names))}
    if len(index) == len(old.names):
        raise ValueError("these edges name no new node; use fit to train on new edges alone")
    matrix = old._among(index).maximum(edges._among(index))
    edges = Edges(Collected(list(index), matrix, labels=edges.labels | old.labels, turned=old.turned))
    training = Training(full_graph(edges, settings).matrix, settings["dim"], settings["seed"], threads)
    training.fix(model.vectors)
    for _ in _run(training, settings, 0, _EPOCHS_TO_ADD, progress):
        pass
    return edges, np.concatenate([model.vectors, training.vectors[len(old.names) :]])


def _run(
    training: "Stages | Training", settings: Settings, first: int, epochs: int, progress: bool
) -> Iterator[float]:
    options = {name: settings[name] for name in ("lr", "sharpness", "negatives")}
    with tqdm(desc="training", total=epochs, initial=first, unit="epoch", disable=not progress) as bar:
        for loss in training.run(first, epochs, **options):
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            bar.update()
            yield loss
