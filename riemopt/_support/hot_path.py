"""Shortcuts through PyTorch's private API, since a small map or step spends most of its time in Python."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards
from torch.optim import optimizer as torch_optimizer


def same_kind_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that its arguments are like `tensors` in all but their values and their place in memory.

    That covers the class, dispatch keys, device, dtype, shape, strides and `requires_grad`.
    """
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(
    device: torch.device,
) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """A function of a shape, strides and a dtype that gives a new tensor on `device`."""
    if device.type == "cpu":
        return guards._empty_strided_cpu  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, for plain tensors outside any `torch.func` transform."""
    # The engine would otherwise look for `backward` among its other names at each call.
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def with_hooks(step: Callable[..., Any]) -> Any:
    """PyTorch's hooks and profiler label, skipped when unused: they take as long as a small step."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or torch_optimizer._global_optimizer_pre_hooks
            or torch_optimizer._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (hooked if observed else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper
