"""A device with values and autograd, which lacks what MPS does in PyTorch 2.9.

Its tensors say that they are on the meta device, the only other on which autograd needs no driver.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from riemopt._support import devices
from riemopt._support.dispatch import Intercepted, conjugating

DEVICE = torch.device("meta")
# From the dispatch tables in torchgen's native_functions.yaml. `pinv` calls the SVD.
MISSING = {
    *("_assert_async", "_cdist_backward", "_cholesky_solve_helper", "_linalg_eigh", "_linalg_eigvals"),
    *("_linalg_svd", "_unique", "cholesky_inverse", "cholesky_solve", "frexp", "geqrf", "heaviside"),
    *("index_reduce", "linalg_eig", "linalg_householder_product", "linalg_ldl_factor_ex", "linalg_lstsq"),
    *("linalg_lu", "linalg_lu_solve", "linalg_matrix_exp", "linalg_pinv", "linalg_qr", "logspace", "mode"),
    *("mvlgamma", "ormqr", "put_", "take", "unique_dim", "vdot", "_standard_gamma", "_standard_gamma_grad"),
}
REAL_ONLY = {"linalg_cholesky_ex", "linalg_solve_triangular", "linalg_inv_ex", "_linalg_solve_ex"}
READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_linalg_check_errors"}


class _WithValues(TorchFunctionMode):
    """PyTorch drops the data that it is given for a meta tensor."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            on_cpu = args[0].cpu() if isinstance(args[0], torch.Tensor) else args[0]
            return func(on_cpu, **{**kwargs, "device": "cpu"}).to(DEVICE)
        if func is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        return func(*args, **kwargs)


class Device:
    """Keeps the values of meta tensors, and lists what was run on them.

    Attributes:
        operations: The names of all but views.
        waits: Those for which the host would have waited.
    """

    def __init__(self, is_mps):
        self.is_mps, self.operations, self.waits, self._memory = is_mps, [], [], {}

    def _values(self, t):
        if not is_resident(t):
            return t
        storage = t.untyped_storage()
        if storage._cdata not in self._memory:
            self._memory[storage._cdata] = torch.UntypedStorage(storage.nbytes()), storage
        values = torch.empty(0, dtype=t.dtype)
        values.set_(self._memory[storage._cdata][0], t.storage_offset(), t.shape, t.stride())
        return values.conj() if t.is_conj() else torch._neg_view(values) if t.is_neg() else values

    def _placed(self, values):
        if not isinstance(values, torch.Tensor):
            return values
        assert not (self.is_mps and values.dtype in (torch.float64, torch.complex128)), "MPS lacks float64"
        t = torch.empty_like(values, device=DEVICE)
        self._values(t).copy_(values)
        return t

    @conjugating()
    def run(self, operation, args, kwargs):
        name, target = operation.overloadpacket.__name__, kwargs.get("device")
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        is_view = operation.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in operation.tags
        if is_view or not (target == DEVICE or any(map(is_resident, tensors))):
            return operation(*args, **kwargs)
        if name not in ("copy_", "_to_copy") and "index" not in name:
            assert all(t.is_meta or not t.dim() for t in tensors), f"{name} mixes devices"
        if self.is_mps:
            assert name not in MISSING, f"MPS lacks {name}"
            assert not (name in REAL_ONLY and args[0].is_complex()), f"MPS lacks a complex {name}"
        leaves = target not in (None, DEVICE)
        self.operations.append(name)
        self.waits += [name] * (name in READS or name in MISSING or leaves)
        on_cpu = tree_map(self._values, (args, kwargs if target is None else {**kwargs, "device": "cpu"}))
        result = operation(*on_cpu[0], **on_cpu[1])
        if result is not None and operation._schema.is_mutable:
            return kwargs.get("out", args[0])
        return result if leaves else tree_map(self._placed, result)


def is_resident(value):
    return isinstance(value, torch.Tensor) and value.is_meta


@contextlib.contextmanager
def stand_in(kind):
    """The device: as `"mps"`, or as `"cuda"`, which has float64 and every operation."""
    device = Device(kind == "mps")
    lacking = {"float64", "complex algebra", *devices._RECENT} if device.is_mps else set()
    with mock.patch.dict(devices.LACKING, meta=lacking), _WithValues(), Intercepted(device.run):
        yield device
