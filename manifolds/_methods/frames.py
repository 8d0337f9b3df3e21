"""What the Stiefel, Grassmann and rotation manifolds share: points with orthonormal columns."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from riemopt._compiler import ops
from riemopt._compiler.matrices import fused, has_kernel
from riemopt._compiler.matrices.algebra import above, beside, by_reflections, halves
from riemopt._compiler.ops import Value
from riemopt._support.modes import is_eager_cpu

from .._formulas import small_rotations
from .._formulas.exponential import turning_exponential
from .._formulas.geometry import wide_dtype
from .._formulas.orthonormal import nearest_orthonormal, q_factor
from .._formulas.squares import identity_like, skew_part, symmetric_part
from ..base import Size, Tensor, Verdict, check_dtype, close, full_precision
from .matrix import MatrixGeometry, MatrixManifold

# An optimiser's step is cut to this size: a retraction has all but reached its limit by then, and a
# longer step would round the point itself away.
_LONGEST_STEP = 1e4
# Up to this many multiplications in a product XᵀU, an unrolled kernel beats batched BLAS.
_LARGEST_FUSED = 300


def block_exponential(top: Sequence[Value], bottom: Sequence[Value], t: Value) -> Sequence[Value]:
    """The left and right halves of the exponential of t times a matrix of four square blocks."""
    return halves(turning_exponential(t * above(beside(*top), beside(*bottom))))


class FrameGeometry(MatrixGeometry):
    """By default the metric is that of the surrounding space, and a step is retracted by QR."""

    wide = False

    def fusable(self, point_shape: Sequence[int]) -> bool:
        n, p = point_shape
        return n * p * max(p, 3) <= _LARGEST_FUSED

    def inner(self, x: Value, u: Value, v: Value) -> Value:
        return ops.dot(u.conj(), v, 2)

    def projx(self, x: Value) -> Value:
        return q_factor(x)

    def bounded(self, u: Value) -> Value:
        if isinstance(u, Tensor) and is_eager_cpu(u) and torch.linalg.vector_norm(u) <= _LONGEST_STEP:
            return u
        return ops.shrink(ops.peak(u, 2), _LONGEST_STEP) * u

    def retr(self, x: Value, u: Value) -> Value:
        return q_factor(x + self.bounded(u))

    def bending(self, x: Tensor, gradient: Tensor) -> Callable[[Tensor], Tensor]:
        """What the constraint adds to a Euclidean Hessian-vector product: its Lagrange multipliers."""
        multipliers = -symmetric_part(x.mH @ gradient)
        return lambda v: v @ multipliers

    def geodesic(self, x: Value, v: Value, t: Value) -> tuple[Value, Callable[[], Value]]:
        """The position, and a function for the velocity. Edelman, Arias and Smith (1998), section 2.2.2."""
        spin = x.mH @ v
        left, right = block_exponential([spin, -(v.mH @ v)], [identity_like(spin), spin], t)
        both, unspin = beside(x, v), turning_exponential(-t * spin)
        return both @ (left @ unspin), lambda: both @ (right @ unspin)

    def is_group(self, x: Tensor) -> bool:
        """Whether the points are square, and so form a group whose geodesics are X·exp(tA)."""
        return x.shape[-2] == x.shape[-1]

    def coast(self, x: Value, v: Value, t: Value, *, with_velocity: bool) -> Value:
        """Without the projections, rounding errors would grow from one call to the next."""
        if self.is_group(x):
            spin = skew_part(x.mH @ v)
            y = q_factor(x @ turning_exponential(t * spin))
            return (y, y @ spin) if with_velocity else y
        end, velocity = self.geodesic(x, v, t)
        y = q_factor(end)
        return (y, self.proju(y, velocity())) if with_velocity else y

    def _coast_quickly(self, x: Tensor, v: Tensor, t: float | Tensor, *, with_velocity: bool) -> Value:
        # The exponential of a tall frame is of twice its width.
        if not has_kernel(x, v, largest=32 if self.is_group(x) else 16):
            return self.coast(x, v, t, with_velocity=with_velocity)
        t = torch.as_tensor(t, dtype=x.dtype, device=x.device)
        return _fused_coast(self, with_velocity)(x, v, t.reshape(*t.shape[:-2], 1, 1))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        if self.is_group(x) and small_rotations.has_closed_forms(x):
            return small_rotations.expmap(x, u)
        return self._coast_quickly(x, u, 1.0, with_velocity=False)

    def flow(self, x: Tensor, v: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
        """For tensors only."""
        if self.is_group(x) and small_rotations.has_closed_forms(x):
            return small_rotations.flow(x, v, t)
        return self._coast_quickly(x, v, t, with_velocity=True)


@functools.cache
def _fused_coast(geometry: FrameGeometry, with_velocity: bool) -> Callable[..., Value]:
    return fused(functools.partial(geometry.coast, with_velocity=with_velocity))


def has_nan(result: Tensor) -> bool:
    """Whether looking costs nothing, and finds one."""
    return is_eager_cpu(result) and math.isnan(abs(result.detach().sum().item()))


class FrameManifold(MatrixManifold):
    """Matrices of shape `(..., n, p)`, n ≥ p, with orthonormal columns."""

    compact = orthonormal = True
    embedded = True

    def _geometry(self, x: Tensor) -> FrameGeometry | None:
        return None if x.is_complex() else self._formulas(x)

    @full_precision
    def projx(self, x: Tensor) -> Tensor:
        """The nearest matrix with orthonormal columns; one of them, if `x` is rank-deficient."""
        return nearest_orthonormal(x)

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Uniformly distributed points."""
        noise = torch.randn(self._shape(size), dtype=dtype, device=device, generator=generator)
        check_dtype(self, noise.dtype)
        frame = q_factor(noise) if noise.is_cpu else by_reflections(noise)
        return self._attach(self._uniform(frame).contiguous())

    def _uniform(self, frame: Tensor) -> Tensor:
        """A uniform point, from a uniform one of the Stiefel manifold."""
        return frame

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) >= 2 and shape[-2] < shape[-1]:
            size = f"{shape[-2]}×{shape[-1]}"
            return False, f"{name} is {size}, but {self.name} needs n ≥ p: transpose it or use SemiOrthogonal"
        return super()._check_shape(shape, name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        x = x.to(wide_dtype(x))
        gram = x.mH @ x
        return close(gram, identity_like(gram), atol, rtol, "XᵀX differs from the identity")
