"""Layers with no weights: into and out of the manifold, between manifolds, activations and residual sums."""

from collections.abc import Callable

import torch
from torch import Tensor

from riemopt._support.checks import check_positive
from riemopt._support.modes import without_autocast

from .base import Hyperbolic, HyperbolicLayer, full
from .matching import difference


class ToHyperbolic(HyperbolicLayer):
    """Takes a flat vector v to the point at distance |v| from the origin, in the direction of v.

    On the ball that is `expmap0(v / 2)`. On Lorentz the result has one coordinate more than v.

    Args:
        manifold: A `PoincareBall` or a `Lorentz`; by default `PoincareBall()`.
        dim: The axis of the coordinates, such as 1 for the channels of images.
        max_norm: Shorten longer vectors to this length first, which keeps an encoder's features from
            drifting to where gradients vanish (Guo, Wang, Chen and Yu, 2022).

    Examples:
        >>> lorentz = riemopt.Lorentz()
        >>> lorentz.dist0(ToHyperbolic(lorentz)(torch.tensor([3.0, 4.0])))
        tensor(5.)
    """

    def __init__(
        self, manifold: Hyperbolic | None = None, *, dim: int = -1, max_norm: float | None = None
    ) -> None:
        super().__init__(manifold)
        self.dim = dim
        self.max_norm = None if max_norm is None else check_positive("max_norm", max_norm)

    def forward(self, v: Tensor) -> Tensor:
        self._check_axis(v, self.dim)
        v = full(v.movedim(self.dim, -1))
        if self.max_norm is None:
            return self._result(self._map("from_flat", v), self.dim)
        return self._result(self._map("from_clipped", v, self.max_norm), self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, max_norm={self.max_norm}"


class FromHyperbolic(HyperbolicLayer):
    """The inverse of `ToHyperbolic`: a point's flat coordinates, which are the same in both models."""

    def __init__(self, manifold: Hyperbolic | None = None, *, dim: int = -1) -> None:
        super().__init__(manifold)
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return self._map("to_flat", self._points(x, dim=self.dim)).movedim(-1, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class ChangeManifold(torch.nn.Module):
    """Takes points from one model or curvature to another, keeping their flat coordinates.

    Between `PoincareBall(c)` and `Lorentz(1 / c)` it is the isometry of `to_ball` and `from_ball`. Between
    curvatures it keeps each point's direction and distance from the origin (Chami and others, 2019).

    Examples:
        >>> ChangeManifold(riemopt.PoincareBall(), riemopt.Lorentz())(torch.tensor([0.5, 0.0]))
        tensor([1.6667, 1.3333, 0.0000])
    """

    def __init__(self, source: Hyperbolic, target: Hyperbolic, *, dim: int = -1) -> None:
        super().__init__()
        self.leave, self.enter = _Leave(source, dim=dim), _Enter(target, dim=dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.enter(self.leave(x))


class _Leave(FromHyperbolic):
    _name = "ChangeManifold"


class _Enter(ToHyperbolic):
    _name = "ChangeManifold"


class HyperbolicActivation(HyperbolicLayer):
    """Applies a flat module or function to the flat coordinates (Ganea, Bécigneul and Hofmann, 2018).

    Besides activations, it serves for `Dropout`, `MaxPool2d`, `Upsample` and `Flatten`.

    Args:
        function: It sees the coordinates along `dim`, and must leave them there.

    Examples:
        >>> HyperbolicActivation(torch.nn.ReLU())(torch.tensor([-0.5, 0.0]))
        tensor([0., 0.])
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], *, manifold: Hyperbolic | None = None, dim: int = -1
    ) -> None:
        super().__init__(manifold)
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"{self._name} takes a function or a module such as ReLU(), got {function!r}")
        self.function, self.dim = function, dim

    def forward(self, x: Tensor) -> Tensor:
        v = self._map("to_flat", self._points(x, dim=self.dim)).movedim(-1, self.dim)
        with without_autocast(x):
            v = self.function(v)
        self._check_axis(v, self.dim)
        return self._result(self._map("from_flat", full(v.movedim(self.dim, -1))), self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class HyperbolicResidual(HyperbolicLayer):
    """x ↦ x ⊕ branch(x), the residual sum of van Spengler, Berkhout and Mettes (2023).

    Args:
        branch: A module from points to points. Further arguments of `forward` are passed on to it.
        shortcut: A module that takes the place of the first x, where the branch changes the shape.
        manifold: By default, that of the branch's last hyperbolic layer.
        dim: The axis of the coordinates, such as 1 for the channels of images.

    Examples:
        >>> block = HyperbolicResidual(riemopt.HyperbolicLinear(2, 2, manifold=riemopt.Lorentz()))
        >>> block(block.manifold.random(5, 3)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self,
        branch: torch.nn.Module,
        shortcut: torch.nn.Module | None = None,
        *,
        manifold: Hyperbolic | None = None,
        dim: int = -1,
    ) -> None:
        if not isinstance(branch, torch.nn.Module):
            raise TypeError(f"HyperbolicResidual: branch must be a module, got {branch!r}")
        used = [layer.manifold for layer in branch.modules() if isinstance(layer, HyperbolicLayer)]
        super().__init__(used[-1] if manifold is None and used else manifold)
        if used and all(difference(other, self.manifold) for other in used):
            raise ValueError(
                f"{self._name} is on {self.manifold!r}, but its branch is on {used[-1]!r}: "
                f"{difference(used[-1], self.manifold)}"
            )
        self.branch, self.shortcut, self.dim = branch, shortcut, dim

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        kept = self._points(x if self.shortcut is None else self.shortcut(x), dim=self.dim)
        change = self._points(self.branch(x, *args, **kwargs), dim=self.dim)
        if kept.shape != change.shape:
            shapes = [tuple(points.movedim(-1, self.dim).shape) for points in (change, kept)]
            raise ValueError(
                f"{self._name}: the branch gives shape {shapes[0]}, which cannot be added to {shapes[1]}. "
                "A shortcut must change the shape as the branch does"
            )
        return self._result(self.manifold.mobius_add(kept, change), self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
