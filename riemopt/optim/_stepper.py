"""Stepping one parameter, on whichever back end suits it."""

import contextlib
import math
from typing import Any

import torch

from riemopt._compiler import UnfitTensor, backend_for, ops, read_constants, split_constants
from riemopt._support.modes import is_eager_cpu, is_transformed
from riemopt._support.tensors import write_mark
from riemopt.manifolds._foreign.fsdp import opened
from riemopt.manifolds._foreign.protocol import ProtocolGeometry

from . import _fused_backend, _torch_backend
from ._held import HeldParameter
from ._layout import as_real
from ._rule import Rule, advance
from ._selection import ALL_ROWS, Selection, narrow

Tensor = torch.Tensor


class Stepper(HeldParameter):
    """Tries a kernel, then the traced program, and then the formula itself."""

    def step(
        self,
        rule: Rule,
        constants: list[float] | None,
        selection: Selection,
        gradient: Tensor,
        differentiable: bool,
    ) -> tuple[int, Selection]:
        """Move the selected rows. Returns how many were left for being invalid, and those that moved."""
        if self.drifted:
            self.drifted = False
            self.stabilize(self.state, ALL_ROWS)
        # The commonest step, which is bound by Python if it is small. The kernel checks its tensors.
        if selection is ALL_ROWS and self.is_direct and not differentiable and backend_for(self.p) == "llvm":
            try:
                invalid = self._launch_on_cpu(rule, constants, self.p, self.state, gradient, selection)
            except UnfitTensor:
                pass
            else:
                self.mark = self.is_curved and write_mark(self.p)
                return invalid, selection
        if self.sharded:
            with opened([self.p, *self.state.values()], self.layout.point_ndim) as (x, *parts):
                state = dict(zip(self.state, parts, strict=True))
                result = self._step(rule, constants, x, state, gradient, selection, differentiable)
        else:
            result = self._step(rule, constants, self.p, self.state, gradient, selection, differentiable)
        if self.is_curved and not torch.compiler.is_dynamo_compiling():
            self.mark = write_mark(self.p)
        return result

    def _step(
        self,
        rule: Rule,
        constants: list[float] | None,
        x: Tensor,
        state: dict[str, Tensor],
        gradient: Tensor,
        selection: Selection,
        differentiable: bool,
    ) -> tuple[int, Selection]:
        if gradient.numel() == 0:
            return 0, selection
        layout = self.local_layout
        if not differentiable and gradient.dtype is x.dtype:
            for backend in self._backends(x, selection):
                # A kernel judges each point alone, so it cannot hold back the rest of a row.
                if layout.units_per_row > 1 and is_eager_cpu(x) and not gradient.sum().isfinite():
                    break
                try:
                    if backend == "llvm":
                        return self._launch_on_cpu(rule, constants, x, state, gradient, selection), selection
                    return self._launch(backend, rule, x, state, gradient, selection)
                except UnfitTensor:
                    pass
            with contextlib.suppress(UnfitTensor):
                may_split = self.split and selection.is_everything
                if may_split and self._step_split(rule, constants, x, state, gradient):
                    return 0, selection

        geometry, limit = self.current_geometry(), self.limit

        def formula(x: Tensor, state: dict[str, Tensor]) -> Any:
            real_gradient = as_real(gradient).to(x.dtype)
            y, state, valid = advance(geometry, rule, x, real_gradient, state, limit, len(layout.unit_shape))
            if isinstance(geometry, ProtocolGeometry) or not (x.is_cpu or geometry.flat):
                # Someone else's retraction may overflow, and off the CPU a singular frame has no Q.
                for result in (y, *[state[name] for name in self.tangents]):
                    valid = valid & (ops.peak(result, len(layout.unit_shape)) < math.inf)
            return y, state, valid

        tally = None if is_transformed() else self.skipped
        invalid, written = _torch_backend.run(
            formula, geometry, layout, x, state, selection, differentiable, tally
        )
        return invalid, Selection(selection.index, written)

    def _launch_on_cpu(
        self,
        rule: Rule,
        constants: list[float] | None,
        x: Tensor,
        state: dict[str, Tensor],
        gradient: Tensor,
        selection: Selection,
    ) -> int:
        """A small step is bound by Python, so this keeps its numbers from one step to the next."""
        indexed = selection.index is not None
        kernel = self.kernels.get(indexed)
        if kernel is None:
            geometry = _fused_backend.TANGENT_SPACE if self.split else self.geometry
            form = _fused_backend.Form("llvm", indexed)
            kernel = _fused_backend.step_kernel(form, geometry, rule, self.local_layout, self.kernel_limit)
            self.kernels[indexed] = kernel
        if self.has_constants:
            key = self.manifold._geometry_key()
            if key is None or key != self.geometry_key:
                self.geometry_key, self.constants = key, read_constants(self.current_geometry())
        constants = [*self.constants, *(constants or read_constants(rule)), self.kernel_limit.size]
        return kernel(x, state.values(), selection, [gradient.contiguous()], constants)

    def _launch(
        self,
        backend: str,
        rule: Rule,
        x: Tensor,
        state: dict[str, Tensor],
        gradient: Tensor,
        selection: Selection,
    ) -> tuple[int, Selection]:
        """As `step`, on any device. Learning rates and curvatures that are tensors stay there."""
        tally = held_back = None
        if not is_eager_cpu(x):
            tally = self.skipped.opened()
            if self.local_layout.units_per_row > 1:
                is_finite = gradient.flatten(1).isfinite().all(1)
                held_back = ~is_finite if selection.mask is None else ~is_finite & selection.mask
                selection = narrow(selection, is_finite)
        form, rows, live, floats = self.arrange(backend, rule, x, selection)
        inputs = [gradient.contiguous(), *live]
        invalid = self.kernel(form, rule)(x, state.values(), rows, inputs, floats, tally)
        if held_back is not None:
            self.skipped.count += held_back.sum()
        return invalid, selection

    def arrange(self, backend: str, rule: Rule, x: Tensor, selection: Selection) -> tuple[Any, ...]:
        numbers = [*split_constants((self.current_geometry(), rule))[1], self.limit.size]
        return _fused_backend.arrange(backend, x, selection, numbers)

    def kernel(self, form: _fused_backend.Form, rule: Rule) -> _fused_backend.RowKernel:
        if form not in self.kernels:
            settings = self.current_geometry(), rule, self.local_layout, self.limit
            self.kernels[form] = _fused_backend.step_kernel(form, *settings)
        return self.kernels[form]

    def _step_split(
        self, rule: Rule, constants: list[float] | None, x: Tensor, state: dict[str, Tensor], gradient: Tensor
    ) -> bool:
        """For large matrices: the geometry through BLAS, and the rule in a kernel. False if it declines."""
        if backend_for(x) != "llvm" or torch.is_autocast_enabled("cpu"):
            return False
        geometry, x = self.geometry, x.detach()
        gradient = geometry.egrad2rgrad(x, gradient.detach())
        # The kernel leaves a bad matrix alone, but would go on with the rest of a stack.
        if self.layout.has_rows and not math.isfinite(gradient.sum().item()):
            return False
        displacement = x.new_empty(x.shape)
        if self._launch_on_cpu(rule, constants, displacement, state, gradient, ALL_ROWS):
            return False
        tangents = [state[name] for name in self.tangents]
        y, carried = geometry.move(x, displacement, tangents)
        for target, value in zip([x, *tangents], [y, *carried], strict=True):
            target.copy_(value)
        return True
