"""Running a step on chosen rows as one traced program: a fused kernel, or its PyTorch operations."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from riemopt._compiler import (
    HAS_TRITON,
    Operand,
    Program,
    Result,
    UnfitTensor,
    bind_constants,
    kernel_for,
    split_constants,
)
from riemopt._compiler.ops import Value
from riemopt._support.modes import is_eager_cpu
from riemopt.manifolds._formulas.geometry import Geometry

from ._layout import Layout
from ._rule import Limit, Rule, Slot, advance, settle
from ._selection import Selection, without_repeats

Tensor = torch.Tensor
Formula = Callable[[dict[str, Value], list[Value]], Result]


def obstacle(p: Tensor, geometry: Geometry, layout: Layout) -> str | None:
    """Why `p` has no fused kernel, or None if it has one."""
    if not (p.is_cpu or p.is_cuda):
        return f"it is on {p.device}, and kernels run on the CPU and on CUDA and ROCm devices"
    if p.is_cuda and not HAS_TRITON:
        return f"it is on {p.device}, and Triton is not installed"
    return tracing_obstacle(p, geometry, layout)


def tracing_obstacle(p: Tensor, geometry: Geometry, layout: Layout) -> str | None:
    if p.dtype not in (torch.float32, torch.float64):
        return f"it is {p.dtype}, and kernels take float32 and float64"
    if not geometry.fusable(layout.unit_shape):
        return "its manifold has no kernel for points of this shape"
    return None


@dataclass(frozen=True)
class _TangentSpace(Geometry):
    """One tangent space of an embedded metric, in which "moving" only reports the displacement."""

    conformal = True
    keeps_precision = True

    def move(self, x: Value, u: Value, vectors: Sequence[Value]) -> tuple[Value, list[Value]]:
        return u, list(vectors)


TANGENT_SPACE = _TangentSpace()


class Form(NamedTuple):
    """What chooses a kernel, besides its formula.

    Attributes:
        live: The place among the formula's numbers, and the dtype, of each that stays on the device.
    """

    backend: str
    indexed: bool
    masked: bool = False
    live: tuple[tuple[int, torch.dtype], ...] = ()


def arrange(
    backend: str, x: Tensor, selection: Selection, numbers: Sequence[float | Tensor]
) -> tuple[Form, Selection, list[Tensor], list[float]]:
    """The form of a launch, its rows, and its numbers as tensors and floats. Reads nothing from a GPU."""
    live, floats = {}, []
    for place, number in enumerate(numbers):
        if isinstance(number, Tensor) and backend != "llvm" and number.device == x.device:
            live[place] = number.detach() if number.dtype is torch.float64 else number.detach().float()
        else:
            floats.append(number.item() if isinstance(number, Tensor) else number)
    if backend == "triton" and selection.index is not None and not is_eager_cpu(x):
        selection = without_repeats(selection, len(x))
    dtypes = tuple((place, tensor.dtype) for place, tensor in live.items())
    form = Form(backend, selection.index is not None, selection.mask is not None, dtypes)
    return form, selection, list(live.values()), floats


class RowKernel:
    """A formula on a parameter and its state, which are then `"x"` and the names in `slots`.

    Args:
        key: Tells this formula from all others.
        numbers: How many numbers the formula takes at each call.
        inputs: The names of any further operands, which have a point for each that is chosen.
    """

    def __init__(
        self,
        form: Form,
        key: Hashable,
        formula: Formula,
        numbers: int,
        geometry: Geometry,
        layout: Layout,
        slots: dict[str, Slot | None],
        inputs: Sequence[str] = (),
        dtype: torch.dtype = torch.float64,
        is_moderate: bool = False,
    ) -> None:
        def with_live_numbers(t: dict[str, Value], constants: list[Value]) -> Result:
            for place, _ in form.live:
                constants.insert(place, t[f"number {place}"])
            return formula(t, constants)

        def trace() -> Program:
            index = "index" if form.indexed else None
            unit = (layout.unit_size,) if geometry.is_vector else layout.unit_shape
            operands = {"x": Operand(layout.dtype, unit, index)}
            for name, slot in slots.items():
                per_point = slot is None or (slot is Slot.SQUARE and not layout.flat)
                operands[name] = Operand(layout.slot_type(slot)[1], () if per_point else unit, index)
            operands |= {"index": Operand(torch.int64)} if form.indexed else {}
            operands |= {"mask": Operand(torch.bool)} if form.masked else {}
            operands |= {name: Operand(layout.dtype, unit) for name in inputs}
            operands |= {f"number {place}": Operand(kind, shared=True) for place, kind in form.live}
            mask = "mask" if form.masked else None
            program = Program(
                with_live_numbers, operands, constants=numbers - len(form.live), dtype=dtype, mask=mask
            )
            program.is_moderate = is_moderate
            return program

        self.kernel = kernel_for(form.backend, (key, form, layout.dtype, layout.unit_shape), trace)
        self.layout = layout

    def __call__(
        self,
        p: Tensor,
        state: Iterable[Tensor],
        selection: Selection,
        inputs: list[Tensor],
        *numbers_and_tally: Any,
    ) -> int:
        """Run on the selected rows, with the inputs and then the live numbers; as a kernel returns."""
        if self.kernel is None:
            raise UnfitTensor("no kernel can be built in this process")
        index, mask, units = selection.index, selection.mask, self.layout.units_per_row
        if mask is not None:
            inputs = [(mask if units == 1 else mask.repeat_interleave(units)).contiguous(), *inputs]
        if index is None:
            count = p.numel() // self.layout.unit_size
        else:
            if units > 1:
                index = (index[:, None] * units + torch.arange(units, device=index.device)).flatten()
            count, inputs = len(index), [index, *inputs]
        if p.is_contiguous():
            return self.kernel(count, [p, *state, *inputs], *numbers_and_tally)
        x = p.detach().contiguous()
        invalid = self.kernel(count, [x, *state, *inputs], *numbers_and_tally)
        p.detach().copy_(x)
        return invalid


def step_kernel(form: Form, geometry: Geometry, rule: Rule, layout: Layout, limit: Limit) -> RowKernel:
    """`advance` on a gradient. Its numbers are the geometry's, the rule's and the limit's size."""
    slots = layout.slots(rule)
    key, values = split_constants((geometry, rule))

    def formula(t: dict[str, Value], numbers: list[Value]) -> Result:
        bound_geometry, bound_rule = bind_constants(key, iter(numbers))
        state, bound_limit = {name: t[name] for name in slots}, limit._replace(size=numbers[-1])
        y, state, valid = advance(bound_geometry, bound_rule, t["x"], t["grad"], state, bound_limit, 1)
        return Result({"x": y, **state}, valid)

    dtype = layout.real_dtype if geometry.keeps_precision else torch.float64
    numbers, is_moderate = len(values) + 1, rule.has_moderate_steps()
    name = key, limit.headroom, limit.checks_step
    return RowKernel(form, name, formula, numbers, geometry, layout, slots, ["grad"], dtype, is_moderate)


def run_settle(
    backend: str,
    geometry: Geometry,
    layout: Layout,
    p: Tensor,
    tangents: dict[str, Tensor],
    selection: Selection,
) -> int:
    """Put the selected rows back on the manifold; returns how many are known to be too degenerate."""
    key, values = split_constants(geometry)
    slots: dict[str, Slot | None] = {f"tangent{i}": Slot.TANGENT for i in range(len(tangents))}

    def formula(t: dict[str, Value], numbers: list[Value]) -> Result:
        y, state, valid = settle(bind_constants(key, iter(numbers)), t["x"], {n: t[n] for n in slots})
        return Result({"x": y, **state}, valid)

    form, selection, live, floats = arrange(backend, p, selection, values)
    kernel = RowKernel(form, (key, len(slots)), formula, len(values), geometry, layout, slots)
    return kernel(p, tangents.values(), selection, live, floats)
