"""Triton's kernels equal the formulas: on a GPU if there is one, and else under Triton's interpreter."""

import pytest
import torch

import riemopt
from riemopt._compiler import Operand, Program, Result, cache
from riemopt._compiler.triton import check, source
from riemopt.samplers._moves import integrators
from riemopt.samplers._moves.dynamics import Dynamics
from tests.compiler.test_fused_maps import METHODS, arguments, make
from tests.optim.support import F32, F64, assert_same, each_rule, each_space, optimizer, table

from .support import KERNEL_DEVICE as DEVICE
from .support import (
    act_as_a_gpu,
    assert_map_agrees,
    assert_steps_agree,
    definition,
    needs_gpu,
    operations_beside_kernels,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("launches")

each_dtype = pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 2e-5), (F64, 1e-12)])


@pytest.mark.parametrize(("name", "method"), [(name, method) for name in METHODS for method in METHODS[name]])
def test_each_map_and_its_gradients(name, method, launches):
    manifold = make(name).double()
    inputs = arguments(manifold, METHODS[name][method], F64)
    assert_map_agrees("triton", DEVICE, manifold, getattr(manifold, method), inputs, 1e-8)
    assert launches.count("riemopt_kernel") == 2


@pytest.mark.parametrize("width", [1, 2, 11, 19, 64, 67, 530, 2500, 5000])
def test_a_map_at_every_width(width):
    ball = make("PoincareBall")
    x, y = arguments(ball, "xy", F32, width)
    assert_map_agrees("triton", DEVICE, ball, ball.mobius_add, [x[:7], y[:7]], 2e-7)
    assert_map_agrees("triton", DEVICE, ball, ball.mobius_add, [x[6:9], y[9]], 2e-7)


@pytest.mark.parametrize(
    "shapes", [((150,), ()), ((1,), ()), ((9, 1), (9, 40)), ((7, 1), (33,)), ((2, 1, 3, 1), (1, 4, 1, 5))]
)
def test_broadcasting(shapes, launches):
    ball = make("PoincareBall").double()
    inputs = [ball.random(*shape, 5, dtype=F64) for shape in shapes]
    assert_map_agrees("triton", DEVICE, ball, ball.dist, inputs, 1e-11)
    assert launches.count("riemopt_kernel") == 2


def test_sums_over_more_programs_than_are_added_at_once(monkeypatch, no_kernels_yet):
    monkeypatch.setattr(source, "_FINISH_PARTS", 2)
    lorentz = make("Lorentz").double()
    inputs = [lorentz.random(*shape, 20, dtype=F64) for shape in ((150,), ())]
    assert_map_agrees("triton", DEVICE, lorentz, lorentz.logmap, inputs, 1e-11)


def test_a_curvature_for_each_head_and_strided_points():
    ball = riemopt.PoincareBall(torch.tensor([[0.3], [1.0], [2.0]], dtype=F64), learnable=True)
    inputs = 0.2 * torch.rand(2, 11, 3, 10, dtype=F64)
    assert_map_agrees(
        "triton", DEVICE, ball, lambda x, y: ball.dist(x[::2, :, :5], y[::2, :, ::2]), inputs, 1e-12
    )


def test_pairwise_work():
    ball = make("PoincareBall").double()
    x, y = ball.random(2, 9, 6, dtype=F64).detach()
    y[0] = x[0] + 1e-7
    with riemopt.set_backend("triton"):
        distances = ball.to(DEVICE).cdist(x.to(DEVICE), y.to(DEVICE)).cpu()
    with definition():
        torch.testing.assert_close(distances, ball.cpu().dist(x[:, None], y), rtol=1e-12, atol=0)
    assert_map_agrees("triton", DEVICE, ball, lambda x, p: ball.dist2plane(x[:, None], p, p), [x, y], 1e-8)


def test_offsets_beyond_two_to_the_31():
    # On the CPU, memory that is never touched is never taken.
    try:
        rows = torch.empty(2**31 + 4, device=DEVICE).as_strided((3, 4), (2**30, 1))
    except RuntimeError:
        pytest.skip("there is no room for 8 GB")
    rows.copy_(torch.tensor([[3.0, 4, 0, 0], [0, 0, 2, 0], [0, 0, 0, -5]]))
    with riemopt.set_backend("triton"):
        assert_same(
            riemopt.Sphere().projx(rows).cpu(), torch.tensor([[0.6, 0.8, 0, 0], [0, 0, 1, 0], [0, 0, 0, -1]])
        )
        p = rows.as_strided((2**29 + 1, 4), (4, 1))
        kernel = cache.kernel_for("triton", "doubling", _doubling)
        kernel(1, [p, torch.tensor([2**29], device=DEVICE)])
    assert rows[2].tolist() == [0, 0, 0, -10]


