"""The Poincaré ball model of hyperbolic space."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from riemopt._compiler import evaluate
from riemopt._support.devices import lacks
from riemopt._support.modes import without_autocast

from ._foreign import scaling
from ._formulas.ball import BallGeometry, NarrowBallGeometry
from ._formulas.geometry import wide_dtype
from ._methods import midpoint, pairwise
from ._methods.bounds import Bounds
from ._methods.curvature import Curvature
from ._methods.vector import VectorManifold, coordinates_last, from_end, may_overflow
from .base import Size, Tensor, Verdict, result_dtype

__all__ = ["PoincareBall"]

_UNCLIPPED: dict[str, Any] = {"limit": 2.0}


class PoincareBall(Curvature, VectorManifold):
    """Vectors of length below 1/√c, with the metric λ²⟨u, v⟩ where λ = 2 / (1 − c|x|²).

    The curvature is −c. Results are clipped only as far inside as their dtype needs: at c = 1, about
    15 from the origin in float32 and 34 in float64. `retr`, an optimiser's step, follows the exact
    geodesic for a length of up to 10, and stops at 12.2 (32.3), from where small steps can still bring
    a point back. Distances and maps at a point outside the ball are NaN.

    The Möbius operations follow Ganea, Bécigneul and Hofmann, "Hyperbolic Neural Networks" (2018).
    `project=False` leaves a result unclipped, so that rounding may put it on the boundary.

    Args:
        c: A positive number, or a tensor with one for each head: `(heads, 1)` for points `(..., heads, d)`.
        learnable: Make `c` a parameter of this module, on `Positive`. Assign the ball to an attribute of your
            model, so that `parameters()` finds it.
        bounds: The least and the greatest value that `c` may take as it is learned.

    Examples:
        >>> ball = PoincareBall()
        >>> ball.dist0(ball.expmap0(torch.tensor([5.0, 0.0]))).round(decimals=2)
        tensor(10.)
    """

    name = "Poincare ball"
    __scaling__ = scaling.BALL
    _symbol, _curvature_formula = "c", "−c"
    _other_forms: ClassVar = {"k": torch.neg, "isp_c": lambda isp_c: torch.logaddexp(isp_c, 0 * isp_c)}

    def __init__(
        self, c: float | Tensor = 1.0, learnable: bool = False, *, bounds: Bounds | None = None
    ) -> None:
        super().__init__()
        self._init_curvature(c, learnable, bounds)

    @property
    def c(self) -> Tensor:
        """The magnitude of the curvature, in the module's dtype. Assign to it to set the curvature."""
        return self._constant()

    @property
    def k(self) -> Tensor:
        """The sectional curvature, −c."""
        return self._lend("k", -self._whole_constant())

    @property
    def isp_c(self) -> Tensor:
        """The inverse softplus of `c`, which is what geoopt stores."""
        c = self._whole_constant()
        return self._lend("isp_c", c + torch.log(-torch.expm1(-c)))

    @property
    def radius(self) -> Tensor:
        """1/√c, the Euclidean radius of the ball."""
        return self._whole_constant().rsqrt()

    def _geometry(self, x: Tensor) -> BallGeometry:
        return self._geometry_with(self._constant_for(x), x)

    @staticmethod
    def _geometry_with(constant: float | Tensor, x: Tensor) -> BallGeometry:
        return (NarrowBallGeometry if lacks(x, "float64") else BallGeometry).of(constant, x.dtype)

    def projx(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """`x`, drawn back inside where it lies on or beyond the boundary."""
        return self._evaluate("nearest_of_any_size" if may_overflow(x) else "projx", x, dim=dim)

    def sproj(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """Project from the hyperboloid of radius 1/√c, whose time is the last coordinate, as in geoopt."""
        return self._evaluate("sproj", x, dim=dim)

    def inv_sproj(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """The inverse of `sproj`."""
        return self._evaluate("inv_sproj", x, dim=dim)

    def _point(self, formula: str, *operands: Tensor, project: bool, **options: Any) -> Tensor:
        return self._evaluate(formula, *operands, **(options if project else options | _UNCLIPPED))

    def lambda_x(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        """The conformal factor 2 / (1 − c|x|²)."""
        return self._evaluate("lambda_x", x, dim=dim, keepdim=keepdim)

    def expmap(self, x: Tensor, u: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """The end of the geodesic that leaves `x` with velocity `u`, after unit time."""
        return self._point("expmap", x, u, dim=dim, project=project)

    def retr(self, x: Tensor, u: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """`expmap`, within the limits of an optimiser's step unless `project` is off."""
        return super().retr(x, u, dim=dim) if project else self.expmap(x, u, dim=dim, project=False)

    def expmap0(self, u: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """`expmap` at the origin. The result lies at distance 2|u|."""
        return self._point("expmap0", u, dim=dim, project=project)

    def logmap0(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """`logmap` at the origin."""
        return self._evaluate("logmap0", x, dim=dim)

    def dist0(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        """The distance from the origin."""
        return self._evaluate("dist0", x, dim=dim, keepdim=keepdim)

    def transp0(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """Parallel transport of `u` from the origin to `y`."""
        return self._evaluate("transp0", y, u, dim=dim)

    def transp0back(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """Parallel transport of `u` from `y` to the origin."""
        return self._evaluate("transp0back", y, u, dim=dim)

    def antipode(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """The inverse of `x` under Möbius addition."""
        return -x

    def mobius_add(self, x: Tensor, y: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """x ⊕ y."""
        return self._point("mobius_add", x, y, dim=dim, project=project)

    def mobius_sub(self, x: Tensor, y: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """x ⊕ (−y)."""
        return self._point("mobius_sub", x, y, dim=dim, project=project)

    def mobius_coadd(self, x: Tensor, y: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """The commutative sum x ⊞ y, for which (x ⊞ y) ⊖ y = x."""
        return self._point("mobius_coadd", x, y, dim=dim, project=project)

    def mobius_cosub(self, x: Tensor, y: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """x ⊞ (−y)."""
        return self._point("mobius_cosub", x, y, dim=dim, project=project)

    def gyration(self, x: Tensor, y: Tensor, z: Tensor, *, dim: int = -1) -> Tensor:
        """gyr[x, y]z: the rotation by which Möbius addition fails to be associative."""
        return self._evaluate("gyration", x, y, z, dim=dim)

    def mobius_fn_apply(
        self,
        fn: Callable[..., Tensor],
        x: Tensor,
        *args: Any,
        dim: int = -1,
        project: bool = True,
        **kwargs: Any,
    ) -> Tensor:
        """Apply a function of flat vectors, such as an activation, in the tangent space at the origin."""
        return self.expmap0(fn(self.logmap0(x, dim=dim), *args, **kwargs), dim=dim, project=project)

    def mobius_fn_apply_chain(
        self, x: Tensor, *fns: Callable[[Tensor], Tensor], dim: int = -1, project: bool = True
    ) -> Tensor:
        """`mobius_fn_apply` of several functions in turn, with one trip to the tangent space."""
        u = self.logmap0(x, dim=dim)
        for fn in fns:
            u = fn(u)
        return self.expmap0(u, dim=dim, project=project)

    def mobius_scalar_mul(
        self, r: float | Tensor, x: Tensor, *, dim: int = -1, project: bool = True
    ) -> Tensor:
        """r ⊗ x: the point `r` times as far from the origin."""
        return self._point("mobius_mul", x, numbers=[r], dim=dim, project=project)

    def mobius_pointwise_mul(self, w: Tensor, x: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """diag(w) ⊗ x."""
        return self.mobius_scalar_mul(w, x, dim=dim, project=project)

    def mobius_matvec(self, m: Tensor, x: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        """m ⊗ x, for a matrix or a stack of matrices of shape `(..., out, in)`."""
        dtype, dim = result_dtype(self, (m, x)), from_end(dim, [x])
        m, x = m.to(dtype), x.to(dtype)
        with without_autocast(x):
            rows = coordinates_last(x, dim)
            image = rows @ m.mT if m.dim() == 2 else torch.einsum("...oi,...i->...o", m, rows)
        image = image if dim == -1 else image.movedim(-1, dim)
        return self._point("mobius_image", x, numbers=[image], dim=dim, project=project)

    def geodesic(self, t: float | Tensor, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        """The point a fraction `t` of the way from `x` to `y`."""
        return self._evaluate("geodesic", x, y, numbers=[t], dim=dim)

    def geodesic_unit(
        self, t: float | Tensor, x: Tensor, u: Tensor, *, dim: int = -1, project: bool = True
    ) -> Tensor:
        """The point at distance `t` from `x` in the direction of `u`."""
        return self._point("geodesic_unit", x, u, numbers=[t], dim=dim, project=project)

    def dist2plane(
        self,
        x: Tensor,
        p: Tensor,
        a: Tensor,
        *,
        dim: int = -1,
        keepdim: bool = False,
        signed: bool = False,
        scaled: bool = False,
    ) -> Tensor:
        """The distance from `x` to the hyperplane through `p` with normal `a`.

        Args:
            signed: Make it negative on the side that `a` points away from.
            scaled: Multiply it by the Euclidean length of `a`.
        """
        geometry, (x, p, a), dtype, dim = self._prepare((x, p, a), dim)
        distances = pairwise.dist2plane(geometry, x, p, a, dtype, signed, scaled)
        return distances.unsqueeze(dim) if keepdim else distances

    def weighted_midpoint(
        self,
        xs: Tensor,
        weights: Tensor | None = None,
        *,
        reducedim: Sequence[int] | None = None,
        dim: int = -1,
        keepdim: bool = False,
        lincomb: bool = False,
        posweight: bool = False,
        project: bool = True,
    ) -> Tensor:
        """Ungar's gyromidpoint: a closed-form weighted mean.

        Args:
            xs: The points.
            weights: One for each point, so without the axis `dim`. They may be a sparse matrix.
            reducedim: The axes to average over; by default all but `dim`.
            lincomb: Scale the result by the total weight, as a linear combination does.
            posweight: Read a negative weight as a positive one on the antipode.
        """
        rank = xs.dim() if weights is None else max(xs.dim(), weights.dim() + 1)
        dim = dim % rank - rank
        axes = [axis % rank - rank for axis in (range(rank) if reducedim is None else reducedim)]
        axes = [axis for axis in axes if axis != dim]
        geometry, (xs,), dtype, _ = self._prepare([xs], dim, **({} if project else _UNCLIPPED))
        moved_axes = [axis - (axis > dim) for axis in axes]
        result, totals = midpoint.midpoints(geometry, xs, weights, moved_axes, posweight)
        result = evaluate(geometry, "mobius_mul", [result, totals], dtype) if lincomb else result
        result = result.movedim(-1, dim)
        return result if keepdim else result.squeeze(axes)

    def centroid(self, points: Tensor, weights: Tensor | None = None) -> Tensor:
        """The weighted midpoint of `(..., n, d)` points.

        Args:
            weights: `(..., n)` for one midpoint. A sparse matrix, or `(..., m, n)` with as many axes as
                `points`, gives `m` of them, as attention and graph convolutions need.
        """
        geometry, (points,), _, _ = self._prepare([points])
        return midpoint.centroid(geometry, points, weights)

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
        noise = torch.randn(self._shape(size), generator=generator, **self._placement(dtype, device))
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
        reach = self._geometry(x).c * x.to(wide_dtype(x)).square().sum(-1, keepdim=True)
        if bool((reach < 1).all()):
            return True, None
        return False, f"√c·|x| must be below 1, but reaches {reach.max().sqrt().item():.7g}"
