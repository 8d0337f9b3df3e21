"""The group of rotations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from riemopt._compiler.ops import Value

from ._formulas import small_rotations
from ._formulas.orthonormal import nearest_orthonormal, q_factor, q_factors
from ._formulas.rotation_log import rotation_log
from ._formulas.squares import identity_like, is_finite, reflects, skew_part
from ._methods.frames import FrameGeometry, FrameManifold, has_nan
from ._methods.matrix import widely
from .base import Tensor, Verdict, full_precision

__all__ = ["SpecialOrthogonal"]

_REFLECTION = "is a reflection (its determinant is negative), not a rotation"
_FLOATS = (torch.float32, torch.float64)


@dataclass(frozen=True)
class RotationGeometry(FrameGeometry):
    """A tangent vector at X is XA, with A skew."""

    def proju(self, x: Value, u: Value) -> Value:
        return x @ skew_part(x.mH @ u)

    def retr(self, x: Value, u: Value) -> Value:
        # det(I + A) is positive only for a skew A, which rounding in a huge step could spoil.
        return q_factor(x + self.proju(x, self.bounded(u)))

    def transp(self, x: Value, y: Value, v: Value) -> Value:
        return y @ skew_part(x.mH @ v)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        if small_rotations.has_closed_forms(x):
            return _unless_reflected(small_rotations.logmap(x, y, proper=True), x, y)
        return _unless_reflected(widely(_logmap, x, y), x, y)


def _logmap(x: Tensor, y: Tensor) -> Tensor:
    x, y = q_factors(x, y)
    log = x @ rotation_log(identity_like(x) + x.mH @ (y - x))
    return torch.where(reflects(x) | reflects(y), math.nan, log)


def _unless_reflected(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if has_nan(result) and any((reflects(point) & is_finite(point)).any() for point in (x, y)):
        raise ValueError(f"a matrix given to SpecialOrthogonal {_REFLECTION}")
    return result


def _closed_distance(method: str, x: Any, y: Any, keepdim: bool) -> Tensor | None:
    """For operands that need no cast. Its kernel is so quick that the general checks would outlast it."""
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype is y.dtype and x.dtype in _FLOATS):
        return None
    if not (x.shape[-2:] == y.shape[-2:] and small_rotations.has_closed_forms(x)):
        return None
    result = _unless_reflected(small_rotations.distance(method, x, y), x, y)
    return result[..., None, None] if keepdim else result


class SpecialOrthogonal(FrameManifold):
    """Rotations: orthogonal matrices of shape `(..., n, n)` with determinant +1.

    The metric is tr(UᵀV), so a rotation by θ in one plane is √2·θ from the identity. Vectors are
    transported by the group's own multiplication, which keeps their lengths and angles.

    Examples:
        >>> quarter_turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        >>> SpecialOrthogonal().logmap(torch.eye(2), quarter_turn)[1, 0]
        tensor(1.5708)
    """

    name = "SpecialOrthogonal"

    def __init__(self) -> None:
        super().__init__()

    def _formulas(self, x: Tensor) -> RotationGeometry:
        return RotationGeometry()

    def _geometry(self, x: Tensor) -> RotationGeometry:
        return RotationGeometry()

    @full_precision
    def projx(self, x: Tensor) -> Tensor:
        """The nearest rotation. If `x` reflects, the direction that it stretches least is turned round."""
        return nearest_orthonormal(x, rotation=True)

    def dist2(self, x: Tensor, y: Tensor, keepdim: bool = False) -> Tensor:
        """The squared geodesic distance, smooth where the points meet."""
        square = _closed_distance("dist2", x, y, keepdim)
        return super().dist2(x, y, keepdim) if square is None else square

    def dist(self, x: Tensor, y: Tensor, keepdim: bool = False) -> Tensor:
        """The geodesic distance. Its gradient where the points meet is zero."""
        distance = _closed_distance("dist", x, y, keepdim)
        return super().dist(x, y, keepdim) if distance is None else distance

    def _uniform(self, frame: Tensor) -> Tensor:
        first = torch.arange(frame.shape[-1], device=frame.device) == 0
        return torch.where(reflects(frame) & first, -frame, frame)

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) >= 2 and shape[-2] != shape[-1]:
            return False, f"{name} is {shape[-2]}×{shape[-1]}, but a rotation is square; see Stiefel"
        return super()._check_shape(shape, name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        verdict = super()._check_point_on_manifold(x, atol=atol, rtol=rtol)
        return (False, f"x {_REFLECTION}") if verdict[0] and reflects(x).any() else verdict

    def _refuse_start(self, x: Tensor, name: str) -> None:
        if reflects(x).any():
            raise ValueError(f"{name} {_REFLECTION}; negate one of its columns, or call proj_() on it")
