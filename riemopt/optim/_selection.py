"""Which rows of a parameter a step moves, and their gradient."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from manifolds._modes import is_eager_cpu

Tensor = torch.Tensor


@dataclass(frozen=True)
class Selection:
    """Rows by `index` (all, if None), narrowed by a `mask` with an entry for each of those.

    An eager CPU uses an index without repeats and no mask. Other devices cannot learn how many rows
    are chosen without a stall, so they may use a mask, or repeat a row.
    """

    index: Tensor | None = None
    mask: Tensor | None = None

    @property
    def is_everything(self) -> bool:
        return self.index is None and self.mask is None


ALL_ROWS = Selection()


def select(gradient: Tensor, rows: Tensor | None, lazy: bool, has_rows: bool) -> tuple[Selection, Tensor]:
    """The rows that `rows=`, a sparse gradient and `lazy` all allow, and the gradient of `index`."""
    selection = ALL_ROWS
    if gradient.is_sparse:
        if has_rows:
            index, gradient = _sum_by_row(gradient)
            selection = Selection(index)
            if rows is not None:
                allowed = rows[index] if rows.dtype == torch.bool else torch.isin(index, rows)
                selection, gradient = _narrow(selection, gradient, allowed)
        else:
            gradient = gradient.to_dense()
    elif rows is not None:
        if rows.dtype == torch.bool:
            selection = Selection(mask=rows)
        else:
            selection, gradient = Selection(rows), gradient.index_select(0, rows)
    if not lazy or gradient.numel() == 0:
        return selection, gradient
    nonzero = gradient.reshape(len(gradient) if has_rows else 1, -1).any(1)
    return _narrow(selection, gradient, nonzero) if has_rows else (Selection(mask=nonzero), gradient)


def _narrow(selection: Selection, gradient: Tensor, allowed: Tensor) -> tuple[Selection, Tensor]:
    narrowed = narrow(selection, allowed)
    if narrowed.mask is None and narrowed is not selection:
        gradient = gradient[allowed]
    return narrowed, gradient


def narrow(selection: Selection, allowed: Tensor) -> Selection:
    """The part of `selection` that is `allowed`; `selection` itself if that is known to be all of it."""
    if not is_eager_cpu(allowed):
        return Selection(selection.index, allowed if selection.mask is None else allowed & selection.mask)
    positions = np.flatnonzero(allowed.numpy())
    if len(positions) == len(allowed):
        return selection
    index = positions if selection.index is None else selection.index.numpy()[positions]
    return Selection(torch.from_numpy(index))


def _sum_by_row(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of a sparse gradient, and the dense gradient of each."""
    if gradient.sparse_dim() > 1:
        gradient = gradient.coalesce()
        indices, values = gradient.indices(), gradient.values()
        index, position = indices[0].unique_consecutive(return_inverse=True)
        rows = values.new_zeros(len(index), *gradient.shape[1:])
        return index, rows.index_put_((position, *indices[1:]), values)
    index, values = gradient._indices()[0], gradient._values()
    if not (is_eager_cpu(values) and values.dtype in (torch.float32, torch.float64) and values.numel()):
        gradient = gradient.coalesce()
        return gradient.indices()[0], gradient.values()
    rows, sums = index.new_empty(len(index)), values.new_empty(values.shape)
    table = values.detach().contiguous().numpy().reshape(len(index), -1)
    count = _grouping_kernel()(
        index.contiguous().numpy(), table, len(gradient), rows.numpy(), sums.numpy().reshape(table.shape)
    )
    if count < 0:
        raise IndexError(f"a sparse gradient names a row outside its {len(gradient)} rows")
    return rows[:count], sums[:count]


@functools.cache
def _grouping_kernel() -> Any:
    from manifolds._fused.scalar import jit

    return jit()(_group_rows)


def _group_rows(
    index: np.ndarray, values: np.ndarray, length: int, rows: np.ndarray, sums: np.ndarray
) -> int:
    """Add up repeated rows by hashing, several times faster than `coalesce` sorts. Returns their number."""
    bits = 1
    while 1 << bits < min(4 * len(index), length):
        bits += 1
    places, width, count = np.full(1 << bits, -1, np.int32), values.shape[1], 0
    for i in range(len(index)):
        row = index[i]
        if not 0 <= row < length:
            return -1
        # A table with a slot for every row needs no hash, and has no collisions.
        slot = row
        if length > len(places):
            slot = (row * 0x1E3779B97F4A7C15 >> (63 - bits)) & (len(places) - 1)
            while places[slot] >= 0 and rows[places[slot]] != row:
                slot = (slot + 1) & (len(places) - 1)
        place = places[slot]
        if place < 0:
            places[slot], rows[count] = count, row
            for j in range(width):
                sums[count, j] = values[i, j]
            count += 1
        else:
            for j in range(width):
                sums[place, j] += values[i, j]
    return count
