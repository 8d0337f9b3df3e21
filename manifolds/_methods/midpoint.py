"""Weighted midpoints in hyperbolic space: a weighted sum on the hyperboloid, taken as a matrix product."""

from collections.abc import Sequence
from typing import Any

import torch

from riemopt._compiler import evaluate
from riemopt._support.modes import without_autocast

from .._formulas.geometry import wide_dtype

Tensor = torch.Tensor


def weighted_sums(
    geometry: Any, points: Tensor, weights: Tensor | None, axes: Sequence[int], posweight: bool = False
) -> Tensor:
    """Sums of `midpoint_terms` over `axes`, which count from the end and are kept with length 1.

    They stay in float64, since far from the origin they cancel in the midpoint.
    """
    terms = evaluate(geometry, "midpoint_terms", [points], wide_dtype(points))
    if weights is None:
        return terms.sum(axes, keepdim=True) if axes else terms
    weights = weights.to(terms.dtype)
    with without_autocast(points):
        sums = _weighted_sum(weights, terms, axes)
        if not posweight:
            return sums
        return torch.cat([sums[..., :-2], _weighted_sum(weights.abs(), terms[..., -2:], axes)], -1)


def _weighted_sum(weights: Tensor, terms: Tensor, axes: Sequence[int]) -> Tensor:
    """`(weights[..., None] * terms).sum(axes, keepdim=True)`, without the product's memory."""
    if weights.layout != torch.strided:
        if weights.dim() == 2 and -2 in axes and terms.dim() > 1 and terms.shape[-3:-2] in ((), (1,)):
            return _sparse_sum(weights, terms, [axis for axis in axes if axis != -2])
        weights = weights.to_dense()
    rank = max(weights.dim() + 1, terms.dim())
    labels = list(range(rank))
    kept = [label for label in labels if label - rank not in axes]
    sums = torch.einsum(
        weights, labels[rank - 1 - weights.dim() : -1], terms, labels[rank - terms.dim() :], kept
    )
    sizes = iter(sums.shape)
    return sums.reshape([next(sizes) if label in kept else 1 for label in labels])


def _sparse_sum(matrix: Tensor, terms: Tensor, other_axes: Sequence[int]) -> Tensor:
    if terms.dim() == 2:
        sums = torch.sparse.mm(matrix, terms).unsqueeze(-2)
    else:
        columns = terms.movedim(-2, 0)
        sums = torch.sparse.mm(matrix, columns.flatten(1)).unflatten(1, columns.shape[1:]).movedim(0, -3)
    return sums.sum(other_axes, keepdim=True) if other_axes else sums


def centroid(geometry: Any, points: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    if points.dim() < 2 or (weights is not None and weights.shape[-1:] != points.shape[-2:-1]):
        given = "" if weights is None else f" and weights of shape {tuple(weights.shape)}"
        raise ValueError(
            f"a centroid takes (..., n, d) points, with (..., n) or (..., m, n) weights; "
            f"got points of shape {tuple(points.shape)}{given}"
        )
    is_matrix = weights is not None and (weights.dim() >= points.dim() or weights.layout != torch.strided)
    if is_matrix and points.dim() > 2:
        points = points.unsqueeze(-3)
    return evaluate(geometry, "midpoint", [weighted_sums(geometry, points, weights, [-2]).squeeze(-2)], dtype)
