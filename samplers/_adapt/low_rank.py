"""A mass that is diagonal but for a few directions, for when a dense one would take too many draws.

The estimate is again the geometric mean of the positions' covariance and the inverse of the gradients', here
within the subspace where either is largest (Seyboldt, Carlson and Carpenter 2026, as in nutpie). Positions
show the wide directions of a density, and gradients the narrow ones.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from riemopt._support import devices

LARGEST_RANK = 64
_LEADING = 48  # directions that are taken from the positions, and as many from the gradients
_FEWEST_ROWS = 32
# A direction whose variance is within this factor of the rest is not worth its cost, and may be noise.
_CUTOFF = 2.0
_RIDGE = 1e-6


class LowRank(NamedTuple):
    """Standard deviations of `level` × `stretches` along `directions`, and of `level` across them."""

    level: float
    directions: Tensor
    stretches: Tensor


def low_rank_covariance(positions: Tensor, gradients: Tensor) -> LowRank | None:
    """From centred rows in units of the diagonal scales; None if no direction stands out."""
    count, size = positions.shape
    if count < _FEWEST_ROWS or not (positions.isfinite().all() and gradients.isfinite().all()):
        return None
    rank = min(_LEADING, count // 4)
    if 2 * rank >= size:
        basis = torch.eye(size, dtype=positions.dtype, device=positions.device)
    else:
        basis = devices.qr(torch.cat([_leading(positions, rank), _leading(gradients, rank)], 1))[0]
    inside = [rows @ basis for rows in (positions, gradients)]
    if not all(rows.any() for rows in inside):
        return None
    variances, axes = devices.eigh(geometric_mean(*map(_covariance, inside)))
    level = variances.median()
    if 2 * rank < size:
        outside = [
            rows.square().sum() - part.square().sum()
            for rows, part in zip((positions, gradients), inside, strict=True)
        ]
        level = (outside[0] / outside[1]).sqrt() if min(outside) > 0 else level
    excess, order = (variances / level).log().abs().nan_to_num(0, 0).sort(descending=True)
    chosen = order[excess.exp() > _CUTOFF][:LARGEST_RANK]
    if not len(chosen):
        return None
    return LowRank(level.sqrt().item(), basis @ axes[:, chosen], (variances[chosen] / level).sqrt())


def geometric_mean(positions: Tensor, gradients: Tensor) -> Tensor:
    """That of the covariance `positions` and the inverse of the covariance `gradients`."""
    values, vectors = _spectrum(gradients)
    root, inverse_root = ((vectors * values**power) @ vectors.mT for power in (0.5, -0.5))
    values, vectors = _spectrum(root @ positions @ root)
    return inverse_root @ (vectors * values.sqrt()) @ vectors.mT @ inverse_root


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = devices.eigh(matrix)
    return values.clamp_min(values[-1] * 1e-14), vectors


def _covariance(rows: Tensor) -> Tensor:
    products = rows.mT @ rows
    products.diagonal().add_(_RIDGE * products.diagonal().median())
    return products


def _leading(rows: Tensor, rank: int) -> Tensor:
    """Columns that span the leading principal directions, from the smaller of the two Gram matrices."""
    if len(rows) >= rows.shape[1]:
        return devices.eigh(rows.mT @ rows)[1][:, -rank:]
    return rows.mT @ devices.eigh(rows @ rows.mT)[1][:, -rank:]
