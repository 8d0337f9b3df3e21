"""Convolution over images whose pixels are points."""

import math

import torch
from torch import Tensor

from riemopt._support.checks import check_count
from riemopt._support.modes import without_autocast

from .._layer import Device
from .base import Hyperbolic, HyperbolicLayer, full

Pair = int | tuple[int, int]


class HyperbolicConv2d(HyperbolicLayer):
    """`torch.nn.Conv2d` for `(N, C, H, W)` images in which each pixel's channels are a point.

    A patch's points are joined into one, as in Shimizu, Mukuta and Harada (2021), which then goes through
    (W ⊗ x) ⊕ b. That equals an ordinary convolution of the flat coordinates, so no patch is ever copied.
    Zero padding adds points at the origin. The result has the memory format `channels_last`.

    Args:
        in_channels: The dimension of the space. On Lorentz, an image has one channel more.
        manifold: A `PoincareBall` or a `Lorentz`; by default `PoincareBall()`.

    Attributes:
        bias: The flat coordinates of b.

    Examples:
        >>> images = riemopt.ToHyperbolic(dim=1)(torch.randn(2, 3, 8, 8))
        >>> HyperbolicConv2d(3, 16, 3, stride=2, padding=1)(images).shape
        torch.Size([2, 16, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        manifold: Hyperbolic | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(manifold)
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        # The namesake checks the other arguments, and turns them into pairs.
        options = (kernel_size, stride, padding, dilation, groups, bias, padding_mode)
        try:
            flat = torch.nn.Conv2d(in_channels, out_channels, *options, device="meta")  # type: ignore[arg-type]
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None
        self.kernel_size, self.stride, self.dilation = flat.kernel_size, flat.stride, flat.dilation
        self.padding, self.padding_mode, self.groups = flat.padding, padding_mode, groups
        self._description = flat.extra_repr()
        self.weight = torch.nn.Parameter(torch.empty(flat.weight.shape, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a weight that keeps distances from the origin about the same, and centre the bias."""
        widest = max(self.in_channels, self.out_channels) // self.groups
        torch.nn.init.normal_(self.weight, std=1 / math.sqrt(widest * math.prod(self.kernel_size)))
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def _spans(self) -> list[int]:
        """The height and width of the kernel, with its gaps."""
        return [gap * (size - 1) + 1 for gap, size in zip(self.dilation, self.kernel_size, strict=True)]

    def _margins(self) -> list[tuple[int, int]]:
        """The padding before and after the rows, and then the columns."""
        if self.padding == "same":
            return [((span - 1) // 2, span // 2) for span in self._spans()]
        return [(0, 0)] * 2 if isinstance(self.padding, str) else [(size, size) for size in self.padding]

    def forward(self, x: Tensor) -> Tensor:
        self._check_rank(x, "NCHW", "CHW")
        points = full(self._points(x, self.in_channels, -3), self.weight)
        rows, columns = self._margins()
        least = [span - sum(margin) for span, margin in zip(self._spans(), (rows, columns), strict=True)]
        if x.shape[-2] < least[0] or x.shape[-1] < least[1]:
            raise self._refuse(f"images of at least {least[0]}×{least[1]} pixels", x)
        v, padding = self._map("to_flat", points).movedim(-1, -3), (rows[0], columns[0])
        if self.padding_mode != "zeros" or padding != (rows[1], columns[1]):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            v, padding = torch.nn.functional.pad(v, [*columns, *rows], mode), (0, 0)
        with without_autocast(x):
            v = torch.conv2d(v, full(self.weight, v), None, self.stride, padding, self.dilation, self.groups)
        v = v.movedim(-3, -1)
        if self.bias is None:
            return self._result(self._map("from_flat", v), -3)
        return self._result(self._map("from_flat_plus", v, self._map("from_flat", full(self.bias, v))), -3)

    def extra_repr(self) -> str:
        return self._description
