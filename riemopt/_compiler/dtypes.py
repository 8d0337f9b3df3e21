"""The dtype in which each node of a graph is computed."""

from typing import NamedTuple

import torch

from .graph import REDUCTIONS, Extent, Symbol

LARGEST_FLOAT32 = torch.finfo(torch.float32).max

_LOGIC = ("and", "or", "not")
_COMPARISONS = ("<", "<=", "==", "!=")


class Precision(NamedTuple):
    """The dtypes of arithmetic on coordinates, and on sums and per-point numbers."""

    coordinates: torch.dtype
    numbers: torch.dtype

    def of(self, node: Symbol) -> torch.dtype:
        if node.operation in _LOGIC or node.operation in _COMPARISONS:
            return torch.bool
        return self._arithmetic(node)

    def of_inputs(self, node: Symbol) -> list[torch.dtype]:
        if node.operation in _LOGIC:
            return [torch.bool] * len(node.inputs)
        if node.operation in REDUCTIONS:
            return [self.numbers if node.operation == "dot" else self.coordinates] * len(node.inputs)
        dtypes = [self._arithmetic(node)] * len(node.inputs)
        return [torch.bool, *dtypes[1:]] if node.operation in ("where", "rarely") else dtypes

    def _arithmetic(self, node: Symbol) -> torch.dtype:
        return self.coordinates if node.extent == Extent.COORDINATE else self.numbers


def saturates(node: Symbol, source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a factor must stop at the largest float32: an infinite one would turn a zero into NaN."""
    return node.extent == Extent.POINT and (source, target) == (torch.float64, torch.float32)
