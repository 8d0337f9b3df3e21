"""Methods that search along a line: limited-memory BFGS and conjugate gradients."""

import numpy as np
import torch

from ._block import Tensor
from ._line_search import Line, Trial
from ._problem import Evaluation

_SUFFICIENT_DECREASE = 1e-4


class Method:
    """One iteration at a time. `blocked` says whether the last met a loss that was not finite."""

    blocked = False
    # How many iterations may pass without a new low in the loss or the gradient.
    patience = 10

    def forget(self) -> None:
        """Drop whatever has been learned about the loss."""

    def advance(self, here: Evaluation) -> Evaluation | None:
        """The next iterate, or None if no better point was found."""
        raise NotImplementedError


class _Descent(Method):
    # Wolfe's c₂: how much of the slope may be left at the end of a step.
    slope_left: float
    # The direction and the first step size to try; None starts afresh along the gradient.
    proposal: tuple[Tensor, float] | None = None
    length = 1.0

    def advance(self, here: Evaluation) -> Evaluation | None:
        found = None if self.proposal is None else self._search(here, *self.proposal)
        if found is None:
            self.forget()
            found = self._search(here, -here.gradient / here.gradient_norm, self.length)
        if found is None:
            return None
        self.length = found.size * here.space.norm(found.there.x, found.carried)
        self.proposal = self.propose(here, found) if found.there.gradient_norm else None
        return found.there

    def _search(self, here: Evaluation, direction: Tensor, size: float) -> Trial | None:
        self.line = Line(here, direction)
        if not self.line.origin.slope < 0:
            return None
        found = self.line.search(size, _SUFFICIENT_DECREASE, self.slope_left)
        self.blocked = self.line.blocked
        return found

    def forget(self) -> None:
        self.proposal = None

    def propose(self, here: Evaluation, step: Trial) -> tuple[Tensor, float] | None:
        raise NotImplementedError


class LBFGS(_Descent):
    """Nocedal's two-loop recursion, on steps and changes of gradient that are transported along."""

    slope_left = 0.9

    def __init__(self, history_size: int) -> None:
        self.history_size = history_size
        self.forget()

    def forget(self) -> None:
        super().forget()
        # Rows alternate: a step s, then the change y of the gradient, each scaled to unit length.
        self.pairs: list[Tensor] = []
        # For each pair, ⟨s, y⟩ when it was made, and the ratio |s| / |y| that the scaling took out.
        self.cosines: list[float] = []
        self.ratios: list[float] = []

    def propose(self, here: Evaluation, step: Trial) -> tuple[Tensor, float] | None:
        space, there = here.space, step.there
        carried = there.carry(torch.cat([*self.pairs, here.gradient[None]]))
        change = there.gradient - carried[-1]
        size, self.pairs = space.norm(there.x, change), [carried[:-1]]
        if size and self.length:
            pair = torch.stack([step.carried * (step.size / self.length), change / size])
            cosine = space.inner(there.x, pair[0], pair[1])
            if cosine > space.eps:
                self.cosines = [*self.cosines, cosine][-self.history_size :]
                self.ratios = [*self.ratios, self.length / size][-self.history_size :]
                self.pairs = [carried[len(carried) + 1 - 2 * len(self.cosines) : -1], pair]
        if not self.cosines:
            return None
        basis = torch.cat([*self.pairs, there.gradient[None] / there.gradient_norm])
        gram = space.gram(there.x, basis, torch.cat([basis[1::2], basis[-1:]]))
        weights = self._weights(gram.cpu().double().numpy()) * there.gradient_norm
        return torch.from_numpy(weights).to(basis) @ basis, 1.0

    def _weights(self, gram: np.ndarray) -> np.ndarray:
        """The direction in terms of the basis, from its inner products with each y and the gradient."""
        count = len(self.cosines)
        by_steps, by_changes = gram[0:-1:2], gram[1::2]
        of_changes, of_steps = np.append(np.zeros(count), -1.0), np.zeros(count)
        for i in reversed(range(count)):
            of_changes[i] = -(by_steps[i] @ of_changes) / self.cosines[i]
        scale = self.cosines[-1] * self.ratios[-1]
        start = scale * (by_changes @ of_changes)
        for i in range(count):
            seen = start[i] + by_steps[:, i] @ of_steps
            of_steps[i] = -of_changes[i] * self.ratios[i] - seen / self.cosines[i]
        weights = np.empty(2 * count + 1)
        weights[0:-1:2], weights[1::2], weights[-1] = of_steps, scale * of_changes[:-1], -scale
        return weights


class ConjugateGradient(_Descent):
    """With the hybrid of Hestenes-Stiefel and Dai-Yuan, which restarts by itself."""

    slope_left = 0.1

    def propose(self, here: Evaluation, step: Trial) -> tuple[Tensor, float] | None:
        space, there, before = here.space, step.there, self.line.origin.slope
        if not step.slope > before:
            return None
        unit, norm = there.gradient / there.gradient_norm, there.gradient_norm
        overlap = space.inner(there.x, unit, there.carry(here.gradient))
        # The direction is divided by the gradient's norm, which keeps every product in range.
        beta = max(0.0, min(norm - overlap, norm)) / (step.slope - before)
        slope = beta * step.slope - norm
        return (beta * step.carried - unit, step.size * min(before / slope, 10.0)) if slope < 0 else None
