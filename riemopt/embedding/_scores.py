"""How well an embedding ranks each node's ancestors."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from riemopt._support.checks import check_count

from ._graph.edges import Edges

_QUERIES_PER_TASK = 256


@dataclass(frozen=True)
class EmbeddingScores:
    """The ranks of ancestors by distance from their child.

    An ancestor's rank is 1 plus the number of non-ancestors that are nearer or equally near, the
    child itself aside.

    Attributes:
        map: Average precision, averaged over the nodes that have ancestors; 1 is perfect.
        mean_rank: The rank, averaged over the edges; 1 is perfect.
        nodes: How many nodes were scored.
        edges: How many edges were scored.
    """

    map: float
    mean_rank: float
    nodes: int
    edges: int


def score_embedding(
    vectors: Any,
    edges: Any,
    *,
    known: Any = None,
    sample: int | None = None,
    threads: int | None = None,
    progress: bool = False,
) -> EmbeddingScores:
    """Exact mean rank and MAP of points in the unit Poincaré ball, in memory linear in their number.

    Args:
        vectors: An array or tensor with a row for each of `Edges(edges).names`. Multiply the points
            of a ball of curvature −c by √c.
        edges: The edges to rank, as anything that `Edges` takes.
        known: For link prediction, the training edges: their parents do not count against `edges`.
        sample: Score only this many nodes, the same ones each time, though against all the others.
        threads: By default `torch.get_num_threads()`.
        progress: Show a progress bar.
    """
    edges = Edges(edges)
    others = None if known is None else Edges(known)._among({name: i for i, name in enumerate(edges.names)})
    points = ball_points(vectors, len(edges.names))
    return rank_edges(points, edges.matrix, others, sample, threads, progress)


def ball_points(vectors: Any, count: int) -> np.ndarray:
    """`vectors` as a float64 array, checked to be `count` points of the unit ball."""
    if isinstance(vectors, torch.Tensor):
        vectors = vectors.detach().cpu().double().numpy()
    points = np.array(vectors, dtype=np.float64, order="C")
    if points.ndim != 2 or len(points) != count:
        raise ValueError(f"vectors must have a row for each of {count:,} nodes, got shape {points.shape}")
    outside = np.flatnonzero(~(np.square(points).sum(1) < 1))
    if len(outside):
        raise ValueError(f"row {outside[0]} of vectors is not finite, or not inside the unit ball")
    return points


def thread_count(threads: int | None) -> int:
    return torch.get_num_threads() if threads is None else check_count("threads", threads, 1)


def rank_edges(
    points: np.ndarray, matrix: Any, known: Any, sample: int | None, threads: int | None, progress: bool
) -> EmbeddingScores:
    """Score the edges of a sparse `matrix`, leaving those of `known` out of the competition."""
    from scipy.sparse import csr_array

    from ._trainer.ranking import BLOCK, count_nearer, keys_between

    size, dim = points.shape
    # The padding of the last block is infinitely far from everything.
    scales = np.pad(1 / (1 - np.square(points).sum(1)), (0, -size % BLOCK), constant_values=1)
    blocks = np.full((len(scales) // BLOCK, dim, BLOCK), np.inf)
    for block, start in zip(blocks, range(0, size, BLOCK), strict=True):
        block[:, : size - start] = points[start : start + BLOCK].T
    queries = np.flatnonzero(np.diff(matrix.indptr))
    if sample is not None and check_count("sample", sample, 1) < len(queries):
        queries = np.sort(np.random.default_rng(0).choice(queries, sample, replace=False))

    def task(start: int) -> np.ndarray:
        """Summed average precision, summed rank, nodes and edges."""
        some = queries[start : start + _QUERIES_PER_TASK]
        wanted = matrix[some].astype(bool)
        barred = wanted + csr_array((np.ones(len(some), bool), some, np.arange(len(some) + 1)), wanted.shape)
        if known is not None:
            barred = barred + known[some].astype(bool)
        barred.sort_indices()
        barred_rows = barred.indptr.astype(np.int64), barred.indices.astype(np.int32)
        starts = wanted.indptr.astype(np.int64)
        ends = np.stack([some.repeat(np.diff(starts)), wanted.indices], 1, dtype=np.int32)
        bounds, counts = np.empty(len(ends)), np.zeros(len(ends), np.int64)
        keys_between(points, scales, ends, bounds)
        bounds = bounds[np.lexsort((bounds, ends[:, 0]))]
        scratch = np.empty(BLOCK), np.empty(len(some), np.int64)
        count_nearer(some, points, blocks, scales, starts, bounds, *barred_rows, counts, *scratch)
        totals = np.zeros(4)
        for between in np.split(counts, starts[1:-1]):
            nearer, found = between.cumsum(), np.arange(1, len(between) + 1)
            totals += (found / (found + nearer)).mean(), nearer.sum() + len(nearer), 1, len(nearer)
        return totals

    tasks = range(0, len(queries), _QUERIES_PER_TASK)
    with ThreadPoolExecutor(thread_count(threads)) as pool:
        done = tqdm(pool.map(task, tasks), "scoring", len(tasks), False, disable=not progress, delay=1)
        precision, rank, nodes, edges = np.sum(list(done), axis=0).tolist()
    return EmbeddingScores(precision / nodes, rank / edges, int(nodes), int(edges))
