"""The Stiefel manifold of matrices with orthonormal columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from riemopt._compiler.matrices.algebra import beside
from riemopt._compiler.ops import Value
from riemopt._support import devices
from riemopt._support.modes import has_values, is_eager_cpu

from ._formulas import small_rotations
from ._formulas.implicit import newton_rounds, refusing_inexact_orders, variation
from ._formulas.orthonormal import polar_factor, q_factor, q_factors
from ._formulas.rotation_log import rotation_log
from ._formulas.shooting import correction, shoot
from ._formulas.squares import identity_like, is_finite, reflects, symmetric_part
from ._methods.errors import ConvergenceError
from ._methods.frames import FrameGeometry, FrameManifold, block_exponential
from ._methods.matrix import minus_product, widely
from .base import Tensor
from .sphere import Sphere

__all__ = ["Stiefel"]

_SPHERE = Sphere()


def _cayley(x: Tensor, u: Tensor) -> Tensor:
    """Wen and Yin's (2013) curve, with its n×n solve reduced to p×p."""
    # The system's condition grows as the square of the step.
    if devices.lacks(x, "float64") and x.shape[-2] > x.shape[-1]:
        return _cayley_by_factors(x, u)
    is_short = is_eager_cpu(u) and u.numel() > 0 and torch.linalg.matrix_norm(u.detach()).max() <= 2
    return _cayley_as_given(x, u) if is_short else widely(_cayley_as_given, x, u)


def _cayley_as_given(x: Tensor, u: Tensor) -> Tensor:
    spin = x.mH @ u
    system, ends = identity_like(spin) - 0.5 * spin, 2 * x
    if x.shape[-2] > x.shape[-1]:
        normal = u - x @ spin
        system, ends = system + 0.25 * (normal.mH @ normal), ends + normal
    # The curve keeps whatever error `x` has, so that error is taken out afresh.
    return q_factor(devices.solve(system.mT, ends.mT).mT - x)


def _cayley_by_factors(x: Tensor, u: Tensor) -> Tensor:
    """With the R of [I; N/2] taken out on both sides of the system, which then needs no square of N."""
    spin, p = x.mH @ u, x.shape[-1]
    identity = identity_like(spin)
    q = q_factor(torch.cat([identity.expand_as(spin), 0.5 * (u - x @ spin)], -2))
    inverse, tilt = q[..., :p, :], q[..., p:, :]
    system = identity - 0.5 * (inverse.mH @ spin @ inverse)
    return q_factor(2 * (x @ inverse + tilt) @ devices.solve(system, inverse.mH) - x)