def _doubling():
    operands = {"x": Operand(F32, (4,), "index"), "index": Operand(torch.int64)}
    return Program(lambda t, _: Result({"x": 2 * t["x"]}), operands)


@each_rule
@each_space
@each_dtype
def test_each_dense_step(rule, space, dtype, tolerance, launches):
    assert_steps_agree("triton", DEVICE, rule, table(space, 45, dtype), "dense", tolerance)
    assert len(launches) == 3


@each_rule
@pytest.mark.parametrize("how", ["rows", "repeats", "mask", "lazy", "sparse"])
def test_each_step_on_some_rows(rule, how, launches, monkeypatch):
    act_as_a_gpu(monkeypatch)
    # More rows than one program takes, so that a repeat could meet a row that has moved.
    assert_steps_agree("triton", DEVICE, rule, table("ball", 80), how, 1e-12, stabilize=2)
    assert len(launches) == 6


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (riemopt.Lorentz(0.7), (9, 6)),
        (riemopt.Sphere(retraction="exp"), (9, 70)),
        (riemopt.PoincareBall(), (3, 2500)),
        (riemopt.PoincareBall(), (6, 3, 5)),
        (riemopt.Euclidean(), (200,)),
        (riemopt.Euclidean(), (3, 2500)),
        (
            riemopt.ProductManifold((riemopt.Sphere(), 3), (riemopt.Lorentz(), 20), (riemopt.Euclidean(), 2)),
            (9, 25),
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("how", ["dense", "repeats"])
def test_steps_of_other_shapes_and_options(manifold, shape, how, launches, monkeypatch):
    act_as_a_gpu(monkeypatch)
    start = riemopt.ManifoldParameter(manifold.random(*shape, dtype=F64), manifold)
    options = {"weight_decay": 0.1, "max_grad_norm": 0.5, "maximize": True}
    assert_steps_agree("triton", DEVICE, "Adam", start, how, 1e-12, **options)
    assert len(launches) == 3


LONG = 17_000


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [(riemopt.Euclidean(), (1, 300, 500)), (riemopt.Sphere(), (150_000,))],
    ids=str,
)
def test_a_long_row_is_shared_among_many_programs(manifold, shape, launches):
    start = riemopt.ManifoldParameter(manifold.random(*shape), manifold)
    assert_steps_agree("triton", DEVICE, "Adam", start, "dense", 2e-5, steps=2)
    assert launches and min(launches.programs) >= 16


@pytest.mark.parametrize(
    ("rule", "manifold", "how"),
    [
        ("SGD", riemopt.Euclidean(), "mask"),
        ("Rprop", riemopt.Sphere(), "dense"),
        ("RMSprop", riemopt.PoincareBall(), "sparse"),
        ("Adam", riemopt.Lorentz(), "repeats"),
        ("Adam", riemopt.ProductManifold((riemopt.Sphere(), LONG - 6), (riemopt.Lorentz(), 6)), "dense"),
    ],
    ids=str,
)
def test_steps_on_long_rows(rule, manifold, how, launches, monkeypatch):
    act_as_a_gpu(monkeypatch)
    start = riemopt.ManifoldParameter(manifold.random(3, LONG, dtype=F64), manifold)
    assert_steps_agree("triton", DEVICE, rule, start, how, 1e-11, steps=2, max_grad_norm=0.5)
    assert launches and min(launches.programs) >= 10


@pytest.mark.parametrize(("name", "method"), [("PoincareBall", "mobius_add"), ("Lorentz", "dist")])
def test_maps_on_long_rows(name, method, launches):
    manifold = make(name).double()
    x, y = manifold.random(2, 2, LONG, dtype=F64).detach()
    assert_map_agrees("triton", DEVICE, manifold, getattr(manifold, method), [x, y[0]], 1e-9)
    assert launches and min(launches.programs) >= 10


@pytest.mark.parametrize("manifold", [riemopt.Euclidean(), riemopt.Sphere()], ids=str)
def test_one_bad_number_holds_back_all_of_a_long_row(manifold, monkeypatch):
    act_as_a_gpu(monkeypatch)
    p = riemopt.ManifoldParameter(manifold.random(2, LONG).to(DEVICE), manifold)
    start, opt, p.grad = p.detach().clone(), optimizer("Adam", [p]), torch.randn_like(p)
    p.grad[0, 12_345] = torch.nan
    with riemopt.set_backend("triton"):
        opt.step()
    assert torch.equal(p[0], start[0]) and (p[1] != start[1]).float().mean() > 0.99
    assert opt.skipped_rows() == 1 and opt.state[p]["step"].tolist() == [0, 1]


