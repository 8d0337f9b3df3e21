"""One iteration of each method of `sample`, given its tuning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._dynamics import Dynamics
from ._nuts import nuts_transition
from ._settings import Settings
from ._trajectory import trial_length
from ._transitions import (
    DIVERGENCE,
    Density,
    State,
    acceptance,
    finite_chains,
    hamiltonian_transition,
    select,
    thermostat_spread,
    total,
    where_chains,
)

# Steps vary by this fraction from one iteration to the next, so that no trajectory stays in resonance.
_STEP_JITTER = 0.15


class Iteration(NamedTuple):
    """The new state, its statistics, and a score for each chain that falls as its step grows."""

    state: State
    stats: dict[str, Any]
    score: Tensor | None
    length: float = 1.0


class Method:
    """`blocks` and `length` belong to warm-up, which changes them."""

    adapts_length = False

    def __init__(
        self,
        settings: Settings,
        blocks: list[Dynamics],
        density: Density,
        generator: torch.Generator,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.blocks, self.density = settings, blocks, density
        self.generator, self.rng = generator, rng
        self.target, self.length = settings.target_accept, 4.0
        self.velocities: list[Tensor] = []

    def iterate(self, state: State, steps: Sequence[Tensor], number: int) -> Iteration:
        raise NotImplementedError

    def trial(self, state: State, steps: Sequence[Tensor]) -> Tensor:
        """The score of a short move, which is thrown away."""
        _, info = hamiltonian_transition(self.blocks, self.density, state, steps, 1, self.generator)
        return acceptance(info.error)

    def _jittered(self, steps: Sequence[Tensor]) -> list[Tensor]:
        stretch = 1 + _STEP_JITTER * (2 * self.rng.random() - 1)
        return [step * stretch for step in steps]


class Hamiltonian(Method):
    @property
    def adapts_length(self) -> bool:  # type: ignore[override]
        return self.settings.n_steps is None and not self.settings.metropolis

    def iterate(self, state: State, steps: Sequence[Tensor], number: int) -> Iteration:
        length: float = self.settings.n_steps or 1
        if self.adapts_length:
            exploring = number < self.settings.warmup
            length = min(
                trial_length(self.length, number, exploring=exploring), 2**self.settings.max_tree_depth
            )
        n_steps, steps = max(round(length), 1), self._jittered(steps)
        state, info = hamiltonian_transition(self.blocks, self.density, state, steps, n_steps, self.generator)
        rate = acceptance(info.error)
        stats = {"acceptance_rate": rate, "diverging": info.error > DIVERGENCE, "n_steps": n_steps}
        return Iteration(state, stats | {"energy": info.energy}, rate, length)


class NoUTurn(Method):
    def iterate(self, state: State, steps: Sequence[Tensor], number: int) -> Iteration:
        directions = (self.rng.random(self.settings.max_tree_depth) < 0.5).tolist()
        steps = self._jittered(steps)
        state, info = nuts_transition(self.blocks, self.density, state, steps, directions, self.generator)
        return Iteration(state, info._asdict(), info.acceptance_rate)


class Unadjusted(Method):
    """RSGLD and SGHMC. With no energy error to go by, warm-up holds two sources of bias to a budget.

    One is stiffness, (hω)² for the frequencies ω of the density. The other is the heat that gradient noise
    adds. A score of one half means that the budget is just met.
    """

    def __init__(self, settings: Settings, *args: Any, is_random: bool) -> None:
        super().__init__(settings, *args)
        self.target, self.is_random, self.has_momentum = 0.5, is_random, settings.method == "sghmc"
        self.n_steps = settings.n_steps or (25 if settings.step_size is None else 1)

    def iterate(self, state: State, steps: Sequence[Tensor], number: int) -> Iteration:
        end, failed = self._advance(state, steps)
        score = None
        if number < self.settings.warmup and self.settings.step_size is None:
            load = self._load(state, end, steps)
            score, blown_up = 1 - load.clamp_max(4) / 2, load > 50
            end = select(blown_up, state, end)
            self.velocities = [where_chains(blown_up, torch.zeros_like(v), v) for v in self.velocities]
        return Iteration(end, {"diverging": failed, "n_steps": self.n_steps}, score)

    def trial(self, state: State, steps: Sequence[Tensor]) -> Tensor:
        before, self.velocities = self.velocities, []
        score = self.iterate(state, steps, -1).score
        self.velocities = before
        assert score is not None
        return score

    def _advance(self, state: State, steps: Sequence[Tensor]) -> tuple[State, Tensor]:
        """`n_steps` moves; one that ends where something is not finite is rejected."""
        blocks, generator, keep = self.blocks, self.generator, 1 - self.settings.alpha
        if self.has_momentum:
            noise = self.settings.gradient_noise
            spreads = [thermostat_spread(keep, noise * h * h if noise else 0.0) for h in steps]
            self.velocities = self.velocities or [
                b.velocity(x, generator) for b, x in zip(blocks, state.x, strict=True)
            ]
        failed = torch.zeros_like(state.log_prob, dtype=torch.bool)
        for _ in range(self.n_steps):
            moved = []
            for i, (block, x, grad, h) in enumerate(zip(blocks, state.x, state.grad, steps, strict=True)):
                if self.has_momentum:
                    v = self.velocities[i]
                    x, self.velocities[i] = block.baoab(
                        x, v, grad, h, keep=keep, spread=spreads[i], generator=generator
                    )
                else:
                    x = block.langevin(x, grad, h, generator=generator)
                moved.append(x)
            end = self.density(moved)
            finite = finite_chains(end.log_prob, *end.grad, *moved)
            if not finite.all():
                end, failed = select(finite, end, state), failed | ~finite
                for i, v in enumerate(self.velocities):
                    self.velocities[i] = where_chains(finite, v, blocks[i].bounce(end.x[i], v))
            state = end
        return state, failed

    def _load(self, start: State, end: State, steps: Sequence[Tensor]) -> Tensor:
        """Each chain's bias as a multiple of the budget."""

        def square(vectors: Sequence[Tensor]) -> Tensor:
            return total(list(map(Dynamics.square, self.blocks, end.x, vectors)))

        def kicks(a: State, b: State) -> list[Tensor]:
            forces = (map(Dynamics.force, self.blocks, s.x, s.grad) for s in (a, b))
            return [h * (f - g) for h, f, g in zip(steps, *forces, strict=True)]

        travel = square([(y - x) / h for x, y, h in zip(start.x, end.x, steps, strict=True)])
        stiffness = (square(kicks(start, end)) / travel).sqrt()
        # Averages over coordinates hide a few stiff or noisy directions, so they are raised by this much.
        caution = math.sqrt(sum(x[0].numel() for x in end.x))
        load = stiffness * caution / 0.08 if self.has_momentum else stiffness / 0.03
        if self.is_random:
            friction = 1 - (1 - self.settings.alpha) ** 2 if self.has_momentum else 4
            heat = square(kicks(end, self.density(end.x))) / (2 * caution * friction)
            load = load + heat / (0.3 if self.settings.gradient_noise else 0.04)
        return load.nan_to_num(math.inf, math.inf)
