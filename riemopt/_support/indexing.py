"""Indexing by a tensor of one integer, in a form for which PyTorch need not read the integer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from .tensors import write_count

# PyTorch takes an unsigned byte for a mask.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def entries_of(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def split_index(
    x: Tensor, index: Any, is_chosen: Callable[[Tensor], bool]
) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """The axis of the first chosen integer, that integer as a vector, and `index` with 0 in its place.

    The last gives the values of `x[index]` once the vector has been looked up along that axis.

    Examples:
        >>> split_index(torch.ones(2, 3), (..., torch.tensor(-1)), lambda entry: True)
        (1, tensor([-1]), (Ellipsis, 0))
    """
    entries = entries_of(index)
    for i, entry in enumerate(entries):
        if _is_integer(entry) and is_chosen(entry):
            is_from_end = any(earlier is Ellipsis for earlier in entries[:i])
            dim = x.ndim - sum(map(_axes, entries[i:])) if is_from_end else sum(map(_axes, entries[:i]))
            return dim, entry.long()[None], (*entries[:i], 0, *entries[i + 1 :])
    return None


class MappedIndexing:
    """Under `vmap`, makes an integer that differs between items index as it does in a loop.

    PyTorch 2.9 refuses one. Later versions take it for an array, which gives a copy where a loop has a view,
    and beside another array puts the axes in another order.
    """

    def __init__(self) -> None:
        self._shared: list[tuple[Tensor, int]] = []
        self._has_misplaced = False

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.__getitem__:
            return self._get(*args)
        if function is Tensor.__setitem__ and _has_array(args[1]):
            self._has_misplaced |= split_index(args[0], args[1], _is_mapped) is not None
        return function(*args, **kwargs)

    def check(self) -> None:
        """Raise if the calls so far may have given other values than a loop would."""
        if self._has_misplaced or any(write_count(tensor) != count for tensor, count in self._shared):
            raise RuntimeError("a tensor is both written and indexed by an integer that varies")

    def _get(self, x: Tensor, index: Any) -> Tensor:
        if (found := split_index(x, index, _is_mapped)) is None:
            return x[index]
        dim, place, rest = found
        before: list[Any] = [slice(None)] * dim
        # The gradient of `index_select` would take a whole table for each item.
        part = x[(*before, place)]
        self._shared += [(tensor, write_count(tensor)) for tensor in map(debug_unwrap, (x, part))]
        return self._get(part, rest)


def _is_mapped(integer: Tensor) -> bool:
    return debug_unwrap(integer).ndim > 0


def _has_array(index: Any) -> bool:
    """Whether any entry takes several elements by a list, a tensor or a mask."""
    return not all(
        entry is None or entry is Ellipsis or type(entry) in (int, slice) or _is_integer(entry)
        for entry in entries_of(index)
    )


def _is_integer(entry: Any) -> bool:
    return isinstance(entry, Tensor) and not entry.ndim and entry.dtype in _INTEGERS


def _axes(entry: Any) -> int:
    """How many axes an entry of an index takes up, unless it is an ellipsis."""
    if entry is None or isinstance(entry, int | slice):
        return int(entry is not None and not isinstance(entry, bool))
    entry = torch.as_tensor(entry)
    return entry.ndim if entry.dtype == torch.bool else 1
