"""Ways to make the columns of a tall matrix orthonormal, each O(np²)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from riemopt._compiler import ops
from riemopt._compiler.matrices import MatrixMap, algebra, has_kernel
from riemopt._compiler.ops import Value
from riemopt._support import devices
from riemopt._support.modes import is_eager_cpu

from .geometry import wide_dtype
from .implicit import newton_rounds, refusing_inexact_orders, variation
from .squares import identity_like, is_finite, reflects

Tensor = torch.Tensor

_NEWTON_ITERATIONS = 10


def q_factor(y: Any) -> Any:
    """The Q of y = QR, where R has a positive diagonal."""
    return _gram_schmidt(y) if hasattr(y, "columns") else _Q_FACTOR(y)


def q_factors(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Both by the same arithmetic, so that a frame is at distance 0 from its detached copy."""
    factor = _QFactor(differentiated=x.requires_grad or y.requires_grad)
    return factor(x), factor(y)


def through_q_factor(slope: Value, y: Value, q: Value) -> Value:
    """The gradient by `y`, from that by its Q."""
    overlap = q.mT @ slope
    pull = slope + q @ (algebra.below_diagonal(overlap - overlap.mT) - overlap)
    return algebra.solve(y.mT @ q, pull.mT, transposed=True).mT


@dataclass(frozen=True)
class _QFactor(MatrixMap):
    differentiated: bool = False

    rereads = True

    def suits_lapack(self, first: Tensor) -> bool:
        return False

    def definition(self, *operands: Tensor) -> Tensor:
        return algebra.orthonormalise(*operands, differentiated=self.differentiated)

    def forward(self, *operands: Value, trains: bool) -> Sequence[Value]:
        q = algebra.orthonormalise(*operands)
        return (q, q) if trains else (q,)

    def backward(self, slope: Value, *saved: Value) -> Sequence[Callable[[], Value]]:
        return [lambda: through_q_factor(slope, *saved)]


_Q_FACTOR = _QFactor()


def _gram_schmidt(y: Any) -> Any:
    columns: list[Any] = []
    for column in y.columns():
        # A second sweep removes what cancellation left behind in the first.
        for earlier in columns + columns:
            column = column - ops.dot(earlier, column) * earlier
        columns.append(column * (1 / ops.sqrt(ops.dot(column, column))))
    return y.from_columns(columns)


def polar_factor(y: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns, for `y` of full rank.

    Newton's iteration with Frobenius scaling stands in for the SVD, whose gradient is infinite at
    repeated singular values: that is, at every point of the manifold.
    """
    if has_kernel(y):
        return nearest_orthonormal(y)
    if _is_nearly_orthonormal(y):
        return polish(y)
    dtype, y = y.dtype, y.to(devices.product_dtype(y))
    q = algebra.orthonormalise(y)
    return (q @ _unitary_factor((q.mH @ y).to(wide_dtype(y))).to(q.dtype)).to(dtype)


def nearest_orthonormal(y: Tensor, *, rotation: bool = False) -> Tensor:
    """`polar_factor` for any matrix, or else the nearest `rotation`. Of several nearest, one is chosen."""
    return _Nearest(rotation, y.dtype)(y)


def frame_accuracy(stored: torch.dtype) -> float:
    """How far from orthonormal a frame may be before it is rounded to this dtype."""
    return max(torch.finfo(stored).eps / 4, 1e-14)


def inverse_above(sizes: Value, lost: Value) -> Value:
    return ops.where(sizes > lost, 1 / sizes, 0.0)


@dataclass(frozen=True)
class _Nearest(MatrixMap):
    rotation: bool
    stored: torch.dtype

    def definition(self, *operands: Tensor) -> Tensor:
        return defined_nearest(*operands, rotation=self.rotation)

    def forward(self, *operands: Value, trains: bool) -> Sequence[Value]:
        parts = algebra.svd(*operands, accuracy=frame_accuracy(self.stored), oriented=self.rotation)
        result = parts[0] @ parts[2].mT
        return (result, *parts) if trains else (result,)

    def backward(self, slope: Value, *saved: Value) -> Sequence[Callable[[], Value]]:
        frame, sizes, right = saved
        lost, stretched = 4 * torch.finfo(self.stored).eps * ops.peak(sizes, 2), slope @ right
        overlap = frame.mT @ stretched
        step = frame @ (inverse_above(sizes + sizes.mT, lost) * (overlap - overlap.mT))
        if frame.shape[-2] > frame.shape[-1]:
            step = step + inverse_above(sizes, lost) * (stretched - frame @ overlap)
        return [lambda: step @ right.mT]


def defined_nearest(y: Tensor, *, rotation: bool = False, blur: float = 0.0) -> Tensor:
    """`nearest_orthonormal` in PyTorch operations, with three orders of derivative.

    With y = U·diag(s)·Vᵀ, and the last s negative if a reflection is turned round, the derivative divides by
    the sums sᵢ + sⱼ, and for a tall matrix by each s. A divisor that is lost in rounding, or is below `blur`,
    marks a direction in which the result jumps. It is given no derivative in that direction.
    """
    if _is_nearly_orthonormal(y) and not (rotation and reflects(y).any()):
        return polish(y)
    dtype, y = y.dtype, y.to(wide_dtype(y))
    scale = ops.peak(y.detach(), 2)
    y = y / torch.where(scale == 0, 1.0, scale)
    frame, sizes, right = devices.svd(y.detach().nan_to_num(0, 0, 0), full_matrices=False)
    sizes = sizes.unsqueeze(-2)
    if rotation:
        turned = reflects(frame @ right) & (torch.arange(y.shape[-1], device=y.device) == y.shape[-1] - 1)
        frame, sizes = torch.where(turned, -frame, frame), torch.where(turned, -sizes, sizes)
    lost = 4 * torch.finfo(dtype).eps * sizes[..., :1].abs() + ops.ratio(blur, scale)
    spin_gain, tilt_gain = [inverse_above(s, lost) for s in (sizes + sizes.mT, sizes)]
    for _ in newton_rounds(y):
        stretched = y @ right.mH
        overlap = frame.mH @ stretched
        step = frame @ (spin_gain * (overlap - overlap.mH))
        if y.shape[-2] > y.shape[-1]:
            step = step + tilt_gain * (stretched - frame @ overlap)
        frame = polish(frame + variation(step), steps=1)
    return torch.where(is_finite(y), refusing_inexact_orders(frame @ right), math.nan).to(dtype)


def _is_nearly_orthonormal(y: Tensor) -> bool:
    if not is_eager_cpu(y) or y.numel() == 0:
        return False
    gram = (y.mH @ y).detach()
    return torch.linalg.matrix_norm(gram - identity_like(gram)).max().item() <= 0.1


def polish(y: Tensor, steps: int = 4) -> Tensor:
    """Newton-Schulz steps, each of which squares the error: four take 0.1 below rounding."""
    for _ in range(steps):
        y = 1.5 * y - 0.5 * (y @ (y.mH @ y))
    return y


def _unitary_factor(square: Tensor) -> Tensor:
    for _ in range(_NEWTON_ITERATIONS):
        inverse = devices.inv_ex(square)[0].mH
        sizes = [torch.linalg.matrix_norm(m.detach(), keepdim=True) for m in (inverse, square)]
        balance = (sizes[0] / sizes[1]).sqrt()
        square = 0.5 * (balance * square + inverse / balance)
    return square
