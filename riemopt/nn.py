"""Layers whose weights or activations lie on manifolds."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from manifolds import ManifoldParameter, PoincareBall, Stiefel
from manifolds._compat import native
from manifolds._groups import check_count

__all__ = ["HyperbolicClassifier", "HyperbolicLinear", "ManifoldModule", "OrthogonalLinear"]

Tensor = torch.Tensor
Device = torch.device | str | None


class ManifoldModule(torch.nn.Module):
    """A module whose own `ManifoldParameter`s keep their manifolds whatever is done to it.

    In a plain module, `load_state_dict(assign=True)` and a move to or from the meta device replace
    each parameter with an ordinary one, which an optimiser would then treat as flat.
    """

    @contextlib.contextmanager
    def _keeping_manifolds(self) -> Iterator[None]:
        manifolds = {name: getattr(p, "manifold", None) for name, p in self._parameters.items()}
        yield
        for name, manifold in manifolds.items():
            p = self._parameters[name]
            if manifold is not None and p is not None and getattr(p, "manifold", None) is not manifold:
                self._parameters[name] = restored = ManifoldParameter(p.data, manifold, p.requires_grad)
                restored.grad = p.grad

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._keeping_manifolds():
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._keeping_manifolds():
            super()._load_from_state_dict(*args, **kwargs)


class _Layer(ManifoldModule):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        self.in_features, self.out_features = in_features, out_features

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class _BallLayer(_Layer):
    def __init__(self, in_features: int, out_features: int, manifold: PoincareBall | None) -> None:
        super().__init__(in_features, out_features)
        self.manifold = PoincareBall() if manifold is None else manifold
        if not isinstance(native(self.manifold), PoincareBall):
            raise TypeError(f"manifold must be a PoincareBall, got {manifold!r}")


class HyperbolicLinear(_BallLayer):
    """x ↦ (W ⊗ x) ⊕ b, from the Poincaré ball to the Poincaré ball (Ganea, Bécigneul and Hofmann, 2018).

    Bring flat features onto the ball with `manifold.expmap0` first.

    Args:
        manifold: By default `PoincareBall()`. It becomes a submodule, so a learned curvature is among
            the `parameters()`. Give the layers of one network the same ball.

    Examples:
        >>> layer = HyperbolicLinear(8, 2)
        >>> layer.manifold.check_point_on_manifold(layer(layer.manifold.expmap0(torch.randn(5, 8))))
        True
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        manifold: PoincareBall | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, manifold)
        self.weight = torch.nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = ManifoldParameter(self.weight.new_empty(out_features), self.manifold) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a weight that keeps distances from the origin about the same, and centre the bias."""
        torch.nn.init.normal_(self.weight, std=1 / math.sqrt(max(self.weight.shape)))
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.manifold.mobius_matvec(self.weight, x)
        return y if self.bias is None else self.manifold.mobius_add(y, self.bias)


class HyperbolicClassifier(_BallLayer):
    """Logits for points on the Poincaré ball: signed distances from one hyperplane for each class.

    This is the multinomial regression of Ganea, Bécigneul and Hofmann (2018). Class k's hyperplane
    passes through `point[k]`; its normal `weight[k]` is kept at the origin, where it is a flat
    parameter, and the logit is 2·|weight[k]| times the distance.

    Args:
        out_features: The number of classes.
        manifold: As for `HyperbolicLinear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        manifold: PoincareBall | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, manifold)
        self.weight = torch.nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.point = ManifoldParameter(torch.empty_like(self.weight), self.manifold)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw hyperplanes through the origin."""
        torch.nn.init.normal_(self.weight, std=1 / math.sqrt(self.in_features))
        torch.nn.init.zeros_(self.point)

    def forward(self, x: Tensor) -> Tensor:
        return 2 * self.manifold.dist2plane(
            x.unsqueeze(-2), self.point, self.weight, signed=True, scaled=True
        )


class OrthogonalLinear(_Layer):
    """`torch.nn.Linear` with orthonormal rows, or orthonormal columns if it widens its input.

    Attributes:
        frame: The parameter: a tall matrix on `Stiefel`.

    Examples:
        >>> layer = OrthogonalLinear(8, 3)
        >>> torch.allclose(layer.weight @ layer.weight.T, torch.eye(3), atol=1e-6)
        True
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        manifold: Stiefel | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features)
        self.manifold = Stiefel() if manifold is None else manifold
        if not isinstance(native(self.manifold), Stiefel):
            raise TypeError(f"manifold must be a Stiefel manifold, got {manifold!r}")
        frame = torch.empty(sorted((in_features, out_features), reverse=True), device=device, dtype=dtype)
        self.frame = ManifoldParameter(frame, self.manifold)
        self.bias = torch.nn.Parameter(frame.new_empty(out_features)) if bias else None
        self.reset_parameters()

    @property
    def weight(self) -> Tensor:
        """The `(out_features, in_features)` matrix: `frame` or its transpose."""
        return self.frame if self.out_features >= self.in_features else self.frame.mT

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw a uniformly random frame, and zero the bias."""
        frame = self.frame
        frame.copy_(native(self.manifold).random(frame.shape, dtype=frame.dtype, device=frame.device))
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)
