"""The definition of every map: its formula in PyTorch operations, on any device and under any transform."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from riemopt._support.devices import wide_dtype

from .export import exportable
from .ops import Value, may_differ


@exportable
def evaluate_plainly(
    geometry: Any, method: str, operands: Sequence[Value], dtype: torch.dtype, *, keepdim: bool
) -> Value:
    """`geometry.method(*operands)` in wide arithmetic, with results of `dtype` for every point."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    batch = tensors[0].shape[:-1]
    if any(may_differ(tensor.shape[:-1], batch) for tensor in tensors):
        batch = torch.broadcast_shapes(*[tensor.shape[:-1] for tensor in tensors])
    wide = wide_dtype(tensors[0])

    def finish(result: Tensor) -> Tensor:
        result = result.to(dtype)
        if may_differ(result.shape[:-1], batch):
            result = result.expand(*torch.broadcast_shapes(result.shape[:-1], batch), -1).contiguous()
        return result if keepdim else result.squeeze(-1)

    result = getattr(geometry, method)(*[o.to(wide) if isinstance(o, Tensor) else o for o in operands])
    return tuple(map(finish, result)) if isinstance(result, tuple) else finish(result)
