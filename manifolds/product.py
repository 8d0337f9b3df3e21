"""Products of manifolds."""

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from riemopt._compiler import ops

from ._foreign.protocol import ProtocolGeometry, geometry_of
from ._foreign.scaled import ScaledGeometry, without_scale
from ._foreign.twins import native, outward
from ._formulas.circle import CircleGeometry
from ._formulas.geometry import Geometry
from ._formulas.parts import PartsGeometry
from ._formulas.product import ProductGeometry, flatten_part, join_parts, per_part
from ._methods.membership import check_start
from .base import Manifold, Size, Tensor, Verdict, tangent_inner
from .euclidean import FlatArrayGeometry
from .mean import rough_mean
from .parameter import check_manifold_type
from .semi_orthogonal import fitted

__all__ = ["ProductManifold"]

# A kernel has code of its own for each point in a product.
_MOST_FUSED_PARTS = 16

torch.serialization.add_safe_globals([torch.nn.ModuleList])


class ProductManifold(Manifold):
    """Tuples of points, flattened side by side along the last axis. The metric is the sum of the factors'.

    Args:
        *factors: Pairs of a manifold and the shape of its part. A part may be a stack of points.

    Examples:
        >>> from riemopt.manifolds import Euclidean, SpecialOrthogonal
        >>> poses = ProductManifold((SpecialOrthogonal(), (3, 3)), (Euclidean(), 3))
        >>> rotation, shift = poses.unpack_tensor(poses.random(5, 12))
        >>> rotation.shape, shift.shape
        (torch.Size([5, 3, 3]), torch.Size([5, 3]))

    Attributes:
        manifolds: The factors.
        shapes: The shape of each part.
        n_elements: The length of a point.
    """

    name = "Product"
    ndim = 1

    def __init__(self, *factors: tuple[Any, Size]) -> None:
        super().__init__()
        if not factors or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in factors):
            raise TypeError(
                f"a product takes pairs such as (Sphere(), 3), (Stiefel(), (4, 2)); got {factors}"
            )
        self.shapes = [_checked_shape(factor, shape, i) for i, (factor, shape) in enumerate(factors)]
        pairs = zip(factors, self.shapes, strict=True)
        self.manifolds = torch.nn.ModuleList(fitted(factor, len(shape)) for (factor, _), shape in pairs)
        self.n_manifolds = len(factors)
        self.n_elements = sum(map(math.prod, self.shapes))
        self.compact = all(getattr(native(factor), "compact", False) for factor in self.manifolds)
        self.embedded = all(getattr(native(factor), "embedded", False) for factor in self.manifolds)

    @property
    def slices(self) -> list[slice]:
        """Where each factor's part lies along the last axis."""
        ends = [0, *itertools.accumulate(map(math.prod, self.shapes))]
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    @classmethod
    def from_point(cls, *parts: Tensor, batch_dims: int = 0) -> "ProductManifold":
        """The product of the manifolds that `parts` carry, each shaped as it is after `batch_dims` axes."""
        if not all(hasattr(part, "manifold") for part in parts):
            raise TypeError("from_point takes tensors that carry a manifold, such as ManifoldParameters")
        batches = [tuple(part.shape[:batch_dims]) for part in parts]
        if len(set(batches)) > 1:
            raise ValueError(f"the parts must share their first {batch_dims} axes, but have {batches}")
        return cls(*[(part.manifold, part.shape[batch_dims:]) for part in parts])  # type: ignore[attr-defined]

    def unpack_tensor(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Each factor's part of a point or vector, in its own shape."""
        self._assert_check_shape(tensor.shape, "a point or vector")
        parts = zip(tensor.split([math.prod(shape) for shape in self.shapes], -1), self.shapes, strict=True)
        return tuple(part.reshape((*tensor.shape[:-1], *shape)) for part, shape in parts)

    def take_submanifold_value(self, x: Tensor, i: int, reshape: bool = True) -> Tensor:
        """The part of `x` that belongs to factor `i`."""
        part = self.unpack_tensor(x)[i]
        return part if reshape else flatten_part(part, len(self.shapes[i]))

    def pack_point(self, *parts: Tensor) -> Tensor:
        """The inverse of `unpack_tensor`."""
        given = [tuple(part.shape) for part in parts]
        if len(parts) != len(self.shapes) or any(
            size[len(size) - len(shape) :] != shape for size, shape in zip(given, self.shapes, strict=True)
        ):
            raise ValueError(f"the parts must end in the shapes {self.shapes}, got {given}")
        return join_parts(parts, self.shapes)

    def _each(self, *tensors: Tensor) -> list[tuple[Any, ...]]:
        return list(zip(map(native, self.manifolds), *map(self.unpack_tensor, tensors), strict=True))

    def _join_each(self, results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [join_parts(parts, self.shapes) for parts in zip(*results, strict=True)]

    def _map(self, method: str, *tensors: Tensor, **options: Any) -> Tensor:
        results = [_method(factor, method)(*parts, **options) for factor, *parts in self._each(*tensors)]
        return join_parts(results, self.shapes)

    def _sum(self, method: str, *tensors: Tensor, keepdim: bool) -> Tensor:
        return self._map(method, *tensors, keepdim=True).sum(-1, keepdim=keepdim)

    def _geometry(self, x: Tensor) -> Geometry | None:
        parts: list[tuple[Geometry, int]] = []
        for factor, shape in zip(self.manifolds, self.shapes, strict=True):
            base, scale = without_scale(factor)
            vectors = _as_vectors(geometry_of(base, x), shape, x)
            if not vectors or len(parts) + len(vectors) > _MOST_FUSED_PARTS:
                is_foreign = any(isinstance(geometry_of(m, x), ProtocolGeometry) for m in self.manifolds)
                return None if is_foreign else ProductGeometry(self, x.dtype)
            parts += [(g if scale is None else ScaledGeometry(g, scale), width) for g, width in vectors]
        return PartsGeometry(*map(tuple, zip(*parts, strict=True)))

    def projx(self, x: Tensor) -> Tensor:
        """Each part, projected onto its factor."""
        return self._map("projx", x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The part of `u` that is tangent at `x`."""
        return self._map("proju", x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """The Riemannian gradient, from the gradient `u` that autograd gives."""
        # geoopt's Lorentz model overwrites its argument.
        return join_parts(
            [factor.egrad2rgrad(x, u.clone()) for factor, x, u in self._each(x, u)], self.shapes
        )

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        """The inner product of `u` with `v`, or with itself, at `x`."""
        return self._sum("inner", x, u, u if v is None else v, keepdim=keepdim)

    def _tangent_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool) -> Tensor:
        if type(self).inner is not ProductManifold.inner:
            return self.inner(x, u, v, keepdim=keepdim)
        products = [tangent_inner(*parts, keepdim=True) for parts in self._each(x, u, u if v is None else v)]
        return join_parts(products, self.shapes).sum(-1, keepdim=keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """Each factor's own `component_inner`, repeated in each of its coordinates."""
        each = self._each(x, u, u if v is None else v)
        return join_parts(
            [torch.broadcast_tensors(m.component_inner(*rest), *rest)[0] for m, *rest in each], self.shapes
        )

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Each factor's own retraction."""
        return self._map("retr", x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """The end of the geodesic that leaves `x` with velocity `u`, after unit time."""
        return self._map("expmap", x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """The velocity at `x` of a shortest geodesic that reaches `y` in unit time."""
        return self._map("logmap", x, y)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Each factor's own transport."""
        return self._map("transp", x, y, v)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The sum of the factors' squared distances."""
        return self._sum("dist2", x, y, keepdim=keepdim)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """The geodesic distance. Its gradient where the points meet is zero."""
        return ops.root(self.dist2(x, y, keepdim=keepdim))

    def geodesic_flow(self, x: Tensor, v: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
        """Position and velocity after time `t` on the geodesic that leaves `x` with velocity `v`."""
        parts = zip(self._each(x, v), self.shapes, strict=True)
        flows = [_method(m, "geodesic_flow")(x, v, per_part(t, len(shape))) for (m, x, v), shape in parts]
        y, w = self._join_each(flows)
        return y, w

    def random_tangent(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A standard Gaussian tangent vector at each point of `x`, under the metric."""
        return self._map("random_tangent", x, generator=generator)

    def _make(self, method: str, size: Sequence[Size], **options: Any) -> Tensor:
        batch, given = self._shape(size)[:-1], {k: v for k, v in options.items() if v is not None}
        pairs = zip(map(native, self.manifolds), self.shapes, strict=True)
        return self._attach(
            join_parts([getattr(m, method)((*batch, *s), **given) for m, s in pairs], self.shapes)
        )

    def random(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Each factor's own random points. The last of `size` is `n_elements`."""
        return self._make("random", size, dtype=dtype, device=device, generator=generator)

    random_combined = random

    def origin(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """Each factor's own origin."""
        return self._make("origin", size, dtype=dtype, device=device)

    def _outward(self, x: Tensor) -> Tensor | None:
        if self.compact:
            return None
        pulls = [(outward(factor, part), part) for factor, part in self._each(x)]
        return join_parts(
            [torch.zeros_like(part) if pull is None else pull for pull, part in pulls], self.shapes
        )

    def _rough_mean(self, points: Tensor, shares: Tensor) -> Tensor:
        parts = zip(self._each(points), self.shapes, strict=True)
        means = [rough_mean(m, part, torch.as_tensor(per_part(shares, len(s)))) for (m, part), s in parts]
        return join_parts(means, self.shapes)

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if tuple(shape[-1:]) == (self.n_elements,):
            return True, None
        return False, f"a point of this product has {self.n_elements} numbers, but {name} is {tuple(shape)}"

    def _check_each(self, check: str, *tensors: Tensor, **tolerances: float) -> Verdict:
        for i, (factor, *parts) in enumerate(self._each(*tensors)):
            ok, reason = getattr(factor, check)(*parts, **tolerances)
            if not ok:
                return False, f"in factor {i} ({factor.name}), {reason}"
        return True, None

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        return self._check_each("_check_point_on_manifold", x, atol=atol, rtol=rtol)

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        return self._check_each("_check_vector_on_tangent", x, u, atol=atol, rtol=rtol)

    def _refuse_start(self, x: Tensor, name: str) -> None:
        for i, (factor, part) in enumerate(self._each(x)):
            check_start(factor, part, f"factor {i} of {name}")

    def __repr__(self) -> str:
        pairs = zip(self.manifolds, self.shapes, strict=True)
        return f"Product({', '.join(f'{m} of shape {shape}' for m, shape in pairs)}) manifold"


def _as_vectors(geometry: Geometry, shape: tuple[int, ...], x: Tensor) -> list[tuple[Geometry, int]]:
    """A part as vectors that a kernel can take, each with its width; none, if it cannot."""
    if isinstance(geometry, CircleGeometry):
        return [(CircleGeometry(geometry.bits, ndim=1), math.prod(shape))]
    if geometry.flat and not x.is_complex():
        return [(FlatArrayGeometry(1), math.prod(shape))]
    if geometry.ndim == 1 and geometry.fusable(shape[-1:]):
        return [(geometry, shape[-1])] * math.prod(shape[:-1])
    return []


def _method(factor: Any, name: str) -> Callable[..., Any]:
    if not hasattr(factor, name):
        raise TypeError(f"this product has no {name}, because its factor {type(factor).__name__} has none")
    return getattr(factor, name)


def _checked_shape(factor: Any, size: Any, position: int) -> tuple[int, ...]:
    check_manifold_type(factor)
    shape = tuple(size) if isinstance(size, Sequence) else (size,)
    if not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) > 0 for n in shape):
        raise ValueError(f"the shape of factor {position} must be whole numbers above 0, got {size!r}")
    native(factor)._assert_check_shape(shape, f"factor {position}")
    return tuple(map(int, shape))
