"""The number that sets a manifold's curvature, as its formulas take it."""

from typing import Any

import torch

from riemopt._compiler import Maps
from riemopt._support.modes import is_eager, is_eager_cpu

from .._foreign.fsdp import whole
from .._formulas.geometry import wide_dtype
from .._formulas.widened import Widened
from .constant import as_one
from .saving import SavedConstant

Tensor = torch.Tensor


class Curvature(SavedConstant):
    """A mixin for a manifold whose curvature is set by a constant, which is ordinary state of its module."""

    # Makes the geometry for a constant, and points like a given one.
    _geometry_with: Any

    def _constant(self) -> Tensor:
        """The parameter, or the buffer in the module's dtype."""
        self._follow_writes()
        stored = self._stored()
        # `functional_call` may put the state dict's float64 number in the buffer's place.
        is_wide = stored.dtype == torch.float64 and not self.learnable
        return stored.to(self._exact.buffer.dtype) if is_wide else stored

    def _whole_constant(self) -> Tensor:
        return as_one(whole(self._constant()))

    def _constant_for(self, x: Tensor) -> Any:
        """The exact constant as formulas take it, for points like `x`.

        It is a float if it is one fixed number. Otherwise it is a tensor in `x`'s widest dtype, which
        has no axis or broadcasts against numbers of shape `(..., 1)`, one for each point.
        """
        if self._displaced and is_eager():
            # It is in use, so what a loader has assigned was no blank.
            del self._displaced
            self._assign(self._stored())
        if self._lent or self.bounds is not None:
            self._follow_writes()
        stored = self._stored()
        if self.learnable:
            value = as_one(whole(stored))
            self._check_learned(value)
            value = value.to(x.device, wide_dtype(x))
        elif self._exact.is_intact(stored) and self._exact.number is not None:
            return self._exact.number
        else:
            self._follow_writes()
            value = self._exact.widen(stored, wide_dtype(x), x.device)
        return value if value.dim() == 0 or value.shape[-1] == 1 else value.unsqueeze(-1)

    def _kept_maps(self, x: Tensor) -> Maps | None:
        if self._lent or self.bounds is not None:
            self._follow_writes()
        stored, exact = self._stored(), self._exact
        if exact.is_intact(stored):
            constant: Any = exact.number
        else:
            is_one_parameter = is_eager() and hasattr(stored, "manifold") and not stored.dim()
            constant = stored if is_one_parameter and stored.device == x.device else None
        if constant is None:
            return None
        if constant is stored and is_eager_cpu(stored) and not stored.item() > 0:
            self._check_learned(stored)
        kind = x.dtype if x.is_cpu else (x.dtype, x.device)
        made_for, maps = exact.derived.get(kind, (None, None))
        if made_for is not constant:
            geometry = self._geometry_with(constant, x)
            maps = Maps(geometry if isinstance(constant, float) else Widened(geometry))
            exact.derived[kind] = constant, maps
        return maps

    def _check_learned(self, value: Tensor) -> None:
        """A write in place, such as one that zeroes every small parameter, would make each result NaN."""
        if is_eager_cpu(value) and not (value.min() if value.dim() else value).item() > 0:
            self._checked(value.tolist())

    def _placement(self, dtype: torch.dtype | None, device: torch.device | str | None) -> dict[str, Any]:
        """Where new points go: as asked, or else where the module has been moved."""
        like = self._stored() if self.learnable else self._exact.buffer
        return {
            "dtype": torch.float64 if dtype is None and like.dtype == torch.float64 else dtype,
            "device": like.device if device is None and not like.is_cpu else device,
        }

    def _geometry_key(self) -> object:
        if not self._lent and self._exact.is_intact(self._buffers.get(self._symbol)):
            return self._exact.numbers
        value = self._constant_for(self._stored())
        return value if isinstance(value, float) else value.tolist()

    def extra_repr(self) -> str:
        self._follow_writes()
        stored, value = self._stored(), self._present_numbers()
        shown = f"{value:g}" if isinstance(value, float) else f"tensor of shape {tuple(stored.shape)}"
        learning = ", learnable=True" if self.learnable else ""
        return f"{self._symbol}={shown}{learning}" + (
            "" if self.bounds is None else f", bounds={self.bounds}"
        )
