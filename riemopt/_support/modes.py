"""What PyTorch is doing to a tensor or around it, which only its private API tells."""

import contextlib
import re
import sys
from collections.abc import Sequence

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

# The dispatch keys of dense memory on which no lazy operation is pending.
_DENSE_KEY = re.compile(r"(Autograd|Autocast)?(CPU|CUDA|HIP|MPS|XPU)|ADInplaceOrView")
_dense_key_sets: dict[int, bool] = {}
_UNCHANGED_FUNCTIONS = torch._C._disabled_torch_function_impl


def is_eager() -> bool:
    """False under any compiler, tracer or `torch.func` transform, each of which must see every operation."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """A context in which what the user has compiled runs as written. Asking for it must not import Dynamo."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else contextlib.nullcontext()
    )


def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    device = x.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def has_forward_derivatives() -> bool:
    return forward_ad._current_level >= 0


def has_values(tensor: torch.Tensor) -> bool:
    """False for meta and fake tensors, while a CUDA graph is captured, and wherever `is_eager` is."""
    if not is_eager() or tensor.is_meta or (_dispatches(tensor) and is_fake(tensor)):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def is_eager_cpu(tensor: torch.Tensor) -> bool:
    """Whether the values of `tensor` are in this process, so that reading them stalls nothing."""
    return tensor.is_cpu and is_eager() and not _dispatches(tensor)


def _dispatches(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `tensor` means just what its memory holds, and no subclass changes what is done to it."""
    keys = torch._C._dispatch_keys(tensor)
    dense = _dense_key_sets.get(bits := keys.raw_repr())  # type: ignore[attr-defined]
    if dense is None:
        names = re.findall(r"\w+", repr(keys))[1:]
        dense = _dense_key_sets[bits] = all(_DENSE_KEY.fullmatch(name) for name in names)
    kind = type(tensor)
    return dense and (kind is torch.Tensor or kind.__torch_function__ is _UNCHANGED_FUNCTIONS)


def mark_written(tensors: Sequence[torch.Tensor]) -> None:
    """Tell autograd of writes that it did not see, or a stale graph would give wrong gradients unnoticed."""
    torch._C._increment_version(tensors)


def is_transformed() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()
