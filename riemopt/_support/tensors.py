"""Facts about tensors that PyTorch keeps under private names."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from .devices import lacks
from .private import has_private, private

# As a subclass's `__torch_function__`, this makes every operation return a plain tensor.
WITHOUT_TORCH_FUNCTION: Any = torch.nn.Parameter.__torch_function__

_make_subclass = private("torch:Tensor._make_subclass")
_assert_async = private("torch:_assert_async")
_COUNTS_WRITES = has_private("torch:Tensor._version")
_SHOWS_ENTRIES = has_private("torch:Tensor._indices", "torch:Tensor._values")
_ever_higher = itertools.count()


def as_subclass(kind: type, data: torch.Tensor, requires_grad: bool) -> Any:
    """A new leaf of class `kind` that shares the memory of `data`."""
    if _make_subclass is None:
        return data.as_subclass(torch.Tensor).detach().as_subclass(kind).requires_grad_(requires_grad)
    return _make_subclass(kind, data, requires_grad)


def write_count(tensor: torch.Tensor) -> int:
    """How often `tensor` was changed in place, other than through `.data` or in inference mode.

    If PyTorch does not say, it seems to have changed between any two calls.
    """
    if not _COUNTS_WRITES:
        return next(_ever_higher)
    return 0 if tensor.is_inference() else tensor._version


def write_mark(tensor: torch.Tensor) -> object:
    """A value that changes when `tensor` is written in place, or is given other memory through `.data`."""
    # Only these are sure to have memory.
    if _COUNTS_WRITES and torch.nn.Parameter in type(tensor).__mro__ and not tensor.is_inference():
        return tensor._version, tensor.data_ptr()
    return write_count(tensor)


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, which may have repeats."""
    if _SHOWS_ENTRIES:
        return tensor._indices(), tensor._values()
    tensor = tensor.coalesce()
    return tensor.indices(), tensor.values()


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail unless `condition` holds, without waiting for a device that can say so itself."""
    if _assert_async is not None and not lacks(condition, "_assert_async.msg"):
        _assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)


def shard_extent(tensor: Any) -> tuple[Any, Any]:
    """The shape of this process's part of a `DTensor`, and its offsets in the whole."""
    (chunk,) = tensor.__create_chunk_list__()
    return chunk.sizes, chunk.offsets


def tree_leaves(tree: Any) -> list[Any]:
    """What nested lists, tuples and dicts hold."""
    if not isinstance(tree, list | tuple | dict):
        return [tree]
    return [
        leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in tree_leaves(part)
    ]


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with `function` applied to each leaf of class `kind`."""
    if isinstance(tree, dict):
        return {key: tree_map_only(kind, function, part) for key, part in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([tree_map_only(kind, function, part) for part in tree])
    return function(tree) if isinstance(tree, kind) else tree
