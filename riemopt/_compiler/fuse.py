"""A geometry's formula as one kernel forward and one backward, wherever kernels can serve."""

import contextlib
import contextvars
import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat, starmap
from typing import Any

import torch
from torch import Tensor

from riemopt._support.devices import wide_dtype
from riemopt._support.hot_path import allocator, eager_apply
from riemopt._support.modes import has_forward_derivatives, is_eager

from . import backend
from .cache import WORTH_TRACING, backend_for
from .constants import bind_constants, split_constants
from .maps import Map, Plan, plan_map
from .memory import Proof, UnfitTensor
from .ops import Value
from .plain import evaluate_plainly

# A call on fewer numbers than this is seldom repeated often enough to repay a compilation, unless it trains.
_WORTH_FUSING = 256
_WORTH_FUSING_SELDOM = 1 << 18
_MOST_KEYS, _MOST_SITES_FOR_A_KEY = 1024, 16

_sites: dict[tuple[Any, ...], list["_Site"]] = {}
_kinds: dict[tuple[Any, ...], object] = {}
_is_seldom = contextvars.ContextVar("is_seldom", default=False)


@contextlib.contextmanager
def seldom_called() -> Iterator[None]:
    """A context whose maps run only a few times, as when a density is checked, so that few repay a kernel."""
    token = _is_seldom.set(True)
    try:
        yield
    finally:
        _is_seldom.reset(token)


def evaluate(
    geometry: Any, method: str, operands: Sequence[Value], dtype: torch.dtype, *, keepdim: bool = True
) -> Value:
    """`geometry.method(*operands)` for each point of a broadcast, computed in float64 and rounded once.

    Args:
        geometry: A dataclass of constants, whose methods are written in `ops`.
        operands: Floats, and tensors whose last axis holds a vector or one number. The first is a tensor.
        dtype: That of the results.
        keepdim: Whether a result of one number for each point keeps its last axis.
    """
    if not is_eager():
        return evaluate_plainly(geometry, method, operands, dtype, keepdim=keepdim)
    return Maps(geometry)(method, operands[:1], operands[1:], dtype, keepdim)


class Maps:
    """The maps of one geometry. A caller that keeps this saves taking the geometry apart at each call."""

    def __init__(self, geometry: Any) -> None:
        self.geometry = geometry
        self._structure, constants = split_constants(geometry)
        self._tensors, self._floats, self._are_floats = _sorted_out(constants)
        # Stands for the structure in keys, and is quicker to hash.
        self._kind = _kinds.setdefault((self._structure, self._are_floats), object())

    def __call__(
        self,
        method: str,
        vectors: Sequence[Tensor],
        others: Sequence[Value],
        dtype: torch.dtype,
        keepdim: bool,
    ) -> Any:
        """As `evaluate`, for operands that are the `vectors` and then the `others`."""
        if is_eager() and not has_forward_derivatives() and not is_too_seldom(vectors, others):
            more, floats, are_floats = _sorted_out(others) if others else ((), (), ())
            tensors, floats = (*vectors, *more, *self._tensors), floats + self._floats
            form = (self._kind, method, dtype, keepdim, len(vectors), are_floats)
            key = (form, backend.chosen(), tensors[0].shape)
            for site in _sites.get(key, ()):
                if site.proof.covers(tensors):
                    break
            else:
                if len(_sites) >= _MOST_KEYS:
                    _sites.clear()
                call = Map(
                    self._structure, method, operands=len(vectors) + len(others), dtype=dtype, keepdim=keepdim
                )
                are_floats = (*[False] * len(vectors), *are_floats, *self._are_floats)
                site = _add_site(_sites.setdefault(key, []), call, are_floats, tensors)
            if site is not None:
                trains = site.has_gradients and torch.is_grad_enabled()
                if (site.can_be_saved if trains else site.is_worthwhile) and (site.plan or site.build()):
                    return _apply(site, floats, *tensors) if trains else site.shown(site.run(tensors, floats))
        return evaluate_plainly(self.geometry, method, [*vectors, *others], dtype, keepdim=keepdim)


def _sorted_out(values: Sequence[Value]) -> tuple[tuple[Tensor, ...], tuple[float, ...], tuple[bool, ...]]:
    """The tensors, the floats, and which of the values are floats."""
    are_floats = tuple([isinstance(value, float) for value in values])
    tensors = tuple(compress(values, map(operator.not_, are_floats)))
    return tensors, tuple(compress(values, are_floats)), are_floats


def is_too_seldom(vectors: Sequence[Tensor], others: Sequence[Value]) -> bool:
    if not _is_seldom.get() or backend.chosen() != "auto":
        return False
    return all(v.numel() < _WORTH_FUSING_SELDOM for v in (*vectors, *others) if isinstance(v, Tensor))


