"""Matrices of fixed rank, held as pairs of factors."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from riemopt._support import devices
from riemopt._support.checks import check_count

from .base import Manifold, Tensor, Verdict, check_dtype

__all__ = ["FixedRank"]

_USAGE = (
    "a point on FixedRank is a pair of tensors, not one; give an optimiser or minimize the group "
    '{"params": [left, right], "manifold": FixedRank()}'
)


class FixedRank(Manifold):
    """Matrices `left @ right` of rank r, with factors of shapes `(..., n, r)` and `(..., r, m)`.

    Name it in a group, whose parameters are then consecutive pairs: `{"params": [left, right], "manifold":
    FixedRank()}`. A step is each factor's gradient times the inverse Gram matrix of the other (Mishra and
    Sepulchre 2016; Tong, Ma and Chi 2021). So it does not depend on how the matrix is factored, and small
    singular values are found as fast as large ones. One factor may start at zero.

    Examples:
        >>> import riemopt
        >>> target = torch.tensor([[300.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.5]])
        >>> left, right = FixedRank.factors(target + 0.1, rank=2)
        >>> group = {"params": [left, right], "manifold": FixedRank()}
        >>> optimizer = riemopt.RiemannianSGD([group], lr=0.25)
        >>> for _ in range(50):
        ...     optimizer.zero_grad()
        ...     (loss := (left @ right - target).square().sum()).backward()
        ...     optimizer.step()
        >>> round(loss.item(), 4)
        0.25
    """

    name = "FixedRank"
    ndim = 2
    supports_complex = True

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def factors(matrix: Tensor, rank: int) -> tuple[torch.nn.Parameter, torch.nn.Parameter]:
        """Parameters whose product is the nearest matrix of this rank, by its singular values."""
        if matrix.dim() < 2 or check_count("rank", rank) > min(matrix.shape[-2:]):
            raise ValueError(f"a tensor of shape {tuple(matrix.shape)} is no matrix of rank {rank} or more")
        left, values, right = devices.svd(matrix.detach(), full_matrices=False)
        roots = values[..., :rank].sqrt()
        pair = left[..., :rank] * roots[..., None, :], roots[..., None] * right[..., :rank, :]
        return torch.nn.Parameter(pair[0].contiguous()), torch.nn.Parameter(pair[1].contiguous())

    def _check_pair(self, left: Tensor, right: Tensor, names: str) -> None:
        """Raise unless `left @ right` is a matrix, or a stack of them, whose rank can be their inner size."""
        shapes = f"{names} have the shapes {tuple(left.shape)} and {tuple(right.shape)}"
        if min(left.dim(), right.dim()) < 2 or (*left.shape[:-2], left.shape[-1]) != right.shape[:-1]:
            raise ValueError(f"a pair on FixedRank is (..., n, r) and then (..., r, m), but {shapes}")
        if not 0 < left.shape[-1] <= min(left.shape[-2], right.shape[-1]):
            raise ValueError(
                f"{shapes}, so their product cannot have rank {left.shape[-1]}; are they swapped?"
            )
        check_dtype(self, left.dtype)
        if (left.dtype, left.device) != (right.dtype, right.device):
            kinds = " and ".join(f"{factor.dtype} on {factor.device}" for factor in (left, right))
            raise TypeError(f"a pair on FixedRank has one dtype and one device, but {names} are {kinds}")

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        return False, _USAGE

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_USAGE)

    projx = proju = egrad2rgrad = inner = geodesic_flow = _refuse
