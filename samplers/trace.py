"""The draws of a run of MCMC, with what is needed to judge them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from manifolds._geoopt import geoopt

__all__ = ["SamplingWarning", "Trace"]


class SamplingWarning(UserWarning):
    """The draws may not represent the posterior; the message says why and what to try."""


class Trace:
    """Draws from several chains, aligned with their log-probabilities and statistics."""

    def __init__(
        self,
        draws: Mapping[str, torch.Tensor],
        log_probs: torch.Tensor,
        *,
        stats: Mapping[str, torch.Tensor] | None = None,
        manifolds: Mapping[str, geoopt.Manifold] | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        self.draws = dict(draws)
        self.log_probs = log_probs
        self.stats = dict(stats or {})
        self.manifolds = dict(manifolds or {})
        self.info = dict(info or {})

    def warn(self, *, stacklevel: int = 2) -> None:
        """Issue a `SamplingWarning` for each problem."""
