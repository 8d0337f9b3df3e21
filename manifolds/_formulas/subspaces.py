"""Logarithms and distances of subspaces, from the SVD of XᵀY: the cosines of the principal angles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from riemopt._compiler import ops
from riemopt._compiler.matrices import MatrixMap, algebra, has_kernel
from riemopt._compiler.ops import Value
from riemopt._support.modes import is_eager_cpu

from .geometry import real_dtype, wide_dtype
from .implicit import is_differentiated
from .orthonormal import defined_nearest, frame_accuracy, inverse_above, q_factors, through_q_factor
from .squares import identity_like, skew_part, symmetric_part

# θ/sin θ in Chebyshev polynomials of 2·cos θ − 1, to rounding for θ up to π/2.
_ANGLE_BY_SINE = np.polynomial.Chebyshev.interpolate(
    lambda cosine: 1 / np.sinc(np.arccos(cosine) / np.pi), 19, domain=[0, 1]
).coef.tolist()
# A cosine below this is a right angle, where the logarithm jumps.
_BLUR = torch.finfo(torch.float64).eps ** 0.5


def _angle_by_sine(cosine: Tensor) -> Tensor:
    """θ/sin θ of a symmetric matrix cos θ with eigenvalues in [0, 1].

    A polynomial has every derivative at repeated angles, where an eigendecomposition has none.
    """
    one = identity_like(cosine)
    z, last, before = 2 * cosine - one, torch.zeros_like(cosine), torch.zeros_like(cosine)
    for coefficient in _ANGLE_BY_SINE[:0:-1]:
        last, before = coefficient * one + 2 * (z @ last) - before, last
    return _ANGLE_BY_SINE[0] * one + z @ last - before


def _defined_logmap(x: Tensor, y: Tensor) -> Tensor:
    x, y = q_factors(x.to(wide_dtype(x)), y.to(wide_dtype(y)))
    # In the basis of y that is nearest to x, XᵀY holds the cosines of the principal angles.
    overlap, chord = x.mH @ y, y - x
    align = defined_nearest(overlap, blur=torch.finfo(x.dtype).eps ** 0.5).mH
    return (chord - x @ (x.mH @ chord)) @ (align @ _angle_by_sine(symmetric_part(overlap @ align)))


def _gains(cosines: Value) -> Value:
    """θ/sin θ of each."""
    sines = ops.sqrt(ops.at_least((1 - cosines) * (1 + cosines), 1e-30))
    return ops.atan2(sines, cosines) / sines


def _gain_slopes(cosines: Value) -> Value:
    """Their divided differences, by Clenshaw's recurrence on those of its terms, in which nothing cancels."""
    z = 2 * cosines - 1
    last, before, slope, slope_before = 0.0, 0.0, 0.0, 0.0
    for coefficient in _ANGLE_BY_SINE[:0:-1]:
        slope, slope_before = 2 * (z.mT * slope + last) - slope_before, slope
        last, before = coefficient + 2 * z * last - before, last
    return 2 * (z.mT * slope + last - slope_before)


@dataclass(frozen=True)
class _Between(MatrixMap):
    stored: torch.dtype

    rereads = True

    def _decomposed(self, x: Value, y: Value) -> tuple[Value, ...]:
        """The part of Y that is normal to X, and the SVD of XᵀY."""
        chord = y - x
        overlap = x.mT @ chord
        parts = algebra.svd(overlap + identity_like(overlap), accuracy=frame_accuracy(self.stored))
        return chord - x @ overlap, *parts


class Logmap(_Between):
    def definition(self, *operands: Tensor) -> Tensor:
        return _defined_logmap(*operands).to(self.stored)

    def forward(self, *operands: Value, trains: bool) -> Sequence[Value]:
        x, y = map(algebra.orthonormalise, operands)
        normal, left, cosines, right = self._decomposed(x, y)
        result = normal @ ((right * _gains(cosines)) @ left.mT)
        return (result, x, y, left, cosines, right) if trains else (result,)

    def backward(self, slope: Value, *saved: Value) -> Sequence[Callable[[], Value]]:
        given_x, given_y, x, y, left, cosines, right = saved
        gains, overlap = _gains(cosines), (left * cosines) @ right.mT
        by_normal = slope @ ((left * gains) @ right.mT)
        turned = left.mT @ (slope.mT @ (y - x @ overlap)) @ right
        spins = (gains + gains.mT) * inverse_above(cosines + cosines.mT, _BLUR)
        by_cosines = symmetric_part(turned) * _gain_slopes(cosines) + skew_part(turned) * spins
        by_overlap = left @ by_cosines @ right.mT - x.mT @ by_normal
        return [
            lambda: through_q_factor(y @ by_overlap.mT - by_normal @ overlap.mT, given_x, x),
            lambda: through_q_factor(by_normal + x @ by_overlap, given_y, y),
        ]


class SquaredDistance(_Between):
    def definition(self, *operands: Tensor) -> Tensor:
        log = _defined_logmap(*operands)
        return ops.dot(log.conj(), log, 2).real.to(real_dtype(self.stored))

    def forward(self, *operands: Value, trains: bool) -> Sequence[Value]:
        x, y = map(algebra.orthonormalise, operands)
        normal, left, cosines, right = self._decomposed(x, y)
        gains = _gains(cosines)
        # The principal vectors of Y, each as long as its angle.
        log = normal @ (right * gains)
        result = ops.dot(log, log, 2)
        return (result, x, y, log, left, right, gains) if trains else (result,)

    def backward(self, slope: Value, *saved: Value) -> Sequence[Callable[[], Value]]:
        """The gradient at each end is twice the logarithm there, negated."""
        given_x, given_y, x, y, log, left, right, gains = saved

        def at_y() -> Value:
            chord = x - y
            return (chord - y @ (y.mT @ chord)) @ ((left * gains) @ right.mT)

        def by_basis(logarithm: Value, given: Value, q: Value) -> Value:
            return -2 * slope * algebra.solve(given.mT @ q, logarithm.mT, transposed=True).mT

        return [lambda: by_basis(log @ left.mT, given_x, x), lambda: by_basis(at_y(), given_y, y)]


def _keeps_lengths(x: Tensor) -> bool:
    """A cheap test that sends a basis which is not orthonormal the other way, where it is mended."""
    lengths = torch.linalg.vector_norm(x.sum(-1), dim=-1).flatten().tolist()
    return all(abs(length**2 / x.shape[-1] - 1) < 100 * torch.finfo(x.dtype).eps for length in lengths)


def far_squared_distance(x: Tensor, y: Tensor) -> Tensor | None:
    """From the cosines alone, for large frames so far apart that this loses nothing. Otherwise None."""
    p = x.shape[-1]
    is_plain = is_eager_cpu(x) and not (x.is_complex() or is_differentiated(x) or is_differentiated(y))
    if p < 16 or not is_plain or has_kernel(x, y):
        return None
    if not (_keeps_lengths(x) and _keeps_lengths(y)):
        return None
    overlap = (x.mT @ y).double()
    if not (torch.linalg.matrix_norm(overlap) <= (0.75 * p) ** 0.5).all():
        return None
    if x.dtype is torch.float64:
        cosines = torch.linalg.svdvals(overlap)
    else:
        cosines = torch.linalg.eigvalsh(overlap.mT @ overlap).clamp_min(0).sqrt()
    return cosines.clamp_max(1).acos().square().sum(-1)[..., None, None].to(x.dtype)
