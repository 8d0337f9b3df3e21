"""A buffer that follows its module's dtype, and remembers the numbers that it rounds."""

from typing import Any

import torch

from riemopt._support.modes import is_eager_cpu
from riemopt._support.tensors import write_count

from .._formulas.geometry import wide_dtype

Tensor = torch.Tensor
# A float, or nested lists of floats.
Numbers = Any


class ExactBuffer:
    """Stands for the exact `numbers` wherever the module's buffer still holds their rounding.

    Attributes:
        buffer: The tensor to register.
        number: The one number, or None if there are several.
        derived: Room for whatever the owner works out from the numbers, which lasts as long as they do.
    """

    def __init__(self, numbers: Numbers, buffer: Tensor) -> None:
        self.numbers, self.buffer, self.device = numbers, buffer, buffer.device
        self.number: float | None = numbers if isinstance(numbers, float) else None
        self.derived: dict[Any, Any] = {}
        # A loader may put real values in the place of a buffer on the meta device.
        home = "cpu" if buffer.is_meta else buffer.device
        self._exact = torch.tensor(numbers, dtype=wide_dtype(buffer), device=home)
        self._rounded = self._exact.to(buffer.dtype).to(self._exact.dtype)
        self._memory, self._writes = None, None
        if is_eager_cpu(buffer):
            # Looking at the bytes sees a write through `.data` too, and no tracer notices it.
            self._memory, self._address = _bytes_of(buffer), buffer.data_ptr()
            self._expected = _bytes_of(self._exact.to(buffer.dtype)).tobytes()
        elif not torch.compiler.is_dynamo_compiling():
            self._writes = write_count(buffer)

    @classmethod
    def of(cls, numbers: Numbers, dtype: torch.dtype | None, device: torch.device | None) -> "ExactBuffer":
        if torch.compiler.is_dynamo_compiling():
            return cls(numbers, torch.tensor(numbers, dtype=dtype, device=device))
        # An inference tensor does not count its writes.
        with torch.inference_mode(False):
            return cls(numbers, torch.tensor(numbers, dtype=dtype, device=device))

    @classmethod
    def filling(cls, buffer: Tensor, numbers: Numbers) -> "ExactBuffer":
        """Around an existing buffer, whose contents a cast may have rounded twice or left undefined."""
        buffer.data.copy_(torch.tensor(numbers, dtype=torch.float64, device="cpu").to(buffer.dtype))
        return cls(numbers, buffer)

    def resembles(self, value: Any) -> bool:
        """Whether `value` could be a copy of the buffer."""
        buffer = self.buffer
        return isinstance(value, Tensor) and (value.shape, value.dtype) == (buffer.shape, buffer.dtype)

    def is_intact(self, stored: Any) -> bool:
        """Whether `stored` is known to be our buffer as we made it. Reads nothing from a device."""
        if torch.compiler.is_dynamo_compiling() or stored is not self.buffer or stored.requires_grad:
            return False
        if self._memory is None:
            return write_count(stored) == self._writes
        return stored.data_ptr() == self._address and self._memory.tobytes() == self._expected

    def widen(self, stored: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """What `stored` stands for, as a tensor through which its gradient passes."""
        exact = self._exact.to(dtype).to(device)
        if self.is_intact(stored):
            return exact
        wide, rounded = stored.to(dtype).to(device), self._rounded.to(dtype).to(device)
        if stored.requires_grad:
            exact = exact + (wide - rounded)
        return torch.where(wide == rounded, exact, wide)

    def read(self, stored: Tensor) -> Numbers:
        """What `stored` stands for, as Python numbers."""
        if stored.is_meta or self.is_intact(stored):
            return self.numbers
        cpu = torch.device("cpu")
        twin = ExactBuffer.of(self.numbers, self.buffer.dtype, cpu)
        return twin.widen(stored.detach().cpu(), torch.float64, cpu).tolist()

    def saved(self, stored: Tensor) -> Tensor:
        """What `stored` stands for, in a float64 tensor of its own. It is on the CPU if it must be."""
        if stored.is_meta or wide_dtype(stored) != torch.float64:
            return torch.tensor(self.read(stored), dtype=torch.float64, device="cpu")
        return self.widen(
            stored.detach() if stored.requires_grad else stored, torch.float64, stored.device
        ).clone()


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
