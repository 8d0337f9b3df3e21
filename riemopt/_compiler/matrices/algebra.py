"""The operations on whole matrices in which fast paths are written, beside `@`, `.mT` and those of `ops`.

Here is what each does on tensors, and `decompositions` has the same names for matrices in lanes. A row of
values has the shape `(..., 1, n)`, so that it scales columns. A matrix that a function cannot serve gives
NaN, and changes no other's result. The decompositions read values, and are not to be differentiated.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riemopt._support import devices
from riemopt._support.modes import has_forward_derivatives, is_eager_cpu

from ..ops import Value

_EPS = torch.finfo(torch.float64).eps
# Below this ratio of the least eigenvalue to the largest, forming BBᵀ loses too many digits.
_WIDEST_SPREAD = 1e-4
# Below this ratio of the least diagonal entry to the largest, `eigh` spoils the small eigenvalues.
_STEEPEST_GRADE = 1e-6
# Cholesky QR loses orthogonality as the squared condition number; this bound keeps that near rounding.
_SAFE_SPREAD = 0.5


def _or_in_lanes(on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(on_tensors)
    def dispatch(first: Value, *others: Any, **options: Any) -> Any:
        if isinstance(first, Tensor):
            return on_tensors(first, *others, **options)
        # Only now, since it needs llvmlite.
        from . import decompositions

        return getattr(decompositions, on_tensors.__name__)(first, *others, **options)

    return dispatch


def log(x: Value) -> Value:
    """For positive numbers of full precision."""
    return x.log() if isinstance(x, Tensor) else x.apply("log", x)


def floor(x: Value) -> Value:
    return x.floor() if isinstance(x, Tensor) else x.apply("floor", x)


def power_of_two(exponent: Value) -> Value:
    return exponent.exp2() if isinstance(exponent, Tensor) else exponent.apply("power_of_two", exponent)


def rounded(x: Value, dtype: torch.dtype) -> Value:
    """For products that need no more precision than `dtype` has. Lanes gain nothing, and stay as they are."""
    return x.to(dtype) if isinstance(x, Tensor) else x


@_or_in_lanes
def identity_like(square: Tensor) -> Tensor:
    return torch.eye(square.shape[-1], dtype=square.dtype, device=square.device)


@_or_in_lanes
def diagonal(square: Tensor) -> Tensor:
    """As a row."""
    return square.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)


@_or_in_lanes
def last(matrix: Tensor) -> Tensor:
    """The entry in the last row and column."""
    return matrix[..., -1:, -1:]


@_or_in_lanes
def beside(left: Tensor, right: Tensor) -> Tensor:
    """Two matrices of one shape, side by side."""
    return torch.cat(torch.broadcast_tensors(left, right), -1)


@_or_in_lanes
def above(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.cat(torch.broadcast_tensors(top, bottom), -2)


@_or_in_lanes
def halves(matrix: Tensor) -> Sequence[Tensor]:
    """The inverse of `beside`."""
    half = matrix.shape[-1] // 2
    return matrix[..., :half], matrix[..., half:]


@_or_in_lanes
def with_diagonal(square: Tensor, row: Tensor) -> Tensor:
    return square.diagonal_scatter(row.squeeze(-2), dim1=-2, dim2=-1)


@_or_in_lanes
def below_diagonal(square: Tensor) -> Tensor:
    return square.tril(-1)


@_or_in_lanes
def cholesky(a: Tensor) -> Tensor:
    """The L of A = LLᵀ, from the lower triangle; its `last` entry is NaN unless A is positive definite."""
    factor, failed = devices.cholesky_ex(a)
    # An infinite pivot is no failure to LAPACK.
    size = diagonal(factor.detach()).real
    if is_eager_cpu(a) and not failed.any() and math.isfinite(size.sum().item()):
        return factor
    is_definite = (failed[..., None, None] == 0) & size.isfinite().all(-1, keepdim=True)
    return factor * torch.where(is_definite, 1.0, math.nan)


@_or_in_lanes
def solve(lower: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
    """L⁻¹B, or L⁻ᵀB, from the lower triangle."""
    return devices.solve_triangular(lower.mH if transposed else lower, b, upper=transposed)


@_or_in_lanes
def orthonormalise(a: Tensor, *, differentiated: bool = False) -> Tensor:
    """The Q of A = QR, where R has a positive diagonal. Off the CPU it is NaN if A is singular.

    Args:
        differentiated: Round as if derivatives by `a` were wanted.
    """
    if not (a.is_cpu or torch.compiler.is_exporting()):
        return _by_products(a.to(devices.product_dtype(a))).to(a.dtype)
    if is_eager_cpu(a) and a.numel() > 0:
        gram = a.mH @ a
        identity = identity_like(gram)
        error = torch.dist(gram.detach(), identity).item()
        if (
            not (differentiated or gram.requires_grad or has_forward_derivatives())
            and error**2 <= torch.finfo(a.dtype).eps / 4
        ):
            # To rounding, R is then the identity and the upper half of what AᵀA has beyond it.
            return a - a @ ((gram - identity) * (1 - 0.5 * identity)).triu()
        if error <= _SAFE_SPREAD or _is_well_conditioned(gram.detach(), identity):
            return _by_cholesky(a, gram, identity)
    return by_reflections(a)


def by_reflections(a: Tensor) -> Tensor:
    """`orthonormalise` for a matrix of any rank. It is slow off the CPU, and may wait."""
    q, r = devices.qr(a)
    # The last column of a square matrix takes no part in its reflections, which would hide a NaN there.
    finite = a.isfinite().all((-2, -1), keepdim=True)
    return torch.where(finite, torch.where(diagonal(r).real < 0, -q, q), math.nan)


def _by_cholesky(a: Tensor, gram: Tensor, identity: Tensor) -> Tensor:
    upper = devices.cholesky_ex(gram)[0].mH
    # A product is quicker than a solve, which repays the inverse only for a tall matrix.
    if a.shape[-2] < 2 * a.shape[-1]:
        return devices.solve_triangular(upper, a, upper=True, left=False)
    return a @ devices.solve_triangular(upper, identity, upper=True)


def _by_products(a: Tensor) -> Tensor:
    """Shifted Cholesky QR (Fukaya and others, 2020), in as many passes as the worst matrix would need.

    A diagonal that is raised by more than its rounding always has a factor. Dividing by that multiplies the
    small eigenvalues of the Gram matrix by 1/shift, and leaves Q as it is, so it needs no derivative.
    """
    (n, p), eps = a.shape[-2:], torch.finfo(a.dtype).eps
    shift = min(eps * (8 + p + math.sqrt(n * p)), 0.1)
    a = a / a.detach().abs().amax(-2, keepdim=True)
    raised = math.ceil(2 * math.log(eps) / math.log(shift)) - 1
    for factor in [1 + shift] * raised + [None]:
        gram = a.detach().mH @ a.detach()
        if factor:
            gram.diagonal(dim1=-2, dim2=-1).mul_(factor)
        a = devices.solve_triangular(devices.cholesky_ex(gram)[0].mH, a, upper=True, left=False)
    gram = a.mH @ a
    identity = identity_like(gram)
    is_near = torch.linalg.matrix_norm(gram.detach() - identity, keepdim=True) <= _SAFE_SPREAD
    return _by_cholesky(a, gram, identity).masked_fill(~is_near, math.nan)


def _is_well_conditioned(gram: Tensor, identity: Tensor) -> bool:
    """Whether every eigenvalue is near their mean, by the Frobenius bound on the spectral norm."""
    mean = diagonal(gram).real.mean(-1, keepdim=True)
    return torch.linalg.matrix_norm(gram / mean - identity).max().item() <= _SAFE_SPREAD


def _of_finite(decompose: Callable[[Tensor], Any], a: Tensor) -> tuple[Any, Any]:
    """LAPACK raises for a matrix that is not finite. So it gets zeros, and a term marks the result."""
    if is_eager_cpu(a) and math.isfinite(abs(a.sum().item())):
        return decompose(a), 0.0
    finite = a.isfinite().all((-2, -1), keepdim=True)
    return decompose(torch.where(finite, a, 0.0)), torch.where(finite, 0.0, math.nan)


@_or_in_lanes
def spectrum(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues in ascending order, and the eigenvectors."""
    values, vectors = _eigh(symmetric)
    if is_eager_cpu(symmetric) and symmetric.numel():
        least, largest = diagonal(symmetric).real.squeeze(-2).aminmax(dim=-1)
        graded = (least > 0) & (least < _STEEPEST_GRADE * largest)
        if graded.any():
            values[graded], vectors[graded] = _graded(symmetric[graded], values[graded], vectors[graded])
    return values, vectors


