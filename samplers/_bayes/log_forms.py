"""The Gamma family of priors, drawn and evaluated in the sampler's own free coordinates.

At a small concentration most of their mass lies nearer to a bound than any float, so PyTorch's draws pile up
there and its density is that of the bound. Logarithms lose nothing. PyTorch's `LKJCholesky` draws are wrong
at any concentration, from three dimensions up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import biject_to, constraints
from torch.nn.functional import logsigmoid

from riemopt._support import devices
from riemopt.manifolds._formulas.geometry import wide_dtype

from .._model.constraints import (
    exact_bijection,
    log_correlation_diagonal,
    log_simplex_parts,
    simplex_offsets,
    smallest,
)
from .pyro_laws import is_pyros_lkj


class LogForm(NamedTuple):
    """`draw(law, shape)` gives free coordinates of `space`; `log_prob(law, free)` is `law.log_prob`."""

    space: constraints.Constraint
    draw: Callable[[Any, tuple[int, ...]], Tensor]
    log_prob: Callable[[Any, Tensor], Tensor]


def log_form(law: Any) -> LogForm | None:
    """That of a law with one of these densities, whatever a subclass has done to its draws."""
    for kind, form in _FORMS.items():
        if isinstance(law, kind) and type(law).log_prob is kind.log_prob and law.support is kind.support:
            return form
    return _WHOLE_LKJ if is_pyros_lkj(law) else None


class _NeverZero(constraints.greater_than):  # type: ignore[misc, valid-type]
    """Positive numbers, which stop short of zero and of infinity."""


class _BoundedExp(td.ExpTransform):
    def _call(self, x: Tensor) -> Tensor:
        limit = -math.log(smallest(x))
        return x.clamp(-limit, limit).exp()


class _Correlations(type(constraints.positive_definite)):  # type: ignore[misc]
    """Whole correlation matrices, with the free coordinates of their Cholesky factors."""


class _SquaredFactor(td.CorrCholeskyTransform):
    factor = exact_bijection(constraints.corr_cholesky, 0)

    def _call(self, x: Tensor) -> Tensor:
        return (factor := self.factor(x)) @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return self.factor.inv(torch.linalg.cholesky_ex(y).L)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor, intermediates: None = None) -> Tensor:
        powers = torch.arange(y.shape[-1] - 1, -1, -1, device=x.device)
        return self.factor.log_abs_det_jacobian(x, y) + (powers * log_correlation_diagonal(x)).sum(-1)


# Checkpoints name a map by its class, which for both of these sets is a composition.
biject_to.register(_NeverZero, lambda _: td.ComposeTransform([_BoundedExp()]))
biject_to.register(_Correlations, lambda _: td.ComposeTransform([_SquaredFactor()]))


def _log_gammas(concentration: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A Gamma(α) variable is a Gamma(α + 1) one times a uniform one to the power 1/α."""
    wide = concentration.to(wide_dtype(concentration))
    larger = devices.gamma_draws((wide.detach() + 1).expand(*shape, *wide.shape))
    return (larger.log() + (-torch.rand_like(larger)).log1p() / wide).to(concentration.dtype)


def _draw_gamma(law: Any, shape: tuple[int, ...]) -> Tensor:
    return _log_gammas(law.concentration, shape) - law.rate.log()


def _gamma(law: Any, log_value: Tensor) -> Tensor:
    constant = law.concentration * law.rate.log() - law.concentration.lgamma()
    return constant + law.concentration * log_value - law.rate * log_value.exp() - log_value


def _draw_beta(law: Any, shape: tuple[int, ...]) -> Tensor:
    return _log_gammas(law.concentration1, shape) - _log_gammas(law.concentration0, shape)


def _beta(law: Any, logit: Tensor) -> Tensor:
    parts = torch.stack([logsigmoid(logit), logsigmoid(-logit)], -1)
    return _of_log_parts(torch.stack([law.concentration1, law.concentration0], -1), parts)


def _draw_dirichlet(law: Any, shape: tuple[int, ...]) -> Tensor:
    parts = _log_gammas(law.concentration, shape)
    rests = parts[..., 1:].flip(-1).logcumsumexp(-1).flip(-1)
    return parts[..., :-1] - rests + simplex_offsets(rests)


def _of_log_parts(concentration: Tensor, parts: Tensor) -> Tensor:
    constant = concentration.sum(-1).lgamma() - concentration.lgamma().sum(-1)
    return constant + (concentration * parts).sum(-1) - parts.sum(-1)


def _draw_lkj(law: Any, shape: tuple[int, ...]) -> Tensor:
    """The partial correlations are independent symmetric Beta variables (Lewandowski and others 2009)."""
    columns = torch.tril_indices(law.dim, law.dim, -1, device=law.concentration.device)[1]
    concentration = law.concentration.unsqueeze(-1) + (law.dim - 2 - columns).to(law.concentration) / 2
    return (_log_gammas(concentration, shape) - _log_gammas(concentration, shape)) / 2


def _lkj(law: Any, free: Tensor) -> Tensor:
    identity = torch.eye(law.dim, dtype=free.dtype, device=free.device)
    powers = 2 * law.concentration.unsqueeze(-1) + (law.dim - 3 - torch.arange(law.dim, device=free.device))
    return law.log_prob(identity) + (powers * log_correlation_diagonal(free)).sum(-1)


def _whole_lkj(law: Any, free: Tensor) -> Tensor:
    identity = torch.eye(law.dim, dtype=free.dtype, device=free.device)
    return law.log_prob(identity) + 2 * (law.concentration - 1) * log_correlation_diagonal(free).sum(-1)


_WHOLE_LKJ = LogForm(
    _Correlations(),
    lambda law, shape: _draw_lkj(law.base_dist, shape),
    lambda law, z: _whole_lkj(law.base_dist, z),
)
_FORMS: dict[Any, LogForm] = {
    td.Gamma: LogForm(_NeverZero(0.0), _draw_gamma, _gamma),
    td.InverseGamma: LogForm(
        _NeverZero(0.0), lambda law, shape: -_draw_gamma(law, shape), lambda law, z: _gamma(law, -z) - 2 * z
    ),
    td.Beta: LogForm(constraints.unit_interval, _draw_beta, _beta),
    td.Dirichlet: LogForm(
        constraints.simplex,
        _draw_dirichlet,
        lambda law, z: _of_log_parts(law.concentration, log_simplex_parts(z)),
    ),
    td.LKJCholesky: LogForm(constraints.corr_cholesky, _draw_lkj, _lkj),
}
