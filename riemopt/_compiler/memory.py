"""The one test of what a kernel may touch, and the one place that takes a pointer."""

from collections.abc import Sequence

import numpy as np
import torch

from riemopt._support.hot_path import same_kind_test
from riemopt._support.modes import is_dense


class UnfitTensor(ValueError):
    """A kernel was offered a tensor that it cannot take, and did nothing. The PyTorch path takes over."""


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether every element of `tensor` is an ordinary number in memory that exists.

    That rules out sparse, fake, batched and zero tensors, pending negations and conjugations, wrapper
    subclasses, and storage that was freed or cut short, as sharded training does.
    """
    return is_dense(tensor) and _is_stored(tensor, _reach(tensor))


def _reach(tensor: torch.Tensor) -> int:
    """How many elements of the storage lie from the tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _is_stored(tensor: torch.Tensor, reach: int) -> bool:
    return (
        not reach or (tensor.storage_offset() + reach) * tensor.itemsize <= tensor.untyped_storage().nbytes()
    )


class Proof:
    """That some tensors are plain. It carries over cheaply to others that are laid out exactly alike."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        if not all(map(is_plain, tensors)):
            raise UnfitTensor("a kernel takes plain memory")
        self._are_alike, self._extents = same_kind_test(tensors), [(_reach(t), t.itemsize) for t in tensors]

    def covers(self, tensors: Sequence[torch.Tensor]) -> bool:
        if not self._are_alike(*tensors):
            return False
        # `_is_stored`, without a call for each tensor.
        for tensor, (reach, size) in zip(tensors, self._extents):  # noqa: B905
            if reach and (tensor.storage_offset() + reach) * size > tensor.untyped_storage().nbytes():
                return False
        return True


# For a tensor that a `Proof` covers, or that was just allocated.
proven_address = torch.Tensor.data_ptr


def address(tensor: torch.Tensor) -> int:
    """Where a plain CPU tensor begins. The caller must hold on to it while the address is in use."""
    if not (tensor.is_cpu and is_plain(tensor)):
        raise UnfitTensor(f"a kernel takes plain CPU memory, and not this {type(tensor).__name__}")
    return tensor.data_ptr()


def overlaps(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which stretches of memory begin inside another."""
    order, found = starts.argsort(kind="stable"), np.zeros(len(starts), dtype=bool)
    found[order[1:]] = starts[order[1:]] < np.maximum.accumulate((starts + sizes)[order])[:-1]
    return found


def overlapping(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    """Which contiguous tensors begin inside another. Meta tensors have no memory to share."""
    sizes = [0 if tensor.is_meta else tensor.nbytes for tensor in tensors]
    return overlaps(np.array([*map(proven_address, tensors)]), np.array(sizes))


def check_rows(
    operands: Sequence[tuple[str, torch.dtype, int, str | None]], count: int, tensors: Sequence[torch.Tensor]
) -> None:
    """Prove that each plain tensor has a row of its operand's dtype and size for each of `count` points.

    An operand is its name, dtype, size, and the name of the operand that is its index, if any. Those
    that have one number for all points give "" for that name.
    """
    rows: dict[str | None, int] = {None: count, "": 1}
    for tensor, (name, dtype, size, index) in zip(tensors, operands, strict=True):
        numel = tensor.numel()
        fits = tensor.dtype is dtype and numel == size * rows.setdefault(index, numel // size)
        if not (fits and tensor.is_contiguous()):
            raise UnfitTensor(
                f"{name} must be a contiguous {dtype} tensor of {rows.get(index, count)}×{size} numbers, "
                f"but is {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
    if len(rows) > 2 and count:
        for tensor, (name, *_) in zip(tensors, operands, strict=True):
            # As unsigned numbers, negative rows are the largest of all.
            if name in rows and tensor.is_cpu and tensor.numpy().view(np.uint64).max() >= rows[name]:
                raise IndexError(f"a step names a row outside its table of {rows[name]} rows")
