"""A small compiler from formulas to fused kernels.

A formula is written in `ops`. `graph` records it, `autodiff` differentiates it, `program` ties it to
operands, and `schedule` splits it into sweeps, for which a back end writes code: `llvm` for the CPU, and
`triton` for GPUs. `unfused` runs the same program as PyTorch operations, and `plain` the formula itself.

Other folders take `ops`, `backend` and the names below. `evaluate` and `Maps` run maps, with gradients.
`kernel_for` gives a kernel of any other `Program`, which raises `UnfitTensor` rather than touch anything
but plain memory. Both leave to PyTorch whatever they cannot serve. A `Bundle` runs many of Triton's at once.
"""

from .cache import HAS_TRITON, WORTH_TRACING, backend_for, kernel_for
from .constants import bind_constants, read_constants, split_constants
from .fuse import Maps, evaluate
from .memory import UnfitTensor, overlapping
from .program import Operand, Program, Result
from .sparse import sum_by_row
from .triton.bundle import Bundle, Member

__all__ = [
    "HAS_TRITON",
    "WORTH_TRACING",
    "Bundle",
    "Maps",
    "Member",
    "Operand",
    "Program",
    "Result",
    "UnfitTensor",
    "backend_for",
    "bind_constants",
    "evaluate",
    "kernel_for",
    "overlapping",
    "read_constants",
    "split_constants",
    "sum_by_row",
]