@dataclass(frozen=True)
class StiefelGeometry(FrameGeometry):
    canonical: bool
    retraction: str

    def fusable(self, point_shape: Sequence[int]) -> bool:
        return self.retraction == "qr" and super().fusable(point_shape)

    def inner(self, x: Value, u: Value, v: Value) -> Value:
        product = super().inner(x, u, v)
        if not self.canonical:
            return product
        if self.is_group(x):
            return 0.5 * product
        spin = x.mH @ u
        return product - 0.5 * super().inner(x, spin, spin if v is u else x.mH @ v)

    def proju(self, x: Value, u: Value) -> Value:
        return minus_product(u, x, symmetric_part(x.mH @ u))

    def egrad2rgrad(self, x: Value, gradient: Value) -> Value:
        return gradient - x @ (gradient.mH @ x) if self.canonical else self.proju(x, gradient)

    def tangent_noise(self, x: Value, noise: Value) -> Value:
        u = self.proju(x, noise)
        return u + (2**0.5 - 1) * (x @ (x.mH @ u)) if self.canonical else u

    def retr(self, x: Value, u: Value) -> Value:
        if self.retraction == "qr":
            return super().retr(x, u)
        # The flow grows exponentially with any normal part that rounding has left in a huge step.
        may_grow = self.retraction == "exp" and not self.is_group(x)
        u = self.proju(x, self.bounded(u)) if may_grow else self.bounded(u)
        if self.retraction == "polar":
            return polar_factor(x + u)
        return _cayley(x, u) if self.retraction == "cayley" else self.expmap(x, u)

    def geodesic(self, x: Value, v: Value, t: Value) -> tuple[Value, Callable[[], Value]]:
        if not self.canonical:
            return super().geodesic(x, v, t)
        # exp(tW)·X for the skew W = HXᵀ − XHᵀ with WX = V, worked out in the span of H and X.
        half_spin = 0.5 * (x.mH @ v)
        h = v - x @ half_spin
        _, right = block_exponential([half_spin, identity_like(half_spin)], [-(h.mH @ h), half_spin], t)
        y = beside(h, x) @ right
        return y, lambda: h @ (x.mH @ y) - x @ (h.mH @ y)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        # Shooting reads values at every turn anyway, and needs float64 to hit its target.
        return (devices.on_cpu if devices.lacks(x, "float64") else widely)(self._logmap, x, y)

    def _logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = torch.broadcast_tensors(*q_factors(x, y))
        n, p = x.shape[-2:]
        if n == p:
            log, why = self._square_logmap(x, y), "they are square matrices whose determinants differ in sign"
        elif p == 1 and not (self.canonical and x.is_complex()):
            return _SPHERE.logmap(x[..., 0], y[..., 0])[..., None]
        else:
            log, why = self._logmap_by_shooting(x, y), "no aim that it tried led to a geodesic"
        if has_values(log) and (missed := is_finite(y - x) & ~is_finite(log)).any():
            raise ConvergenceError(
                f"Stiefel's logmap (single shooting, or a closed form) has failed for {int(missed.sum())} of "
                f"{missed.numel()} pairs: {why}"
            )
        return log

    @staticmethod
    def _square_logmap(x: Tensor, y: Tensor) -> Tensor:
        """Square frames are a group, whose geodesics are the same under both metrics."""
        if small_rotations.has_closed_forms(x):
            return small_rotations.logmap(x, y, proper=False)
        turn = identity_like(x) + x.mH @ (y - x)
        log = x @ rotation_log(turn)
        return log if x.is_complex() else torch.where(reflects(turn), math.nan, log)

    def _logmap_by_shooting(self, x: Tensor, y: Tensor) -> Tensor:
        aim = found = shoot(x, y, self.canonical)
        for _ in newton_rounds(x, y):
            aim = self.proju(x, aim)
            miss = variation(y - self.geodesic(x, aim, 1.0)[0])
            aim = aim + correction(x, found, miss, self.canonical)
        return refusing_inexact_orders(self.proju(x, aim))


class Stiefel(FrameManifold):
    """Real or complex matrices of shape `(..., n, p)`, n ≥ p, with orthonormal columns.

    Everything costs O(np²). Vectors are transported by projection. `logmap` and `dist` have closed forms
    for one column and for square matrices, and are otherwise found by shooting. Between square real matrices
    whose determinants differ in sign there is no path, and they raise `ConvergenceError`.

    Args:
        canonical: Use the metric tr(Uᵀ(I − ½XXᵀ)V) in place of the embedded one, tr(UᵀV).
        retraction: How an optimiser steps: `"qr"`, `"polar"`, `"cayley"`, or `"exp"` for the geodesic.

    Examples:
        >>> x = Stiefel().random(5, 2)
        >>> torch.allclose(x.T @ x, torch.eye(2), atol=1e-6)
        True
    """

    name = "Stiefel"
    supports_complex = True

    def __init__(self, canonical: bool = False, retraction: str = "qr") -> None:
        if retraction not in ("qr", "polar", "cayley", "exp"):
            raise ValueError(f"retraction must be 'qr', 'polar', 'cayley' or 'exp', got {retraction!r}")
        if not isinstance(canonical, bool):
            raise TypeError(f"canonical must be True or False, got {canonical!r}")
        super().__init__()
        self.canonical = canonical
        self.retraction = retraction

    @property
    def embedded(self) -> bool:  # type: ignore[override]
        return not self.canonical

    def _formulas(self, x: Tensor) -> StiefelGeometry:
        return StiefelGeometry(self.canonical, self.retraction)

    random_naive = FrameManifold.random

    def extra_repr(self) -> str:
        return f"canonical={self.canonical}, retraction={self.retraction!r}"
