"""An integrator's formula compiled into one pass over the points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manifolds._fused import Kernel, Operand, Result, bind_constants, split_constants
from manifolds._geometry import Geometry

from ._integrators import Formula

_kernels: dict[Any, Kernel] = {}


class FusedFormulas:
    """Runs formulas on `geometry`, for CPU points like `x`. Each is compiled when it is first needed."""

    def __init__(self, geometry: Geometry, x: Tensor) -> None:
        self.geometry, self.dtype = geometry, x.dtype
        self.point = tuple(x.shape[x.ndim - geometry.ndim :])
        self.size = math.prod(self.point)
        kind, self.constants = split_constants(geometry)
        self.key = kind, x.dtype, self.point

    def __call__(
        self, formula: Formula, points: Sequence[Tensor], numbers: Sequence[Any], out: Sequence[Tensor] | None
    ) -> list[Tensor]:
        """The formula's vectors, then its per-point numbers in shape `(chains,)` or `(chains, points)`."""
        tensors = [tensor.contiguous() for tensor in points]
        x, constants, per_point = tensors[0], [*self.constants], []
        count, chains = x.numel() // self.size, x.shape[0]
        for number in numbers:
            per_point.append(isinstance(number, Tensor))
            if not per_point[-1]:
                constants.append(number)
            elif number.numel() == count and number.dtype is self.dtype:
                tensors.append(number.contiguous())
            else:
                shape = *x.shape[: x.ndim - len(self.point)], *[1] * len(self.point)
                tensors.append(number.to(self.dtype).expand(shape).contiguous())
        key = formula, self.key, *per_point
        kernel = _kernels.get(key) or _kernels.setdefault(key, self._compile(formula, len(points), per_point))
        in_place = out is not None and all(tensor.is_contiguous() for tensor in out)
        results = [*out] if out and in_place else [torch.empty_like(x) for _ in range(formula.vectors)]
        for _ in range(formula.scalars):
            results.append(x.new_empty(chains if count == chains else (chains, count // chains)))
        kernel(count, tensors + results, constants)
        return results if out is None or in_place else [a.copy_(b) for a, b in zip(out, results, strict=True)]

    def _compile(self, formula: Formula, n_points: int, per_point: list[bool]) -> Kernel:
        vector, scalar = Operand(self.dtype, self.point), Operand(self.dtype)
        inputs = {f"input {i}": o for i, o in enumerate([vector] * n_points + [scalar] * sum(per_point))}
        outputs = {
            f"result {i}": o for i, o in enumerate([vector] * formula.vectors + [scalar] * formula.scalars)
        }

        def traced(operands: dict[str, Any], shared: list[Any]) -> Result:
            constants, tensors = iter(shared), (operands[name] for name in inputs)
            geometry = bind_constants(self.geometry, constants)
            arguments = [next(tensors if varies else constants) for varies in [True] * n_points + per_point]
            return Result(dict(zip(outputs, formula(geometry, *arguments), strict=True)))

        precision = torch.float64 if self.geometry.wide else self.dtype
        return Kernel(traced, inputs | outputs, len(self.constants) + per_point.count(False), precision)
