"""The Stiefel manifold of matrices with orthonormal columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from . import _ops as ops
from ._geometry import Geometry, wide_dtype
from ._ops import Value
from ._orthonormal import identity_like, nearest_orthonormal, polar_factor, q_factor
from .base import Manifold, Size, Tensor, Verdict, close, full_precision, standard_normal_like

__all__ = ["Stiefel"]

# An optimiser's step is cut to this size: a retraction has all but reached its limit by then, and a
# longer step would round the point itself away.
_LONGEST_STEP = 1e4
# Up to this many multiplications in a product XᵀU, an unrolled kernel beats batched BLAS.
_LARGEST_FUSED = 300


def _cayley(x: Tensor, u: Tensor) -> Tensor:
    """Wen and Yin's (2013) curve, with its n×n solve reduced to p×p."""
    dtype, x, u = x.dtype, x.to(wide_dtype(x)), u.to(wide_dtype(u))
    spin = x.mH @ u
    normal = u - x @ spin
    system = identity_like(spin) + 0.25 * (normal.mH @ normal) - 0.5 * spin
    # The curve keeps whatever error `x` has, so that error is taken out afresh.
    return q_factor((2 * x + normal) @ torch.linalg.inv_ex(system).inverse - x).to(dtype)


def _block_exp(rows: Sequence[Sequence[Tensor]], t: float | Tensor) -> Tensor:
    blocks = torch.cat([torch.cat(torch.broadcast_tensors(*row), -1) for row in rows], -2)
    return torch.linalg.matrix_exp(t * blocks.to(wide_dtype(blocks))).to(blocks.dtype)


