"""The loop that every method shares, and the reasons it stops."""

import enum
import math
from collections.abc import Callable
from typing import Any

from ._descent import Method
from ._line_search import is_negligible
from ._problem import Evaluation

# Step lengths, in roundings. With only a few, all may happen to leave a noisy loss unchanged.
_NOISE_PROBES = (3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23)


class Stop(enum.Enum):
    """A status, as in SciPy, and its message."""

    TOLERANCE = 0, "converged: the norm of the gradient is within gtol"
    PRECISION = 0, "converged: rounding leaves nothing to gain"
    ITERATIONS = 1, "stopped at max_iterations, before converging"
    STUCK = (
        2,
        "stopped: no step lowers the loss, which may be noisy, not smooth, or at odds with its gradient",
    )
    NOT_FINITE = 3, "stopped: the way downhill leads to a loss or gradient that is NaN or infinite"
    CALLBACK = 99, "stopped by the callback"


def _size(here: Evaluation) -> float:
    return max(at.abs().max().item() for at in here.x) or 1.0


class Run:
    """`best` is the lowest point so far; of points that rounding cannot tell apart, the flattest."""

    def __init__(self, start: Evaluation, method: Method) -> None:
        self.start = self.best = self.record = start
        self.method, self.iterations, self.recorded = method, 0, 0
        self.space = start.space

    def finish(self, gtol: float, max_iterations: int, observe: Callable[[Evaluation], Any] | None) -> Stop:
        here = self.start
        while here.gradient_norm > gtol:
            if self.iterations == max_iterations:
                return Stop.ITERATIONS
            there = self.method.advance(here)
            if there is not None:
                self.iterations += 1
                if self._improves(there):
                    self.best = there
                try:
                    if observe is not None:
                        observe(there)
                except StopIteration:
                    return Stop.CALLBACK
                if self._has_vanished(here, there):
                    return Stop.PRECISION
            if there is None or (there.gradient_norm > gtol and self._has_stalled(here, there)):
                if self._is_flat(self.best) or not self._found_more_noise():
                    return self._diagnose()
                self.method.forget()
                there = self.start.problem.evaluate(self.best.x)
            here = there
        self.best = here
        return Stop.TOLERANCE if gtol else Stop.PRECISION

    def _improves(self, there: Evaluation) -> bool:
        best, space = self.best, self.space
        if there.gradient_norm < best.gradient_norm:
            return True
        if not there.loss < best.loss - there.noise:
            return False
        # A far steeper point within half the digits of this one owes its lower loss to rounding.
        steeper = there.gradient_norm > 10 * best.gradient_norm
        return not (
            steeper and is_negligible(best, (space.pack(there.x) - space.pack(best.x)) * space.eps**0.5)
        )

    def _is_flat(self, here: Evaluation) -> bool:
        """Whether the gradient is only rounding, or too small to show in the loss over the point's size."""
        return here.gradient_norm <= max(64 * self.space.eps * here.euclidean_norm, here.noise / _size(here))

    def _has_vanished(self, here: Evaluation, there: Evaluation) -> bool:
        """Near a minimum at zero the digits never run out, so the start sets the scale."""
        space = self.space
        if there.gradient_norm > space.eps * self.start.gradient_norm:
            return False
        return is_negligible(self.start, (space.pack(there.x) - space.pack(here.x)) / space.eps**0.5)

    def _has_stalled(self, here: Evaluation, there: Evaluation) -> bool:
        space = self.space
        if there.loss < self.record.loss - there.noise:
            self.record, self.recorded = there, self.iterations
            return False
        if there.gradient_norm < 0.9 * self.record.gradient_norm:
            self.record, self.recorded = there, self.iterations
        waited = self.iterations - self.recorded >= self.method.patience + self.iterations // 5
        return waited or is_negligible(here, space.pack(there.x) - space.pack(here.x))

    def _probe(self, fraction: float) -> Evaluation:
        """The loss down the gradient from the best point, by this fraction of its largest coordinate."""
        here = self.best
        return here.problem.step(here, here.gradient / here.gradient.abs().max() * (-fraction * _size(here)))

    def _found_more_noise(self) -> bool:
        """Measure the loss's own rounding: cancellation inside it may be what hid the way down."""
        here, eps = self.best, self.space.eps
        changes = [abs(self._probe(roundings * eps).loss - here.loss) for roundings in _NOISE_PROBES]
        noise = 4 * max(changes) if math.isfinite(sum(changes)) else 0.0
        if not 2 * here.noise < noise <= eps**0.5 * max(abs(here.loss), abs(self.start.loss)):
            return False
        here.problem.noise, self.recorded = noise, self.iterations
        return True

    def _diagnose(self) -> Stop:
        """Why progress ended. A minimum is near if a tiny step makes the gradient many times longer."""
        if self._is_flat(self.best):
            return Stop.PRECISION
        there = self._probe(self.space.eps ** (1 / 3))
        if not (math.isfinite(there.loss) and math.isfinite(there.gradient_norm)):
            return Stop.NOT_FINITE
        if there.gradient_norm >= 10 * self.best.gradient_norm:
            return Stop.PRECISION
        return Stop.NOT_FINITE if self.method.blocked else Stop.STUCK