@pytest.mark.parametrize(("width", "variants"), [(5, 1), (8, 2)])
def test_every_alignment_runs_code_that_was_checked(width, variants, monkeypatch, no_kernels_yet):
    checked, compare = [], check.compare
    monkeypatch.setattr(check, "compare", lambda *args: checked.append(args[0]) or compare(*args))
    sphere = riemopt.Sphere()
    points = sphere.random(2, 9, width).detach()
    for i, j in [(0, 0), (1, 0), (0, 2), (3, 1)]:
        x, y = (
            torch.cat([torch.zeros(n), t.flatten()]).to(DEVICE)[n:]
            for n, t in zip((i, j), points, strict=True)
        )
        with riemopt.set_backend("triton"):
            distances = sphere.dist(x.view(9, width), y.view(9, width))
        assert_same(distances.cpu(), (points[0] * points[1]).sum(-1).acos(), 1e-5)
    assert len(checked) == variants


@pytest.mark.parametrize("shape", [(70, 5), (70, 2, 5)])
def test_bad_rows_stay_put_and_are_counted_on_the_device(shape, monkeypatch):
    act_as_a_gpu(monkeypatch)
    p = riemopt.ManifoldParameter(riemopt.Sphere().random(shape).to(DEVICE), riemopt.Sphere())
    start, opt, p.grad = p.detach().clone(), optimizer("Adam", [p]), torch.randn_like(p)
    p.grad.flatten(1)[[3, 5, 69], 4] = torch.tensor([torch.nan, torch.inf, -torch.inf], device=DEVICE)
    with riemopt.set_backend("triton"):
        opt.step()
        assert opt.skipped_rows() == 3
        with pytest.raises(riemopt.NonFiniteGradientError, match=r"3 rows .* earlier step"):
            opt.step(rows=torch.arange(70, device=DEVICE) != 5)
    assert (p == start).flatten(1).all(1).nonzero().flatten().tolist() == [3, 5, 69]
    assert opt.skipped_rows() == 5 and opt.state[p]["exp_avg"].isfinite().all()


def test_a_bad_row_on_the_cpu_still_raises():
    if DEVICE != "cpu":
        pytest.skip("the interpreter is tested where there is no GPU")
    p = table("sphere")
    p.grad = torch.ones_like(p).index_fill(0, torch.tensor([4]), torch.nan)
    with riemopt.set_backend("triton"), pytest.raises(riemopt.NonFiniteGradientError, match="1 row"):
        optimizer("SGD", [p]).step()


def _learning(device):
    torch.manual_seed(0)
    ball = riemopt.PoincareBall(learnable=True).double()
    p = riemopt.ManifoldParameter(ball.random(9, 5, dtype=F64).detach().to(device), ball.to(device))
    lr = torch.tensor(0.1, dtype=F64, device=device)
    weights = torch.nn.Parameter(torch.ones(9, dtype=F64, device=device))
    opt = riemopt.RiemannianAdam([p, weights, ball.c], lr=lr)

    def train():
        opt.zero_grad()
        (weights * ball.dist(p, p.detach().flip(0) * 0.5)).sum().backward()
        opt.step()
        lr.mul_(0.5)

    return train, [p, weights, ball.c]


def test_a_tensor_rate_and_a_learned_curvature_are_never_read(monkeypatch):
    train, expected = _learning("cpu")
    for _ in range(3):
        train()
    act_as_a_gpu(monkeypatch)
    train, actual = _learning(DEVICE)
    with riemopt.set_backend("triton"):
        train()
        # The check of options reads a rate that is on the CPU, and no other.
        monkeypatch.setattr(riemopt.RiemannianAdam, "_check_group", lambda *_: None)
        # These counts have reached the host already, which one device cannot show.
        monkeypatch.setattr("riemopt.optim._skips.Reading.news", lambda *_: [])
        with monkeypatch.context() as patch:
            for reader in ("item", "tolist", "__bool__", "__int__", "__float__"):
                patch.setattr(torch.Tensor, reader, lambda _: pytest.fail("a value was read"))
            train()
            train()
    assert_same([t.detach().cpu() for t in actual], [t.detach() for t in expected], 1e-12)


