"""The Poincaré ball model of hyperbolic space."""

import math
from typing import Any

import torch

from . import _ops as ops
from ._ball_geometry import BallGeometry
from ._geometry import wide_dtype
from ._mobius import MobiusOperations
from .base import Size, Tensor, Verdict

__all__ = ["PoincareBall"]


class PoincareBall(MobiusOperations):
    """Vectors of length below 1/√c, with the metric λ²⟨u, v⟩ where λ = 2 / (1 − c|x|²).

    The curvature is −c. Results are clipped only as far inside as their dtype needs: at c = 1, about
    15 from the origin in float32 and 34 in float64. `retr`, an optimiser's step, follows the exact
    geodesic for a length of up to 10, and stops at 12.2 (32.3), from where small steps can still bring
    a point back. Distances and maps at a point outside the ball are NaN.

    Args:
        c: A positive number.
        learnable: Make the curvature `c · exp(log_scale)`, where `log_scale` is a parameter of this
            module. Assign the ball to an attribute of your model, so that `parameters()` finds it.

    Example:
        >>> ball = PoincareBall()
        >>> ball.dist0(ball.expmap0(torch.tensor([5.0, 0.0]))).round(decimals=2)
        tensor(10.)
    """

    name = "Poincare ball"
    _placement: Tensor

    def __init__(self, c: float | Tensor = 1.0, learnable: bool = False) -> None:
        super().__init__()
        self._c = _checked_curvature(c)
        # `c` itself is a Python number, which no cast can round; this follows `module.to(...)` for it.
        self.register_buffer("_placement", torch.empty(0, dtype=torch.float64), persistent=False)
        self.log_scale = torch.nn.Parameter(torch.zeros(())) if learnable else None

    @property
    def c(self) -> Tensor:
        """The magnitude of the curvature."""
        c = self._placement.new_full((), self._c)
        return c if self.log_scale is None else c * self.log_scale.to(c.dtype).exp()

    @property
    def learnable(self) -> bool:
        """Whether the curvature is a parameter."""
        return self.log_scale is not None

    @property
    def k(self) -> Tensor:
        """The sectional curvature, −c."""
        return -self.c

    @property
    def radius(self) -> Tensor:
        """1/√c, the Euclidean radius of the ball."""
        return self.c.rsqrt()

    def _geometry(self, x: Tensor) -> BallGeometry:
        c: Any = self._c
        if self.log_scale is not None:
            c = c * self.log_scale.to(x.device, wide_dtype(x)).exp()
        return BallGeometry.of(c, x.dtype)

    def projx(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """`x`, drawn back inside where it lies on or beyond the boundary."""

        def clip(geometry: BallGeometry, x: Tensor) -> Tensor:
            # Shrinking first keeps the square of a huge vector in range.
            return geometry.projx(x * ops.shrink(ops.peak(x.detach()), torch.finfo(x.dtype).max ** 0.25))

        return self._evaluate(clip, x, dim=dim)

    def origin(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """The centre of the ball."""
        return self._attach(torch.zeros(self._shape(size), dtype=dtype, device=device))

    def random(
        self,
        *size: Size,
        mean: float | Tensor = 0.0,
        std: float | Tensor = 1.0,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`expmap0` of Gaussian vectors that lie about `std` from `mean`, whatever the dimension."""
        noise = torch.randn(self._shape(size), dtype=dtype, device=device, generator=generator)
        return self._attach(self.expmap0(mean + noise * (std / math.sqrt(noise.shape[-1]))))

    random_normal = random

    def wrapped_normal(
        self,
        *size: Size,
        mean: Tensor,
        std: float | Tensor = 1.0,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Gaussian tangent vectors at `mean`, with deviation `std` under the metric, through `expmap`."""
        mean = mean.to(dtype=dtype, device=device).expand(self._shape(size))
        return self._attach(self.expmap(mean, std * self.random_tangent(mean, generator)))

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        # The ball is open, and its boundary infinitely far away: no tolerance applies.
        reach = self._geometry(x).c * x.to(wide_dtype(x)).square().sum(-1)
        if bool((reach < 1).all()):
            return True, None
        return False, f"√c·|x| must be below 1, but reaches {reach.max().sqrt().item():.7g}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "c"] = torch.tensor(self._c, dtype=torch.float64, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        if prefix + "isp_c" in state_dict:
            # geoopt stores the inverse softplus of c.
            state_dict[prefix + "c"] = torch.nn.functional.softplus(state_dict.pop(prefix + "isp_c").double())
            if self.log_scale is not None:
                state_dict[prefix + "log_scale"] = torch.zeros((), dtype=self.log_scale.dtype)
        if prefix + "c" in state_dict:
            self._c = _checked_curvature(state_dict.pop(prefix + "c"))
        else:
            missing_keys.append(prefix + "c")
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, *rest)
        if self._placement.is_meta and local_metadata.get("assign_to_params_buffers"):
            device = "cpu" if self.log_scale is None else self.log_scale.device
            self._placement = torch.empty(0, dtype=self._placement.dtype, device=device)

    def extra_repr(self) -> str:
        if self.log_scale is None:
            return f"c={self._c:g}"
        return f"c={self._c if self.log_scale.is_meta else self.c.item():g}, learnable=True"


def _checked_curvature(c: Any) -> float:
    if isinstance(c, Tensor) and c.numel() == 1:
        c = c.item()
    if isinstance(c, str | bool | Tensor) or not hasattr(c, "__float__"):
        raise TypeError(f"c must be one number, got {c!r}")
    if not 0 < c < math.inf:
        raise ValueError(f"c must be positive and finite, since the curvature is −c; got {c!r}")
    return float(c)
