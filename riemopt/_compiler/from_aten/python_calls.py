"""PyTorch's functions that read a tensor's values in Python, where no operation shows what they do with them.

Indexing by a tensor of one integer is such a function, and so is `one_hot`. Each is given another form. For
the rest there is none.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from riemopt._support.indexing import entries_of, split_index

from .data import tensors_in
from .rules.table import Tracing

INTO_PYTHON = "it turns a value that depends on the parameters into a Python one"
# The first always read their tensor, and the second if it is in a list.
_EXPORTS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_WATCHED = _EXPORTS | _CONSTRUCTORS | {Tensor.__getitem__, Tensor.__setitem__, torch.nn.functional.one_hot}


class PythonCalls(TorchFunctionMode):
    def __init__(self, tracer: Tracing) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if func is Tensor.__getitem__:
            return self._get(*args)
        if func is Tensor.__setitem__:
            return self._set(*args)
        if func is torch.nn.functional.one_hot:
            return self._one_hot(*args, **kwargs)
        read = args[:1] if func in _EXPORTS else [item for item in args if isinstance(item, list | tuple)]
        if any(map(self._varies, tensors_in(read))):
            self.tracer.refuse(INTO_PYTHON)
        return func(*args, **kwargs)

    def _varies(self, tensor: Tensor) -> bool:
        """Under `vmap` and its kin, operations see what a tensor wraps."""
        return self.tracer.varies(debug_unwrap(tensor))

    def _get(self, x: Tensor, index: Any) -> Tensor:
        if (found := self._varying_integer(x, index)) is None:
            return x[index]
        dim, place, rest = found
        part = x.index_select(dim, place)
        self.tracer.stands_for_view(debug_unwrap(part), debug_unwrap(x))
        return self._get(part, rest)

    def _set(self, x: Tensor, index: Any, value: Any) -> None:
        if (found := self._varying_integer(x, index)) is None:
            x[index] = value
            return
        dim, place, rest = found
        self._set(part := x.index_select(dim, place), rest, value)
        x.index_copy_(dim, place, part)

    def _varying_integer(self, x: Tensor, index: Any) -> tuple[int, Tensor, tuple[Any, ...]] | None:
        lists = [entry for entry in entries_of(index) if isinstance(entry, list | tuple)]
        if any(map(self._varies, tensors_in(lists))):
            self.tracer.refuse(INTO_PYTHON)
        found = split_index(x, index, lambda entry: not debug_unwrap(entry).ndim and self._varies(entry))
        if found is None:
            return None
        dim, place, rest = found
        return dim, torch.where(place < 0, place + x.shape[dim], place), rest

    def _one_hot(self, input: Tensor, num_classes: int = -1) -> Tensor:
        if num_classes < 0 or not self._varies(input):
            return torch.nn.functional.one_hot(input, num_classes)
        return input.new_zeros(*input.shape, num_classes).scatter(-1, input[..., None], 1)
