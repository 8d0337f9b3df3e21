"""Several parameters, seen as one point of the product of their manifolds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from manifolds import Manifold
from manifolds._groups import ManifoldOptimizer

Tensor = torch.Tensor
Point = Sequence[Tensor]


class Space:
    """A point is a list of tensors. A tangent vector is one real vector, and a stack of them is a matrix."""

    def __init__(self, owner: ManifoldOptimizer) -> None:
        held = [(g, p) for g in owner.param_groups for p in g["params"] if p.requires_grad and p.numel()]
        if not held:
            raise ValueError("there is nothing to solve for: no parameter has requires_grad=True")
        self.params = [p for _, p in held]
        self.manifolds = [owner._manifold(group, p) for group, p in held]
        self.describe = lambda i: owner._name(*held[i])
        shaping = {id(own) for manifold in self.manifolds for own in manifold.parameters()}
        for group, p in held:
            if id(p) in shaping or torch.finfo(p.dtype).bits < 32:
                raise _refusal(owner._name(group, p), p, id(p) in shaping)
        self.drifted = [owner._check_start(group, p) for group, p in held]
        self.sizes = [p.numel() * (1 + p.is_complex()) for p in self.params]
        self.eps = max(torch.finfo(p.dtype).eps for p in self.params)
        self._embedded = [getattr(manifold, "embedded", False) for manifold in self.manifolds]

    def read(self) -> Point:
        """The parameters' values, without the rounding drift that they began with."""
        parts = zip(self.manifolds, self.params, self.drifted, strict=True)
        return [m.projx(p.detach().clone()) if drifted else p.detach().clone() for m, p, drifted in parts]

    def write(self, x: Point) -> None:
        for p, value in zip(self.params, x, strict=True):
            p.detach().copy_(value)

    def pack(self, parts: Sequence[Tensor], stack: Sequence[int] = ()) -> Tensor:
        real = [torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts]
        flat = [part.reshape(*stack, -1) for part in real]
        return flat[0] if len(flat) == 1 else torch.cat([part.to(flat[0].device) for part in flat], -1)

    def unpack(self, vector: Tensor) -> list[Tensor]:
        parts = []
        for p, part in zip(self.params, vector.split_with_sizes(self.sizes, -1), strict=True):
            part = torch.complex(part[..., 0::2], part[..., 1::2]) if p.is_complex() else part
            parts.append(part.reshape((*vector.shape[:-1], *p.shape)).to(p))
        return parts

    def riemannian(self, x: Point, gradients: Sequence[Tensor]) -> Tensor:
        """The Riemannian gradient, from autograd's."""
        # geoopt's Lorentz model overwrites its argument.
        parts = zip(self.manifolds, x, gradients, strict=True)
        return self.pack(
            [m.egrad2rgrad(at, g if isinstance(m, Manifold) else g.clone()) for m, at, g in parts]
        )

    def project(self, x: Point, vector: Tensor) -> Tensor:
        parts = zip(self.manifolds, x, self.unpack(vector), strict=True)
        return self.pack([m.proju(at, u) for m, at, u in parts])

    def retract(self, x: Point, step: Tensor) -> Point:
        return [m.retr(at, u) for m, at, u in zip(self.manifolds, x, self.unpack(step), strict=True)]

    def transport(self, x: Point, y: Point, vectors: Tensor) -> Tensor:
        parts = zip(self.manifolds, x, y, self.unpack(vectors), strict=True)
        return self.pack([m.transp(*ends, v) for m, *ends, v in parts], vectors.shape[:-1])

    def inner(self, x: Point, u: Tensor, v: Tensor) -> float:
        if all(self._embedded):
            return u.dot(v).item()
        parts = zip(self.manifolds, x, self.unpack(u), self.unpack(v), strict=True)
        return sum(m.inner(at, a, b).real.sum().item() for m, at, a, b in parts)

    def norm(self, x: Point, u: Tensor) -> float:
        square = self.inner(x, u, u)
        if not 1e-30 < square < 1e30 and 0 < (size := u.abs().max().item()) < math.inf:
            # The square may have left the range of the dtype.
            return size * math.sqrt(max(self.inner(x, u / size, u / size), 0.0))
        return math.sqrt(max(square, 0.0))

    def gram(self, x: Point, left: Tensor, right: Tensor) -> Tensor:
        """The inner product of each row of `left` with each row of `right`."""
        if not all(self._embedded):
            parts = zip(self.manifolds, x, self.unpack(right), self._embedded, strict=True)
            lowered = [v if embedded else _lower(m, at, v) for m, at, v, embedded in parts]
            right = self.pack(lowered, right.shape[:-1])
        return left @ right.T

    def connection(self, x: Point, gradients: Sequence[Tensor]) -> Callable[[Point], list[Tensor]]:
        """What the bending of the manifolds adds to a Euclidean Hessian-vector product.

        Hess f(v, w) is the derivative along w of Df[V], for a field V through v that is parallel at x. Any
        other field errs in proportion to the gradient, which keeps convergence quadratic.
        """
        moving = [at.detach().requires_grad_() for at in x]

        @torch.enable_grad()
        def bend(vectors: Point) -> list[Tensor]:
            terms = []
            for i, (m, at, y, v) in enumerate(zip(self.manifolds, x, moving, vectors, strict=True)):
                # geoopt's transports are not all differentiable where the points meet.
                parallel = isinstance(m, Manifold) and not self._embedded[i]
                field = m.transp(at, y, v) if parallel else m.proju(y, v)
                term = None
                if field.requires_grad:
                    (term,) = torch.autograd.grad(field, y, gradients[i], allow_unused=True)
                terms.append(torch.zeros_like(v) if term is None else term)
            return terms

        return bend


@torch.enable_grad()
def _lower(manifold: Any, x: Tensor, vectors: Tensor) -> Tensor:
    """The coordinates whose plain dot product with a tangent vector is its inner product with `vectors`."""
    probe = torch.zeros_like(vectors, requires_grad=True)
    return torch.autograd.grad(manifold.inner(x, probe, vectors).real.sum(), probe)[0]


def _refusal(name: str, p: Tensor, is_curvature: bool) -> Exception:
    if is_curvature:
        return ValueError(
            f"{name} is a manifold's curvature, and a solver needs the manifolds to stay as they are; "
            "freeze it with manifold.requires_grad_(False), or learn it with RiemannianAdam"
        )
    return TypeError(f"{name} is {p.dtype}, which is too coarse for a solver; use float32 or float64")