@needs_gpu
def test_a_cuda_graph_captures_a_whole_training_step():
    (train, actual), (train_on_cpu, expected) = _learning("cuda"), _learning("cpu")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        train()
    train_on_cpu()
    for _ in range(3):
        graph.replay()
        train_on_cpu()
    assert_same([t.detach().cpu() for t in actual], [t.detach() for t in expected], 1e-10)


@pytest.mark.parametrize(("method", "most"), [("expmap0", 3), ("mobius_add", 4)])
def test_a_map_its_backward_and_a_step_take_few_launches(method, most, launches, monkeypatch):
    act_as_a_gpu(monkeypatch)
    ball = riemopt.PoincareBall()
    x, slope = ball.random(2, 50, 8).detach().to(DEVICE)
    p = riemopt.ManifoldParameter((x if method == "expmap0" else x[0]).clone(), ball)
    opt = riemopt.RiemannianAdam([p])

    def train():
        opt.zero_grad()
        (ball.expmap0(p) if method == "expmap0" else ball.mobius_add(x, p)).backward(slope)
        opt.step()

    with riemopt.set_backend("triton"):
        train()
        launches.clear()
        others = operations_beside_kernels(train, launches, monkeypatch)
    # The one copy takes the count of skipped rows to the host.
    assert others == ["to", "_to_copy", "copy_"]
    assert len(launches) == most


@pytest.mark.parametrize(
    "manifold", [riemopt.Euclidean(), riemopt.Sphere(), riemopt.PoincareBall(), riemopt.Lorentz()], ids=str
)
@pytest.mark.parametrize(
    ("formula", "vectors", "numbers"),
    [
        ("refresh", 1, 1),
        ("leap", 2, 2),
        ("land", 2, 1),
        ("separation", 3, 1),
        ("langevin", 2, 2),
        ("drift", 1, 1),
        ("baoab", 3, 3),
        ("boba", 3, 3),
    ],
)
def test_each_kick_and_drift(manifold, formula, vectors, numbers, launches):
    x = manifold.random(4, 3, 5, dtype=F64).detach()
    points = [x, *[0.2 * manifold.random_tangent(x) for _ in range(vectors)]]
    steps = [0.1 + 0.2 * torch.rand(4, 1, 1, dtype=F64), 0.5, 0.7][:numbers]
    expected = Dynamics(manifold, x, fused=False)._apply(getattr(integrators, formula), points, steps)
    points, steps[0] = [tensor.to(DEVICE) for tensor in points], steps[0].to(DEVICE)
    with riemopt.set_backend("triton"):
        actual = Dynamics(manifold, points[0])._apply(getattr(integrators, formula), points, steps)
    assert len(launches) == 1
    assert_same([a.cpu().flatten() for a in actual], [e.flatten() for e in expected], 1e-12)


@pytest.mark.parametrize("fault", ["{0} - {1}", "tl.missing({0}, {1})"], ids=["wrong", "unbuildable"])
def test_a_faulty_kernel_warns_once_and_gives_way(fault, monkeypatch, no_kernels_yet):
    monkeypatch.setitem(source._TEMPLATES, "add", fault)
    ball = make("PoincareBall").double()
    with pytest.warns(RuntimeWarning, match="a Triton kernel cannot be used") as warned:
        assert_steps_agree("triton", DEVICE, "Adam", table("ball"), "dense", 1e-12)
        assert_map_agrees("triton", DEVICE, ball, ball.mobius_add, arguments(ball, "xy", F64), 1e-8)
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("operation", "fault"),
    [("neg", "{0}"), ("<", "({0} < {1}) | ({0} != {0})")],
    ids=["a sign", "NaN is valid"],
)
def test_the_check_sees_what_the_first_step_would_not(operation, fault, monkeypatch, no_kernels_yet):
    monkeypatch.setitem(source._TEMPLATES, operation, fault)
    p = torch.nn.Parameter(torch.zeros(3, 4, device=DEVICE))
    p.grad = torch.ones_like(p)
    with riemopt.set_backend("triton"), pytest.warns(RuntimeWarning, match="a Triton kernel cannot be used"):
        riemopt.RiemannianSGD([p], lr=0.0).step()


def test_the_check_leaves_the_random_stream_alone(no_kernels_yet):
    x, state = torch.ones(3, 4, device=DEVICE), torch.get_rng_state()
    with riemopt.set_backend("triton"):
        riemopt.Sphere().projx(x)
    assert torch.equal(torch.get_rng_state(), state)
