"""Before a kernel first runs on a GPU, it must match PyTorch operations on a small input of its own.

The input is made up, so that it is well conditioned whatever the user's is. A program is only arithmetic,
and does not mind that these points are on no manifold.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from riemopt._support.warn import warn_caller

from ..program import Operand, Program
from ..unfused.kernel import UnfusedKernel
from ..walk import Walk, contiguous_strides
from .tile import Pattern, Tiling

# The interpreter runs no machine code, so it has nothing of its own to get wrong.
TRUSTED_DEVICES = ("cpu",)
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 1e-4, torch.float64: 1e-9}

# A smaller constant, such as the rate of a warm-up, would hide the work that it scales.
_LEAST = 0.05
# Of very long rows, one is enough to make up.
_MOST_NUMBERS = 1 << 21

_has_warned = False

Code = TypeVar("Code")


def checked(device: torch.device, build: Callable[[], Code], test: Callable[[Code], None]) -> Code | None:
    """The code that `build` makes; or None, with one warning for the process, if it fails or is wrong."""
    global _has_warned
    try:
        code = build()
        if device.type not in TRUSTED_DEVICES:
            test(code)
        return code
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compilers and the driver each raise their own
        if not _has_warned:
            _has_warned = True
            message = "a Triton kernel cannot be used here, so riemopt takes slower PyTorch operations for it"
            warn_caller(f"{message}. {type(error).__name__}: {error}", RuntimeWarning)
        return None


def compare(variant: Any, tensors: Sequence[Tensor], constants: Sequence[float]) -> None:
    """Raise unless `variant` matches PyTorch's CPU operations."""
    trial = Trial(variant.program, variant.pattern, variant.tiling, tensors, constants)
    if trial.walk is None:
        variant.on_rows(trial.count, trial.tensors, trial.constants, trial.tally)
    else:
        variant.on_walk(trial.walk, trial.tensors, trial.constants)
    trial.judge()


class Trial:
    """Made-up `tensors`, `constants` and a `tally`. Of the tensors `given`, it reads the shared ones."""

    def __init__(
        self,
        program: Program,
        pattern: Pattern,
        tiling: Tiling,
        given: Sequence[Tensor],
        constants: Sequence[float],
    ) -> None:
        self.constants = [math.copysign(max(abs(constant), _LEAST), constant) for constant in constants]
        self._program, widest = program, max(operand.size for operand in program.operands.values())
        # Two whole tiles and a part of one.
        self.count = count = min(2 * tiling.points + 3, max(_MOST_NUMBERS // widest, 1))
        self.walk = walk = _small_walk(program, pattern, count) if pattern.rank else None
        generator = torch.Generator().manual_seed(0)
        self._expected = []
        for (name, operand), tensor in zip(program.operands.items(), given, strict=True):
            if operand.shared:
                self._expected.append(
                    (number := tensor.detach().cpu()).abs().clamp_min(_LEAST).copysign(number)
                )
            elif any(other.index == name for other in program.operands.values()):
                self._expected.append(torch.randperm(count, generator=generator, device="cpu"))
            else:
                rows = count if walk is None else walk.rows(name) if operand.strided else walk.count
                self._expected.append(_made_up(operand, rows, generator))
        inputs = [
            t for name, t in zip(program.operands, self._expected, strict=True) if name not in program.written
        ]
        for gradient in [
            t for t in inputs if t.dim() == 2 and t.is_floating_point() and program.valid.inputs
        ]:
            gradient[1:2, -1] = math.nan
        self.tensors = [tensor.to(given[0].device, copy=True) for tensor in self._expected]
        self.tally = torch.zeros((), dtype=torch.int64, device=given[0].device)

    def judge(self) -> None:
        """Raise unless the kernel has done to the tensors what PyTorch's CPU operations do."""
        plain, tally = UnfusedKernel(self._program), torch.zeros((), dtype=torch.int64, device="cpu")
        if self.walk is None:
            plain(self.count, self._expected, self.constants, tally)
        else:
            plain.along(self.walk)(self._expected, self.constants)
        if int(self.tally) != int(tally):
            raise ArithmeticError(f"it finds {int(self.tally)} invalid points in place of {int(tally)}")
        for name, got, wanted in zip(self._program.operands, self.tensors, self._expected, strict=True):
            if not _agree(got.cpu(), wanted):
                raise ArithmeticError(f"its values of {name!r} differ from PyTorch's")


def _small_walk(program: Program, pattern: Pattern, count: int) -> Walk:
    """A walk with this pattern, over operands that are packed without gaps."""
    sizes = (*[2] * (pattern.rank - 1), count)
    strides = {}
    for name, steps in pattern.strides:
        size = program.operands[name].size
        # The axis whose stride is the size of a row must be the innermost.
        order = sorted((axis for axis, step in enumerate(steps) if step != 0), key=lambda a: steps[a] == size)
        packed = dict(zip(order, contiguous_strides([*(sizes[axis] for axis in order), size]), strict=False))
        strides[name] = tuple(
            packed.get(axis, 0) if step is None else step for axis, step in enumerate(steps)
        )
    return Walk(sizes, strides)


def _made_up(operand: Operand, rows: int, generator: torch.Generator) -> Tensor:
    """Rows of many lengths below 1. Two in three are positive, as a square or a step size must be."""
    uniform = torch.rand(rows, operand.size, dtype=torch.float64, generator=generator, device="cpu")
    if operand.dtype == torch.bool:
        return uniform < 0.75
    if operand.dtype == torch.int64:
        return (5 * uniform).long()
    uniform[2::3] = 2 * uniform[2::3] - 1
    lengths = 0.5 ** (1 + torch.arange(rows, device="cpu") % 5)
    return (uniform * lengths[:, None] / math.sqrt(operand.size)).to(operand.dtype)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    tolerance, sizes = _TOLERANCES[expected.dtype], expected.nan_to_num(0, 0, 0).abs()
    # A number that has cancelled is judged by the others in its row, or by those of a typical row.
    scale = torch.maximum(sizes.amax(-1, keepdim=True), sizes.median()) if sizes.dim() else sizes
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return bool((is_same | ((actual - expected).abs() <= tolerance * scale)).all())
