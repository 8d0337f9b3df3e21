"""Watching the operations that PyTorch runs, which takes its private API."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .modes import observers
from .private import has_private, private

_Mode: Any = private("torch.utils._python_dispatch:TorchDispatchMode", object)
_set_excluded = private("torch._C:_SetExcludeDispatchKeyGuard")
_HAS_IDENTITIES = has_private("torch:UntypedStorage._cdata")
_CAN_WATCH = has_private("torch:ops.aten.add.Tensor._schema") and _HAS_IDENTITIES and _Mode is not object


class Intercepted(_Mode):
    """A context in which `handler(operation, args, kwargs)` runs each operation, autograd's included.

    Raises:
        NotImplementedError: This version of PyTorch does not show its operations.
    """

    def __init__(self, handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        if not _CAN_WATCH:
            raise NotImplementedError("riemopt cannot watch the operations of this version of PyTorch")
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # hiding from Dynamo would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


class _Observer(Intercepted):
    """Leaves what the user has compiled alone. Under any other mode, Dynamo gives up on it for good."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@contextlib.contextmanager
def observed(handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """`Intercepted`, where that can be, for a handler that need not see what kernels do."""
    with _Observer(handler) if _CAN_WATCH else contextlib.nullcontext():
        observers.count += 1
        try:
            yield
        finally:
            observers.count -= 1


@contextlib.contextmanager
def conjugating() -> Iterator[None]:
    """For the body of an operator. Beneath any mode, PyTorch would overlook a lazy `conj()` there."""
    with contextlib.ExitStack() as stack:
        for key in (torch.DispatchKey.Conjugate, torch.DispatchKey.Negative) if _set_excluded else ():
            stack.enter_context(_set_excluded(key, False))
        yield


def storage_of(tensor: Tensor) -> int:
    """The same number for a tensor and its views, for as long as one of them lives."""
    return (
        tensor.untyped_storage()._cdata if _HAS_IDENTITIES and tensor.layout == torch.strided else id(tensor)
    )


@functools.cache
def written_parameters(operation: Any) -> tuple[tuple[int, str], ...]:
    """The place and the name of each parameter that an operation overwrites."""
    parameters = enumerate(operation._schema.arguments)
    return tuple((place, p.name) for place, p in parameters if p.alias_info and p.alias_info.is_write)
