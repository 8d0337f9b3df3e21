"""Parameters under one of `torch.distributions.constraints`, as smooth functions of free coordinates.

A sampler's bijections put a bound at infinity, where every gradient vanishes: a solver would never reach a
minimum there, and could not leave a bound that it had come too near. Squares put it at zero. A minimum on
the bound is then an ordinary one, and a bound that should be left is a saddle (Levin and others 2024).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributions import biject_to, constraints

from riemopt._support import devices

from ._block import Block, Linear, Tensor, unchanged
from ._bounds import Bounds


class _Lift(NamedTuple):
    """A map onto a constraint, and a right inverse of it."""

    value: Callable[[Tensor], Tensor]
    free: Callable[[Tensor], Tensor]
    # Takes out of the coordinates a scale that the map ignores, and that would otherwise drift.
    tidy: Linear = unchanged
    # How far each entry of a value is from a bound. Unless it is known, any bound is at zero.
    room: Callable[[Tensor], Tensor] = torch.abs


def _lift(constraint: Any, like: Tensor) -> _Lift:
    if isinstance(constraint, constraints.independent):
        return _lift(constraint.base_constraint, like)
    if isinstance(constraint, constraints.cat | constraints.stack):
        return _joined(constraint, like)
    if not constraint.is_discrete and any(
        hasattr(constraint, f"{side}_bound") for side in ("lower", "upper")
    ):
        bounds = Bounds(_bound(constraint, "lower", like), _bound(constraint, "upper", like))
        return _Lift(bounds.value, bounds.free, room=bounds.room)
    if constraint is constraints.simplex:
        return _Lift(lambda z: z * z / (z * z).sum(-1, keepdim=True), torch.sqrt, _normalised)
    if constraint is constraints.positive_definite or constraint is constraints.positive_semidefinite:
        return _Lift(_gram, _root)
    if constraint is constraints.lower_cholesky:
        return _Lift(_triangle, _triangle_root)
    if constraint is constraints.corr_cholesky:
        return _Lift(lambda z: _normalised(_triangle(z)), _triangle_root)
    transform = biject_to(constraint)
    return _Lift(transform, transform.inv)


def _bound(constraint: Any, side: str, like: Tensor) -> Tensor:
    """A bound, moved inwards by a rounding if it is finite and itself forbidden."""
    inwards = 1 if side == "lower" else -1
    given = getattr(constraint, f"{side}_bound", -inwards * math.inf)
    bound = torch.as_tensor(given, dtype=like.dtype, device=like.device).detach()
    gap = (bound.abs() * torch.finfo(like.dtype).eps).clamp_min(_least(like))
    return torch.where(constraint.check(bound) | bound.isinf(), bound, bound + inwards * gap)


def _least(like: Tensor) -> float:
    """The least positive value that a map gives: a gradient of 1 / value must not overflow."""
    return 1e4 * torch.finfo(like.dtype).tiny


def _joined(constraint: Any, like: Tensor) -> _Lift:
    lifts, dim = [_lift(part, like) for part in constraint.cseq], constraint.dim
    stacked = isinstance(constraint, constraints.stack)

    def each(maps: Sequence[Callable[[Tensor], Tensor]], whole: Tensor) -> Tensor:
        parts = whole.unbind(dim) if stacked else whole.split(list(constraint.lengths), dim)
        return (torch.stack if stacked else torch.cat)(
            [f(part) for f, part in zip(maps, parts, strict=True)], dim
        )

    return _Lift(*[functools.partial(each, maps) for maps in zip(*lifts, strict=True)])


def _normalised(z: Tensor) -> Tensor:
    return z / torch.linalg.vector_norm(z, dim=-1, keepdim=True)


def _gram(z: Tensor) -> Tensor:
    """Z Zᵀ, with enough added to its diagonal to stay definite when it is rounded."""
    gram = z @ z.mT
    ridge = gram.diagonal(0, -2, -1) * (4 * z.shape[-1] * torch.finfo(z.dtype).eps) + _least(z)
    return (gram + gram.mT) / 2 + ridge.diag_embed()


def _root(w: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(w)
    if not failed.any():
        return factor
    values, vectors = devices.eigh(w)
    return vectors * values.clamp_min(0).sqrt()[..., None, :]


def _triangle(z: Tensor) -> Tensor:
    return z.tril(-1) + (z.diagonal(0, -2, -1).square() + _least(z)).diag_embed()


def _triangle_root(w: Tensor) -> Tensor:
    return w.tril(-1) + w.diagonal(0, -2, -1).sqrt().diag_embed()


class SupportBlock(Block):
    """A point is the free coordinates and the parameter's value, joined by autograd's graph."""

    orthonormal, embedded, has_edge = True, False, False

    def __init__(self, constraint: Any, p: Tensor, name: str) -> None:
        if not isinstance(constraint, constraints.Constraint):
            raise TypeError(
                f"the constraint on {name} must be a manifold or one of torch.distributions.constraints, "
                f"such as constraints.positive or constraints.interval(0, 1); it is {constraint!r}"
            )
        self.start = start = p.detach().clone()
        self.manifold, self.params = None, [p]
        if p.is_complex() or p.dim() < constraint.event_dim:
            raise ValueError(f"{constraint} does not apply to {name}, a {p.dtype} tensor")
        try:
            self.lift = _lift(constraint, start)
        except NotImplementedError:
            raise ValueError(
                f"{name} cannot be solved for under {constraint}: no smooth map onto it is known. State it "
                "with equalities= or inequalities=, or register one with torch.distributions.biject_to"
            ) from None
        self.like = self.lift.free(start)
        if not (constraint.check(start).all() and self.like.isfinite().all()):
            raise ValueError(f"{name} must start inside its constraint, {constraint}")
        if self.lift.value(self.like).shape != p.shape:
            raise ValueError(f"the bounds of {constraint} do not broadcast to the shape of {name}")

    def _point(self, free: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            return free.requires_grad_(), self.lift.value(free)

    def read(self) -> tuple[Tensor, Tensor]:
        self._first = self._point(self.like.clone())
        return self._first

    def values(self, x: Any) -> Sequence[Tensor]:
        # There and back again would round the start.
        return (self.start if x is self._first else x[1].detach(),)

    def size(self, x: Any) -> float:
        return super().size(x[0])

    def pull(self, x: Any, gradients: Sequence[Tensor]) -> Tensor:
        return torch.autograd.grad(x[1], x[0], gradients[0], retain_graph=True)[0]

    def push(self, x: Any, vector: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():
            probe = torch.zeros_like(x[1], requires_grad=True)
            (pulled,) = torch.autograd.grad(x[1], x[0], probe, create_graph=True)
            return torch.autograd.grad(pulled, probe, vector, retain_graph=True)

    def project(self, x: Any, vector: Tensor) -> Tensor:
        return vector

    def retract(self, x: Any, vector: Tensor) -> tuple[Any, Linear]:
        y = self._point(self.lift.tidy(x[0].detach() + vector))
        if not y[1].isfinite().all():
            # The closure must never see a value outside the constraint.
            raise FloatingPointError
        return y, unchanged

    def hessian(self, x: Any, gradients: Sequence[Tensor]) -> Callable[[Tensor, Sequence[Tensor]], Tensor]:
        with torch.enable_grad():
            (pulled,) = torch.autograd.grad(x[1], x[0], gradients[0], create_graph=True)

        def product(vector: Tensor, products: Sequence[Tensor]) -> Tensor:
            if not pulled.requires_grad:
                return self.pull(x, products)
            return torch.autograd.grad([x[1], pulled], x[0], [products[0], vector], retain_graph=True)[0]

        return product

    def is_at_edge(self, x: Any, gradients: Sequence[Tensor], gain: float) -> bool:
        value, eps = x[1].detach().abs(), torch.finfo(x[1].dtype).eps
        room = self.lift.room(x[1].detach())
        is_pinned = room <= 4 * eps * torch.maximum(value, self.start.abs())
        last = torch.maximum(room, eps * value).clamp_min(_least(value))
        return (gradients[0].abs() * last)[is_pinned].sum().item() > gain
