"""Parameters that are spread over processes as `DTensor`s. Each process steps its own shard."""

from typing import Any

import torch

Tensor = torch.Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's part of `tensor`, sharing its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def local_gradient(p: Any) -> Tensor:
    return local(p.grad.redistribute(p.device_mesh, p.placements))


def check_whole_points(p: Any, point_ndim: int, name: str) -> None:
    for placement in p.placements:
        axis = getattr(placement, "dim", None)
        if axis is not None and axis % p.dim() >= p.dim() - point_ndim:
            raise ValueError(
                f"{name} is sharded along axis {axis}, which cuts through its points; "
                "shard a table of points by its rows, and keep a single point replicated"
            )


def local_rows(p: Any, rows: Tensor) -> Tensor:
    """A selection of rows of the whole table, as rows of this process's shard."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, offsets = compute_local_shape_and_global_offset(p.shape, p.device_mesh, p.placements)
    if rows.dtype != torch.bool:
        rows = rows.new_zeros(len(p), dtype=torch.bool).index_fill_(0, rows, True)
    mask = rows[offsets[0] : offsets[0] + shape[0]]
    return mask.nonzero().squeeze(1) if mask.is_cpu else mask


def _placements(p: Any, shape: tuple[int, ...]) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [Replicate() if getattr(place, "dim", -1) >= len(shape) else place for place in p.placements]


def state_like(p: Any, shape: tuple[int, ...], dtype: torch.dtype, value: Any) -> Tensor:
    """New state for `p`, filled with `value` and spread as `p` is."""
    if is_sharded(p):
        from torch.distributed.tensor import empty

        state: Tensor = empty(shape, dtype=dtype, device_mesh=p.device_mesh, placements=_placements(p, shape))
    else:
        state = torch.empty(shape, dtype=dtype, device=p.device)
    part = local(state)
    (torch.view_as_real(part) if part.is_complex() else part).fill_(value)
    return state


def spread_like(p: Any, state: Tensor) -> Tensor:
    """Loaded state, spread as `p` is. Every process holds all of it, unless it is spread already."""
    if not is_sharded(p) or is_sharded(state):
        return state
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(state, p.device_mesh, _placements(p, tuple(state.shape)), src_data_rank=None)
