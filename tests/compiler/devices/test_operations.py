"""Programs as a device without kernels runs them: their values, and how many operations they take."""

import contextlib
import math
import statistics

import pytest
import torch

import riemopt
from riemopt._compiler import HAS_TRITON, fuse, ops
from riemopt._compiler.program import Operand, Program, Result
from riemopt._compiler.unfused import kernel
from riemopt._support import devices
from riemopt._support.dispatch import observed
from riemopt.manifolds._foreign.library import geoopt
from tests.compiler.test_fused_maps import METHODS, arguments, make
from tests.optim.support import F32, F64, each_rule, optimizer

from .support import assert_map_agrees, assert_steps_agree

# Those of the benchmarks. x and y are points, u is a tangent at x, o one at the origin, and b a single point.
ORIGIN = {"expmap0": "o", "logmap0": "x", "dist0": "x"}
ANYWHERE = {"expmap": "xu", "logmap": "xy", "dist": "xy"}
COMPARED = {
    "PoincareBall": [
        *(ORIGIN | ANYWHERE).items(),
        *[("projx", "x"), ("mobius_add", "xy"), ("mobius_add", "xb"), ("transp", "xyu"), ("transp0", "xo")],
    ],
    "Lorentz": [*(ORIGIN | ANYWHERE).items(), ("transp", "xyu")],
    "Sphere": [*ANYWHERE.items(), ("projx", "x")],
}


@pytest.fixture(autouse=True)
def _off_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(fuse, "_sites", {})


def launches(call):
    """All but views and allocations, once what is done only at first has been."""
    seen = []
    call()
    with observed(lambda operation, args, kwargs: seen.append(operation) or operation(*args, **kwargs)):
        call()
    names = [o.overloadpacket.__name__ for o in seen if o.namespace == "aten" and not o.is_view]
    return [name for name in names if "empty" not in name and name != "_unsafe_view"]


def step_of(library, rule, shape, **options):
    p = library.ManifoldParameter(0.1 * torch.rand(shape), library.PoincareBall())
    p.grad = torch.randn(shape)
    optimizer = getattr(library.optim, f"Riemannian{rule}")([p], lr=0.01, **options)

    def step():
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()

    return step


@pytest.fixture
def without_float64(monkeypatch):
    monkeypatch.setitem(devices.LACKING, "cpu", {"float64"})


@pytest.mark.parametrize("shape", [(3, 5), (1000, 33)])
@pytest.mark.parametrize(("rule", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_a_step_on_the_ball_takes_fewer_than_geoopts(rule, options, shape):
    ours, theirs = (launches(step_of(library, rule, shape, **options)) for library in (riemopt, geoopt))
    assert len(ours) < len(theirs) and "_local_scalar_dense" not in ours


@pytest.mark.usefixtures("without_float64")
def test_adam_takes_fewer_without_float64_too():
    ours, theirs = (launches(step_of(library, "Adam", (3, 5))) for library in (riemopt, geoopt))
    assert len(ours) < len(theirs)


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
def test_a_triton_that_cannot_build_adds_none(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler")

    without = launches(step_of(riemopt, "Adam", (3, 37)))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr("riemopt._compiler.triton.jit.Function.__init__", fail)
    monkeypatch.setattr("riemopt._compiler.triton.check._has_warned", False)
    with pytest.warns(RuntimeWarning, match="C compiler"):
        assert launches(step_of(riemopt, "Adam", (3, 37))) == without


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.slow
def test_the_median_map_takes_fewer_than_geoopts(trains):
    def count(method, inputs):
        inputs = [tensor.detach().clone().requires_grad_(trains) for tensor in inputs]
        slope = torch.ones_like(method(*inputs))
        both_ways = lambda: torch.autograd.grad(method(*inputs), inputs, slope)  # noqa: E731
        return len(launches(both_ways if trains else lambda: method(*inputs)))

    ratios = []
    for name, maps in COMPARED.items():
        ours, theirs = getattr(riemopt, name)(), getattr(geoopt, name)()
        x, y = ours.random(2, 6, 5).detach().as_subclass(torch.Tensor)
        at_x, at_origin = (0.1 * ours.random_tangent(at) for at in (x, ours.origin(6, 5)))
        values = {"x": x, "y": y, "b": y[0], "u": at_x, "o": at_origin}
        for method, letters in maps:
            inputs = [values[letter] for letter in letters]
            ratios.append(count(getattr(ours, method), inputs) / count(getattr(theirs, method), inputs))
    assert len(ratios) == 22 and statistics.median(ratios) < 1


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 3e-7), (F64, 1e-8)])
@pytest.mark.slow
def test_each_map_and_its_gradients(name, dtype, tolerance):
    fixed = riemopt.Sphere() if name == "Sphere" else getattr(riemopt, name)(0.7)
    manifold = fixed if dtype is F32 else make(name).double()
    for method, letters in METHODS[name].items():
        inputs = arguments(manifold, letters, dtype, width=6)
        inputs = [0.3 * inputs[0]] if method == "from_ball" else inputs
        assert_map_agrees("auto", "cpu", manifold, getattr(manifold, method), inputs, tolerance)


