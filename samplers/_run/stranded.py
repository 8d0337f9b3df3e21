"""Chains that warm-up finds in a mode with next to no mass, and moves to a better one.

A low mode may be a wide one, so a chain is judged by its height and its width together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from riemopt.manifolds import Euclidean
from riemopt.manifolds.base import tangent_inner

from .._base.state import State
from .._moves.dynamics import Dynamics
from .methods import Method

# A mode this far below another holds under a percent of its mass.
_NEGLIGIBLE = 4.6
# A short run sees only part of a bent ridge, so a mode may be this many times as wide in each coordinate.
_UNSEEN = 30.0
_BATCHES, _BATCH, _FEWEST_ITERATIONS = 4, 25, 24
# The numbers of the extra iterations, which fix their random streams, lie beyond those of any run.
_FAR_OFF = 1 << 32


def have_parted(heights: Tensor) -> bool:
    """Whether log-densities of shape `(iterations, chains)` lie at clearly different levels."""
    if len(heights) < _FEWEST_ITERATIONS or heights.shape[1] < 2:
        return False
    means = torch.stack([part.cpu().double().mean(0) for part in heights.tensor_split(_BATCHES)])
    levels, error = means.mean(0), _error(means)
    return bool(levels.max() - levels.min() > _NEGLIGIBLE + 2 * math.sqrt(2 * math.log(len(levels))) * error)


def is_taken_on_trust(block: Dynamics) -> bool:
    """Whether its estimated width gets no allowance, with which no chain of a latent space would be moved."""
    manifold = block.manifold
    return bool(manifold.ndim) and not (
        isinstance(manifold, Euclidean) or getattr(manifold, "compact", False)
    )


def regroup(
    method: Method,
    state: State,
    steps: Sequence[Tensor],
    *,
    done: int,
    seek: Callable[[], list[Tensor]] | None,
) -> tuple[State, Tensor]:
    """The state once stranded chains have joined the best, and for each chain the one that it has become.

    If any is stranded, there may be a better mode than any has, so one of them first tries what `seek` finds.
    """
    first = _FAR_OFF + 2 * _BATCHES * _BATCH * done
    state, sources = _weigh(method, state, steps, first)
    chains = torch.arange(len(sources))
    if seek and len(stranded := chains[sources != chains]):
        x = [block[sources] for block in state.x]
        for block, found in zip(x, seek(), strict=True):
            block[stranded[0]] = found
        steps = [h[sources] if len(h) > 1 else h for h in steps]
        state, later = _weigh(method, method.density(x), steps, first + _BATCHES * _BATCH)
        return _taken(state, later), sources[later]
    return _taken(state, sources), sources


def _weigh(method: Method, state: State, steps: Sequence[Tensor], first: int) -> tuple[State, Tensor]:
    """Move the chains on. Each is then given the best chain if it is negligible beside that, or itself."""
    scores = []
    for start in range(first, first + _BATCHES * _BATCH, _BATCH):
        height, origin = torch.zeros((), dtype=torch.float64), state.x[-1]
        pulls, moves = [height] * len(state.x), [height] * 2
        for number in range(start, start + _BATCH):
            state = (
                method.course(state, steps, range(number, number + 1)) or method.iterate(state, steps, number)
            ).state
            height = height + state.log_prob.cpu().double() / _BATCH
            squares = map(_pull, method.blocks, state.x, state.grad)
            pulls = [pull + square / _BATCH for pull, square in zip(pulls, squares, strict=True)]
            moved = (state.x[-1] - origin).real.cpu().double()
            moves = [moves[k] + moved ** (k + 1) / _BATCH for k in range(2)]
        # A gradient shows the width of a mode across a ridge, and only the draws show its length.
        widths = [_log_width(*each) for each in zip(method.blocks, state.x, pulls, strict=True)]
        length = widths[-1]
        if isinstance(method.blocks[-1].manifold, Euclidean):
            length = (moves[1] - moves[0] ** 2).clamp_min(1e-60).log().flatten(1).sum(1) / 2
        scores.append(torch.stack([height + sum(widths), height + sum(widths[:-1]) + length]))
    masses = torch.stack(scores)
    best = masses[:, 0].mean(0).nan_to_num(-math.inf).argmax()
    shortfalls = masses.mean(0)[:, best, None] - masses.mean(0)
    unseen = sum(_unseen_width(*each) for each in zip(method.blocks, state.x, pulls, strict=True))
    is_stranded = (shortfalls > _NEGLIGIBLE + unseen + _error(masses[:, 0])).all(0)
    return state, torch.where(is_stranded, best, torch.arange(len(is_stranded)))


def _pull(block: Dynamics, x: Tensor, grad: Tensor) -> Tensor:
    """The squared gradient of each point."""
    force = block.manifold.egrad2rgrad(x, grad)
    return tangent_inner(block.manifold, x, force, force).real.cpu().double()


def _log_width(block: Dynamics, x: Tensor, pull: Tensor) -> Tensor:
    """The log-volume of a Gaussian whose points have these mean squared gradients, but for a constant."""
    dimension = 1.0
    if block.manifold.ndim:
        many = x[:1].expand(1024 // x[0].numel() + 1, *x.shape[1:])
        noise = block.manifold.random_tangent(many, generator=torch.Generator(x.device).manual_seed(0))
        dimension = round(tangent_inner(block.manifold, many, noise, noise).real.mean().item())
    # However weak its gradient, a point of a compact manifold has only so much room.
    least = dimension if getattr(block.manifold, "compact", False) else 1e-60
    return -dimension / 2 * (pull + least).log().reshape(len(x), -1).sum(1)


def _unseen_width(block: Dynamics, x: Tensor, pull: Tensor) -> Tensor:
    """How much `_log_width` may fall short. On a compact manifold, a ridge may go all the way round."""
    if getattr(block.manifold, "compact", False):
        return _log_width(block, x, 0 * pull) - _log_width(block, x, pull)
    return pull.new_full((len(x),), 0.0 if is_taken_on_trust(block) else math.log(_UNSEEN) * x[0].numel())


def _error(means: Tensor) -> float:
    """The standard error of a typical chain's level, from the `(batches, chains)` means."""
    return (means.var(0).median() / len(means)).sqrt().item()


def _taken(state: State, index: Tensor) -> State:
    return State([x[index] for x in state.x], state.log_prob[index], [grad[index] for grad in state.grad])
