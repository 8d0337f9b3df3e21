"""The factors of a matrix of fixed rank."""

from functools import cached_property

import torch

from riemopt._support import devices
from riemopt._support.modes import is_eager_cpu
from riemopt.manifolds._formulas.geometry import wide_dtype

Tensor = torch.Tensor

# The Gram matrix squares the condition number, so it serves only up to this one.
_MILD = 300.0


class Factor:
    """A tall matrix F with its triangle T, for which FᴴF = TᴴT and F T⁻¹ has orthonormal columns.

    A column that adds only rounding to those before it is `missing`, and T treats it as if it were orthogonal
    to them. The other factor's gradient has no part along it, so nothing is divided by zero.
    """

    triangle: Tensor
    inverse: Tensor

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, wide = matrix, matrix.to(wide_dtype(matrix))
        self.missing: Tensor | None = None
        if not (is_eager_cpu(matrix) and self._from_gram(wide.mH @ wide)):
            self._from_reflections(wide)
        self.triangle, self.inverse = self.triangle.to(matrix.dtype), self.inverse.to(matrix.dtype)

    def _from_gram(self, gram: Tensor) -> bool:
        self.triangle, failed = torch.linalg.cholesky_ex(gram, upper=True)
        self.inverse = torch.linalg.inv_ex(self.triangle).inverse
        # Each column's length, over what it adds to the others.
        condition = (gram.diagonal(0, -2, -1)[..., None] * self.inverse * self.inverse).abs().max()
        return condition.item() <= _MILD**2 and not failed.any()

    def _from_reflections(self, wide: Tensor) -> None:
        triangle = devices.qr(wide, mode="reduced" if wide.requires_grad else "r")[1]
        diagonal, lengths = triangle.diagonal(0, -2, -1).real, torch.linalg.vector_norm(triangle, dim=-2)
        self.missing = diagonal.abs() <= 16 * torch.finfo(self.matrix.dtype).eps * lengths
        # A positive diagonal makes the triangle continuous in the matrix.
        triangle = torch.where(diagonal[..., None] < 0, -triangle, triangle)
        self.triangle = triangle + (self.missing * torch.where(lengths > 0, lengths, 1.0)).diag_embed()
        identity = torch.eye(triangle.shape[-1], dtype=triangle.dtype, device=triangle.device)
        self.inverse = torch.linalg.solve_triangular(self.triangle, identity, upper=True)

    @property
    def is_full(self) -> bool:
        return self.missing is None or not self.missing.any()

    @cached_property
    def pseudoinverse(self) -> Tensor:
        return (self.inverse @ self.inverse.mH) @ self.matrix.mH
