"""The trainer's inner loop: negatives, distances, loss, gradient and row update in one pass.

A step has a child and its *members*: some of its ancestors, and then the negatives that those share.
It reads each member's row once, does the geometry of `halfway` on scalars with one member in each
SIMD lane, and writes each row once. A row holds a halfway point, zeros, and last of all the node's
share of the learning rate, so that one cache line serves a member.
"""

import math
from typing import Any

import numpy as np

from .halfway import MOST_NORM2, descend, nearness, pair_step, remoteness
from .jit import jit
from .negatives import draw_negatives, remember_rivals
from .simd import blend_row, columnwise, evaluate, measure_row, prefetch_row

# Rows of the scratch array, which has a column for each member.
WORK_ROWS = 10
_OTHER2, _GAP2, _REMOTENESS, _PULL, _RATE, _NEARNESS, _P, _Q, _R, _T = range(WORK_ROWS)

_remoteness = columnwise(remoteness, (_OTHER2, _GAP2), (_REMOTENESS,))
_nearness = columnwise(nearness, (_OTHER2, _GAP2), (_NEARNESS,))
_pair_step = columnwise(pair_step, (_OTHER2, _GAP2, _PULL, _RATE), (_P, _Q, _R, _T))
_descend = evaluate(descend)


@jit
def measure(
    table: np.ndarray, node: int, members: np.ndarray, work: np.ndarray, vectors: np.ndarray
) -> float:
    """Fill in how far each member is from `node`. Returns the node's |y|², and leaves y in `vectors[0]`."""
    for member in members:
        prefetch_row(table, member)
    child2 = 0.0
    for k in range(vectors.shape[1]):
        vectors[0, k], vectors[1, k] = table[node, k], 0.0
        child2 += vectors[0, k] * vectors[0, k]
    # Another thread may be halfway through a row, which can leave it outside the ball.
    child2 = min(child2, MOST_NORM2)
    for j in range(len(members)):
        other2, work[_GAP2, j] = measure_row(table, members[j], vectors)
        work[_OTHER2, j] = min(other2, MOST_NORM2)
    _remoteness(work, len(members), (child2,))
    return child2


@jit
def keep_near(members: np.ndarray, positives: int, reach: float, work: np.ndarray) -> int:
    """Drop each negative whose cosh(distance) is over `reach` times every ancestor's, and count who stays."""
    farthest = 0.0
    for j in range(positives):
        farthest = max(farthest, work[_REMOTENESS, j])
    count, bound = positives, reach * (farthest + 0.5) - 0.5
    for j in range(positives, len(members)):
        members[count] = members[j]
        work[_OTHER2, count], work[_GAP2, count] = work[_OTHER2, j], work[_GAP2, j]
        count += work[_REMOTENESS, j] < bound
    return count


@jit
def step(
    table: np.ndarray,
    node: int,
    child2: float,
    members: np.ndarray,
    weights: np.ndarray,
    pace: Any,
    work: np.ndarray,
    vectors: np.ndarray,
) -> float:
    """One step on `node` and its measured `members`, of which the first `len(weights)` are ancestors.

    Returns the loss Σᵢ wᵢ·log(1 + Σₙ exp(β·(dᵢ − dₙ))) / β over ancestors i and negatives n.
    """
    width, count, positives = vectors.shape[1], len(members), len(weights)
    for j in range(count):
        work[_RATE, j] = pace.lr * table[members[j], -1]
    _nearness(work, count, (child2, pace.sharpness))

    # The pull on a member is the derivative of the loss with respect to its distance.
    crowd = loss = push = 0.0
    for j in range(positives, count):
        crowd += work[_NEARNESS, j]
    for j in range(positives):
        share = weights[j] / (work[_NEARNESS, j] + crowd)
        work[_PULL, j] = share * crowd
        push += share
        loss += weights[j] * math.log1p(crowd / work[_NEARNESS, j])
    for j in range(positives, count):
        work[_PULL, j] = -push * work[_NEARNESS, j]

    _pair_step(work, count, (child2,))
    radial = along = square = 0.0
    for j in range(count):
        blend_row(table, members[j], vectors, (work[_P, j], work[_Q, j], work[_R, j]))
        radial += work[_T, j]
    for k in range(width):
        vectors[1, k] += radial * vectors[0, k]
        along += vectors[0, k] * vectors[1, k]
        square += vectors[1, k] * vectors[1, k]
    p, q = _descend((child2, along, square, pace.lr * table[node, -1]))
    for k in range(width):
        table[node, k] = p * vectors[0, k] + q * vectors[1, k]
    return loss / pace.sharpness


@jit
def visit(
    order: np.ndarray,
    table: np.ndarray,
    rivals: np.ndarray,
    strains: np.ndarray,
    links: Any,
    mix: Any,
    pace: Any,
    scratch: Any,
) -> None:
    """Train on every edge that leaves the nodes in `order`, and keep their recent losses in `strains`."""
    state, barred, members, work, vectors = scratch
    reach = pace.negligible ** (-1 / pace.sharpness)
    for node in order:
        loss = 0.0
        first, last = links.above_starts[node], links.above_starts[node + 1]
        barred[node] = 1
        for edge in range(first, last):
            barred[links.above[edge]] = 1
        for start in range(first, last, pace.group):
            positives = min(pace.group, last - start)
            for j in range(positives):
                members[j] = links.above[start + j]
            count = positives + draw_negatives(node, links, rivals, mix, state, barred, members[positives:])
            for j in range(positives, count):
                barred[members[j]] = 0
            child2 = measure(table, node, members[:count], work, vectors)
            count = keep_near(members[:count], positives, reach, work)
            if count > positives:
                weights = links.weights[start : start + positives]
                loss += step(table, node, child2, members[:count], weights, pace, work, vectors)
                if mix.remembered:
                    remember_rivals(rivals[node], members[positives:count], work[_NEARNESS, positives:count])
        strains[node] = loss if strains[node] < 0 else 0.5 * (strains[node] + loss)
        barred[node] = 0
        for edge in range(first, last):
            barred[links.above[edge]] = 0
