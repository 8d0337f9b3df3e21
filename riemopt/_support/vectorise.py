"""A function of one item applied to many: by `torch.vmap` where it can be, and otherwise by a loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .indexing import MappedIndexing

# For each argument, 0 if it is mapped over its first axis, and None if it is passed whole.
Axes = Sequence[int | None]


class Mapped:
    """Maps a function whose arguments and result are tensors, or dicts of them.

    Args:
        levels: The `Axes` of each nested map, from the outermost. By default there is one, over everything.
        chunk_size: The most items that are vectorised at once.

    Attributes:
        refusal: Why the function runs in a loop, once it does. Setting it forces the loop.
    """

    def __init__(self, *levels: Axes, chunk_size: int | None = None) -> None:
        self.levels, self.chunk_size = levels, chunk_size
        self.refusal: str | None = None

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.refusal is not None:
            return self.loop(function, *arguments)
        vectorised = function
        for axes in reversed(self._levels(arguments)):
            vectorised = torch.vmap(
                vectorised, tuple(axes), randomness="different", chunk_size=self.chunk_size
            )
        try:
            with _Failures() as failures:
                results = vectorised(*arguments)
            failures.indexing.check()
            # The function has caught the failure of some items, and taken another path for them all.
            return self.loop(function, *arguments) if failures.any else results
        except torch.linalg.LinAlgError:
            raise  # a fault of these values, which says nothing about the function
        except Exception as error:
            refusal = f"torch.vmap refused it ({first_sentence(error)})"
        # A fault of the function itself is raised again here, and leaves no mark.
        results = self.loop(function, *arguments)
        self.refusal = refusal
        return results

    def loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The same results, one item at a time."""
        return _loop(function, arguments, self._levels(arguments))

    def _levels(self, arguments: Sequence[Any]) -> Sequence[Axes]:
        return self.levels or [[0] * len(arguments)]


class _Failures(TorchFunctionMode):
    """Notes whether any factorisation fails, or any check of `torch.distributions`."""

    def __init__(self) -> None:
        super().__init__()
        self.any, self.indexing = False, MappedIndexing()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = self.indexing.call(func, args, kwargs or {})
        except torch.linalg.LinAlgError:
            self.any = True
            raise
        if getattr(func, "__name__", "") == "_is_all_true" and not result:
            self.any = True
        return result


def first_sentence(error: Exception) -> str:
    """The start of an error's message, to quote in another."""
    return str(error).strip().split("\n")[0].split(". ")[0]


def _loop(function: Callable[..., Any], arguments: Sequence[Any], levels: Sequence[Axes]) -> Any:
    if not levels:
        return function(*arguments)
    pairs = list(zip(arguments, levels[0], strict=True))
    count = next(len(tensor) for argument, axis in pairs if axis is not None for tensor in _tensors(argument))
    results = []
    for index in range(count):
        item = [argument if axis is None else _item(argument, index) for argument, axis in pairs]
        results.append(_loop(function, item, levels[1:]))
    if not isinstance(results[0], Mapping):
        return torch.stack(results)
    if any(result.keys() != results[0].keys() for result in results):
        raise ValueError("the function must return the same names every time")
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}


def _tensors(argument: Any) -> list[Tensor]:
    return list(argument.values()) if isinstance(argument, Mapping) else [argument]


def _item(argument: Any, index: int) -> Any:
    if isinstance(argument, Mapping):
        return {name: tensor[index] for name, tensor in argument.items()}
    return argument[index]
