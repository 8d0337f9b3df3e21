"""Matrix manifolds on a device that is poor at decompositions or lacks them, beside the CPU."""

import pytest
import torch

import riemopt
from riemopt._compiler.matrices import algebra
from riemopt._support import devices
from riemopt.optim import _spectral_step, _together
from tests.manifolds.catalogue import draw, entries
from tests.optim.support import F32, F64, RULES

from .stand_in import DEVICE, stand_in
from .support import definition

pytestmark = pytest.mark.usefixtures("without_kernels")
each_kind = pytest.mark.parametrize("kind", ["cuda", "mps"])
OPTIMISERS = {**RULES, "AdamW": {"lr": 0.05}, "Muon": {"lr": 0.05}}
FRAMES = {
    "qr": (riemopt.Stiefel, (7, 3)),
    "canonical": (lambda: riemopt.Stiefel(canonical=True), (4, 4)),
    "polar": (lambda: riemopt.Stiefel(retraction="polar"), (7, 3)),
    "cayley": (lambda: riemopt.Stiefel(retraction="cayley"), (7, 3)),
    "grassmann": (riemopt.Grassmann, (7, 3)),
    "rotations": (riemopt.SpecialOrthogonal, (5, 5)),
    "filters": (riemopt.SemiOrthogonal, (3, 2, 4)),
}
# PyTorch's exponential and its eigendecomposition wait for any device.
WAITING = {
    "exp": (lambda: riemopt.Stiefel(retraction="exp"), (7, 3)),
    "spd": (riemopt.SymmetricPositiveDefinite, (4, 4)),
    "log-euclidean": (lambda: riemopt.SymmetricPositiveDefinite(metric="log-euclidean"), (4, 4)),
    "bures": (lambda: riemopt.SymmetricPositiveDefinite(metric="bures-wasserstein"), (4, 4)),
}


def plain(tensor):
    return tensor.detach().as_subclass(torch.Tensor).clone()


def narrow(tensor):
    return plain(tensor).to(torch.complex64 if tensor.is_complex() else F32)


