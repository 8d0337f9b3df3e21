"""Many parameters in one launch: on a GPU if there is one, and else under Triton's interpreter."""

import copy
import itertools

import pytest
import torch

import riemopt
from riemopt._compiler.triton import bundle, source
from tests.optim.support import F32, F64, assert_same, each_rule, optimizer, snapshot

from .support import KERNEL_DEVICE as DEVICE
from .support import act_as_a_gpu, definition, operations_beside_kernels

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("launches")

FLAT = riemopt.Euclidean()


def transformer():
    """184 parameters, and an embedding of positions whose one row is long."""
    torch.manual_seed(0)
    net = torch.nn.Transformer(8, 2, dim_feedforward=20, batch_first=True)
    net.positions = torch.nn.Parameter(torch.randn(1, 2100, 8))
    return net.to(DEVICE)


def decayed_or_not(net):
    params = list(net.parameters())
    return [
        {"params": [p for p in params if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in params if p.dim() < 2], "weight_decay": 0.0, "lr": 3e-3},
    ]


def test_a_transformer_takes_the_steps_of_torch_in_two_launches(launches, monkeypatch):
    act_as_a_gpu(monkeypatch)
    net, twin = transformer(), transformer()
    ours, theirs = riemopt.RiemannianAdamW(decayed_or_not(net)), torch.optim.AdamW(decayed_or_not(twin))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(opt, 0.5) for opt in (ours, theirs)]
    with riemopt.set_backend("triton"):
        for _ in range(2):
            for p, q in zip(net.parameters(), twin.parameters(), strict=True):
                p.grad = q.grad = torch.randn_like(p)
            for stepping in (ours, theirs, *schedules):
                stepping.step()
        torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-7)
        assert launches == ["riemopt_bundle"] * 4
        others = operations_beside_kernels(ours.step, launches, monkeypatch)
    # Copies take the table to the device, and the counts of skipped rows to the host.
    assert len(launches) == 6 and others.count("copy_") <= 2 and set(others) <= {"to", "_to_copy", "copy_"}


def mixed(device, dtype=F64):
    torch.manual_seed(0)
    spaces = [
        (FLAT, (200,)),
        (riemopt.Sphere(), (70, 8)),
        (riemopt.Sphere(), (5, 8)),
        (riemopt.PoincareBall(0.5), (40, 5)),
        (riemopt.PoincareBall(2.0), (3, 5)),
        (riemopt.Lorentz(), (6,)),
        (FLAT, ()),
    ]
    return [
        riemopt.ManifoldParameter(m.random(shape, dtype=dtype).to(device), m.to(device))
        for m, shape in spaces
    ]


def trained(opt, params, change=lambda step, params: None):
    """The points and state after three steps, before each of which `change` may alter the gradients."""
    generator = torch.Generator().manual_seed(1)
    for step in range(3):
        for p in params:
            p.grad = torch.randn(p.shape, dtype=p.dtype, generator=generator).to(p.device)
        change(step, params)
        opt.step()
    return [{name: value.cpu() for name, value in snapshot(opt, p).items()} for p in params]


def assert_bundle_agrees(rule, make=mixed, tolerance=1e-12, change=lambda *_: None, **options):
    actual, expected = make(DEVICE), make("cpu")
    with riemopt.set_backend("triton"):
        actual = trained(optimizer(rule, actual, **options), actual, change)
    with definition():
        expected = trained(optimizer(rule, expected, **options), expected, change)
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted, tolerance)


@each_rule
def test_points_of_several_manifolds_share_a_launch(rule, launches):
    assert_bundle_agrees(rule)
    assert launches == ["riemopt_bundle"] * 3


def test_both_dtypes_and_long_rows_share_their_launches(launches):
    def make(device):
        sphere = riemopt.Sphere()
        extra = [riemopt.ManifoldParameter(m.origin(2, 17_000).to(device), m) for m in (FLAT, sphere)]
        return [*mixed(device, F32)[:2], *extra, *mixed(device)[:2]]

    assert_bundle_agrees("Adam", make, 2e-5)
    assert launches == ["riemopt_bundle"] * 9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rule", ["Adam", "SGD"])
def test_flat_parameters_in_half_precision_share_it_too(rule, dtype, launches):
    def make(device):
        torch.manual_seed(0)
        return [torch.nn.Parameter(torch.rand(shape).to(device, dtype)) for shape in [(9,), (5, 8), (3, 11)]]

    actual, expected = make(DEVICE), make("cpu")
    with riemopt.set_backend("triton"):
        actual = trained(optimizer(rule, actual, lr=0.1), actual)
    expected = trained(optimizer(rule, expected, lr=0.1), expected)
    assert launches == ["riemopt_bundle"] * 3
    for got, wanted in zip(actual, expected, strict=True):
        # The interpreter truncates to bfloat16 at each step, where a GPU rounds.
        torch.testing.assert_close(got.pop("x"), wanted.pop("x"), rtol=0, atol=6 * torch.finfo(dtype).eps)
        torch.testing.assert_close(got, wanted)


def test_gradients_that_come_and_go_or_move_in_memory(launches):
    def change(step, params):
        if step == 1:
            params[3].grad = None
            params[2].grad = params[2].grad.T.contiguous().T
        if step == 2:
            shifted = torch.cat([params[1].grad.new_zeros(1), params[1].grad.flatten()])[1:]
            params[1].grad = shifted.view_as(params[1])

    assert_bundle_agrees("Adam", change=change)
    # Rows that are no longer aligned are a new kind.
    assert launches == ["riemopt_bundle"] * 4


