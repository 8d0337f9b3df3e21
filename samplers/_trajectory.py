"""A trajectory length shared by all chains, chosen by the change in the estimator of the expected square.

That criterion is ChEES (Hoffman, Radul and Sountsov 2021). Its usual form takes the squared distance from
the mean, which a symmetric density on a sphere holds constant. Here it is taken for each coordinate, and the
slowest coordinates decide. Warm-up tries lengths around the present one, and keeps the best.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

# Lengths vary by this many octaves either way: in sampling against resonance, in warm-up to explore.
_JITTER = 0.7
_CANDIDATES = (-1.0, -0.5, 0.0, 0.5, 1.0)
# What an iteration costs besides its leapfrog steps, in leapfrog steps.
_OVERHEAD = 4.0
_GOLDEN = (5**0.5 - 1) / 2
WATCHED_CHAINS, WATCHED_COORDINATES = 64, 128


def trial_length(typical: float, iteration: int, *, exploring: bool) -> float:
    """A length in leapfrog steps, not yet rounded.

    Multiples of the golden ratio spread the lengths evenly, so a resonant one is never used twice running.
    """
    octaves = _JITTER + (max(_CANDIDATES) if exploring else 0)
    return typical * 2 ** (octaves * (2 * (iteration * _GOLDEN % 1) - 1))


def best_length(typical: float, lengths: list[float], positions: Tensor, longest: int) -> float:
    """The candidate near `typical` with the least cost for each effective draw.

    Args:
        typical: The length that `lengths` were drawn around.
        lengths: That of each iteration.
        positions: Where each iteration ended, of shape `(iterations, chains, coordinates)`.
        longest: The most leapfrog steps that an iteration may take.
    """
    centred = positions - positions.mean(0)
    standard = (centred / centred.square().mean((0, 1)).sqrt()).clamp(-3, 3)
    features = torch.cat([standard, standard.square()], -1)
    variance = (features - features.mean(0)).square().mean((0, 1))
    # One minus the autocorrelation that each iteration gave each feature.
    decorrelation = (features.diff(dim=0).square().mean(1) / (2 * variance))[:, variance > 1e-6].cpu().numpy()
    tried, costs = np.array(lengths[1:]), {}
    for candidate in typical * 2 ** np.array(_CANDIDATES):
        near = abs(np.log2(tried / candidate)) <= _JITTER
        if near.sum() >= 2 and decorrelation.size:
            correlation_time = np.maximum(2 / np.maximum(decorrelation[near].mean(0), 1e-9) - 1, 1)
            # A smooth maximum, which one noisy coordinate among many does not decide.
            slowest = np.mean(correlation_time**4) ** 0.25
            costs[float(candidate)] = slowest * (np.maximum(tried[near].round(), 1).mean() + _OVERHEAD)
    return min(max(min(costs, key=costs.__getitem__, default=typical), 1.0), longest / 2**_JITTER)
