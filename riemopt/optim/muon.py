"""Muon: steepest descent under the spectral norm, for flat matrices and for orthonormal ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from riemopt._params.groups import Group, ManifoldOptimizer
from riemopt._support.checks import check_count, check_number, check_positive
from riemopt._support.modes import is_eager_cpu, without_autocast
from riemopt.manifolds import Euclidean, SemiOrthogonal
from riemopt.manifolds._methods.frames import FrameManifold
from riemopt.manifolds.semi_orthogonal import as_frame, from_frame

from ._base import NonFiniteGradientError, check_non_negative, check_pair
from ._shards import is_sharded, spread_like
from ._spectral_step import flat_direction, retract, steepest_direction
from .adam import RiemannianAdam

__all__ = ["RiemannianMuon"]

# The factor on the rate of a flat matrix, from its numbers of rows and columns.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class RiemannianMuon(ManifoldOptimizer):
    """`torch.optim.Muon`, extended to orthonormal weights and to whole models.

    A flat matrix takes PyTorch's step, and a flat weight with more axes takes that of `weight.flatten(1)`.
    On `Stiefel`, `SemiOrthogonal`, `Grassmann` and `SpecialOrthogonal`, the step is the tangent vector of
    spectral norm `lr` that descends fastest along the momentum (Bernstein, 2025). `weight_decay`, `eps`,
    `adjust_lr_fn` and the `ns_` options concern flat parameters only.

    Every other parameter, such as a bias or a table of points, is stepped by `RiemannianAdam` with decoupled
    weight decay. It takes the arguments of its namesake, and these, each of which a group may set:

    Args:
        use_muon: False sends matrices to Adam too, which suits embeddings and the output layer.
        adam_lr_ratio: Adam's rate is `lr` times this, so that one scheduler serves both.
        adam_betas: Adam's `betas`.
        adam_eps: Adam's `eps`.

    Examples:
        >>> layer = torch.nn.Linear(8, 4)
        >>> groups = riemopt.constrain(layer, {"weight": riemopt.SemiOrthogonal()})
        >>> optimizer = RiemannianMuon(groups, lr=0.02)
        >>> layer(torch.randn(16, 8)).square().sum().backward()
        >>> optimizer.step()
        >>> torch.allclose(layer.weight @ layer.weight.T, torch.eye(4), atol=1e-6)
        True
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool = True,
        adam_lr_ratio: float = 0.1,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        adam_eps: float = 1e-8,
    ) -> None:
        defaults = RiemannianAdam._options(locals())
        self._adam: RiemannianAdam | None = None
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_adam": None}

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_non_negative(group, "lr", "weight_decay", "adam_lr_ratio", "adam_eps")
        check_number("momentum", group["momentum"], lambda value: 0 <= value < 1, "at least 0 and below 1")
        for i, beta in enumerate(check_pair(group, "adam_betas")):
            check_number(f"adam_betas[{i}]", beta, lambda value: 0 <= value < 1, "at least 0 and below 1")
        check_positive("eps", group["eps"])
        check_number(
            "ns_steps", check_count("ns_steps", group["ns_steps"], 0), lambda n: n < 100, "below 100"
        )
        if not isinstance(group["ns_coefficients"], tuple | list) or len(group["ns_coefficients"]) != 3:
            raise TypeError(f"ns_coefficients must be three numbers, got {group['ns_coefficients']!r}")
        for coefficient in group["ns_coefficients"]:
            check_number("each of ns_coefficients", coefficient, math.isfinite, "finite")
        if group["adjust_lr_fn"] not in _ADJUSTMENTS:
            raise ValueError(
                f"adjust_lr_fn must be one of {list(_ADJUSTMENTS)}, got {group['adjust_lr_fn']!r}"
            )
        for name in ("nesterov", "use_muon"):
            if group[name] not in (True, False):
                raise TypeError(f"{name} must be True or False, got {group[name]!r}")

    def _takes_muon(self, group: Group, p: Tensor) -> bool:
        manifold = self._manifold(group, p)
        is_flat_matrix = isinstance(manifold, Euclidean) and p.dim() >= 2 and p.is_floating_point()
        is_matrix = is_flat_matrix or isinstance(manifold, FrameManifold | SemiOrthogonal)
        return bool(group["use_muon"]) and is_matrix and p.numel() > 0

    def _adam_group(self, group: Group, params: list[Tensor]) -> Group:
        options = {
            "betas": group["adam_betas"],
            "eps": group["adam_eps"],
            "weight_decay": group["weight_decay"],
        }
        options |= {"lr": group["lr"] * group["adam_lr_ratio"], "manifold": group.get("manifold")}
        if "param_names" in group:
            names = dict(zip(group["params"], group["param_names"], strict=True))
            options["param_names"] = [names[p] for p in params]
        return {"params": params, **options}

    def _current_adam(self) -> RiemannianAdam:
        """The optimiser of the other parameters. It has a group for each of ours, and shares our state."""
        groups = [
            self._adam_group(group, [p for p in group["params"] if not self._takes_muon(group, p)])
            for group in self.param_groups
        ]
        if self._adam is None or _identities(self._adam.param_groups) != _identities(groups):
            self._adam = RiemannianAdam(groups, decoupled_weight_decay=True)
        for own, current in zip(self._adam.param_groups, groups, strict=True):
            own.update(current)
        self._adam.state = self.state
        return self._adam

    def _check_parameter(self, group: Group, p: Tensor, gradient: Tensor) -> None:
        if gradient.layout != torch.strided:
            raise ValueError(
                f"{self._name(group, p)} has a sparse gradient; put it in a group with use_muon=False"
            )
        if is_sharded(p) and not isinstance(self._manifold(group, p), Euclidean):
            raise ValueError(f"{self._name(group, p)} is sharded, but Muon needs an orthonormal weight whole")
        if self.state.get(p, {}).get("momentum_buffer", p).shape != p.shape:
            raise ValueError(
                f"{self._name(group, p)} has changed its shape; delete its entry in optimizer.state"
            )
        if p not in self._started:
            self._check_start(group, p)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move every parameter that has a gradient, and return what `closure` returned.

        Raises:
            NonFiniteGradientError: On the CPU, once everything with a finite gradient has been stepped.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = []
        for group in self.param_groups:
            self._check_group(group)
            for p in group["params"]:
                if p.grad is not None and self._takes_muon(group, p):
                    self._check_parameter(group, p, p.grad)
                    work.append((group, p, p.grad))
        faults = []
        try:
            self._current_adam().step()
        except NonFiniteGradientError as error:
            faults.append(str(error))
        for group, p, gradient in work:
            with torch.no_grad(), without_autocast(p):
                finite = self._step_matrix(group, p, gradient)
            if not finite:
                faults.append(
                    f"the gradient of {self._name(group, p)} is NaN or infinite, and it was not stepped"
                )
        if faults:
            raise NonFiniteGradientError("; ".join(faults))
        return loss

    def _step_matrix(self, group: Group, p: Tensor, gradient: Tensor) -> bool:
        """Returns False if the gradient is known not to be finite, in which case nothing was written."""
        manifold, finite = self._manifold(group, p), gradient.abs().amax() < math.inf
        visible = is_eager_cpu(finite)
        if visible and not finite:
            return False
        state, is_flat = self.state[p], isinstance(manifold, Euclidean)
        before = state["momentum_buffer"].to(p) if "momentum_buffer" in state else torch.zeros_like(p)
        gradient = gradient if is_flat else manifold.proju(p, gradient)
        momentum = before.lerp(gradient, 1 - group["momentum"])
        update = gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        if is_flat:
            moved = _flat_step(group, p, update)
        else:
            x = as_frame(p, manifold.ndim)
            direction = steepest_direction(x, as_frame(update, manifold.ndim))
            moved = from_frame(retract(x, direction, -float(group["lr"])), p, manifold.ndim)
            momentum = manifold.proju(moved, momentum)
        p.copy_(moved if visible else torch.where(finite, moved, p))
        state["momentum_buffer"] = before.copy_(
            momentum if visible else torch.where(finite, momentum, before)
        )
        return True

    @torch.no_grad()
    def stabilize_group(self, group: Group) -> None:
        """Put a group's points back on their manifolds, and their state back in the tangent spaces."""
        adam = self._current_adam()
        adam.stabilize_group(adam.param_groups[[id(own) for own in self.param_groups].index(id(group))])
        for p in group["params"]:
            manifold = self._manifold(group, p)
            if self._takes_muon(group, p) and not isinstance(manifold, Euclidean):
                p.copy_(manifold.projx(p))
                if (momentum := self.state.get(p, {}).get("momentum_buffer")) is not None:
                    momentum.copy_(manifold.proju(p, momentum))

    @property
    def _rule_name(self) -> str:
        return "Muon"

    def _read_options(self, stored: Group, group: Group) -> Group:
        options = super()._read_options(stored, group)
        if "ns_steps" not in stored:
            raise ValueError("this state was not saved by Muon: its groups lack ns_steps")
        return options

    def _read_state(self, saved: dict[str, Any], stored: Group, group: Group, p: Tensor) -> dict[str, Any]:
        options = self._read_options(stored, group)
        if not self._takes_muon(options, p):
            reader = RiemannianAdam([self._adam_group(options, [p])])
            reader.load_state_dict({**reader.state_dict(), "state": {0: saved}})
            return reader.state[p]
        momentum = saved.get("momentum_buffer")
        if not isinstance(momentum, Tensor) or momentum.shape != p.shape:
            raise ValueError(
                f"the saved state of {self._name(group, p)} has no 'momentum_buffer' of its shape"
            )
        return {"momentum_buffer": spread_like(p, momentum.detach().to(p.device, p.dtype, copy=True))}


def _identities(groups: list[Group]) -> list[list[int]]:
    return [[id(p) for p in group["params"]] for group in groups]


def _flat_step(group: Group, p: Tensor, update: Tensor) -> Tensor:
    matrix = update.flatten(1)
    direction = flat_direction(matrix, group["ns_coefficients"], group["ns_steps"], group["eps"])
    lr = float(group["lr"])
    rate = lr * _ADJUSTMENTS[group["adjust_lr_fn"]](*matrix.shape)
    return (p * (1 - lr * group["weight_decay"])).add_(direction.reshape(p.shape), alpha=-rate)
