"""The Riemannian trust-region method (Absil, Baker and Gallivan 2007)."""

import math
from typing import NamedTuple

import torch

from ._block import Tensor
from ._descent import Method
from ._line_search import is_negligible
from ._problem import Evaluation

_MOST_TRIALS = 60
# A leg is kept only if it starts this much further out, squared, than the last one that was.
_GROWTH = 2.0


class _Leg(NamedTuple):
    """A straight piece of the path of conjugate gradients. Squares and products are under the metric."""

    start: Tensor
    direction: Tensor
    # How far along the direction the model is lowest; infinite where it curves downwards.
    size: float
    start2: float
    overlap: float
    direction2: float
    # The model at the start, and its first two derivatives along the direction.
    value: float
    slope: float
    curvature: float

    def cut(self, radius: float) -> float:
        """The size of the step that ends the leg, or that meets the edge of the region first."""
        room = max(radius * radius - self.start2, 0.0)
        edge = (math.sqrt(self.overlap**2 + self.direction2 * room) - self.overlap) / self.direction2
        return min(self.size, edge)


class TrustRegion(Method):
    """Each step minimises a quadratic model within a radius, by Steihaug's truncated conjugate gradients."""

    patience = 3
    radius, first_norm = 1.0, 0.0

    def forget(self) -> None:
        self.radius = 1.0

    def advance(self, here: Evaluation) -> Evaluation | None:
        self.first_norm = self.first_norm or here.gradient_norm
        # Trying a point overwrites the parameters, and with them the graph behind the Hessian.
        noise, legs = here.noise, self._path(here)
        for _ in range(_MOST_TRIALS):
            # A smaller region cuts the same path sooner.
            leg = next(leg for leg in reversed(legs) if leg.start2 <= self.radius * self.radius)
            size = leg.cut(self.radius)
            step = leg.start + size * leg.direction
            predicted = -here.gradient_norm * (leg.value + size * (leg.slope + 0.5 * size * leg.curvature))
            there = here.problem.step(here, step)
            gain = here.loss - there.loss
            # With the noise on both sides, a step too small for the loss to judge is trusted.
            agreement = (gain + noise) / (predicted + noise) if predicted + noise > 0 else 0.0
            accepted = 0.1 < agreement < math.inf and math.isfinite(there.gradient_norm)
            self.blocked = not math.isfinite(gain) or (agreement > 0.1 and not accepted)
            if not accepted or agreement < 0.25:
                self.radius = 0.25 * here.space.norm(here.x, step)
            elif agreement > 0.75 and size < leg.size:
                self.radius *= 3
            if accepted:
                return there
            if is_negligible(here, step):
                break
        return None

    def _path(self, here: Evaluation) -> list[_Leg]:
        """The model is divided by the gradient's norm, which keeps every product in range."""
        space, x, norm, hessian = here.space, here.x, here.gradient_norm, here.hessian()
        residual = here.gradient / norm
        step, direction = torch.zeros_like(residual), -residual
        residual2, step2, overlap, direction2, value = 1.0, 0.0, 0.0, 1.0, 0.0
        # Quadratic convergence, as far as the gradient's own rounding.
        enough = min(0.1, max(norm / self.first_norm, space.eps * here.euclidean_norm / norm, space.eps**0.5))
        legs: list[_Leg] = []
        for _ in range(max(len(residual), 10)):
            image = hessian(direction) / norm
            curvature = space.inner(x, direction, image)
            # Where autograd has no second derivative, the model is linear.
            curvature = curvature if math.isfinite(curvature) else 0.0
            size = residual2 / curvature if curvature > 0 else math.inf
            if len(legs) > 1 and legs[-1].start2 < _GROWTH * legs[-2].start2:
                # Keeping every leg would take memory in proportion to their number.
                del legs[-1]
            legs.append(_Leg(step, direction, size, step2, overlap, direction2, value, -residual2, curvature))
            if legs[-1].cut(self.radius) < size:
                break
            step, residual = step + size * direction, residual + size * image
            step2 += size * (2 * overlap + size * direction2)
            value -= 0.5 * size * residual2
            before, residual2 = residual2, space.inner(x, residual, residual)
            if not residual2 > enough * enough:
                break
            beta = residual2 / before
            direction = beta * direction - residual
            overlap, direction2 = beta * (overlap + size * direction2), residual2 + beta * beta * direction2
        return legs