@pytest.mark.parametrize("shapes", [((7,), ()), ((), (7,)), ((9, 1), (9, 7)), ((2, 1, 3, 1), (1, 2, 1, 3))])
@pytest.mark.parametrize("method", ["mobius_add", "dist", "transp0"])
def test_broadcasting(shapes, method):
    ball = make("PoincareBall")
    inputs = [ball.random(*shape, 5) for shape in shapes]
    assert_map_agrees("auto", "cpu", ball, getattr(ball, method), inputs, 2e-6)


@each_rule
@pytest.mark.parametrize("name", ["Euclidean", *METHODS])
@pytest.mark.parametrize("has_float64", [True, False])
@pytest.mark.slow
def test_each_step(rule, name, has_float64, monkeypatch):
    monkeypatch.setitem(devices.LACKING, "cpu", set() if has_float64 else {"float64"})
    manifold = getattr(riemopt, name)()
    start = riemopt.ManifoldParameter(manifold.random(9, 5), manifold)
    assert_steps_agree("auto", "cpu", rule, start, "rows" if has_float64 else "dense", 3e-5)


@pytest.mark.parametrize(("name", "longest", "tolerance"), [("PoincareBall", 5, 0.05), ("Lorentz", 2, 0.3)])
@pytest.mark.parametrize("distance", [8, 11])
@pytest.mark.parametrize("by_optimiser", [True, False])
def test_a_long_step_inwards_without_float64(name, longest, tolerance, distance, by_optimiser, monkeypatch):
    manifold, ray = getattr(riemopt, name)(), torch.nn.functional.normalize(torch.randn(200, 4, dtype=F64))

    def at(r):
        if name == "PoincareBall":
            return math.tanh(r / 2) * ray
        return torch.cat([torch.full_like(ray[:, :1], math.cosh(r)), math.sinh(r) * ray], 1)

    x = at(distance).requires_grad_()
    (gradient,) = torch.autograd.grad(manifold.dist0(x).sum(), x)
    inwards = -20 * manifold.egrad2rgrad(x.detach(), gradient).float()
    with monkeypatch.context() as patch:
        patch.setitem(devices.LACKING, "cpu", {"float64"})
        y = riemopt.ManifoldParameter(x.detach().float(), manifold)
        if by_optimiser:
            y.grad = gradient.float()
            riemopt.RiemannianSGD([y], lr=20).step()
        else:
            y = manifold.retr(y, inwards)
    assert manifold.dist(y.double(), at(distance - longest)).max() < tolerance


@pytest.mark.parametrize("name", [*METHODS, "FixedNorm"])
@pytest.mark.parametrize(
    ("rule", "options", "size"), [("SGD", {"lr": 1e4}, 1e30), ("Adam", {"eps": 1e-30}, 0)]
)
@pytest.mark.usefixtures("without_float64")
def test_a_step_whose_square_overflows_spoils_no_point(name, rule, options, size):
    manifold = riemopt.FixedNorm(1) if name == "FixedNorm" else getattr(riemopt, name)()
    start = manifold.random(2, 5)
    p = riemopt.ManifoldParameter(start.clone(), manifold)
    p.grad, opt = torch.randn(2, 5) * torch.tensor([[size], [1e-4]]), optimizer(rule, [p], **options)
    with contextlib.suppress(riemopt.NonFiniteGradientError):
        opt.step()
    assert manifold.check_point_on_manifold(p) and all(t.isfinite().all() for t in opt.state[p].values())
    is_held = opt.state[p]["step"] == 0
    assert opt.skipped_rows() == is_held.sum() and torch.equal(p[is_held], start[is_held]) and not is_held[1]


@pytest.mark.parametrize("starts", [(0, 0, 6), (0, 6, 12), (2, 0, 4, 12)])
def test_parameters_that_share_memory_all_take_their_step(starts):
    memory, slopes = torch.randn(18), torch.randn(len(starts), 2, 3)

    def stepped(kind):
        copy = memory.clone()
        parameters = [torch.nn.Parameter(copy[start : start + 6].view(2, 3)) for start in starts]
        for p, slope in zip(parameters, slopes, strict=True):
            p.grad = slope.clone()
        kind(parameters, lr=0.1).step()
        return copy

    torch.testing.assert_close(stepped(riemopt.RiemannianAdam), stepped(torch.optim.Adam))


def test_choices_keep_their_ties_and_their_nans():
    def formula(t, constants):
        x, y = t["x"], t["y"]
        choices = [ops.where(x < 0.25, 7.0, x), ops.where(x < 0.25, 0.0, y), ops.shrink_root(x, 0.5)]
        return Result(dict(zip("abc", choices, strict=True)))

    x = torch.tensor(
        [0.25, 0.25 - 2**-55, 0.25 + 2**-54, 0, -1, 4, torch.inf, -torch.inf, torch.nan], dtype=F64
    )
    tensors = {"x": x, "y": torch.randn_like(x), **{name: torch.empty_like(x) for name in "abc"}}
    kernel.UnfusedKernel(Program(formula, dict.fromkeys(tensors, Operand(F64))))(len(x), [*tensors.values()])
    for name, wanted in formula(tensors, []).values.items():
        torch.testing.assert_close(tensors[name], wanted, equal_nan=True, rtol=1e-15, atol=0)


def test_a_captured_step_fills_its_own_constants(monkeypatch):
    step = step_of(riemopt, "Adam", (3, 5))
    assert "full" not in launches(step)
    monkeypatch.setattr(kernel, "has_values", lambda tensor: False)
    assert "full" in launches(step)
