"""A loss on a `Space`: its value, gradient and Hessian-vector products."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from ._block import Linear, Tensor
from ._space import Point, Space

# The loss at the parameters' present values, and a function that gives its Euclidean gradients.
Oracle = Callable[[], tuple[float, Callable[[], Sequence[Tensor | None]]]]


class Problem:
    """Evaluates a loss by writing a point into the parameters, and counts the work."""

    def __init__(self, space: Space, oracle: Oracle) -> None:
        self.space, self.oracle = space, oracle
        self.losses = self.gradients = self.products = 0
        # Rounding inside the loss, where it has been measured.
        self.noise = 0.0

    def start(self) -> "Evaluation":
        """The loss where the parameters are, which must be finite."""
        here = self.evaluate(self.space.read())
        if not math.isfinite(here.loss):
            raise ValueError(f"the loss is {here.loss} at the start; begin where it is finite")
        for i, gradient in enumerate(here.euclidean):
            if not gradient.isfinite().all():
                raise ValueError(f"the gradient of {self.space.describe(i)} is not finite at the start")
        return here

    def step(self, here: "Evaluation", step: Tensor) -> "Evaluation":
        """The loss after retracting along `step`; NaN where a factorisation fails."""
        try:
            y, carry = self.space.retract(here.x, step)
            there = self.evaluate(y)
        except torch.linalg.LinAlgError:
            return Evaluation(self, here.x, math.nan, lambda: [None] * len(here.x))
        there.carry = carry
        return there

    def evaluate(self, x: Point) -> "Evaluation":
        self.space.write(x)
        self.losses += 1
        return Evaluation(self, x, *self.oracle())


class Evaluation:
    """The loss at a point. Its gradient must be asked for before the parameters are written again."""

    def __init__(
        self, problem: Problem, x: Point, loss: float, differentiate: Callable[[], Sequence[Tensor | None]]
    ) -> None:
        self.problem, self.space, self.x, self.loss = problem, problem.space, x, loss
        self._differentiate = differentiate
        # Transport along the step that led here.
        self.carry: Linear = lambda vectors: vectors

    @cached_property
    def _attached(self) -> list[Tensor]:
        """The Euclidean gradients, with their graph if the oracle keeps one."""
        self.problem.gradients += 1
        pairs = zip(self._differentiate(), self.x, strict=True)
        del self._differentiate
        return [torch.zeros_like(at) if g is None else g.to_dense() for g, at in pairs]

    @cached_property
    def euclidean(self) -> list[Tensor]:
        return [gradient.detach() for gradient in self._attached]

    @cached_property
    def gradient(self) -> Tensor:
        # The second projection removes what rounding left of a large normal part.
        return self.space.project(self.x, self.space.riemannian(self.x, self.euclidean))

    def slope(self, vector: Tensor) -> float:
        """The derivative of the loss along a tangent vector."""
        return self.space.inner(self.x, self.gradient, vector)

    @cached_property
    def gradient_norm(self) -> float:
        return self.space.norm(self.x, self.gradient)

    @cached_property
    def euclidean_norm(self) -> float:
        return torch.linalg.vector_norm(self.space.pack(self.euclidean)).item()

    @property
    def noise(self) -> float:
        """How much rounding can change the loss."""
        return max(self._expected_noise, self.problem.noise)

    @cached_property
    def _expected_noise(self) -> float:
        sensitivity = self.space.pack(self.euclidean).abs().dot(self.space.pack(self.x).abs()).item()
        return 16 * self.space.eps * (abs(self.loss) + sensitivity)

    def hessian(self) -> Callable[[Tensor], Tensor]:
        """The product with the Riemannian Hessian, for as long as the parameters are not written."""
        space = self.space
        bendings = [
            block.bending(*at) for block, *at in zip(space.blocks, self.x, self.euclidean, strict=True)
        ]
        curved = [i for i, gradient in enumerate(self._attached) if gradient.requires_grad]

        def product(vector: Tensor) -> Tensor:
            self.problem.products += 1
            parts = space.unpack(vector)
            total = [torch.zeros_like(v) if f is None else f(v) for f, v in zip(bendings, parts, strict=True)]
            if curved:
                outputs, along = [self._attached[i] for i in curved], [parts[i] for i in curved]
                second = torch.autograd.grad(
                    outputs, space.params, along, retain_graph=True, allow_unused=True
                )
                total = [a if b is None else a + b.to_dense() for a, b in zip(total, second, strict=True)]
            return space.riemannian(self.x, total)

        return product


def check_loss(loss: Any) -> float:
    """What a closure returned, as a number."""
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ValueError(f"the closure must return one number, got shape {tuple(loss.shape)}; sum its terms")
    if not (isinstance(loss, float) or (isinstance(loss, Tensor) and loss.is_floating_point())):
        found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"the closure must return the loss as a real floating-point value, got {found}")
    return loss.item() if isinstance(loss, Tensor) else loss