def _eigh(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    (values, vectors), mark = _of_finite(devices.eigh, symmetric)
    return values.unsqueeze(-2) + mark, vectors


def _graded(stack: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """A better `spectrum` for the definite ones among matrices whose rows are in very different units.

    With the largest rows first, the SVD of the Cholesky factor keeps the digits of small eigenvalues.
    """
    order = diagonal(stack).real.argsort(descending=True)
    squares, axes = wide_gram_spectrum(cholesky(stack.take_along_dim(order, -1).take_along_dim(order.mT, -2)))
    axes, is_definite = axes.take_along_dim(order.argsort().mT, -2), (squares + values)[..., :1].isfinite()
    return torch.where(is_definite, squares.flip(-1), values), torch.where(
        is_definite, axes.flip(-1), vectors
    )


@_or_in_lanes
def gram_spectrum(factor: Tensor, *, with_vectors: bool = True) -> tuple[Tensor, Tensor | None]:
    """The eigenvalues of BBᵀ, in no set order, and its eigenvectors if they are wanted. B is invertible."""
    narrow = is_eager_cpu(factor) and narrow_spectrum(factor @ factor.mH, with_vectors=with_vectors)
    return narrow or wide_gram_spectrum(factor)


def narrow_spectrum(definite: Tensor, *, with_vectors: bool) -> tuple[Tensor, Tensor | None] | None:
    """`spectrum`, if all eigenvalues are so near the largest that they keep their digits."""
    if with_vectors:
        values, vectors = _eigh(definite)
    else:
        values, mark = _of_finite(devices.eigvalsh, definite)
        values, vectors = values.unsqueeze(-2) + mark, None
    return (values, vectors) if (values[..., 0] > _WIDEST_SPREAD * values[..., -1]).all() else None


def wide_gram_spectrum(factor: Tensor) -> tuple[Tensor, Tensor]:
    """The SVD of B is slower, but keeps small eigenvalues that the product BBᵀ rounds away."""
    (vectors, sizes, _), mark = _of_finite(devices.svd, factor)
    return sizes.square().unsqueeze(-2) + mark, vectors


@_or_in_lanes
def svd(a: Tensor, *, accuracy: float, oriented: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and V with A = U·diag(s)·Vᵀ, for a tall matrix. The sizes of s descend.

    Args:
        accuracy: How far from orthonormal U may be, beyond rounding. Unless it is 0, A must be real.
        oriented: For a square matrix, make UVᵀ a rotation. The last of s is negative if A reflects.
    """
    frame = None
    if accuracy and a.shape[-1] > 16:
        # The eigenvectors of AᵀA cost a fraction of an SVD, and err as the squared condition number.
        squares, right = (part.flip(-1) for part in _eigh(a.mT @ a))
        least = squares[..., -1]
        if ((least * accuracy > 4 * _EPS * squares[..., 0]) & (least > 1e-200)).all():
            sizes = squares.sqrt()
            frame = a @ (right / sizes)
    if frame is None:
        (frame, sizes, right), mark = _of_finite(functools.partial(devices.svd, full_matrices=False), a)
        frame, sizes, right = frame + mark, sizes.unsqueeze(-2), right.mH
    if oriented:
        signs = torch.ones_like(sizes)
        signs[..., 0, -1] = torch.linalg.slogdet(frame @ right.mT).sign
        frame, sizes = frame * signs, sizes * signs
    return frame, sizes, right


@_or_in_lanes
def repeated(count: Tensor, step: Callable[..., Sequence[Tensor]], *state: Tensor) -> Sequence[Tensor]:
    """The `state` of each matrix after its own `count` of steps. A step reads nothing but the state."""
    for done in range(int(count.nan_to_num(0, 0, 0).max())):
        pairs, going = zip(step(*state), state, strict=True), count > done
        state = tuple(new if going.all() else torch.where(going, new, old) for new, old in pairs)
    return state