def test_no_kind_is_built_twice(monkeypatch, no_kernels_yet):
    built, build = [], bundle._Code.__init__
    monkeypatch.setattr(bundle._Code, "__init__", lambda code, some: built.extend(some) or build(code, some))
    params = [torch.nn.Parameter(torch.zeros(2, width, device=DEVICE)) for width in (2, 3, 5, 6)]
    opt = riemopt.RiemannianSGD(params, lr=1)
    for pair in itertools.combinations(params, 2):
        opt.zero_grad()
        sum(p.sum() for p in pair).backward()
        with riemopt.set_backend("triton"):
            opt.step()
    assert len(built) == 4 and all((p == -3).all() for p in params)


def test_a_tensor_rate_and_a_learned_curvature_are_shared_too(launches):
    def run(device):
        torch.manual_seed(0)
        ball = riemopt.PoincareBall(learnable=True).double()
        points = [ball.random(4, 3, dtype=F64).detach().to(device) for _ in range(2)]
        params = [*(riemopt.ManifoldParameter(x, ball.to(device)) for x in points), *mixed(device)[:2]]
        return trained(optimizer("Adam", params, lr=torch.tensor(0.1, dtype=F64, device=device)), params)

    with riemopt.set_backend("triton"):
        actual = run(DEVICE)
    assert [name for name in launches if name == "riemopt_bundle"] == launches[-3:]
    with definition():
        for got, wanted in zip(actual, run("cpu"), strict=True):
            assert_same(got, wanted, 1e-12)


def test_a_gradient_that_only_loses_its_alignment(launches):
    def change(step, params):
        grad = params[1].grad
        params[1].grad = torch.cat([grad.new_zeros(step), grad.flatten()])[step:].view_as(grad)

    assert_bundle_agrees("SGD", change=change)
    assert launches == ["riemopt_bundle"] * 5


def test_what_cannot_share_the_launch_is_stepped_alone(launches):
    def make(device):
        torch.manual_seed(0)
        strided = torch.nn.Parameter(torch.randn(4, 6, dtype=F64).to(device).T)
        return [*mixed(device)[:2], strided]

    def change(step, params):
        params[0].grad = params[0].grad.to_sparse() if step == 1 else params[0].grad

    assert_bundle_agrees("Adam", make, change=change)
    assert launches.count("riemopt_bundle") == 2 and launches.count("riemopt_kernel") == 5


def test_points_are_stabilised_after_a_shared_launch(launches, monkeypatch):
    act_as_a_gpu(monkeypatch)
    assert_bundle_agrees("SGD", lambda device: mixed(device)[:2], stabilize=2)
    assert launches == ["riemopt_bundle", "riemopt_kernel"] * 3


def test_parameters_that_share_memory_take_turns(launches):
    memory = torch.zeros(300, device=DEVICE)
    params = [torch.nn.Parameter(part) for part in (memory[:200], memory[100:], torch.zeros_like(memory))]
    for p in params:
        p.grad = torch.ones_like(p)
    with riemopt.set_backend("triton"):
        riemopt.RiemannianSGD(params, lr=1).step()
    assert memory.tolist() == [-1] * 100 + [-2] * 100 + [-1] * 100
    assert launches == ["riemopt_bundle", "riemopt_kernel"]


def test_a_bad_gradient_is_told_by_its_own_parameter(monkeypatch):
    act_as_a_gpu(monkeypatch)
    params = mixed(DEVICE)
    opt, starts = optimizer("Adam", params), [p.detach().clone() for p in params]
    for p in params:
        p.grad = torch.ones_like(p)
    params[2].grad[[1, 4], 3] = torch.nan
    with riemopt.set_backend("triton"):
        opt.step()
        assert opt.skipped_rows() == 2
        assert (params[2] == starts[2]).all(1).tolist() == [False, True, False, False, True]
        assert not any(torch.equal(p, start) for p, start in zip(params, starts, strict=True))
        with pytest.raises(
            riemopt.NonFiniteGradientError,
            match=r"in 2 rows of parameter 2 [^,]*, 8\)\) at an earlier step\.",
        ):
            opt.step()


def test_autograd_hears_of_a_shared_launch():
    params = mixed(DEVICE)
    opt, loss = optimizer("SGD", params), sum(p.square().sum() for p in params)
    loss.backward(retain_graph=True)
    with riemopt.set_backend("triton"):
        opt.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_copy_or_loaded_state_has_its_own_table():
    params = mixed(DEVICE)[:2]
    opt = optimizer("Adam", params)
    with riemopt.set_backend("triton"):
        trained(opt, params)
        twin = copy.deepcopy(opt)
        opt.load_state_dict(copy.deepcopy(opt.state_dict()))
        copied = trained(twin, twin.param_groups[0]["params"])
        for got, wanted in zip(trained(opt, params), copied, strict=True):
            assert_same(got, wanted, 1e-12)
            assert got["step"].unique().tolist() == [6]


def test_a_graph_being_captured_keeps_a_table_that_was_set_aside(launches, monkeypatch):
    monkeypatch.setattr(bundle, "_captured", [])
    tables = []

    def change(step, params):
        monkeypatch.setattr(bundle, "has_values", lambda _: step != 1)
        tables.extend(table.clone() for table in bundle._captured[len(tables) :])

    assert_bundle_agrees("Adam", change=change)
    assert launches == ["riemopt_bundle"] * 3
    assert len(tables) == 1 and torch.equal(tables[0], *bundle._captured)


def test_a_faulty_bundle_warns_once_and_gives_way(launches, monkeypatch, no_kernels_yet):
    monkeypatch.setitem(source._TEMPLATES, "add", "{0} - {1}")
    with pytest.warns(RuntimeWarning, match="a Triton kernel cannot be used") as warned:
        assert_bundle_agrees("Adam")
    assert len(warned) == 1 and not launches
