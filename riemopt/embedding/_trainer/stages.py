"""A whole run: the core is trained, the trees are laid out around it, and then all is trained together."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .training import Training, default_epochs, schedule, steps_of
from .trees import Trees

# In fewer dimensions, branches that turn a random way run into one another.
_LEAST_DIMENSIONS = 5
# A smaller graph trains from the centre in a second or two, and a bare chain ends better that way.
_LEAST_NODES = 2000
# Trees that are laid out need this share of the epochs that they would need from the centre.
_MENDING = 0.2
_MOST_PASSES = 600
_RATE = 0.4
# This share of the visits to a core is even, or a few huge trees would take them all.
_EVEN_SHARE = 0.2


class Plan:
    """How a graph is trained: in stages if it is a large closure and mostly trees, and otherwise as one.

    Attributes:
        core: The edges of the core, if that has a stage. It then gets the first half of the epochs.
        passes: How often each of those epochs passes over the core.
        epochs: Their default number.
    """

    def __init__(self, matrix: Any, dim: int, *, is_closure: bool = True) -> None:
        self.trees = Trees(matrix)
        nodes = self.trees.core
        # Where tangled nodes crowd too few dimensions, a core that is trained alone leaves trees no room.
        has_room = dim >= _LEAST_DIMENSIONS and len(self.trees.tangled) <= 8 * 2**dim
        # A layout takes each missing edge for a false one, which predicts held-out edges worse.
        self.is_staged = is_closure and has_room and matrix.shape[0] > max(2 * len(nodes), _LEAST_NODES)
        self.core, self.passes, self.epochs = None, 0, default_epochs(matrix)
        if self.is_staged:
            self.epochs = round(_MENDING * default_epochs(matrix, most=100))
        if self.is_staged and len(nodes):
            self.core = matrix[nodes][:, nodes]
            # The core is the hard part. It gets more passes than alone, up to half the work of no stages.
            spare = default_epochs(matrix) * steps_of(matrix) / steps_of(self.core) / 2
            self.passes = math.ceil(max(default_epochs(self.core), min(spare, _MOST_PASSES)) / self.epochs)
            self.epochs *= 2


class Stages:
    """Follows the `Plan` of a graph. As in `Training`, a resumed run repeats an unbroken one."""

    def __init__(self, matrix: Any, dim: int, seed: int, threads: int, *, is_closure: bool = True) -> None:
        plan = Plan(matrix, dim, is_closure=is_closure)
        self.whole = Training(matrix, dim, seed, threads)
        self.default_epochs, self._passes = plan.epochs, plan.passes
        self._trees = plan.trees if plan.is_staged else None
        self._core = None if plan.core is None else Training(plan.core, dim, seed, threads)
        self._laid_out = False
        if self._core:
            # A node's faults pass to all that hang from it, which counts most where not all can be mended.
            loads = 1 + plan.trees.carried()
            self._core.attention[:] = _EVEN_SHARE + (1 - _EVEN_SHARE) * loads / loads.mean()

    @property
    def vectors(self) -> np.ndarray:
        return self.whole.vectors

    def state(self) -> dict[str, np.ndarray]:
        return self.whole.state() | ({"laid_out": np.array(self._laid_out)} if self._trees else {})

    def restore(self, vectors: np.ndarray, state: dict[str, np.ndarray]) -> None:
        """Go on from a checkpoint, or from a finished model, which has no state."""
        self.whole.restore(vectors, state)
        # A run that began without stages ends without them.
        if state and "laid_out" not in state:
            self._trees = self._core = None
        self._laid_out = bool(np.all(state.get("laid_out", True)))
        if self._trees and self._core:
            nodes = self._trees.core
            own = {name: array[nodes] for name, array in self.whole.state().items()}
            own["rivals"] = np.searchsorted(nodes[:-1], own["rivals"])
            self._core.restore(vectors[nodes], own)

    def run(
        self, first: int, epochs: int, *, lr: float | None, sharpness: float | None, negatives: int
    ) -> Iterator[float]:
        """The loss of each epoch from `first` on."""
        whole, core, trees = self.whole, self._core, self._trees
        if not trees:
            yield from whole.run(first, epochs, lr=lr, sharpness=sharpness, negatives=negatives)
            return
        # No node has far to go, so steps are short. More dimensions leave narrower gaps between distances.
        lr, sharpness = lr or _RATE, sharpness or min(3 + whole.halfway.shape[1] / 4, 8.0)
        half = epochs // 2 if core else 0
        if not core:
            # A sole root would drift down a long branch, and `is_a` takes the centre for the top.
            whole.rates[np.diff(whole.links.below_starts) == len(whole.rates) - 1] = 0
        for number in range(first, epochs):
            if core and number < half:
                for step in range(number * self._passes, (number + 1) * self._passes):
                    loss = core.epoch(step, *schedule(step, half * self._passes, lr, sharpness, negatives))
                whole.halfway[trees.core], whole.strains[trees.core] = core.halfway, core.strains
                whole.rivals[trees.core] = trees.core[core.rivals]
                self._laid_out = False
            else:
                if not self._laid_out:
                    trees.lay_out(whole.halfway, np.random.default_rng([whole.seed, 2]))
                    self._laid_out = True
                # The branches are apart already, so this is the second half of a schedule.
                place, length = epochs + number - 2 * half, 2 * (epochs - half)
                loss = whole.epoch(number, *schedule(place, length, lr, sharpness, negatives))
            yield loss
