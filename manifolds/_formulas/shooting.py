"""The geodesic between two frames, by shooting with continuation.

A shortest geodesic stays in the span of its ends, so the work is done in at most 2p dimensions, from the
frame I that is the first p columns of the identity. With a tangent [A; B] there, the geodesic ends at

    exp([[(1 + γ)A, −Bᵀ], [B, 0]]) · I · exp(−γA),

where the twist γ is 0 for the canonical metric and 1 for the embedded one (Zimmermann and Hüper, 2022).
The first aim is the logarithm of the nearest rotation that takes one frame to the other, which is the answer
for γ = 0 (Zimmermann, 2017). Levenberg-Marquardt steps then follow the solution while γ grows. For the few
pairs whose solution folds back on the way, the aim comes from pulling that rotation's path taut instead.

The loops depend on the data, so the two entry points are PyTorch operators, which `vmap`, tracers and the
compiler treat as single steps.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from riemopt._compiler import ops
from riemopt._support.dispatch import conjugating

from .exponential import exponential
from .orthonormal import nearest_orthonormal, polish
from .rotation_log import rough_log
from .squares import is_finite, reflects, skew_part, symmetric_part

_MOST_DESCENTS, _DESCENT_RATE, _LEVEL = 300, 1.5, 2e-3
_TWISTS = (1 / 3, 2 / 3)
_MOST_SHOTS, _CAUTION = 60, 0.1
# The pieces of a path that is straightened, and the steps taken on it, for each attempt.
_STRAIGHTENINGS = ((16, 300), (48, 2000))
# The miss that counts as a hit: on the way to the last twist, and there in roundings.
_NEAR, _HIT = 1e-2, 128


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return ops.dot(a.conj(), b, 2).real


def _tangent(a: Tensor) -> Tensor:
    """The part of `a` that is tangent at I."""
    p = a.shape[-1]
    return torch.cat([skew_part(a[..., :p, :]), a[..., p:, :]], -2)


def _widened(frame: Tensor) -> Tensor:
    return pad(frame, (0, frame.shape[-2] - frame.shape[-1]))


def _antisymmetrised(square: Tensor, p: int, twist: float) -> Tensor:
    skew = square - square.mH
    skew[..., :p, :p] *= (1 + twist) / 2
    return skew


def _generator(aim: Tensor, twist: float) -> Tensor:
    """The skew matrix in the formula for the geodesic."""
    return _antisymmetrised(_widened(aim), aim.shape[-1], twist)


class _Exponential:
    """exp(Z) for a skew Z, and the map from a change E of Z to exp(−Z)·d exp(Z)[E]."""

    def __init__(self, skew: Tensor) -> None:
        self.is_real = not skew.is_complex()
        angles, self.axes = torch.linalg.eigh(-1j * skew)
        self.value = self._from_axes(self.axes * (1j * angles).exp().unsqueeze(-2))
        half_gaps = 0.5 * (angles.unsqueeze(-1) - angles.unsqueeze(-2))
        self.gains = torch.sinc(half_gaps / math.pi) * (-1j * half_gaps).exp()

    def _from_axes(self, left: Tensor) -> Tensor:
        product = left @ self.axes.mH
        return product.real if self.is_real else product

    def derivative(self, change: Tensor, adjoint: bool = False) -> Tensor:
        turned = self.axes.mH @ change.to(self.axes.dtype) @ self.axes
        return self._from_axes(self.axes @ (turned * (self.gains.conj() if adjoint else self.gains)))


class _Shot:
    """The geodesic that leaves I with velocity `aim`, and how its end, carried back to I, follows the aim."""

    def __init__(self, aim: Tensor, twist: float) -> None:
        (self.rows, self.p), self.twist = aim.shape[-2:], twist
        self.outer = _Exponential(_generator(aim, twist))
        self.spin = _Exponential(twist * aim[..., : self.p, :])

    def carry_back(self, a: Tensor) -> Tensor:
        return self.outer.value.mH @ a @ self.spin.value

    def carry_out(self, a: Tensor) -> Tensor:
        return self.outer.value @ a @ self.spin.value.mH

    def miss(self, target: Tensor) -> Tensor:
        return self.carry_back(target) - torch.eye(
            self.rows, self.p, dtype=target.dtype, device=target.device
        )

    def _less_spin(self, outer: Tensor, change: Tensor, adjoint: bool) -> Tensor:
        result = outer[..., : self.p]
        result[..., : self.p, :] -= self.twist * self.spin.derivative(change[..., : self.p, :], adjoint)
        return _tangent(result)

    def jacobian(self, change: Tensor) -> Tensor:
        return self._less_spin(self.outer.derivative(_generator(change, self.twist)), change, False)

    def adjoint(self, change: Tensor) -> Tensor:
        outer = _antisymmetrised(self.outer.derivative(_widened(change), adjoint=True), self.p, self.twist)
        return self._less_spin(outer, change, True)


Linear = Callable[[Tensor], Tensor]


def _least_squares(apply: Linear, adjoint: Linear, target: Tensor, damping: Any, accuracy: Any) -> Tensor:
    """Conjugate gradients on the damped normal equations, until the squared residual falls by `accuracy`."""
    solution, residual = torch.zeros_like(target), adjoint(target)
    direction, size = residual, _inner(residual, residual)
    enough = accuracy * size
    for _ in range(min(20 + 4 * target.shape[-2:].numel(), 500)):
        going = size > enough
        if not going.any():
            break
        image = adjoint(apply(direction)) + damping * direction
        step = torch.where(going, size / _inner(direction, image), 0.0)
        solution, residual = solution + step * direction, residual - step * image
        before, size = size, _inner(residual, residual)
        direction = residual + torch.where(going, size / before, 0.0) * direction
    return solution


def _first_aim(target: Tensor) -> Tensor:
    """Complete the target to a rotation, and turn the added columns so as to bring it nearest to I."""
    p, is_real = target.shape[-1], not target.is_complex()
    added = torch.linalg.qr(target, mode="complete").Q[..., p:]
    if is_real:
        added[..., -1:] *= torch.where(reflects(torch.cat([target, added], -1)), -1, 1)
    added = added @ nearest_orthonormal(added[..., p:, :], rotation=is_real).mH
    aim, moving = torch.empty_like(target), torch.arange(len(target), device=target.device)
    for _ in range(_MOST_DESCENTS):
        log = rough_log(torch.cat([target[moving], added], -1))[0]
        aim[moving], slope = log[..., :p], log[..., p:, p:]
        steep = ops.peak(slope, 2).flatten() > _LEVEL
        if not steep.any():
            break
        moving, added = moving[steep], added[steep] @ exponential(-_DESCENT_RATE * slope[steep])
    return aim


def _home_in(aim: Tensor, target: Tensor, twist: float, tolerance: float) -> tuple[Tensor, Tensor]:
    """Levenberg-Marquardt steps. Returns the aims, and the indices of those that still miss.

    Damping in proportion to the squared miss bounds each step. A step that misses by more is kept, since near
    a conjugate point the solution lies along a narrow, curved valley that only such steps can follow.
    """
    aim, missing = aim.clone(), torch.arange(len(aim), device=aim.device)
    for _ in range(_MOST_SHOTS):
        shot = _Shot(aim[missing], twist)
        miss = shot.miss(target[missing])
        misses = ops.peak(miss, 2) > tolerance
        if not misses.any():
            return aim, missing[:0]
        error = _inner(miss, miss)
        damping, accuracy = _CAUTION * error, error.clamp(1e-20, 1e-3)
        aim[missing] += _least_squares(
            shot.jacobian, shot.adjoint, _tangent(miss) * misses, damping, accuracy
        )
        missing = missing[misses.flatten()]
    return aim, missing


def _hit(aim: Tensor, target: Tensor, canonical: bool) -> Tensor:
    """The aim that hits the target to rounding, from one nearby; NaN where there seems to be none."""
    aim, missing = _home_in(aim, target, float(not canonical), _HIT * torch.finfo(aim.dtype).eps)
    return aim.index_fill(0, missing, math.nan)


def _straightened(first: Tensor, target: Tensor, pieces: int, steps: int) -> Tensor:
    """An aim for the embedded metric, from the path of the `first` aim once it is pulled taut.

    This is gradient descent with momentum on the sum of the squared chords between points along the path.
    """
    rows, p = first.shape[-2:]
    times = torch.linspace(0, 1, pieces + 1, dtype=first.real.dtype, device=first.device)[:, None, None, None]
    path = exponential(times * _generator(first, 0.0))[..., :p].contiguous()
    path[-1] = target
    # A push with no symmetry takes the path off a saddle.
    phases = torch.arange(1, rows * p + 1, dtype=times.dtype, device=first.device).square().reshape(rows, p)
    velocity = 0.01 * ((1j * phases).exp() if first.is_complex() else phases.sin()) / (rows * p) ** 0.5
    for _ in range(steps):
        inner = path[1:-1]
        velocity = (1 - 1 / pieces) * velocity + 0.4 * (path[:-2] - 2 * inner + path[2:])
        velocity = velocity - inner @ symmetric_part(inner.mH @ velocity)
        path[1:-1] = polish(inner + velocity, steps=1)
    return _tangent(pieces * (2 * path[1] - 1.5 * path[0] - 0.5 * path[2]))


def _in_common_basis(x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """An orthonormal basis that starts with `x` and spans the `others`, and their coordinates in it."""
    spanning = torch.linalg.qr(torch.cat([x, *others], -1).nan_to_num(0, 0, 0)).Q
    basis = torch.cat([x, spanning[..., x.shape[-1] :]], -1)
    return basis, *[(basis.mH @ other).nan_to_num(0, 0, 0) for other in others]


def _shoot(x: Tensor, y: Tensor, canonical: bool) -> Tensor:
    basis, chord = _in_common_basis(x, y - x)
    target = (chord + torch.eye(*chord.shape[-2:], dtype=x.dtype, device=x.device)).flatten(0, -3)
    aim = first = _first_aim(target)
    for twist in () if canonical else _TWISTS:
        aim = _home_in(aim, target, twist, _NEAR)[0]
    aim = _hit(aim, target, canonical)
    for effort in () if canonical else _STRAIGHTENINGS:
        # No shortest geodesic is longer than the first aim's own path.
        lost = ~(_inner(aim, aim) <= (1 + _LEVEL) * _inner(first, first)).flatten()
        if not lost.any():
            break
        again = _hit(_straightened(first[lost], target[lost], *effort), target[lost], canonical)
        aim[lost] = torch.where(is_finite(again), again, aim[lost])
    return torch.where(is_finite(y - x), basis @ aim.reshape(chord.shape), math.nan)


def _correct(x: Tensor, aim: Tensor, miss: Tensor, canonical: bool, transposed: bool) -> Tensor:
    size = ops.peak(miss, 2)
    if (size == 0).all():
        return torch.zeros_like(miss, memory_format=torch.contiguous_format)
    basis, local_aim, local_miss = _in_common_basis(x, aim, ops.ratio(miss, size))
    shot, eps = _Shot(local_aim, float(not canonical)), torch.finfo(x.dtype).eps
    # The damping keeps the result finite at a conjugate point, where the Jacobian is singular.
    if transposed:
        found = shot.carry_out(
            _least_squares(shot.adjoint, shot.jacobian, _tangent(local_miss), eps, eps**1.7)
        )
    else:
        target = _tangent(shot.carry_back(local_miss))
        found = _least_squares(shot.jacobian, shot.adjoint, target, eps, eps**1.7)
    return size * (basis @ found)


def _operator(name: str, arguments: str, function: Callable[..., Tensor]) -> Any:
    """Make an operator of a function whose tensors, and whose result, all have one shape."""
    torch.library.define(f"riemopt::{name}", f"({arguments}) -> Tensor")
    torch.library.impl(f"riemopt::{name}", "CompositeExplicitAutograd", conjugating()(function))
    torch.library.register_fake(f"riemopt::{name}", lambda x, *_: x.new_empty(x.shape))
    operator = getattr(torch.ops.riemopt, name).default

    def batched(info: Any, axes: tuple[int | None, ...], *operands: Any) -> tuple[Tensor, int]:
        moved = [a if axis is None else a.movedim(axis, 0) for a, axis in zip(operands, axes, strict=True)]
        tensors = torch.broadcast_tensors(*[a for a in moved if isinstance(a, Tensor)])
        return operator(*tensors, *moved[len(tensors) :]), 0

    torch.library.register_vmap(f"riemopt::{name}", batched)
    return operator


_SHOOT = _operator("stiefel_shoot", "Tensor x, Tensor y, bool canonical", _shoot)
_CORRECT = _operator(
    "stiefel_correct", "Tensor x, Tensor aim, Tensor miss, bool canonical, bool transposed", _correct
)


def shoot(x: Tensor, y: Tensor, canonical: bool) -> Tensor:
    """The velocity at `x` of a geodesic that reaches `y`, outside autograd. NaN where none was found."""
    return _SHOOT(x.detach()[None], y.detach()[None], canonical)[0]


def correction(x: Tensor, aim: Tensor, miss: Tensor, canonical: bool, transposed: bool = False) -> Tensor:
    """The change of `aim` that moves the geodesic's end by `miss`, to first order. It is linear in `miss`."""
    # The compiler cannot trace a function that defines forward mode.
    function = _Correction if torch.compiler.is_dynamo_compiling() else _TwoWayCorrection
    return function.apply(x.detach(), aim.detach(), miss, canonical, transposed)


class _Correction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, aim: Tensor, miss: Tensor, canonical: bool, transposed: bool) -> Tensor:
        return _CORRECT(x, aim, miss, canonical, transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, aim, _, ctx.canonical, ctx.transposed = inputs
        ctx.save_for_backward(x, aim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, aim = ctx.saved_tensors
        return None, None, correction(x, aim, gradient, ctx.canonical, not ctx.transposed), None, None


class _TwoWayCorrection(_Correction):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Correction.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def jvp(ctx: Any, *changes: Tensor) -> Tensor:
        x, aim = ctx.saved_tensors
        return _TwoWayCorrection.apply(x, aim, changes[2], ctx.canonical, ctx.transposed)
