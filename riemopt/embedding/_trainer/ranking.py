"""Exact ranks of ancestors among all nodes, a block of the distance matrix at a time.

From a fixed node, distance grows with the key |y − x|² / (1 − |y|²). Nothing here may be reordered
or fused: an ancestor's key must round the same way alone and in a block, or ties would be missed.
"""

import numpy as np

from .jit import jit

# A block of this many nodes stays in the processor's cache while every query passes over it.
BLOCK = 512


@jit
def keys_between(points: np.ndarray, scales: np.ndarray, ends: np.ndarray, keys: np.ndarray) -> None:
    """The key of each pair of nodes in `ends`."""
    for pair in range(len(ends)):
        gap2 = 0.0
        for k in range(points.shape[1]):
            e = points[ends[pair, 1], k] - points[ends[pair, 0], k]
            gap2 += e * e
        keys[pair] = gap2 * scales[ends[pair, 1]]


@jit
def count_nearer(
    queries: np.ndarray,
    points: np.ndarray,
    blocks: np.ndarray,
    scales: np.ndarray,
    starts: np.ndarray,
    bounds: np.ndarray,
    barred_starts: np.ndarray,
    barred: np.ndarray,
    counts: np.ndarray,
    keys: np.ndarray,
    cursors: np.ndarray,
) -> None:
    """For each of a query's sorted `bounds`, count the keys up to it and above the one before.

    `blocks` is `points` laid out as (block, coordinate, node). The sorted `barred` nodes of a query
    are not counted. Both kinds of `starts` follow the order of `queries`.
    """
    for q in range(len(queries)):
        cursors[q] = barred_starts[q]
    for block in range(len(blocks)):
        offset = block * BLOCK
        for q in range(len(queries)):
            node = queries[q]
            for j in range(BLOCK):
                keys[j] = 0.0
            for k in range(points.shape[1]):
                own, column = points[node, k], blocks[block, k]
                for j in range(BLOCK):
                    keys[j] += (column[j] - own) * (column[j] - own)
            while cursors[q] < barred_starts[q + 1] and barred[cursors[q]] < offset + BLOCK:
                keys[barred[cursors[q]] - offset] = np.inf
                cursors[q] += 1
            first, last = starts[q], starts[q + 1] - 1
            farthest, hits, scale = bounds[last], 0, scales[offset : offset + BLOCK]
            for j in range(BLOCK):
                keys[j] *= scale[j]
                hits += keys[j] <= farthest
            for j in range(BLOCK if hits else 0):
                if keys[j] <= farthest:
                    low, high = first, last
                    while low < high:
                        middle = (low + high) // 2
                        low, high = (middle + 1, high) if bounds[middle] < keys[j] else (low, middle)
                    counts[low] += 1
