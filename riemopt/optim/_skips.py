"""Reporting the rows that a step left alone, where it could not look at them without waiting for a device."""

import itertools
import weakref
from collections.abc import Sequence

import torch

from riemopt._support.modes import has_values, is_eager_cpu

Tensor = torch.Tensor

# An operator in a graph takes strings, and no objects.
_ledgers: "weakref.WeakValueDictionary[str, Ledger]" = weakref.WeakValueDictionary()
_serials = itertools.count()


class NonFiniteGradientError(RuntimeError):
    """Some rows had a NaN or infinite gradient. They were left as they were, and the rest were stepped."""


def rows_of(name: str, count: int) -> str:
    return f"{count} {'row' if count == 1 else 'rows'} of {name}"


def error_for(faults: Sequence[str], advice: str = "") -> NonFiniteGradientError:
    return NonFiniteGradientError(
        f"the gradient is NaN or infinite (or the point has left its manifold, or would) in "
        f"{', '.join(faults)}. Those rows kept their value and state, and all others were stepped. {advice}"
        "torch.autograd.detect_anomaly() finds the source. On a GPU or in compiled code, that may be a "
        "matrix that is not positive definite"
    )


class Tally:
    """How often a row of each of `names` was skipped. The counts stay on their device, and only grow."""

    def __init__(self, ledger: "Ledger", names: Sequence[str], count: Tensor) -> None:
        self.ledger, self.names, self.count = ledger, names, count
        self.reported, self.is_open = [0] * len(names), False

    def opened(self) -> Tensor:
        """The count, for a step that may add to it."""
        self.is_open = self.ledger.is_in_use = True
        return self.count


class Reading:
    """The counts of one device, on their way to the host."""

    def __init__(self, tallies: Sequence[Tally]) -> None:
        parts = [tally.count.view(-1) for tally in tallies]
        counts = torch.cat(parts) if parts[1:] else parts[0]
        self.tallies, self.arrival = tallies, _event_on(counts.device)
        self.counts = counts.to("cpu", non_blocking=self.arrival is not None, copy=True)
        if self.arrival is not None:
            self.arrival.record(torch.accelerator.current_stream(counts.device))

    def has_arrived(self) -> bool:
        return self.arrival is None or self.arrival.query()

    def news(self, when: str = "") -> list[str]:
        """What these counts hold that no error has told yet."""
        faults, counts = [], iter(self.counts.tolist())
        for tally in self.tallies:
            for place, (name, count) in enumerate(zip(tally.names, counts, strict=False)):
                if count > tally.reported[place]:
                    faults.append(rows_of(name, count - tally.reported[place]) + when)
                    tally.reported[place] = count
        return faults


def _event_on(device: torch.device) -> torch.Event | None:
    """None for a device that has no streams, whose copies are over when they return."""
    accelerator = torch.accelerator.current_accelerator()
    return torch.Event(device) if accelerator is not None and accelerator.type == device.type else None


class Ledger:
    """The tallies of one optimiser.

    Attributes:
        is_in_use: False as long as every step could judge its rows at once.
    """

    def __init__(self) -> None:
        self.key, self.is_in_use = f"ledger {next(_serials)}", False
        self._tallies: dict[torch.device, dict[str | tuple[str, ...], Tally]] = {}
        self._readings: dict[torch.device, Reading] = {}
        # Where Dynamo gives up on a step, it still traces what the step calls. A decorator would import it.
        self.faults = torch.compiler.disable(self._faults)
        _ledgers[self.key] = self

    def tally(self, name: str, device: torch.device) -> Tally:
        tallies = self._tallies.setdefault(device, {})
        if name not in tallies:
            tallies[name] = Tally(self, [name], torch.zeros((), dtype=torch.int64, device=device))
        return tallies[name]

    def counts_of(self, names: Sequence[str], device: torch.device) -> list[Tensor]:
        """A count for each name. They lie side by side, so that reading them takes no launch."""
        tallies = self._tallies[device]
        known = next((key for key in reversed(tallies) if isinstance(key, tuple)), ())
        key = tuple(dict.fromkeys([*known, *names]))
        if key not in tallies:
            tallies[key] = Tally(self, key, torch.zeros(len(key), dtype=torch.int64, device=device))
        counts = dict(zip(key, tallies[key].opened(), strict=True))
        return [counts[name] for name in names]

    def total(self) -> int:
        """The sum of all counts, which waits for their devices."""
        devices = [device for device in self._tallies if device.type != "meta"]
        return sum(int(tally.count.sum()) for device in devices for tally in self._tallies[device].values())

    def _faults(self) -> list[str]:
        """The skips that have become known since the last call. It asks for the next, and never waits."""
        faults = []
        for device, by_name in self._tallies.items():
            tallies = [tally for tally in by_name.values() if tally.is_open]
            if not tallies or not has_values(tallies[0].count):
                continue
            if is_eager_cpu(tallies[0].count):
                faults += Reading(tallies).news()
            elif (reading := self._readings.get(device)) is None or reading.has_arrived():
                faults += [] if reading is None else reading.news(" at an earlier step")
                self._readings[device] = Reading(tallies)
        return faults

    def gates(self) -> dict[torch.device, Tensor]:
        """For a step that is being traced: a True on each device, which exists once no error was raised.

        A compiler may put off any write until its graph ends, so an error must come before them all. The step
        multiplies its gradients by these to keep that order.
        """
        counts = [next(iter(tallies.values())).count for tallies in self._tallies.values()]
        return dict(zip(self._tallies, _report(self.key, counts), strict=True)) if counts else {}


@torch.library.custom_op("riemopt::report_skips", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _report(key: str, counts: list[Tensor]) -> list[Tensor]:
    """Raise for what a ledger has learned, or else give True on the device of each count."""
    if faults := _ledgers[key].faults():
        raise error_for(faults, "This compiled step has moved nothing, so call it again to go on. ")
    return _all_true(key, counts)


@_report.register_fake
def _all_true(key: str, counts: list[Tensor]) -> list[Tensor]:
    return [torch.ones_like(count, dtype=torch.bool) for count in counts]
