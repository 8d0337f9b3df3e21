"""Why a score is low, as far as a trial can show."""

from typing import Any

import numpy as np

from ._graph.sparse import pattern
from ._messages import counted
from ._output.model_file import Snapshot
from ._scores import rank_edges
from ._settings import DEFAULT_NEGATIVES, Settings, full_graph

LOW_MAP = 0.98
# A trial is kept to some seconds.
_MOST_EDGES = 60_000
_MOST_DIMENSIONS = 64
_MOST_SCORED = 5000
# Two seeds can differ by nearly this much.
_LEAST_GAIN = 0.005
_DEFAULTS: dict[str, Any] = {"lr": None, "sharpness": None, "negatives": DEFAULT_NEGATIVES}


def diagnose(model: Snapshot, score: float, threads: int) -> list[str]:
    """Sentences on why `model` has a MAP of only `score`.

    Dimensions are blamed only if the graph, or a part of a large one, is trained afresh with the default
    settings, and more of them then halve what its MAP lacks.
    """
    from ._trainer.stages import Plan

    settings, dim = model.settings, model.settings["dim"]
    matrix = full_graph(model.edges, settings).matrix
    plan = Plan(matrix, dim, is_closure=settings["closure"])
    remarks = []
    if model.epochs < plan.epochs:
        remarks.append(f"It had {counted(model.epochs, 'epoch')}, and the default here is {plan.epochs:,}.")
    if changed := [f"--{name}" for name, value in _DEFAULTS.items() if settings[name] != value]:
        remarks.append(f"It may do better without {' and '.join(changed)}.")
    is_whole = matrix.nnz <= _MOST_EDGES
    # A part cannot show what the default settings would reach on the whole.
    if dim > _MOST_DIMENSIONS or (remarks and not is_whole):
        return remarks
    part = matrix if is_whole else _hard_part(matrix, plan.trees.tangled)
    if part is None:
        return remarks
    narrow = _trial(part, dim, settings, threads) if remarks or not is_whole else score
    if remarks and 1 - narrow < (1 - score) / 2:
        return [*remarks, f"The default settings reach MAP {narrow:.4f} in the same {dim} dimensions."]
    more = max(2 * dim, 10)
    wide = _trial(part, more, settings, threads)
    if wide - narrow < max(_LEAST_GAIN, (1 - narrow) / 2):
        return []
    tried = "the graph" if is_whole else f"a part of {part.shape[0]:,} nodes"
    evidence = f"{tried} reaches MAP {narrow:.4f} in {dim} dimensions and {wide:.4f} in {more}"
    return [
        f"The score is low for want of dimensions: with the default settings, {evidence}. Try --dim {more}."
    ]


def _hard_part(matrix: Any, tangled: np.ndarray) -> Any:
    """The edges among random nodes, the tangled ones first, and their ancestors. None if one is too many."""
    generator, graph = np.random.default_rng(0), pattern(matrix)
    children = np.r_[generator.permutation(tangled), generator.permutation(matrix.shape[0])]
    children = children[np.diff(matrix.indptr)[children] > 0][:_MOST_EDGES]
    while len(children):
        nodes = np.union1d(children, graph[children].indices)
        if graph[nodes][:, nodes].nnz <= _MOST_EDGES:
            return matrix[nodes][:, nodes]
        children = children[: len(children) * 3 // 4]
    return None


def _trial(matrix: Any, dim: int, settings: Settings, threads: int) -> float:
    from ._trainer.stages import Stages

    stages = Stages(matrix, dim, settings["seed"], threads, is_closure=settings["closure"])
    for _ in stages.run(0, stages.default_epochs, **_DEFAULTS):
        pass
    return rank_edges(stages.vectors, matrix, None, _MOST_SCORED, threads, progress=False).map
