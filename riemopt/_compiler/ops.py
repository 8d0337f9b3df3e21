"""The operations in which geometries and update rules are written, as one table.

Each one takes tensors, the symbols of the compiler or plain numbers, so one formula is both the PyTorch
definition and the source of fused kernels. Reductions keep their axes, so that their results broadcast
against the points.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

# A tensor, a number or a traced symbol.
Value = Any

# Below this square, three terms of a power series are exact in float64.
SERIES_BELOW = 1e-6


class Traced:
    """A value that records what is done to it instead of computing."""

    @staticmethod
    def apply(operation: str, *operands: Value) -> Value:
        raise NotImplementedError


class Operation(NamedTuple):
    """`derivative(slope, result, *operands)` gives each operand's slope from the result's, or None."""

    on_tensors: Callable[..., Value]
    on_numbers: Callable[..., Value]
    derivative: Callable[..., Sequence[Value | None]] | None = None


def _function(name: str) -> Callable[..., Value]:
    def dispatch(*operands: Value) -> Value:
        for operand in operands:
            if isinstance(operand, torch.Tensor):
                return OPERATIONS[name].on_tensors(*operands)
            if isinstance(operand, Traced):
                return operand.apply(name, *operands)
        return OPERATIONS[name].on_numbers(*operands)

    dispatch.__name__ = name
    return dispatch


sqrt, exp, expm1, sin, cos = map(_function, ("sqrt", "exp", "expm1", "sin", "cos"))
asinh, atan2, sign, where = map(_function, ("asinh", "atan2", "sign", "where"))
# A tie may go either way.
nearest_integer = _function("round")
# For arguments of 0 or more.
log1p = _function("log1p")
# A square root whose derivative at zero is zero.
root = _function("root")
# tanh(z)/z as a function of z², for z up to 5.
short_tanhc = _function("short_tanhc")
# `where` for a condition that seldom holds. A kernel skips the work of the first choice when it can.
rarely = _function("rarely")
# The bounds keep a NaN in their first operand.
at_least, at_most = _function("at_least"), _function("at_most")
# The same value, with no derivative.
detached = _function("detached")
# A vector with its factors multiplied in now. A kernel would otherwise take them out of a `dot`.
evaluated = _function("evaluated")


def _root(square: torch.Tensor) -> torch.Tensor:
    zero = square == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, square).sqrt())


def _choose(condition: Any, a: Value, b: Value) -> Value:
    return a if condition else b


def _where(condition: Any, a: Value, b: Value) -> Value:
    return torch.where(condition, a, b) if isinstance(condition, torch.Tensor) else _choose(condition, a, b)


def _route(condition: Value, slope: Value) -> tuple[Value, Value]:
    return where(condition, slope, 0.0), where(condition, 0.0, slope)


def _same(x: Value) -> Value:
    return x


def _tanhc(square: Value) -> Value:
    return tanhc_sech2(square)[0]


def _tanhc_slope(square: Value, tanhc: Value) -> Value:
    small = square < 1e-4
    series = square * (4 / 15 + square * (square * (248 / 2835) - 17 / 105)) - 1 / 3
    return where(small, series, (1 - tanhc - square * tanhc * tanhc) / where(small, 1.0, 2 * square))


def _operator(function: Callable[..., Value], derivative: Any = None) -> Operation:
    return Operation(function, function, derivative)


OPERATIONS: dict[str, Operation] = {
    "add": _operator(operator.add, lambda g, y, a, b: (g, g)),
    "sub": _operator(operator.sub, lambda g, y, a, b: (g, -g)),
    "mul": _operator(operator.mul, lambda g, y, a, b: (g * b, g * a)),
    "div": _operator(operator.truediv, lambda g, y, a, b: (g * (1 / b), -(g * (1 / b)) * y)),
    "neg": _operator(operator.neg, lambda g, y, a: (-g,)),
    "abs": _operator(abs, lambda g, y, a: (g * sign(a),)),
    "<": _operator(operator.lt),
    "<=": _operator(operator.le),
    "==": _operator(operator.eq),
    "!=": _operator(operator.ne),
    "and": _operator(operator.and_),
    "or": _operator(operator.or_),
    "not": Operation(operator.invert, operator.not_),
    "sign": Operation(torch.sign, lambda a: float((a > 0) - (a < 0))),
    "round": Operation(lambda a: a.detach().round(), lambda a: float(round(a))),
    "sqrt": Operation(torch.sqrt, math.sqrt, lambda g, y, a: (g * (0.5 * (1 / y)),)),
    "root": Operation(_root, math.sqrt, lambda g, y, a: (g * ratio(0.5, y),)),
    "exp": Operation(torch.exp, math.exp, lambda g, y, a: (g * y,)),
    "expm1": Operation(torch.expm1, math.expm1, lambda g, y, a: (g * (y + 1),)),
    "log1p": Operation(torch.log1p, math.log1p, lambda g, y, a: (g / (1 + a),)),
    "sin": Operation(torch.sin, math.sin, lambda g, y, a: (g * cos(a),)),
    "cos": Operation(torch.cos, math.cos, lambda g, y, a: (-g * sin(a),)),
    "asinh": Operation(torch.asinh, math.asinh, lambda g, y, a: (g * (1 / sqrt(1 + a * a)),)),
    "atan2": Operation(
        torch.atan2, math.atan2, lambda g, y, a, b: (g / (a * a + b * b) * b, -(g / (a * a + b * b)) * a)
    ),
    "short_tanhc": _operator(_tanhc, lambda g, y, a: (g * _tanhc_slope(a, y),)),
    "where": Operation(_where, _choose, lambda g, y, test, a, b: (None, *_route(test, g))),
    "rarely": Operation(_where, _choose, lambda g, y, test, a, b: (None, *_route(test, g))),
    "at_least": Operation(torch.clamp_min, max, lambda g, y, a, bound: _route(a < bound, g)[::-1]),
    "at_most": Operation(torch.clamp_max, min, lambda g, y, a, bound: _route(a > bound, g)[::-1]),
    "larger": Operation(torch.maximum, max, lambda g, y, a, b: _route(b < a, g)),
    "detached": Operation(torch.Tensor.detach, _same),
    "evaluated": _operator(_same, lambda g, y, a: (g,)),
    "dot": Operation(lambda a, b: dot(a, b), operator.mul, lambda g, y, a, b: (g * b, g * a)),
    "peak": Operation(lambda a: peak(a), abs, lambda g, y, a: (g * where(abs(a) == y, sign(a), 0.0),)),
}


def first(vector: Value) -> Value:
    """A mask of the first coordinate of vectors like this one."""
    if isinstance(vector, Traced):
        return vector.apply("first", vector)
    return torch.arange(vector.shape[-1], device=vector.device) == 0


def split(vector: Value, widths: Sequence[int]) -> Sequence[Value]:
    """Consecutive parts of a vector."""
    return vector.split(list(widths), -1)


def may_differ(shape: Sequence[int], other: Sequence[int]) -> bool:
    """An exported program is held to every comparison of sizes, so under export none is made."""
    return torch.compiler.is_exporting() or shape != other


def join(parts: Sequence[Value]) -> Value:
    """Vectors and per-point numbers side by side, as one vector."""
    if isinstance(parts[0], Traced):
        return parts[0].apply("join", *parts)
    # Broadcasting shapes costs far more than joining small tensors.
    if any(may_differ(part.shape[:-1], parts[0].shape[:-1]) for part in parts):
        batch = torch.broadcast_shapes(*[part.shape[:-1] for part in parts])
        parts = [part.expand(*batch, part.shape[-1]) for part in parts]
    return torch.cat(list(parts), -1)


def _last_axes(ndim: int) -> tuple[int, ...]:
    return tuple(range(-ndim, 0))


def dot(a: Value, b: Value, ndim: int = 1) -> Value:
    """The Euclidean inner product over the last `ndim` axes."""
    if ndim == 0:
        return a * b
    if isinstance(a, Traced):
        return a.apply("dot", a, b)
    return (a * b).sum(_last_axes(ndim), keepdim=True)


def peak(a: Value, ndim: int = 1) -> Value:
    """The largest magnitude over the last `ndim` axes; NaN if there is one."""
    if ndim == 0:
        return abs(a)
    if isinstance(a, Traced):
        return a.apply("peak", a)
    return a.abs().amax(_last_axes(ndim), keepdim=True)


def ratio(numerator: Value, denominator: Value) -> Value:
    """A quotient that is zero where the denominator is."""
    zero = denominator == 0
    return where(zero, 0.0, numerator / where(zero, 1.0, denominator))


def shrink(size: Value, limit: Value) -> Value:
    """The factor that brings `size` down to `limit`: exactly 1 for a size within it."""
    is_within = size <= limit
    return where(is_within, 1.0, limit / where(is_within, 1.0, size))


def shrink_root(square: Value, limit: Value) -> Value:
    """`shrink(sqrt(square), limit)`, for a limit that is seldom reached."""
    is_beyond = square > limit * limit
    return rarely(is_beyond, limit / sqrt(where(is_beyond, square, 1.0)), 1.0)


def sinc_cos(square: Value) -> tuple[Value, Value]:
    """sin(z)/z and cos(z), as smooth functions of z²."""
    small = square < SERIES_BELOW
    z = sqrt(where(small, 1.0, square))
    return (
        where(small, 1 + square * (square * (1 / 120) - 1 / 6), sin(z) * (1 / z)),
        where(small, 1 + square * (square * (1 / 24) - 1 / 2), cos(z)),
    )


def sinhc_cosh(square: Value) -> tuple[Value, Value]:
    """sinh(z)/z and cosh(z), as smooth functions of z²."""
    small = square < SERIES_BELOW
    z = sqrt(where(small, 1.0, square))
    grown = expm1(z)
    inverse = 1 / (grown + 1)
    sinh = 0.5 * (grown + grown * inverse)
    return (
        where(small, 1 + square * (square * (1 / 120) + 1 / 6), sinh * (1 / z)),
        where(small, 1 + square * (square * (1 / 24) + 1 / 2), sinh + inverse),
    )


def tanhc_sech2(square: Value) -> tuple[Value, Value]:
    """tanh(z)/z and sech²(z), as smooth functions of z², both to full relative precision."""
    small = square < SERIES_BELOW
    z = sqrt(where(small, 1.0, square))
    grown = expm1(2 * at_most(z, 40.0))
    inverse = 1 / (grown + 2)
    return (
        where(small, 1 + square * (square * (2 / 15) - 1 / 3), grown * inverse * (1 / z)),
        where(small, 1 + square * (square * (2 / 3) - 1), 4 * (grown + 1) * inverse * inverse),
    )


def asinhc(square: Value) -> Value:
    """asinh(z)/z as a smooth function of z²."""
    small = square < SERIES_BELOW
    z = sqrt(where(small, 1.0, square))
    return where(small, 1 + square * (square * (3 / 40) - 1 / 6), asinh(z) * (1 / z))
