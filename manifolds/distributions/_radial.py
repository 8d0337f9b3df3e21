"""Laws of the distance from the centre of an isotropic distribution.

Their normalisers are Bessel functions and alternating sums that overflow or cancel at large dimension
or concentration. In a well-chosen variable u, though, each is a smooth bump on the real line whose place
and width are known, and the trapezoid rule integrates such a bump to rounding error. A fixed rule is a
few tensor operations with no branches, so it batches, traces and differentiates to any order.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from riemopt._support import devices

from ._base import draw_by_rejection
from ._supports import widened

# Nodes in widths from the peak, spreading out to reach the exponential tails of low dimensions.
_STEP = 0.05
_t = np.arange(-68, 69) * _STEP
_LINE = torch.from_numpy(np.stack([3 * np.sinh(_t), np.log(3 * _STEP * np.cosh(_t))]))
# The double-exponential rule for a half-line.
_t = np.arange(-32, 43) / 10
_HALF_LINE = torch.from_numpy(np.exp(_t - np.exp(-_t)) * np.stack([np.ones_like(_t), (1 + np.exp(-_t)) / 10]))


def _theta_rule() -> Tensor:
    """Times t, evenly spaced in their logarithm but for the least, and weights that include θ(t)/t."""
    place, k = np.arange(-70, 7) * 0.3, np.arange(1, 8)[:, None]
    t = np.exp(place - np.exp(-place - 17))
    # Jacobi's transformation makes the sum short for small t too.
    dual = ((1 + 2 * np.exp(-(k**2) / t).sum(0)) / np.sqrt(np.pi * t) - 1) / 2
    theta = np.where(t < 0.3, dual, np.exp(-((k * np.pi) ** 2) * t).sum(0))
    return torch.from_numpy(np.stack([t, 0.3 * (1 + np.exp(-place - 17)) * theta]))


_THETA_RULE = _theta_rule()


def log_sphere_area(n: int) -> float:
    """The log-volume of the unit vectors in n dimensions."""
    return math.log(2) + n / 2 * math.log(math.pi) - math.lgamma(n / 2)


def log_sinh(x: Tensor) -> Tensor:
    """log sinh x for positive x, with no overflow."""
    return x + torch.log(-0.5 * torch.expm1(-2 * x))


def log_sinh_ratio(squared: Tensor) -> Tensor:
    """log(sinh r / r) from r², smooth at zero."""
    small = squared < 1e-3
    r = torch.where(small, 1.0, squared).sqrt()
    return torch.where(small, squared * (1 / 6 - squared * (1 / 180 - squared / 2835)), log_sinh(r) - r.log())


def mean_log_sinh_ratio(variances: Tensor) -> Tensor:
    """The mean of log(sinh r / r), for r the length of a centred Gaussian with these variances.

    By the product formula for sinh, the function is the integral of (1 − exp(−t·r²))·θ(t)/t over t, where
    θ(t) = Σ exp(−k²π²t). The mean of that exponential has a closed form.
    """
    times, weights = _THETA_RULE.to(variances)
    log_mean = -0.5 * (2 * times.unsqueeze(-1) * variances.unsqueeze(-2)).log1p().sum(-1)
    return -(weights * log_mean.expm1()).sum(-1)


class RadialLaw(ABC):
    """A batch of laws on the line, `widened`. Their tensors have a last axis for quadrature nodes."""

    parameter: Tensor
    peak: Tensor
    width: Tensor | float

    @abstractmethod
    def log_density(self, u: Tensor) -> Tensor:
        """The log-density up to the normaliser."""

    def propose(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Candidates for rejection sampling, and the log of each one's chance of acceptance."""
        raise NotImplementedError

    def _quadrature(self) -> tuple[Tensor, Tensor]:
        offsets, log_weights = _LINE.to(self.peak)
        nodes = self.peak + self.width * offsets
        return nodes, self.log_density(nodes) + log_weights

    def log_normaliser(self) -> Tensor:
        """The log of the integral of the density."""
        log_width = self.width.log() if isinstance(self.width, Tensor) else math.log(self.width)
        return (self._quadrature()[1].logsumexp(-1, keepdim=True) + log_width).squeeze(-1)

    def nodes_and_probabilities(self) -> tuple[Tensor, Tensor]:
        """A discrete law with the same expectations of smooth functions."""
        nodes, log_masses = self._quadrature()
        return nodes, log_masses.softmax(-1)

    def rsample(self, shape: torch.Size) -> Tensor:
        """Exact draws of shape `(*shape, 1)`, with first derivatives in the parameter."""
        shape = torch.Size((*shape, 1))
        u = draw_by_rejection(lambda: self.propose(shape), self.peak.isfinite().expand(shape))
        return u + self._implicit_shift(u) if self.parameter.requires_grad else u

    def _implicit_shift(self, u: Tensor) -> Tensor:
        """Zero, with the derivative that holds the mass of the tail beyond u fixed.

        That is implicit reparameterisation: it needs no inverse of the distribution function.
        """
        offsets, weights = _HALF_LINE.to(u)
        outward = torch.where(u < self.peak, -1.0, 1.0).to(u) * self.width
        log_normaliser = self.log_normaliser().unsqueeze(-1)
        log_height = (self.log_density(u) - log_normaliser).detach()
        heights = (self.log_density(u + outward * offsets) - log_normaliser - log_height).exp()
        tail = outward * (heights * weights).sum(-1, keepdim=True)
        return tail - tail.detach()


