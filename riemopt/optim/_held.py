"""What an optimiser knows of one parameter, and how it keeps that parameter on its manifold."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from riemopt._compiler import WORTH_TRACING, UnfitTensor, backend_for, split_constants
from riemopt._params.replicas import rows_of_all
from riemopt._support.modes import is_eager, is_eager_cpu
from riemopt._support.tensors import write_mark
from riemopt.manifolds._foreign.fsdp import cut_axis, is_sharded, opened
from riemopt.manifolds._foreign.protocol import ProtocolGeometry
from riemopt.manifolds._formulas.geometry import FlatGeometry, Geometry, wide_dtype
from riemopt.manifolds._methods.membership import check_points
from riemopt.manifolds.euclidean import Euclidean
from riemopt.manifolds.positive import Positive

from . import _fsdp, _fused_backend, _torch_backend
from ._layout import Layout, as_real
from ._rule import Rule, gradient_limit, settle, tangent_slots
from ._selection import ALL_ROWS, Selection, narrow, select
from ._skips import Tally

Tensor = torch.Tensor


def _check_decay(geometry: ProtocolGeometry, x: Tensor, name: str) -> None:
    try:
        geometry.outward(as_real(x.detach()))
    except NotImplementedError:
        raise ValueError(
            f"weight_decay needs the logmap and origin of the {geometry.manifold}, which lacks them; "
            f"put {name} in a group with weight_decay=0"
        ) from None


class HeldParameter:
    """Everything about a parameter's step that holds from one step to the next.

    Attributes:
        choice: The place among `rules` of the first that takes the parameter, and so steps it.
        skipped: Counts the invalid rows of steps that cannot say so at once. Whoever steps sets it.
    """

    skipped: Tally

    def __init__(
        self, p: Tensor, manifold: Any, rules: Sequence[Rule], *, name: str, fused: bool | None = None
    ) -> None:
        self.p, self.manifold, self.name = p, manifold, name
        self.situation: tuple[Any, ...] = ()
        check_points(manifold, p, name)
        offers = ((i, rule, rule.geometry(manifold, p)) for i, rule in enumerate(rules))
        self.choice, rule, self.geometry = next((i, r, found) for i, r, found in offers if found is not None)
        self.rule = rule
        self.layout = Layout(p, manifold, self.geometry)
        self.sharded = is_sharded(p)
        self.is_gathered = self.sharded and cut_axis(p, self.layout.point_ndim) is not None
        self.is_curved, self.is_positive = not isinstance(manifold, Euclidean), isinstance(manifold, Positive)
        self.is_ordinary = not (self.sharded or p.is_complex())
        x = _fsdp.local(p, self.is_gathered)
        # A curvature can be learned or loaded between steps.
        self.has_constants = dataclasses.is_dataclass(self.geometry) and bool(
            split_constants(self.geometry)[1]
        )
        self.has_row_constants = len(self.geometry.head_shape()) == x.dim() > manifold.ndim
        if rule.weight_decay is not None and isinstance(self.geometry, ProtocolGeometry):
            _check_decay(self.geometry, x, name)
        self.local_layout = Layout(x, manifold, self.geometry) if self.sharded else self.layout
        self.slots = list(self.layout.slots(rule))
        self.tangents = tangent_slots(rule, self.geometry)
        obstacle = _fused_backend.obstacle(x, self.geometry, self.layout)
        if fused and obstacle is not None:
            raise RuntimeError(f"fused=True, but {name} has no fused kernel: {obstacle}; use fused=None")
        self.fused = fused is not False and obstacle is None
        self.is_direct = self.fused and self.layout.units_per_row == 1 and x.numel() > 0 and not self.sharded
        is_half = p.itemsize == 2 and fused is None and type(self.geometry) is FlatGeometry
        self.can_be_bundled = self.is_direct or (is_half and x.numel() > 0 and not self.sharded)
        # A rule that needs only lengths can run in a kernel even where the geometry cannot.
        self.split = (
            fused is None
            and x.is_cpu
            and _fused_backend.obstacle(x, _fused_backend.TANGENT_SPACE, self.layout) is None
            and getattr(manifold, "embedded", False)
            and manifold.compact
            and not (
                self.fused
                or self.has_constants
                or rule.projects
                or isinstance(self.geometry, ProtocolGeometry)
            )
        )
        # Without a fused kernel, the traced program of a table of vectors still beats its formula.
        self.is_traced = (
            _fused_backend.tracing_obstacle(x, self.geometry, self.layout) is None
            and self.geometry.is_vector
            and self.layout.unit_size > 1
            and (x.numel() >= WORTH_TRACING or not x.is_cpu)
        )
        stepped = _fused_backend.TANGENT_SPACE if self.split else self.geometry
        sizes = self.layout.real_dtype, max(self.layout.unit_size, 1), torch.finfo(wide_dtype(x)).bits == 64
        self.limit, self.kernel_limit = (gradient_limit(rule, g, *sizes) for g in (self.geometry, stepped))
        self.kernels: dict[Any, _fused_backend.RowKernel] = {}
        self.state: dict[str, Tensor] = {}
        self.drifted = False
        # The `write_mark` that our last write left, until which the points need no check.
        self.mark: object = None
        self.geometry_key: object = None
        self.constants: list[float] = []

    def prepare(self, state: dict[str, Tensor], rule: Rule) -> None:
        """Take `state` as the parameter's, making or checking whatever is new in it."""
        for name in self.slots:
            if state.get(name, self) is not self.state.get(name):
                self.layout.prepare_state(state, rule, self.p, self.name)
                self.state = {name: state[name] for name in self.slots}
                break

    def current_geometry(self) -> Geometry:
        geometry: Any = self.rule.geometry(self.manifold, self.p) if self.has_constants else self.geometry
        is_split = self.sharded and self.has_row_constants and not self.is_gathered
        return _fsdp.local_constants(self.p, geometry) if is_split else geometry

    def choose(self, rows: Tensor | None, lazy: bool) -> tuple[Selection, Tensor]:
        gradient: Any = self.p.grad
        if rows is None and not (lazy or self.sharded or gradient.is_sparse):
            return ALL_ROWS, gradient
        if self.sharded:
            gradient = _fsdp.local(gradient.redistribute(placements=self.p.placements), self.is_gathered)  # type: ignore[attr-defined]
            rows = rows if rows is None or self.is_gathered else _fsdp.local_rows(self.p, rows)
        elif rows is not None:
            rows = rows_of_all(self.p, rows)
        selection, gradient = select(gradient, rows, lazy, self.layout.has_rows)
        if self.has_row_constants and selection.index is not None:
            gradient = gradient.new_zeros(self.p.shape).index_copy_(0, selection.index, gradient)
        return self._whole_if_needed(selection), gradient

    def _whole_if_needed(self, selection: Selection) -> Selection:
        """Rows that each have their own curvature must stay in line with it, so a mask picks them."""
        if not self.has_row_constants or selection.index is None:
            return selection
        mask = torch.zeros(len(self.p), dtype=torch.bool, device=self.p.device)
        return Selection(
            mask=mask.index_put_((selection.index,), ~mask[0] if selection.mask is None else selection.mask)
        )

    def _backends(self, x: Tensor, selection: Selection) -> tuple[str, ...]:
        """The back ends that may be able to move these rows by a traced program, the fastest first."""
        # Copying a strided table in and out would cost more than its few chosen rows.
        if selection.index is not None and not x.is_contiguous():
            return ()
        backend = backend_for(x) if self.fused else None
        if backend is None or (backend == "llvm" and selection.mask is not None):
            return ("torch",) if self.is_traced and is_eager() else ()
        return (backend, "torch") if self.is_traced else (backend,)

    def due(self, moved: Selection, period: int) -> Selection:
        """Of the rows that moved, those whose count has reached a multiple of `period`."""
        counts = _fsdp.local(self.state["step"], self.is_gathered)
        counts = counts.reshape(-1, self.local_layout.units_per_row if self.layout.has_rows else 1)[:, 0]
        due = (counts if moved.index is None else counts.index_select(0, moved.index)) % period == 0
        if moved.mask is not None:
            due = due & moved.mask
        if not self.layout.has_rows and not (is_eager_cpu(due) and due.all()):
            return Selection(mask=due)
        return narrow(Selection(moved.index) if moved.mask is not None else moved, due)

    def stabilize(self, state: dict[str, Tensor], selection: Selection) -> None:
        """Project the selected rows and their tangent state, however far off they are."""
        geometry = self.current_geometry()
        # Only a wide geometry's projection is the manifold's own, wherever it is defined at all.
        if not (geometry.wide and self.settle(state, selection, geometry)):
            self.settle(state, selection, ProtocolGeometry(self.manifold, self.p.is_complex()))

    def settle(self, state: dict[str, Tensor], selection: Selection, geometry: Geometry) -> bool:
        """Project by `geometry`'s own formula, made for rounding drift. Returns whether all went well."""
        names = [name for name in self.tangents if name in state]
        is_trusted = not torch.compiler.is_dynamo_compiling() and self.mark == write_mark(self.p)
        with opened([self.p, *[state[name] for name in names]], self.layout.point_ndim) as (x, *parts):
            went_well = self._settle(x, dict(zip(names, parts, strict=True)), selection, geometry)
        if is_trusted:
            self.mark = write_mark(self.p)
        return went_well

    def _settle(
        self, x: Tensor, tangents: dict[str, Tensor], selection: Selection, geometry: Geometry
    ) -> bool:
        selection = self._whole_if_needed(selection)
        index, mask = selection.index, selection.mask
        if self.layout.flat or x.numel() == 0 or (index is not None and len(index) == 0):
            return True
        if mask is not None and is_eager_cpu(mask) and not mask.any():
            return True
        layout = self.local_layout
        for backend in self._backends(x, selection) if geometry.fusable(layout.unit_shape) else ():
            with contextlib.suppress(UnfitTensor):
                return not _fused_backend.run_settle(backend, geometry, layout, x, tangents, selection)
        formula = functools.partial(settle, geometry)
        return not _torch_backend.run(formula, geometry, layout, x, tangents, selection)[0]