class _Site:
    """A map on tensors of one layout, with everything worked out that does not depend on their values."""

    def __init__(self, call: Map, are_floats: Sequence[bool], tensors: Sequence[Tensor]) -> None:
        self.proof = Proof(tensors)
        self.call, self.are_floats = call, are_floats
        self.has_gradients = any(tensor.requires_grad for tensor in tensors)
        self.can_be_saved = not any(tensor.is_inference() for tensor in tensors)
        is_compiled = backend.chosen() == "auto" and backend_for(tensors[0]) is not None
        self.is_worthwhile = not is_compiled or any(t.numel() >= _WORTH_FUSING for t in tensors)
        self.backward_sites: list[_Site] = []
        self._allocate, self._wide = allocator(tensors[0].device), wide_dtype(tensors[0])
        # The slopes follow the values, and lack their last axis if the results do.
        values = (
            len(tensors)
            if call.wanted is None or call.keepdim
            else are_floats[: len(call.wanted)].count(False)
        )
        self._scattered = [
            i for i, t in enumerate(tensors[:values]) if t.shape[-1:] > (1,) and t.stride(-1) != 1
        ]
        tensors = [t if i < values else t.unsqueeze(-1) for i, t in enumerate(self._packed(tensors))]
        layouts = ((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors)
        self._layouts = [None if is_float else next(layouts) for is_float in are_floats]
        self.plan: Any = None
        # The back ends still to try, the fastest first.
        is_large = not tensors[0].is_cpu or any(tensor.numel() >= WORTH_TRACING for tensor in tensors)
        backends = filter(None, [backend_for(tensors[0]), "torch" if is_large else None])
        self._untried = list(backends) if len({tensor.device for tensor in tensors}) == 1 else []

    def build(self) -> Plan | None:
        """Make the kernel, if any back end can."""
        while self.plan is None and (untried := self._untried):
            # Each inner product costs PyTorch a pass or two, so there the backward pass reuses them.
            records = self._wide if untried[0] == "torch" and self.has_gradients else None
            self.plan = plan_map(untried[0], self.call, self._layouts, record_in=records)
            self._untried = untried[1:]
        return self.plan

    def _packed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [_with_contiguous_rows(t) if i in self._scattered else t for i, t in enumerate(tensors)]

    def run(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> list[Tensor]:
        results = [*starmap(self._allocate, self.plan.results)]
        self.plan.launch([*(self._packed(tensors) if self._scattered else tensors), *results], floats)
        return results

    def shown(self, results: Sequence[Tensor]) -> Any:
        """What the map returns, of all that `run` does."""
        return results[0] if self.plan.shown == 1 else tuple(results[: self.plan.shown])


def _add_site(sites: list[_Site], call: Map, are_floats: Sequence[bool], tensors: Sequence[Tensor]) -> Any:
    """A new site, or None if the tensors are not plain."""
    try:
        site = _Site(call, are_floats, tensors)
    except UnfitTensor:
        return None
    sites[:] = [site, *sites[: _MOST_SITES_FOR_A_KEY - 1]]
    return site


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    """A copy that stays broadcast wherever `tensor` is, as the slope of a sum is."""
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])]
    return distinct.contiguous().expand(tensor.shape)


class _Fused(torch.autograd.Function):
    """The backward pass computes everything again from the inputs, and from any sums that were recorded."""

    @staticmethod
    def forward(ctx: Any, site: _Site, floats: Sequence[float], *tensors: Tensor) -> Any:
        ctx.site, ctx.floats = site, floats
        results = site.run(tensors, floats)
        ctx.save_for_backward(*tensors, *results[site.plan.shown :])
        return site.shown(results)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        forward, needed, tensors = ctx.site, ctx.needs_input_grad[2:], ctx.saved_tensors + slopes
        site = None
        # A kernel's results have no derivatives of their own.
        if not torch.is_grad_enabled() and is_eager() and not has_forward_derivatives():
            for site in forward.backward_sites:
                if site.proof.covers(tensors):
                    break
            else:
                sums = len(forward.plan.results) - forward.plan.shown
                wanted = _merged(forward.are_floats, repeat(False), needed) + (False,) * sums
                call = forward.call._replace(wanted=wanted, sums=sums)
                are_floats = [*forward.are_floats, *[False] * (sums + len(slopes))]
                site = _add_site(forward.backward_sites, call, are_floats, tensors)
        found: Sequence[Tensor | None]
        if site is not None and (site.plan or site.build()):
            found = site.run(tensors, ctx.floats)
        else:
            values = _merged(forward.are_floats, ctx.floats, tensors)
            found = _plain_gradients(
                forward.call, values, _merged(forward.are_floats, repeat(False), needed), slopes
            )
        if len(found) < len(needed):
            found = _merged(needed, found, repeat(None))
        return None, None, *found


_apply = eager_apply(_Fused)


def _merged(choices: Sequence[bool], if_true: Iterable[Any], if_false: Iterable[Any]) -> tuple[Any, ...]:
    sources = iter(if_false), iter(if_true)
    return tuple([next(sources[choice]) for choice in choices])


def _plain_gradients(
    call: Map, values: Sequence[Value], wanted: Sequence[bool], slopes: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Autograd's gradients of the definition, which have derivatives of their own."""
    higher = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the gradients apart where one input was computed from another.
        values = [v.view_as(v) if is_wanted else v for v, is_wanted in zip(values, wanted, strict=True)]
        geometry = bind_constants(call.structure, iter(values[call.operands :]))
        results = evaluate_plainly(
            geometry, call.method, values[: call.operands], call.dtype, keepdim=call.keepdim
        )
        pairs = zip(results if isinstance(results, tuple) else [results], slopes, strict=True)
        live = [(result, slope) for result, slope in pairs if result.requires_grad]
        inputs = [value for value, is_wanted in zip(values, wanted, strict=True) if is_wanted]
        if not live:
            return [None] * len(inputs)
        outputs, weights = zip(*live, strict=True)
        return torch.autograd.grad(outputs, inputs, weights, create_graph=higher, allow_unused=True)