def with_gradients(call, inputs, device, parameters=()):
    inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    results = call(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    torch.manual_seed(1)
    slopes = [torch.randn(r.shape, dtype=r.dtype).to(device) for r in results]
    gradients = torch.autograd.grad(results, [*inputs, *parameters], slopes, materialize_grads=True)
    return [tensor.detach().cpu() for tensor in (*results, *gradients)]


def assert_near(found, wanted, tolerance, name=""):
    for actual, expected in zip(found, wanted, strict=True):
        assert actual.shape == expected.shape and actual.dtype == expected.dtype, name
        actual, expected = actual + 0.0, expected + 0.0
        assert (actual - expected).abs().max() <= tolerance * (1 + expected.abs().max()), name


def assert_same_on_mps(call, *inputs, name=""):
    with stand_in("mps"):
        found = with_gradients(call, inputs, DEVICE)
    assert_near(found, with_gradients(call, inputs, "cpu"), 5e-5, name)


@entries(lambda entry: len(entry.shape) > 1)
@pytest.mark.slow
def test_every_map_and_its_gradients_on_mps(entry):
    manifold, x, u, v = draw(entry, 3)
    x, y, u, v = map(narrow, (x, manifold.expmap(x, 0.7 * u), u, v))
    maps = {"projx": [x + u], "transp": [x, y, v], "inner": [x, u, v], "logmap": [x, y], "dist": [x, y]}
    maps |= {name: [x, u] for name in ("proju", "egrad2rgrad", "retr", "expmap")}
    for name, inputs in maps.items():
        assert_same_on_mps(getattr(manifold, name), *inputs, name=name)
    assert_same_on_mps(lambda x, u: manifold.geodesic_flow(x, u, 0.5), x, u)
    with stand_in("mps"):
        torch.manual_seed(2)
        drawn = manifold.random(3, *entry.shape, dtype=x.dtype, device=DEVICE)
        assert manifold.check_point_on_manifold(drawn)
        drawn = drawn.cpu()
    torch.manual_seed(2)
    assert_near([plain(drawn)], [plain(manifold.random(3, *entry.shape, dtype=x.dtype))], 1e-5)


@pytest.mark.parametrize("name", ["expm", "logm", "sqrtm", "sym_inv_sqrtm2"])
def test_functions_of_matrices_on_mps(name):
    assert_same_on_mps(
        getattr(riemopt.linalg, name), plain(riemopt.SymmetricPositiveDefinite().random(3, 4, 4))
    )


@pytest.mark.slow
def test_layers_on_mps():
    def network(device):
        torch.manual_seed(0)
        return torch.nn.Sequential(
            riemopt.nn.CovariancePool(),
            riemopt.nn.BiMap(6, 4, device=device),
            riemopt.nn.SPDBatchNorm(4, device=device),
            riemopt.nn.ReEig(0.8),
            riemopt.nn.LogEig(flatten=True),
            riemopt.nn.OrthogonalLinear(10, 3, device=device),
        )

    def outputs(device):
        model = network(device)
        trained = with_gradients(model, [signals], device, list(model.parameters()))
        return trained + with_gradients(model.eval(), [signals], device)

    signals = torch.randn(5, 6, 20)
    with stand_in("mps"):
        found = outputs(DEVICE)
    assert_near(found, outputs("cpu"), 5e-5)


def stepped(rule, make, starts, device, steps=3, **options):
    points = [riemopt.ManifoldParameter(start.to(device, copy=True), make()) for start in starts]
    optimizer = getattr(riemopt, f"Riemannian{rule}")(points, **{**OPTIMISERS[rule], **options})
    torch.manual_seed(1)
    for _ in range(steps):
        for p in points:
            p.grad = torch.randn(p.shape, dtype=p.dtype).to(device)
        optimizer.step()
    return [t for p in points for t in (p, *optimizer.state[p].values())]


@pytest.mark.parametrize("space", FRAMES | WAITING)
@pytest.mark.slow
def test_every_optimiser_on_mps(space):
    make, shape = (FRAMES | WAITING)[space]
    starts = [plain(make().random(shape))]
    for rule in OPTIMISERS:
        with stand_in("mps") as device:
            found = stepped(rule, make, starts, DEVICE, steps=2)
            assert space in WAITING or not device.waits
            found = [tensor.cpu() for tensor in found]
        assert_near(found, stepped(rule, make, starts, "cpu", steps=2), 5e-5, rule)


@each_kind
@pytest.mark.parametrize("shape", [(2, 2), (9, 1), (40, 40), (300, 50)])
@pytest.mark.parametrize("size", [1e-3, 1e2, 1e30])
def test_a_step_of_any_size_and_rank(kind, shape, size):
    stiefel, (n, p) = riemopt.Stiefel(), shape
    x = plain(stiefel.random(3, n, p))
    pushes = [torch.randn(n, p), torch.randn(n, 1) * torch.randn(p), torch.ones(n, p)]
    u = size * stiefel.proju(x, torch.stack(pushes))
    with stand_in(kind) as device:
        y = stiefel.retr(x.to(DEVICE), u.to(DEVICE))
        assert not device.waits
        y = y.cpu().double()
    moved = (x + stiefel._formulas(x).bounded(u)).double()
    assert_is_q_factor(y, moved, F32)


@pytest.mark.parametrize("space", ["polar", "cayley", "grassmann", "rotations"])
@pytest.mark.parametrize("size", [1e2, 1e30])
def test_long_steps_of_rank_one_without_float64(space, size):
    make, (n, p) = FRAMES[space]
    x = plain(make().random(20, n, p))
    u = size * make().proju(x, torch.randn(20, n, 1) * torch.randn(20, 1, p))
    with stand_in("mps"):
        y = make().retr(x.to(DEVICE), u.to(DEVICE)).cpu()
    # A step is cut to entries of 10,000, and their rounding moves its end.
    rounding = 20 * min(size, 1e4) * torch.finfo(F32).eps
    assert_near([y.double()], [make().retr(x.double(), u.double())], rounding)


def assert_is_q_factor(q, a, dtype):
    """As Householder's is: that of a matrix whose columns differ from those of `a` by rounding."""
    rounding, r = 20 * torch.finfo(dtype).eps, q.mT @ a
    assert (q.mT @ q - torch.eye(q.shape[-1])).abs().max() < rounding
    assert ((q @ r.triu() - a).norm(dim=-2) < rounding * a.norm(dim=-2)).all()
    assert (r.diagonal(0, -2, -1) > -rounding * a.norm(dim=-2)).all()


@pytest.mark.parametrize(("kind", "dtype", "digits"), [("mps", F32, 6), ("cuda", F32, 7), ("cuda", F64, 15)])
@pytest.mark.parametrize("shape", [(5, 3), (30, 30), (400, 100)])
def test_matrices_that_are_nearly_singular_and_of_any_scale(kind, dtype, digits, shape):
    left, right = (plain(riemopt.Stiefel().random(4, n, shape[1], dtype=F64)) for n in shape)
    a = (left * torch.logspace(0, -digits, shape[1], dtype=F64)) @ right
    a = (a * torch.tensor([1, 1, 1e25, 1e-25])[:, None, None]).to(dtype)
    with stand_in(kind):
        q = algebra.orthonormalise(a.to(DEVICE)).cpu()
    assert_is_q_factor(q.double(), a.double(), dtype)


@pytest.mark.parametrize("rule", OPTIMISERS)
@pytest.mark.parametrize("space", ["qr", "grassmann", "filters"])
def test_matrices_of_one_shape_are_stepped_together(rule, space, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(_together, "_LARGEST", 0)
    make, shapes = FRAMES[space][0], [(7, 3), (6, 5), (9, 2)]
    starts, factored = [plain(make().random(shape)) for shape in shapes * 4], []
    for module, name in (algebra, "_by_products"), (_spectral_step, "retract"):
        original = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda x, *rest, f=original: factored.append(x.shape) or f(x, *rest)
        )
    together = stepped(rule, make, starts, "cpu")
    assert factored == [(4, *shape) for shape in shapes] * 3
    monkeypatch.undo()
    with definition():
        assert_near(together, stepped(rule, make, starts, "cpu"), 5e-5)


def test_a_singular_frame_stays_put_and_is_counted():
    x = plain(riemopt.Stiefel().random(2, 5, 3))
    x[1] = 0
    with stand_in("mps"):
        p = x.to(DEVICE)
        p.grad = torch.zeros_like(p)
        optimizer = riemopt.RiemannianSGD([{"params": [p], "manifold": riemopt.Stiefel()}], lr=0.1)
        optimizer.step()
        assert int(optimizer._steppers[p].skipped.count) == 1
        torch.testing.assert_close(p.cpu(), x)


def test_rows_are_checked_on_mps():
    with stand_in("mps"):
        p = torch.zeros(3, 2, device=DEVICE)
        p.grad, optimizer = torch.ones_like(p), riemopt.RiemannianSGD([p], lr=1)
        optimizer.step(rows=torch.tensor([1], device=DEVICE))
        assert p.cpu()[:, 0].tolist() == [0, -1, 0]
        with pytest.raises(RuntimeError, match="out of range"):
            optimizer.step(rows=torch.tensor([3], device=DEVICE))


def test_shooting_beneath_a_dispatch_mode():
    stiefel = riemopt.Stiefel()
    x = plain(stiefel.random(5, 2, dtype=F64))
    u = 0.3 * stiefel.random_tangent(x)
    with definition():
        torch.testing.assert_close(stiefel.logmap(x, stiefel.expmap(x, u)), u)


def test_the_stand_in_refuses():
    with stand_in("mps"), pytest.raises(AssertionError, match="lacks linalg_qr"):
        torch.linalg.qr(torch.eye(3, device=DEVICE))


def test_the_dispatcher_is_asked_for_operators_that_exist():
    assert all(devices._has_kernel(f"aten::{name}", "CPU") for name in devices._RECENT)
    assert torch.backends.mps.is_built() or devices.LACKING["mps"] >= set(devices._RECENT)


def test_products_are_widened_where_cuda_is_set_to_round_them():
    class OnCuda(torch.Tensor):
        is_cpu, is_cuda = False, True

    x = torch.zeros(1).as_subclass(OnCuda)
    assert devices.product_dtype(x) is F32
    settings, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    settings.fp32_precision = "tf32"
    try:
        assert devices.product_dtype(x) is F64
    finally:
        settings.fp32_precision = before
