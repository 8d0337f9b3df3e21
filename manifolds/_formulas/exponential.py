"""The exponential of any square matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from riemopt._compiler import ops
from riemopt._compiler.matrices import MatrixMap, algebra
from riemopt._compiler.ops import Value
from riemopt._support import devices
from riemopt._support.modes import has_forward_derivatives

from .geometry import wide_dtype

# Matrices are halved until their powers grow by less than the radius, and the series then ends at the degree.
_DEGREES, _RADII = {torch.float32: 8, torch.float64: 14}, {torch.float32: 0.65, torch.float64: 0.55}
# Each squaring doubles the rounding. Beyond so many in float32, the definition takes over in float64.
_MOST_NARROW_SQUARINGS = 4
# The same for a squared norm beyond this, whose logarithm cannot be trusted.
_LARGEST_SQUARE = 1e300

# A matrix, alone or with its derivative in some direction.
Jet = Sequence[Value]


def _dtype(value: Value) -> torch.dtype:
    return value.dtype if isinstance(value, Tensor) else torch.float64


def _times(a: Jet, b: Jet) -> Jet:
    return (a[0] @ b[0],) if len(a) == 1 else (a[0] @ b[0], a[0] @ b[1] + a[1] @ b[0])


def _powers(a: Jet) -> list[Jet]:
    square = _times(a, a)
    return [a, square, _times(square, a)]


def _scaled_and_squared(powers: Sequence[Jet], halvings: Value) -> Jet:
    """By Horner's rule in the cube (Paterson and Stockmeyer, 1973)."""
    # In lanes, the power alone would not pass on a NaN.
    half, identity = algebra.power_of_two(-halvings) + 0 * halvings, algebra.identity_like(powers[0][0])
    scales = half, half * half, half * half * half
    first, second, cube = (
        [scale * part for part in power] for scale, power in zip(scales, powers, strict=True)
    )
    total: Jet = ()
    for start in range(_DEGREES[_dtype(halvings)] - 2, -1, -3):
        c0, c1, c2 = (1 / math.factorial(start + i) for i in range(3))
        terms = [c2 * part for part in second]
        for i, part in enumerate(first):
            terms[i] += c1 * part
        terms[0] += c0 * identity
        for i, part in enumerate(_times(total, cube) if total else ()):
            terms[i] += part
        total = terms
    return algebra.repeated(halvings, lambda *jet: _times(jet, jet), *total)


def _by_pytorch(square: Tensor) -> Tensor:
    if square.requires_grad and not (has_forward_derivatives() or torch.compiler.is_compiling()):
        return _WithScaledSlope.apply(square)
    return _matrix_exp(square)


def _matrix_exp(square: Tensor) -> Tensor:
    if torch.compiler.is_exporting() or square.shape[:-2].numel() != 1:
        return devices.matrix_exp(square.contiguous())
    # For a lone matrix of norm near 0.05, PyTorch picks a polynomial that is good to only ten digits.
    return devices.matrix_exp(torch.stack([square, torch.zeros_like(square)]))[0]


class _WithScaledSlope(torch.autograd.Function):
    """The gradient is a corner of exp([[Aᵀ, G], [0, Aᵀ]]), in which a large G would round A away."""

    generate_vmap_rule = True

    @staticmethod
    def forward(square: Tensor) -> Tensor:
        return _matrix_exp(square).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        a, n = ctx.saved_tensors[0].mH, slope.shape[-1]
        with torch.no_grad():
            size = slope.abs().amax((-2, -1), keepdim=True).clamp_min(1)
        block = torch.cat([torch.cat([a, slope / size], -1), torch.cat([torch.zeros_like(a), a], -1)], -2)
        return size * _by_pytorch(block)[..., :n, n:]


@dataclass(frozen=True)
class _Exponential(MatrixMap):
    precision: torch.dtype

    rereads = True
    largest = 32

    def suits_lapack(self, first: Tensor) -> bool:
        # PyTorch's own is one call, which counts for more among small matrices.
        return first.shape[-1] > self.largest

    def working_dtype(self) -> torch.dtype:
        return self.precision

    def definition(self, *operands: Tensor) -> Tensor:
        (square,) = operands
        return _by_pytorch(square.to(wide_dtype(square))).to(square.dtype)

    def forward(self, *operands: Value, trains: bool) -> Sequence[Value]:
        powers = _powers(operands)
        # Roots of the norms of A² and A³ bound the growth of all higher powers (Al-Mohy and Higham, 2009).
        squares = [ops.dot(power[0], power[0], 2) for power in powers[1:]]
        by_square, by_cube = (algebra.log(square + 1e-30) for square in squares)
        growth = ops.where(by_square / 4 < by_cube / 6, by_cube / 6, by_square / 4) / math.log(2)
        halvings = ops.at_least(algebra.floor(growth + (1 - math.log2(_RADII[_dtype(growth)]))), 0.0)
        if _dtype(halvings) is torch.float32:
            halvings = ops.where(halvings > _MOST_NARROW_SQUARINGS, math.nan, halvings)
        else:
            halvings = ops.where(squares[0] + squares[1] < _LARGEST_SQUARE, halvings, math.nan)
        (result,) = _scaled_and_squared(powers, halvings)
        return (result, halvings) if trains else (result,)

    def backward(self, slope: Value, *saved: Value) -> Sequence[Callable[[], Any]]:
        a, halvings = saved
        return [lambda: _scaled_and_squared(_powers((a.mT, slope)), halvings)[1]]


_EXPONENTIALS = {dtype: _Exponential(dtype) for dtype in _DEGREES}


def exponential(square: Tensor) -> Tensor:
    """Taken in float64."""
    return _EXPONENTIALS[torch.float64](square)


def turning_exponential(generator: Value) -> Value:
    """For what generates a turn of frames. Nothing grows, so for a short one its own dtype will do."""
    return _EXPONENTIALS.get(_dtype(generator), _EXPONENTIALS[torch.float64])(generator)
