"""Square sparse arrays of edges, with a row for each child. SciPy is imported only when one is made."""

from typing import Any

import numpy as np


def csr(weights: np.ndarray, targets: np.ndarray, starts: np.ndarray) -> Any:
    """A square sparse array with sorted rows."""
    from scipy.sparse import csr_array

    if starts[-1] < 2**31:
        targets, starts = targets.astype(np.int32, copy=False), starts.astype(np.int32)
    matrix = csr_array((weights, targets, starts), shape=(len(starts) - 1, len(starts) - 1))
    matrix.check_format()
    matrix.sort_indices()
    return matrix


def pattern(matrix: Any) -> Any:
    """The edges as booleans. It shares the indices of `matrix`, which `astype` would copy."""
    return type(matrix)((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)


def distinct_edges(ends: np.ndarray, weights: np.ndarray, size: int) -> Any:
    """One entry for each distinct pair: its largest weight."""
    children, parents = ends.T
    keys = children.astype(np.int64) * size + parents
    order = np.lexsort((-weights, keys))
    order = order[np.diff(keys[order], prepend=-1) > 0]
    return csr(weights[order], parents[order], np.searchsorted(children[order], np.arange(size + 1)))


def ancestors_of(matrix: Any, nodes: np.ndarray) -> Any:
    """The rows of the closure for `nodes` alone, as booleans."""
    graph = matrix.astype(bool)
    found = frontier = graph[nodes]
    while frontier.nnz:
        frontier = (frontier @ graph) > found
        found = found + frontier
    return found
