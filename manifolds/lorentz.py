"""The Lorentz, or hyperboloid, model of hyperbolic space."""

from collections.abc import Sequence
from math import sqrt  # As in geoopt, this module's `math` is the submodule of that name.

import torch

from riemopt._compiler import evaluate
from riemopt._support.devices import lacks
from riemopt._support.modes import without_autocast

from ._foreign import scaling
from ._formulas.ball import BallGeometry, radius_limit
from ._formulas.geometry import wide_dtype
from ._formulas.lorentz import LorentzGeometry, NarrowLorentzGeometry, space_of
from ._methods import midpoint, pairwise
from ._methods.bounds import Bounds
from ._methods.curvature import Curvature
from ._methods.vector import VectorManifold
from .base import Size, Tensor, Verdict, close, result_dtype

__all__ = ["Lorentz"]

# geoopt's floor under the square of a length, on which code that divides by `norm(u)` relies.
_LEAST_SQUARE = 1e-8


def _spacing(*tensors: Tensor) -> float:
    return max(torch.finfo(t.dtype).eps if t.is_floating_point() else 0.0 for t in tensors)


class Lorentz(Curvature, VectorManifold):
    """Vectors with −x₀² + x₁² + … = −k and x₀ > 0, under the Minkowski product. The curvature is −1/k.

    The time coordinate x₀ comes first. Every formula works it out from the others, and `projx` resets it.
    Errors are about the spacing of the coordinates, eps·x₀, so `retr` keeps to the same limits as the
    Poincaré ball's: steps of up to 10·√k, and no further than 12.2·√k from the origin (32.3 in float64).

    Args:
        k: A positive number, the square of the radius of curvature; or a tensor with one for each head.
        learnable: Make `k` a parameter of this module, on `Positive`.
        bounds: The least and the greatest value that `k` may take as it is learned.

    Examples:
        >>> lorentz = Lorentz()
        >>> lorentz.from_ball(torch.tensor([0.5, 0.0]))
        tensor([1.6667, 1.3333, 0.0000])
    """

    name = "Lorentz"
    __scaling__ = scaling.LORENTZ
    _symbol, _curvature_formula = "k", "−1/k"

    def __init__(
        self, k: float | Tensor = 1.0, learnable: bool = False, *, bounds: Bounds | None = None
    ) -> None:
        super().__init__()
        self._init_curvature(k, learnable, bounds)

    @property
    def k(self) -> Tensor:
        """The square of the radius of curvature, in the module's dtype. Assign to it to set it."""
        return self._constant()

    def _geometry(self, x: Tensor) -> LorentzGeometry:
        return self._geometry_with(self._constant_for(x), x)

    @staticmethod
    def _geometry_with(constant: float | Tensor, x: Tensor) -> LorentzGeometry:
        return (NarrowLorentzGeometry if lacks(x, "float64") else LorentzGeometry).of(constant, x.dtype)

    def lift(self, space: Tensor, *, dim: int = -1) -> Tensor:
        """The point with these spatial coordinates. It has one coordinate more."""
        return self._evaluate("lift", space, dim=dim, is_point=False)

    def inner(
        self, x: Tensor | None, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False, dim: int = -1
    ) -> Tensor:
        """The Minkowski product of `u` with `v`, or with itself. They need not be tangent, and `x` is unused.

        Far from the origin its terms cancel, and magnify the rounding in `u` and `v` by x₀².
        `norm(x, u)` and `component_inner` are free of that.
        """
        v = u if v is None else v
        return self._evaluate("minkowski", u, v, dim=dim, keepdim=keepdim)

    def inner0(self, v: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        """The Minkowski product of `v` with the origin."""
        return self._evaluate("inner0", v, dim=dim, keepdim=keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """The inner product of vectors that are tangent at `x`, accurate far out. It keeps the last axis."""
        return self._tangent_inner(x, u, v, keepdim=True)

    def _tangent_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool) -> Tensor:
        is_redefined = type(self).inner is not Lorentz.inner
        return (self.inner if is_redefined else super().inner)(x, u, v, keepdim=keepdim)

    def norm(
        self, x: Tensor | None = None, u: Tensor | None = None, *, keepdim: bool = False, dim: int = -1
    ) -> Tensor:
        """`norm(x, u)` is the length of a vector that is tangent at `x`, and is accurate far out.

        `norm(u)` is geoopt's: the root of `inner(None, u)`, and no less than 1e-4.
        """
        if x is not None and u is not None:
            return super().norm(x, u, keepdim=keepdim, dim=dim)
        vector = x if u is None else u
        if vector is None:
            raise TypeError("norm takes a vector, or a point and a vector")
        return self.inner(None, vector, keepdim=keepdim, dim=dim).clamp_min(_LEAST_SQUARE).sqrt()

    def proju(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """The part of `u` that is tangent at `x`, under the Minkowski product."""
        return self._evaluate("orthogonal", x, u, numbers=[8 * _spacing(x, u)], dim=dim)

    def expmap(
        self, x: Tensor, u: Tensor, *, norm_tan: bool = True, project: bool = True, dim: int = -1
    ) -> Tensor:
        """The end of the geodesic that leaves `x` with velocity `u`, after unit time.

        Args:
            norm_tan: Take the tangent part of `u` first. If not, `u` is read from its spatial coordinates.
            project: Has no effect, since the result is always on the manifold.
        """
        return self._step("expmap", x, u, norm_tan, dim)

    def retr(
        self, x: Tensor, u: Tensor, *, norm_tan: bool = True, project: bool = True, dim: int = -1
    ) -> Tensor:
        """`expmap`, within the limits of an optimiser's step."""
        return self._step("retr", x, u, norm_tan, dim)

    def _step(self, method: str, x: Tensor, u: Tensor, norm_tan: bool, dim: int) -> Tensor:
        if not norm_tan:
            return self._evaluate(method, x, u, dim=dim)
        # A sum of tangent vectors can be further from tangent than one rounding.
        slack = sqrt(_spacing(x, u))
        return self._evaluate(f"{method}_of_tangent_part", x, u, numbers=[slack], dim=dim)

    def geodesic_unit(
        self, t: float | Tensor, x: Tensor, u: Tensor, *, dim: int = -1, project: bool = True
    ) -> Tensor:
        """The point at distance `t` from `x` along `u`, which must have unit length."""
        return self._evaluate("geodesic_unit", x, u, numbers=[t], dim=dim)

    def egrad2rgrad(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """The Riemannian gradient, from the gradient `u` that autograd gives."""
        return self._evaluate("gradient", x, u, dim=dim)

    def expmap0(self, u: Tensor, *, project: bool = True, dim: int = -1) -> Tensor:
        """`expmap` at the origin, where a tangent vector's first coordinate is zero.

        If it is not zero it shortens `u`, as in geoopt, and only `project` keeps the result on the manifold.
        """
        return self._evaluate("expmap0" if project else "unprojected_expmap0", u, dim=dim)

    def logmap0(self, y: Tensor, *, dim: int = -1) -> Tensor:
        """`logmap` at the origin."""
        return self._evaluate("logmap0", y, dim=dim)

    def logmap0back(self, x: Tensor, *, dim: int = -1) -> Tensor:
        """`logmap` from `x` to the origin."""
        return self._evaluate("logmap0back", x, dim=dim)

    def dist0(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        """The distance from the origin."""
        return self._evaluate("dist0", x, dim=dim, keepdim=keepdim)

    def transp0(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """Parallel transport from the origin to `y`."""
        return self._evaluate("transp0", y, u, dim=dim)

    def transp0back(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        """Parallel transport from `x` to the origin."""
        return self._evaluate("transp0back", x, u, dim=dim)

    def to_ball(self, x: Tensor) -> Tensor:
        """The same points in `PoincareBall(c=1 / k)`, with one coordinate fewer."""
        return self._evaluate("to_ball", x, numbers=[radius_limit(result_dtype(self, [x]))])

    def from_ball(self, p: Tensor) -> Tensor:
        """The inverse of `to_ball`. A point outside the ball gives NaN."""
        return self._evaluate("from_ball", p, is_point=False)

    def mobius_add(self, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        """x ⊕ y, as in the ball: `y` under the boost that takes the origin to `x`."""
        return self._evaluate("mobius_add", x, y, dim=dim)

    def mobius_matvec(self, m: Tensor, x: Tensor) -> Tensor:
        """m ⊗ x, as in the ball. The `(out, in)` matrix `m` acts on spatial coordinates alone."""
        if m.dim() != 2 or x.shape[-1:] != (m.shape[1] + 1,):
            shapes = f"{tuple(m.shape)} and {tuple(x.shape)}"
            raise ValueError(f"mobius_matvec takes a matrix (out, in) and points (..., in + 1), got {shapes}")
        dtype = result_dtype(self, (m, x))
        m, x = m.to(dtype), x.to(dtype)
        with without_autocast(x):
            image = x[..., 1:] @ m.mT
        return self._evaluate("mobius_image", x, numbers=[image])

    def dist2plane(
        self, x: Tensor, p: Tensor, a: Tensor, *, signed: bool = False, scaled: bool = False
    ) -> Tensor:
        """The distance from `x` to a hyperplane through `p`, with the options of the ball's `dist2plane`.

        Args:
            a: The spatial coordinates of a vector at the origin. Carried to `p`, it is the normal.
        """
        geometry, (x, p), dtype, _ = self._prepare((x, p))
        if a.shape[-1:] != (x.shape[-1] - 1,):
            raise ValueError(
                f"the normal must have {x.shape[-1] - 1} coordinates, got shape {tuple(a.shape)}"
            )
        wide = wide_dtype(x)
        x, p = (evaluate(geometry, "to_ball", [point, radius_limit(wide)], wide) for point in (x, p))
        ball = BallGeometry.of(1 / geometry.k, wide)
        return pairwise.dist2plane(ball, x, p, a, torch.promote_types(dtype, a.dtype), signed, scaled)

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
        """(√k, 0, …, 0)."""
        return self._attach(self.projx(torch.zeros(self._shape(size), **self._placement(dtype, device))))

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
        return self._attach(self.expmap0(space_of(mean + noise * (std / sqrt(noise.shape[-1] - 1)))))

    random_normal = random

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if tuple(shape[-1:]) == (1,):
            return False, f"{name} has one coordinate, but Lorentz needs time and at least one of space"
        return super()._check_shape(shape, name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        time = self._geometry(x).place(x.to(wide_dtype(x))).time
        return close(x[..., :1], time, atol, rtol, "x₀ differs from √(k + x₁² + …)")