class PolarAngle(RadialLaw):
    """The angle θ of a von Mises-Fisher draw from its mode, as u = log tan(θ/2).

    Then cos θ = −tanh u, sin θ = sech u, and the density is exp(κ(cos θ − 1)) sech(u)^(n−1).
    """

    def __init__(self, concentration: Tensor, n: int) -> None:
        self.parameter = widened(concentration).unsqueeze(-1)
        self.power = n - 1
        self.peak = -0.5 * torch.asinh(self.parameter.detach() * (2 / self.power))
        self.width = self.power**-0.5

    def _log_sine(self, u: Tensor) -> Tensor:
        return (math.log(2) - torch.logaddexp(u, -u)) * self.power

    def log_density(self, u: Tensor) -> Tensor:
        return self._log_sine(u) - 2 * self.parameter * torch.sigmoid(2 * u)

    def propose(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        # Wood's (1994) envelope, which in u is the uniform law moved to the peak.
        halves = self.peak.new_tensor(self.power / 2).expand(shape)
        shift = 0.5 * (devices.gamma_draws(halves) / devices.gamma_draws(halves)).log()
        u = self.peak + shift
        return u, self.log_density(u) - self.log_density(self.peak) - self._log_sine(shift)


class FlatRadius(RadialLaw):
    """The length r of an isotropic Gaussian in n dimensions, as u = log r."""

    def __init__(self, scale: Tensor, n: int) -> None:
        self.parameter, self.power = widened(scale).unsqueeze(-1), n
        self.peak, self.width = (self.parameter.detach() * n**0.5).log(), (2 * n) ** -0.5

    def log_density(self, u: Tensor) -> Tensor:
        return self.power * u - 0.5 * (u.exp() / self.parameter).square()


class HyperbolicRadius(RadialLaw):
    """The distance r of a Riemannian normal draw from its mode at curvature −1, as u = log r.

    The density of r is exp(−r²/2σ²) sinh(r)^(n−1).
    """

    def __init__(self, scale: Tensor, n: int) -> None:
        self.parameter = widened(scale).unsqueeze(-1)
        self.power = n - 1
        # The peak solves r² = σ²((n−1) r coth r + 1). Newton's method in r² descends to it from the root
        # with r coth r replaced by its bound 1 + r.
        variance = self.parameter.detach().square()
        pull = self.power * variance
        r = (pull + (pull.square() + 4 * n * variance).sqrt()) / 2
        for _ in range(3):
            safe = r.clamp_min(1e-3)  # the slope's two terms cancel below this, where it is constant
            slope = 1 - pull * (1 / (safe * safe.tanh()) - safe.sinh() ** -2) / 2
            r = (r.square() - (r.square() - pull * r / r.tanh() - variance) / slope).sqrt()
        self.peak = r.log()
        self.width = self.parameter.detach() / (r * (2 * slope).sqrt())

    def log_density(self, u: Tensor) -> Tensor:
        r = u.exp()
        return u + self.power * log_sinh(r) - 0.5 * (r / self.parameter).square()

    def propose(self, shape: torch.Size) -> tuple[Tensor, Tensor]:
        # log sinh lies under its tangent at the peak, which makes the envelope a Gaussian.
        touch = self.peak.exp()
        slope = 1 / touch.tanh()
        noise = torch.randn(shape, dtype=touch.dtype, device=touch.device)
        r = self.parameter * (self.power * slope * self.parameter + noise)
        gap = log_sinh(r) - log_sinh(touch) - slope * (r - touch)
        return r.log(), torch.where(r > 0, self.power * gap, -math.inf)
