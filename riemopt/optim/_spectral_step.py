"""The steepest step on the Stiefel manifold under the spectral norm, by matrix products alone.

Bernstein (2025) poses the problem: maximise ⟨G, A⟩ over the tangent vectors A at X whose spectral norm is at
most 1. It has a closed form. Those vectors are exactly the products ZX, for skew n×n matrices Z of norm at
most 1, since a skew matrix whose first columns are given can be completed with no growth in norm (Parrott,
1978). And ⟨G, ZX⟩ = ⟨GXᵀ − XGᵀ, Z⟩ / 2, which is largest when Z is the polar factor of GXᵀ − XGᵀ.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from riemopt._compiler import ops
from riemopt._support.devices import product_dtype
from riemopt.manifolds._foreign.protocol import ProtocolGeometry
from riemopt.manifolds._formulas.geometry import Geometry
from riemopt.manifolds._formulas.squares import identity_like
from riemopt.manifolds.euclidean import Euclidean, FlatArrayGeometry
from riemopt.manifolds.semi_orthogonal import as_frame, from_frame

# Singular values down to this share of the largest are brought to within `_SHORTFALL` of 1.
_FAINTEST, _SHORTFALL = 1e-3, 1e-3
# A step that is made for fainter values than this would take the largest too near to zero.
_CUSHION = 0.1


@functools.lru_cache(maxsize=64)
def _gains(least: float, shortfall: float) -> tuple[float, ...]:
    """What to scale by before each Newton-Schulz step, to take [least, 1] to 1 soonest.

    Each gain makes the two ends of the interval land together (Chen and Chow, 2014).
    """
    gains: list[float] = []
    while 1 - least > shortfall or not gains:
        edge = max(least, _CUSHION)
        gains.append(math.sqrt(3 / (1 + edge + edge * edge)))
        least = 1.5 * gains[-1] * least - 0.5 * (gains[-1] * least) ** 3
    return tuple(gains)


def _newton_schulz(tall: Tensor, gram: Tensor, gains: tuple[float, ...]) -> Tensor:
    """Raise towards 1 the singular values of `tall`, which are at most 1; `gram` is its Gram matrix."""
    identity = identity_like(gram)
    for count, gain in enumerate(gains):
        gram = tall.mH @ tall if count else gram
        tall = tall @ torch.add(1.5 * gain * identity, gram, alpha=-0.5 * gain**3)
    return tall


def _polar_factor(tall: Tensor) -> Tensor:
    tall = ops.ratio(tall, ops.peak(tall, 2))
    gram = tall.mH @ tall
    # The norm of the Gram matrix bounds its largest eigenvalue, and grows only as the root of the rank.
    bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp_min(1)
    return _newton_schulz(tall * bound.rsqrt(), gram / bound, _gains(_FAINTEST, _SHORTFALL))


def steepest_direction(x: Tensor, gradient: Tensor) -> Tensor:
    """The tangent vector at the frame `x`, of spectral norm 1, along which `gradient` is largest."""
    n, p = x.shape[-2:]
    if n <= 2 * p:
        outer = gradient @ x.mH
        return _polar_factor(outer - outer.mH) @ x
    # All of it happens in the span of X and of the gradient's normal part, which has only 2p dimensions.
    spin = x.mH @ gradient
    normal = gradient - x @ spin
    basis = _polar_factor(normal)
    # Where the normal part is only rounding, so is the basis, and it need not be orthogonal to X.
    basis = basis - x @ (x.mH @ basis)
    tilt = basis.mH @ normal
    skew = torch.cat(
        [torch.cat([spin - spin.mH, -tilt.mH], -1), torch.cat([tilt, torch.zeros_like(tilt)], -1)], -2
    )
    turn = _polar_factor(skew)
    return x @ turn[..., :p, :p] + basis @ turn[..., p:, :p]


def retract(x: Tensor, direction: Tensor, length: float) -> Tensor:
    """The nearest frame to X + length·A, whose singular values lie between 1 and √(1 + length²)."""
    least = 1 / math.hypot(1, length)
    moved = (least * x + (least * length) * direction).to(product_dtype(x))
    gains = _gains(least, 4 * torch.finfo(x.dtype).eps)
    gram = moved.mH @ moved
    # A frame that a write through `.data` has spoilt would go unmended. NaN has its step reported.
    lengths = gram.diagonal(dim1=-2, dim2=-1).real
    is_frame = ((lengths > 0.99 * least**2) & (lengths < 1.01)).all(-1)[..., None, None]
    return _newton_schulz(moved, torch.where(is_frame, gram, math.nan), gains).to(x.dtype)


class _Frames(ProtocolGeometry):
    """A manifold of orthonormal matrices, under the spectral norm in place of its own metric."""

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return ops.dot(u, v, self.ndim)

    def egrad2rgrad(self, x: Tensor, gradient: Tensor) -> Tensor:
        return self.proju(x, gradient)

    def descend(self, x: Tensor, gradient: Tensor, length: float) -> Tensor:
        """The point that a step of that length against `gradient` reaches."""
        (x, gradient), ndim = self._unpack(x, gradient), self.manifold.ndim
        frame = as_frame(x, ndim)
        direction = steepest_direction(frame, as_frame(gradient, ndim))
        return self._pack(from_frame(retract(frame, direction, -length), x, ndim))


@dataclass(frozen=True)
class _FlatMatrix(FlatArrayGeometry):
    """A whole weight as one point. Its rule works on matrices, which no kernel holds."""

    # A stack of weights would be taken for one.
    fills_tensor = True

    def fusable(self, point_shape: Sequence[int]) -> bool:
        return False


def matrix_geometry(manifold: Any, x: Tensor) -> Geometry | None:
    """The geometry of `x` under the spectral norm, if it is a matrix: flat, orthonormal or of fixed norm."""
    if x.numel() and getattr(manifold, "orthonormal", False):
        return _Frames(manifold, x.is_complex())
    if getattr(manifold, "_rescales", False) and manifold.ndim == x.dim() >= 2:
        return ProtocolGeometry(manifold, is_complex=False)
    is_flat_matrix = isinstance(manifold, Euclidean) and x.dim() >= 2 and x.is_floating_point()
    return _FlatMatrix(x.dim()) if x.numel() and is_flat_matrix else None


def flat_direction(update: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """The rough polar factor that `torch.optim.Muon` steps along: Jordan's (2024) quintic, in bfloat16."""
    linear, cubic, quintic = coefficients
    is_tall = update.shape[0] > update.shape[1]
    wide = (update.T if is_tall else update).bfloat16()
    wide = wide / wide.norm().clamp_min(eps)
    for _ in range(steps):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide
