"""Random numbers for a user's function, from a generator that belongs to the calling thread.

The global generator is shared by all threads, so it is never seeded or rewound. Instead, an operation that
names no generator is handed the thread's own.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .dispatch import observed

_CPU = torch.device("cpu")
_aten = torch.ops.aten
# In PyTorch 2.9 these take no generator. Each fills a new tensor by an operation that does.
_FILLS: dict[Any, Any] = {
    _aten.rand_like: _aten.uniform_.default,
    _aten.randn_like: _aten.normal_.default,
    _aten.randint_like: getattr(_aten.random_, "from"),
}


class _Own(threading.local):
    def __init__(self) -> None:
        self.generators: dict[torch.device, torch.Generator] = {}

    def on(self, device: torch.device) -> torch.Generator:
        if device.index is None and device.type != "cpu":
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if device not in self.generators:
            self.generators[device] = torch.Generator(device)
        return self.generators[device]


_own = _Own()


@contextlib.contextmanager
def own_draws() -> Iterator[set[Any]]:
    """A context in which PyTorch draws from this thread's generator. It yields the operations that drew."""
    drawn = set()

    def run(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operation is _aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
            # What dropout is on a GPU takes no generator.
            kept = run(_aten.bernoulli.p, (args[0], 1 - args[1]), {})
            return args[0] * kept / (1 - args[1]), kept.bool()
        fill = _FILLS.get(getattr(operation, "overloadpacket", None))
        if fill and not _takes_generator(operation):
            like, *bounds = args
            bounds = [0, int(*bounds)] if len(bounds) == 1 else bounds
            return run(fill, (torch.empty_like(like, **kwargs), *bounds), {})
        if _takes_generator(operation) and not _has_generator([*args, *kwargs.values()]):
            device = kwargs.get("device") or next((x.device for x in args if isinstance(x, Tensor)), _CPU)
            if device.type != "meta":
                drawn.add(operation)
                return operation.overloadpacket(*args, **kwargs | {"generator": _own.on(device)})
        return operation(*args, **kwargs)

    with observed(run):
        yield drawn


@contextlib.contextmanager
def borrowed_generator(device: torch.device) -> Iterator[None]:
    """A context after which this thread's generator is as it was."""
    states = [(generator, generator.get_state()) for generator in map(_own.on, {_CPU, device})]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def seed_generator(seed: int, device: torch.device) -> None:
    """Seed this thread's generators for the CPU and for `device`."""
    for place in {_CPU, device}:
        _own.on(place).manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """A context in which PyTorch's draws on this thread start from `seed`, and disturb no others."""
    with borrowed_generator(device), own_draws():
        seed_generator(seed, device)
        yield


def may_draw(function: Any) -> bool:
    """Whether one of PyTorch's functions might draw. Watching only those is much faster than `own_draws`."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith(("torch.nn", "torch._ops")) or _names_a_draw(getattr(function, "__name__", ""))


@functools.cache
def _names_a_draw(name: str) -> bool:
    packet = getattr(_aten, name, None)
    forms = [getattr(packet, form) for form in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in form.tags for form in forms)


@functools.cache
def _takes_generator(operation: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(operation, "tags", ()):
        return False
    forms = [getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads()]
    return any(argument.name == "generator" for form in forms for argument in form._schema.arguments)


def _has_generator(arguments: list[Any]) -> bool:
    return any(isinstance(argument, torch.Generator) for argument in arguments)