def _embedded_flow(x: Tensor, v: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
    """Edelman, Arias and Smith (1998), section 2.2.2."""
    p, spin = x.shape[-1], x.mH @ v
    moved = torch.cat([x, v], -1) @ _block_exp([[spin, -v.mH @ v], [identity_like(spin), spin]], t)
    unspin = _block_exp([[-spin]], t)
    return moved[..., :p] @ unspin, moved[..., p:] @ unspin


def _canonical_flow(x: Tensor, v: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
    """exp(tW)·X for the skew W = HXᵀ − XHᵀ with WX = V, worked out in the span of H and X."""
    p, half_spin = x.shape[-1], 0.5 * (x.mH @ v)
    h = v - x @ half_spin
    rotation = _block_exp([[half_spin, identity_like(half_spin)], [-h.mH @ h, half_spin]], t)
    y = torch.cat([h, x], -1) @ rotation[..., p:]
    return y, h @ (x.mH @ y) - x @ (h.mH @ y)


@dataclass(frozen=True)
class StiefelGeometry(Geometry):
    canonical: bool
    retraction: str

    ndim = 2
    wide = False

    def fusable(self, point_shape: Sequence[int]) -> bool:
        n, p = point_shape
        return self.retraction == "qr" and n * p * max(p, 3) <= _LARGEST_FUSED

    def inner(self, x: Value, u: Value, v: Value) -> Value:
        product = ops.dot(u.conj(), v, 2)
        return product - 0.5 * ops.dot((x.mH @ u).conj(), x.mH @ v, 2) if self.canonical else product

    def projx(self, x: Value) -> Value:
        return q_factor(x)

    def proju(self, x: Value, u: Value) -> Value:
        overlap = x.mH @ u
        return u - x @ (0.5 * (overlap + overlap.mH))

    def egrad2rgrad(self, x: Value, gradient: Value) -> Value:
        return gradient - x @ (gradient.mH @ x) if self.canonical else self.proju(x, gradient)

    def tangent_noise(self, x: Value, noise: Value) -> Value:
        u = self.proju(x, noise)
        return u + (2**0.5 - 1) * (x @ (x.mH @ u)) if self.canonical else u

    def retr(self, x: Value, u: Value) -> Value:
        u = ops.shrink(ops.peak(u, 2), _LONGEST_STEP) * u
        if self.retraction == "qr":
            return q_factor(x + u)
        if self.retraction == "polar":
            return polar_factor(x + u)
        return _cayley(x, u) if self.retraction == "cayley" else self.flow(x, u, 1.0)[0]

    def flow(self, x: Tensor, v: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
        """For tensors only: a kernel has no matrix exponential."""
        y, w = (_canonical_flow if self.canonical else _embedded_flow)(*torch.broadcast_tensors(x, v), t)
        # Without the projections, rounding errors grow from one call to the next.
        y = q_factor(y)
        return y, self.proju(y, w)


class Stiefel(Manifold):
    """Matrices of shape `(..., n, p)`, n ≥ p, with orthonormal columns. Everything costs O(np²).

    Vectors are transported by projection.

    Args:
        canonical: Use the metric tr(Uᵀ(I − ½XXᵀ)V) in place of the embedded one, tr(UᵀV).
        retraction: How an optimiser steps: `"qr"`, `"polar"`, `"cayley"`, or `"exp"` for the geodesic.

    Example:
        >>> x = Stiefel().random(5, 2)
        >>> torch.allclose(x.T @ x, torch.eye(2), atol=1e-6)
        True
    """

    name = "Stiefel"
    ndim = 2
    compact = True

    def __init__(self, canonical: bool = False, retraction: str = "qr") -> None:
        if retraction not in ("qr", "polar", "cayley", "exp"):
            raise ValueError(f"retraction must be 'qr', 'polar', 'cayley' or 'exp', got {retraction!r}")
        if not isinstance(canonical, bool):
            raise TypeError(f"canonical must be True or False, got {canonical!r}")
        super().__init__()
        self.canonical = canonical
        self.retraction = retraction

    @property
    def _formulas(self) -> StiefelGeometry:
        return StiefelGeometry(self.canonical, self.retraction)

    def _geometry(self, x: Tensor) -> Geometry | None:
        return None if x.is_complex() else self._formulas

    @full_precision
    def projx(self, x: Tensor) -> Tensor:
        """The nearest matrix with orthonormal columns; one of them, if `x` is rank-deficient."""
        return nearest_orthonormal(x)

    @full_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The part of `u` that is tangent at `x`."""
        return self._formulas.proju(x, u)

    @full_precision
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """The Riemannian gradient, from the gradient `u` that autograd gives."""
        return self._formulas.egrad2rgrad(x, u)

    @full_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        """The inner product of `u` with `v`, or with itself, at `x`."""
        product = self._formulas.inner(*torch.broadcast_tensors(x, u, u if v is None else v))
        return product.real if keepdim else product.real[..., 0, 0]

    @full_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """A step by the retraction that was chosen at construction."""
        return self._formulas.retr(x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The part of `v` that is tangent at `y`."""
        return self.proju(*torch.broadcast_tensors(x, y, v)[1:])

    @full_precision
    def geodesic_flow(self, x: Tensor, v: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
        """Position and velocity after time `t` on the geodesic that leaves `x` with velocity `v`."""
        return self._formulas.flow(x, v, t)

    @full_precision
    def random_tangent(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A standard Gaussian tangent vector at each point of `x`, under the metric."""
        return self._formulas.tangent_noise(x, standard_normal_like(x, generator))

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Uniformly distributed points."""
        noise = torch.randn(self._shape(size), dtype=dtype, device=device, generator=generator)
        return self._attach(q_factor(noise).contiguous())

    random_naive = random

    def origin(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """The first p columns of the identity."""
        shape = self._shape(size)
        return self._attach(torch.eye(*shape[-2:], dtype=dtype, device=device).expand(shape).clone())

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) >= 2 and shape[-2] < shape[-1]:
            return False, f"{name} is {shape[-2]}×{shape[-1]}, but {self.name} needs n ≥ p: transpose it"
        return super()._check_shape(shape, name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        x = x.to(wide_dtype(x))
        gram = x.mH @ x
        return close(gram, identity_like(gram), atol, rtol, "XᵀX differs from the identity")

    def extra_repr(self) -> str:
        return f"canonical={self.canonical}, retraction={self.retraction!r}"
