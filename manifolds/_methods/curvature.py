"""The number that sets a manifold's curvature, as ordinary state of its module."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch

from riemopt._compiler import Maps
from riemopt._support.callers import is_being_sharded, is_placeholder
from riemopt._support.modes import has_values

from .._formulas.geometry import wide_dtype
from .._formulas.learned import Rescaled
from .bounds import Bounds, check_within, checked_bounds, checked_numbers, confine
from .exact import ExactBuffer, Numbers
from .gathered import ready_to_shard, spread_as, whole
from .live import live

Tensor = torch.Tensor
Parameter = torch.nn.Parameter


class Curvature(torch.nn.Module):
    """A mixin for a manifold with one positive constant, called c here, or one for each head.

    A fixed constant is the buffer `c`. A learned one is the buffer `base_c` times the exponential of the
    parameter `log_scale`. The buffer follows the module's dtype, and `_exact` knows what it rounds.
    """

    # What the constructor calls the constant, and the curvature in terms of it.
    _symbol: ClassVar[str]
    _curvature_formula: ClassVar[str]
    # Other attributes that can be assigned, each with the function that turns it into the constant.
    _other_forms: ClassVar[dict[str, Callable[[Tensor], Tensor]]] = {}

    # Makes the geometry for a constant and a dtype.
    _geometry_with: Any

    log_scale: Parameter | None
    bounds: Bounds | None
    _exact: ExactBuffer
    # The name under which the constant is registered.
    _key: str

    def _init_curvature(self, value: Any, learnable: bool, bounds: Any) -> None:
        given = value if isinstance(value, Tensor) else None
        dtype = torch.float64 if given is not None and given.dtype == torch.float64 else None
        self._key = self._symbol
        self.register_parameter("log_scale", None)
        self._hold(self._checked(value), dtype, None if given is None else given.device)
        self.bounds = bounds
        if learnable:
            self.log_scale = Parameter(torch.zeros_like(self._stored()))

    @property
    def learnable(self) -> bool:
        """Whether the curvature is a parameter."""
        return self.log_scale is not None or self._key in self._parameters

    def reset_parameters(self) -> None:
        """Put a learned curvature back to the value that was last given to it."""
        if self.log_scale is not None:
            with torch.no_grad():
                self.log_scale.zero_()

    def _constant_for(self, x: Tensor) -> Any:
        """The exact constant as formulas take it, for points like `x`. Reads nothing from a device.

        It is a float if it is one fixed number. Otherwise it is a tensor in `x`'s widest dtype, which
        has no axis or broadcasts against numbers of shape `(..., 1)`, one for each point.
        """
        exact = self._exact
        if exact.is_intact(self._buffers.get(self._symbol)) and exact.number is not None:
            return exact.number
        value = self._widened(wide_dtype(x), x.device)
        return value if value.dim() == 0 or value.shape[-1] == 1 else value.unsqueeze(-1)

    def _kept_maps(self, x: Tensor) -> Maps | None:
        log_scale, exact = self._parameters["log_scale"], self._exact
        if not exact.is_intact(self._buffers.get(self._key)) or exact.number is None:
            return None
        if log_scale is not None and not (
            type(log_scale) is Parameter
            and self.bounds is None
            and not log_scale.dim()
            and log_scale.device == x.device
        ):
            return None
        made_for, maps = exact.derived.get(x.dtype, (self, None))
        if made_for is not log_scale:
            geometry = self._geometry_with(exact.number, x.dtype)
            maps = Maps(geometry if log_scale is None else Rescaled(geometry, log_scale))
            exact.derived[x.dtype] = log_scale, maps
        return maps

    def _constant(self) -> Tensor:
        """The constant in the module's dtype."""
        stored, dtype = self._stored(), self._exact.buffer.dtype
        if self.log_scale is not None:
            return live(self._widened(wide_dtype(stored), stored.device).to(dtype), self, self._symbol)
        if self.learnable:
            return stored
        # `functional_call` may put the state dict's float64 number in the buffer's place.
        return stored.to(dtype) if stored.dtype == torch.float64 else stored

    def _placement(self, dtype: torch.dtype | None, device: torch.device | str | None) -> dict[str, Any]:
        """Where new points go: as asked, or else where the module has been moved."""
        buffer = self._exact.buffer
        return {
            "dtype": torch.float64 if dtype is None and buffer.dtype == torch.float64 else dtype,
            "device": buffer.device if device is None and not buffer.is_cpu else device,
        }

    def _geometry_key(self) -> object:
        value = self._constant_for(self._stored())
        return value if isinstance(value, float) else value.tolist()

    def _stored(self) -> Tensor:
        stored = self._buffers.get(self._key)
        return self._parameters[self._key] if stored is None else stored  # type: ignore[return-value]

    def _widened(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        stored, log_scale = self._stored(), self._parameters["log_scale"]
        if stored is self._exact.buffer and stored.device != self._exact.device:
            # `fully_shard` moves a buffer without telling its module.
            self._exact = ExactBuffer(self._exact.numbers, stored)
        exact = self._exact
        if self._key in self._parameters:
            value = _as_one(whole(stored)).to(device, dtype)
        elif log_scale is None:
            value = exact.widen(stored, dtype, device)
        else:
            value = _as_one(whole(log_scale)).to(device, dtype).exp()
            if not (exact.is_intact(stored) and exact.number == 1):
                value = value * exact.widen(stored, dtype, device)
        return value if self.bounds is None or not self.learnable else confine(value, self.bounds)

    def _checked(self, value: Any) -> Numbers:
        return checked_numbers(value, self._symbol, self._curvature_formula)

    def _numbers_in(self, value: Any) -> Numbers:
        """A new value, checked. A copy of the buffer stands for the exact numbers, as the buffer does."""
        exact = self._exact
        numbers = self._checked(exact.read(value) if exact.resembles(value) else value)
        check_within(numbers, self.bounds, self._symbol, exact.buffer.dtype)
        return numbers

    def _hold(self, numbers: Numbers, dtype: torch.dtype | None, device: torch.device | None) -> None:
        self._exact = ExactBuffer.of(numbers, dtype, device)
        self._register(self._key, self._exact.buffer)

    def _register(self, key: str, stored: Tensor) -> None:
        self._buffers.pop(self._key, None)
        self._parameters.pop(self._key, None)
        registry: dict[str, Any] = self._parameters if isinstance(stored, Parameter) else self._buffers
        self._key, registry[key] = key, stored

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bounds":
            value = checked_bounds(value)
            check_within(self._exact.numbers, value, self._symbol, self._exact.buffer.dtype)
            super().__setattr__(name, value)
        elif name == "log_scale":
            self._assign_log_scale(value)
        elif name == self.__dict__.get("_key"):
            self._assign_stored(value)
        elif name == self._symbol or name in self._other_forms:
            self._assign(name, value)
        else:
            super().__setattr__(name, value)

    def _assign_log_scale(self, value: Parameter | None) -> None:
        if value is not None and is_placeholder(value):
            is_loaded = self.log_scale is not None and not self.log_scale.is_meta
            value = self.log_scale if is_loaded else Parameter(torch.zeros_like(value), value.requires_grad)
        self.register_parameter("log_scale", value)
        key = self._symbol if value is None else f"base_{self._symbol}"
        if key != self._key:
            stored = self._stored()
            self._register(key, stored.data if isinstance(stored, Parameter) else stored)

    def _assign_stored(self, value: Any) -> None:
        """Replace the buffer. A tensor that autograd or a tracer follows takes its place as it is."""
        stored, exact = self._stored(), self._exact
        is_tensor = isinstance(value, Tensor)
        device = value.device if is_tensor and stored.is_meta else stored.device
        if is_placeholder(value):
            self._hold(exact.numbers, exact.buffer.dtype, device)
        elif is_tensor and (value.requires_grad or self._key in self._parameters or not has_values(value)):
            if self._key not in self._parameters and has_values(value) and value.is_cpu:
                self._checked(value)
            self._register(self._key, value)
        else:
            numbers = self._numbers_in(value)
            if isinstance(numbers, float) and exact.number is None:
                numbers = torch.full(stored.shape, numbers, dtype=torch.float64, device="cpu").tolist()
            self._hold(numbers, exact.buffer.dtype, device)

    def _assign(self, name: str, value: Any) -> None:
        """Set the constant, given in the form `name`, when that is not the name of the buffer."""
        learns = isinstance(value, Parameter) and value.requires_grad
        if learns and name == self._symbol:
            self._checked(value)
            self.log_scale = None
            self._register(name, value)
            return
        value = value.detach() if learns else value
        if name in self._other_forms:
            wide = (
                value.cpu().double()
                if isinstance(value, Tensor)
                else torch.tensor(value, dtype=torch.float64)
            )
            value = self._other_forms[name](wide)
        self._assign_stored(value)
        shape, log_scale = _as_one(self._stored()).shape, self.log_scale
        if (learns and log_scale is None) or (log_scale is not None and _as_one(log_scale).shape != shape):
            self.log_scale = Parameter(self._exact.buffer.new_zeros(shape))
        self.reset_parameters()

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Parameter]]:
        """As for any module, unless `fully_shard` is asking."""
        found = super().named_parameters(*args, **kwargs)
        return ready_to_shard(found) if is_being_sharded() else found

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._key in self._parameters:
            return super()._apply(fn, recurse)
        numbers = self._exact.read(self._stored())
        super()._apply(fn, recurse)
        if not self._exact.is_intact(self._stored()):
            self._exact = ExactBuffer.filling(self._stored(), numbers)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._key in self._buffers and not keep_vars:
            destination[prefix + self._key] = self._exact.saved(self._stored())
        for name, parameter in self._parameters.items():
            # Sharding must not change the shape that a file holds.
            if parameter is not None and parameter.shape == (1,) and not (keep_vars or parameter.is_meta):
                destination[prefix + name] = whole(parameter).detach().reshape(())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        self._translate(state_dict, prefix)
        key, is_buffer = prefix + self._key, self._key in self._buffers
        saved = state_dict.get(key)
        numbers = None
        if is_buffer and isinstance(saved, Tensor) and not saved.is_meta:
            numbers = self._numbers_in(saved)
            if self._stored().is_meta and not metadata.get("assign_to_params_buffers"):
                state_dict[key] = saved.to("meta")
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        if numbers is not None and state_dict[key].shape == self._stored().shape:
            self._exact = ExactBuffer.filling(self._stored(), numbers)
            if self.log_scale is not None and metadata.get("assign_to_params_buffers"):
                self._hold(numbers, self.log_scale.dtype, self.log_scale.device)

    def _translate(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Put geoopt's state, the first release's, or that of a fixed or learned twin under our keys."""
        forms = (f"base_{self._symbol}", self._symbol, *self._other_forms)
        name = next((name for name in forms if prefix + name in state_dict), None)
        if name is not None:
            value = state_dict.pop(prefix + name)
            if name in self._other_forms:
                value = self._other_forms[name](value.detach().cpu().double())
            if self.log_scale is None and prefix + "log_scale" in state_dict:
                value = (
                    value.cpu().double() * whole(state_dict.pop(prefix + "log_scale")).cpu().double().exp()
                )
            elif self.log_scale is not None and name != self._key and prefix + "log_scale" not in state_dict:
                device = "cpu" if self.log_scale.is_meta else None
                state_dict[prefix + "log_scale"] = torch.zeros_like(self.log_scale, device=device)
            state_dict[prefix + self._key] = value
        for name, own in ((self._key, self._stored()), ("log_scale", self.log_scale)):
            saved = state_dict.get(prefix + name)
            if own is not None and isinstance(saved, Tensor) and saved.shape != own.shape:
                fits = saved.numel() == own.numel()
                state_dict[prefix + name] = spread_as(own, saved.reshape(own.shape)) if fits else saved

    def __getstate__(self) -> dict[str, Any]:
        is_buffer = self._key in self._buffers
        numbers = self._exact.read(self._stored()) if is_buffer else self._exact.numbers
        return {**super().__getstate__(), "_exact": numbers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_fixed" in state:
            self._upgrade_first_release()
        else:
            stored = self._stored()
            like = ExactBuffer.of(state["_exact"], stored.dtype, stored.device)
            self._exact = like if self._key in self._parameters else ExactBuffer(like.numbers, stored)

    def _upgrade_first_release(self) -> None:
        """It kept a float, and an empty buffer that followed the module's dtype and device."""
        placement: Any = self._buffers.pop("_placement")
        self._non_persistent_buffers_set.discard("_placement")
        self.__dict__.pop("log_scale", None)
        log_scale = self._parameters.setdefault("log_scale", None)
        self._key = self._symbol if log_scale is None else f"base_{self._symbol}"
        # That buffer started as float64, whatever the dtype of the rest.
        dtype = None if placement.dtype == torch.float64 else placement.dtype
        dtype = dtype if log_scale is None else log_scale.dtype
        self._hold(self.__dict__.pop("_fixed"), dtype, placement.device)
        self.bounds = None

    def extra_repr(self) -> str:
        value = self._exact.read(self._stored()) if self._key in self._buffers else self._exact.numbers
        # Printing must not wait for other processes.
        if self.learnable and all(has_values(p) and not hasattr(p, "device_mesh") for p in self.parameters()):
            value = self._widened(torch.float64, torch.device("cpu")).tolist()
        shown = f"{value:g}" if isinstance(value, float) else f"tensor of shape {tuple(self._stored().shape)}"
        learning = ", learnable=True" if self.learnable else ""
        return f"{self._symbol}={shown}{learning}" + (
            "" if self.bounds is None else f", bounds={self.bounds}"
        )


def _as_one(value: Tensor) -> Tensor:
    """Without the axis that sharding gives to a single number."""
    return value.reshape(()) if value.dim() and value.numel() == 1 else value
