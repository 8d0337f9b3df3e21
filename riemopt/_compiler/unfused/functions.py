"""The PyTorch function for each operation of a program."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..dtypes import LARGEST_FLOAT32
from ..ops import OPERATIONS
from .narrowing import in_range


def _short_tanhc(z2: Tensor) -> Tensor:
    z = z2.clamp_min(1e-30).sqrt_()
    return z.tanh().div_(z)


def _asinh(x: Tensor) -> Tensor:
    """PyTorch's own takes one number at a time on the CPU."""
    if not x.is_cpu:
        return x.asinh()
    x2 = x * x
    return torch.addcdiv(x.abs(), x2, (x2 + 1).sqrt_().add_(1)).log1p_().copysign_(x)


def convert(dtype: torch.dtype, x: Tensor, out: Tensor | None = None) -> Tensor:
    return x.to(dtype) if out is None else out.copy_(x)


def saturate(x: Tensor) -> Tensor:
    return x.float().clamp_(-LARGEST_FLOAT32, LARGEST_FLOAT32)


def dot(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    products = torch.mul(a, b, out=out)
    if products.is_cpu and not torch.is_autocast_enabled("cpu"):
        # BLAS adds up short rows twice as fast.
        return (products @ products.new_ones(products.shape[-1])).unsqueeze(-1)
    return products.sum(-1, keepdim=True)


def square(a: Tensor) -> Tensor:
    return torch.linalg.vector_norm(a, dim=-1, keepdim=True).square_()


def square_in_range(a: Tensor) -> Tensor:
    return in_range(square(a))


def peak(a: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.abs(a, out=out).amax(-1, keepdim=True)


# The operations that can write into a buffer.
BUFFERED: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "abs": torch.abs,
    "sign": torch.sign,
    "sqrt": torch.sqrt,
    "where": torch.where,
    "at_least": torch.clamp_min,
    "at_most": torch.clamp_max,
    "evaluated": lambda x, out=None: torch.mul(x, 1, out=out),
    "dot": dot,
    "peak": peak,
}
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: operation.on_tensors for name, operation in OPERATIONS.items()},
    **BUFFERED,
    "short_tanhc": _short_tanhc,
    "asinh": _asinh,
}
WITH_PRODUCT: dict[str, Callable[..., Tensor]] = {
    "add": torch.addcmul,
    "sub": functools.partial(torch.addcmul, value=-1),
}
