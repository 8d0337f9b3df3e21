"""The PyTorch function for each operation of a program."""

from collections.abc import Callable

import numpy as np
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


def _just_below(bound: float, like: Tensor) -> float:
    """PyTorch's thresholds include the bound itself."""
    kind = np.float64 if like.dtype is torch.float64 else np.float32
    return float(np.nextafter(kind(bound), kind(-np.inf)))


def convert(dtype: torch.dtype, x: Tensor, out: Tensor | None = None) -> Tensor:
    return x.to(dtype) if out is None else out.copy_(x)


def saturate(x: Tensor) -> Tensor:
    return x.float().clamp_(-LARGEST_FLOAT32, LARGEST_FLOAT32)


def _total(terms: Tensor, out: Tensor | None = None) -> Tensor:
    if terms.is_cpu and out is None and not torch.is_autocast_enabled("cpu"):
        # BLAS adds up short rows twice as fast.
        return (terms @ terms.new_ones(terms.shape[-1])).unsqueeze(-1)
    return torch.sum(terms, -1, keepdim=True, out=out)


def square(a: Tensor) -> Tensor:
    return torch.linalg.vector_norm(a, dim=-1, keepdim=True).square_()


def square_in_range(a: Tensor) -> Tensor:
    return in_range(square(a))


# Each is an operation on the coordinates, and then a function of all its results.
REDUCTIONS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "dot": ("mul", _total),
    "peak": ("abs", lambda sizes, out=None: torch.amax(sizes, -1, keepdim=True, out=out)),
}
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "add_scaled": lambda c, a, k, out=None: torch.add(c, a, alpha=k, out=out),
    "add_product": lambda c, a, b, k, out=None: torch.addcmul(c, a, b, value=k, out=out),
    "add_quotient": lambda c, a, b, k, out=None: torch.addcdiv(c, a, b, value=k, out=out),
}
# The operations whose operands and result may differ in dtype.
PROMOTING = {*_ARITHMETIC, "<", "<=", "==", "!="}
# Those that can write into a buffer.
BUFFERED: dict[str, Callable[..., Tensor]] = {
    **_ARITHMETIC,
    "abs": torch.abs,
    "sign": torch.sign,
    "sqrt": torch.sqrt,
    "where": torch.where,
    "at_least": torch.clamp_min,
    "at_most": torch.clamp_max,
}
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: operation.on_tensors for name, operation in OPERATIONS.items()},
    **BUFFERED,
    "short_tanhc": _short_tanhc,
    "asinh": _asinh,
    "least_number": torch.fmin,
    "replace_below": lambda x, bound, value: torch.threshold(x, _just_below(bound, x), value),
    "zero_below": lambda y, x, bound: torch.ops.aten.threshold_backward.default(y, x, _just_below(bound, x)),
}
