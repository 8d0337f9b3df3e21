"""What a device lacks, and PyTorch's functions with whatever that is done on the CPU instead."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Gamma

from .modes import is_eager
from .private import private

_has_kernel = private("torch:_C._dispatch_has_kernel_for_dispatch_key", lambda *_: False)
# The operators that came to MPS after PyTorch 2.9, or have yet to.
_RECENT = (
    *("linalg_qr", "_linalg_eigh", "_linalg_svd", "linalg_matrix_exp"),
    *("cholesky_inverse", "linalg_lu_solve", "_assert_async.msg", "_standard_gamma"),
)
# By the type of device. It is asked for now, since a compiled function could not.
LACKING = {
    "mps": {"float64", "complex algebra", *(op for op in _RECENT if not _has_kernel(f"aten::{op}", "MPS"))}
}


def lacks(x: Tensor, feature: str | None) -> bool:
    return feature in LACKING.get(x.device.type, ())


def wide_dtype(x: Tensor) -> torch.dtype:
    """The most precise dtype that can hold `x` on its device."""
    if lacks(x, "float64"):
        return torch.complex64 if x.is_complex() else torch.float32
    return torch.complex128 if x.is_complex() else torch.float64


def product_dtype(x: Tensor) -> torch.dtype:
    """A dtype in which matrix products keep the digits of `x`. A GPU may be set to keep only three."""
    is_exact = x.is_cpu or (x.is_cuda and is_eager() and torch.backends.cuda.matmul.fp32_precision != "tf32")
    return x.dtype if is_exact else wide_dtype(x)


def on_cpu(function: Callable[..., Any], *tensors: Tensor, **options: Any) -> Any:
    """`function` of float64 copies on the CPU, with its results brought back to the first of `tensors`."""
    like = tensors[0]

    def back(part: Tensor) -> Tensor:
        dtype = {torch.complex128: like.dtype, torch.float64: like.real.dtype}.get(part.dtype, part.dtype)
        return part.to(dtype).to(like.device)

    result = function(*[copy.to(wide_dtype(copy)) for copy in map(Tensor.cpu, tensors)], **options)
    return back(result) if isinstance(result, Tensor) else tuple(map(back, result))


def _anywhere(function: Callable[..., Any], operator: str | None = None) -> Callable[..., Any]:
    def run(x: Tensor, *others: Tensor, **options: Any) -> Any:
        if lacks(x, "complex algebra" if x.is_complex() else operator):
            return on_cpu(function, x, *others, **options)
        return function(x, *others, **options)

    return run


# Each takes its options by name, and may return a plain tuple.
qr = _anywhere(torch.linalg.qr, "linalg_qr")
eigh = _anywhere(torch.linalg.eigh, "_linalg_eigh")
eigvalsh = _anywhere(torch.linalg.eigvalsh, "_linalg_eigh")
svd = _anywhere(torch.linalg.svd, "_linalg_svd")
matrix_exp = _anywhere(torch.linalg.matrix_exp, "linalg_matrix_exp")
cholesky_inverse = _anywhere(torch.cholesky_inverse, "cholesky_inverse")
cholesky_ex = _anywhere(torch.linalg.cholesky_ex)
inv_ex = _anywhere(torch.linalg.inv_ex)
solve_triangular = _anywhere(torch.linalg.solve_triangular)
gamma_draws = _anywhere(lambda shape: Gamma(shape, 1.0, validate_args=False).rsample(), "_standard_gamma")
_solve_ex = _anywhere(torch.linalg.solve_ex)
_differentiable_solve_ex = _anywhere(torch.linalg.solve_ex, "linalg_lu_solve")


def solve(a: Tensor, b: Tensor) -> Tensor:
    """A⁻¹B, with no check that would wait. Only its backward pass needs `lu_solve`."""
    return (_differentiable_solve_ex if a.requires_grad or b.requires_grad else _solve_ex)(a, b)[0]
