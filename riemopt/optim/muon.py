"""Muon: steepest descent under the spectral norm, for flat matrices and for orthonormal ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from riemopt._params.groups import Group
from riemopt._support.checks import check_count, check_number, check_positive
from riemopt.manifolds._formulas.geometry import Geometry

from ._base import RiemannianOptimizer, check_non_negative, check_pair, shared_settings
from ._rule import Move, Rule, Slot, State
from ._spectral_step import flat_direction, matrix_geometry
from .adam import adam_rule

__all__ = ["RiemannianMuon"]

# The factor on the rate of a flat matrix, from its numbers of rows and columns.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@dataclass(frozen=True)
class _MuonRule(Rule):
    """Its arithmetic is in the order of `torch.optim.Muon`'s, so that flat matrices get the same bits."""

    momentum: float
    nesterov: bool
    coefficients: tuple[float, float, float]
    steps: int
    eps: float
    adjustment: str | None

    counts = False

    def geometry(self, manifold: Any, x: Tensor) -> Geometry | None:
        return matrix_geometry(manifold, x)

    def slots(self, flat: bool) -> dict[str, Slot]:
        return {"momentum_buffer": Slot.TANGENT}

    def move(self, geometry: Any, x: Tensor, gradient: Tensor, state: State, outward: Any) -> Move:
        momentum = state["momentum_buffer"] = state["momentum_buffer"].lerp(gradient, 1 - self.momentum)
        update = gradient.lerp(momentum, self.momentum) if self.nesterov else momentum
        if hasattr(geometry, "descend"):
            y = geometry.descend(x, update, self.lr)
            state["momentum_buffer"] = geometry.proju(y, momentum)
            return Move(y)
        matrix = update.flatten(1)
        direction = flat_direction(matrix, self.coefficients, self.steps, self.eps).reshape(x.shape)
        rate = self.lr * _ADJUSTMENTS[self.adjustment](*matrix.shape)
        if not geometry.flat:
            y, (state["momentum_buffer"],) = geometry.move(
                x, geometry.proju(x, -rate * direction.to(x)), [momentum]
            )
            return Move(y)
        return Move((x * (1 - self.lr * (self.weight_decay or 0))).add(direction, alpha=-rate))


class RiemannianMuon(RiemannianOptimizer):
    """`torch.optim.Muon`, extended to orthonormal weights and to whole models.

    A flat matrix takes PyTorch's step, and a flat weight with more axes takes that of `weight.flatten(1)`.
    On `Stiefel`, `SemiOrthogonal`, `Grassmann` and `SpecialOrthogonal`, the step is the tangent vector of
    spectral norm `lr` that descends fastest along the momentum (Bernstein, 2025). `weight_decay`, `eps`,
    `adjust_lr_fn` and the `ns_` options play no part there. On `FixedNorm` it is the flat step for the
    tangent momentum, after which the weight is scaled back to its norm.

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

    _kind = "Muon"
    _hallmarks: ClassVar[set[str]] = {"ns_steps"}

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
        super().__init__(params, self._options(locals()))

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_non_negative(group, "weight_decay", "adam_lr_ratio", "adam_eps")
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

    def _rules(self, group: Group) -> list[Rule]:
        group = {**group, "decoupled_weight_decay": True}
        rate = group["lr"] * group["adam_lr_ratio"]
        adam = adam_rule({**group, "lr": rate, "betas": group["adam_betas"], "eps": group["adam_eps"]})
        muon = _MuonRule(
            **shared_settings(
                {**group, "lr": float(group["lr"]), "weight_decay": float(group["weight_decay"])}
            ),
            momentum=float(group["momentum"]),
            nesterov=bool(group["nesterov"]),
            coefficients=tuple(group["ns_coefficients"]),
            steps=group["ns_steps"],
            eps=float(group["eps"]),
            adjustment=group["adjust_lr_fn"],
        )
        return [muon, adam] if group["use_muon"] else [adam]

    def _init_group(self, group: Group) -> None:
        super()._init_group(group)
        for p in group["params"]:
            if p.grad is not None and p.grad.is_sparse and isinstance(self._steppers[p].rule, _MuonRule):
                name = self._name(group, p)
                raise ValueError(f"{name} has a sparse gradient; put it in a group with use_muon=False")
