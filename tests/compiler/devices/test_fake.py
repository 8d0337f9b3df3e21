"""What the PyTorch path asks of CUDA and MPS, on tensors that have a device but no values."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import riemopt
from riemopt._compiler import fuse, memory
from riemopt._compiler.unfused import kernel
from riemopt._compiler.unfused.routine import Routine
from riemopt._support import devices, modes
from riemopt._support.dispatch import Intercepted
from tests.compiler.test_fused_maps import METHODS
from tests.optim.support import optimizer

each_device = pytest.mark.parametrize("name", ["cuda", "mps"])
_READS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "aten.equal", "_linalg_check_errors")


def audited(operation, args, kwargs):
    """Fails on whatever would wait for a device, and on float64 where there is none."""
    assert not any(name in str(operation) for name in _READS), operation
    result = operation(*args, **kwargs)
    on_device = any(isinstance(t, torch.Tensor) and not t.is_cpu for t in tree_leaves(args))
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            assert not (on_device and tensor.is_cpu), f"{operation} came back to the host"
            assert not (tensor.is_mps and tensor.dtype is torch.float64), f"{operation} made float64"
    return result


class WithoutDriver(TorchFunctionMode):
    """A few methods select the real device first, which a CPU build cannot. Their operators do not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            tensor, index = args
            if isinstance(index, torch.Tensor):
                return torch.ops.aten.index(tensor, [index])
            view = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")[index]
            return tensor.as_strided(view.shape, view.stride())
        name = {"__invert__": "bitwise_not", "copy_": "copy_", "contiguous": "contiguous"}.get(func.__name__)
        return (getattr(torch.ops.aten, name) if name else func)(*args, **(kwargs or {}))


@pytest.fixture(params=["formula", "program"])
def audit(request, monkeypatch):
    """A context that audits either a formula's own operations, or those of its traced program."""
    programs, run = [], Routine.__call__
    monkeypatch.setattr(Routine, "__call__", lambda *args: programs.append(1) or run(*args))
    if request.param == "program":
        # Programs decline fake tensors, and stand down for a mode that watches them.
        monkeypatch.setattr(modes, "_count_modes", lambda: 0)
        monkeypatch.setattr(kernel, "is_dense", lambda tensor: True)
        monkeypatch.setattr(memory, "is_plain", lambda tensor: True)
        monkeypatch.setattr(memory.Proof, "covers", lambda *_: False)
        monkeypatch.setattr(fuse, "_sites", {})
    with FakeTensorMode(allow_non_fake_inputs=True), WithoutDriver(), riemopt.set_backend("torch"):
        yield Intercepted(audited)
    assert bool(programs) == (request.param == "program")


def on_device(kind, name, **options):
    with torch.device(name):
        return kind(**options)


@pytest.mark.slow
@each_device
@pytest.mark.parametrize("manifold", METHODS)
def test_every_map(name, manifold, audit):
    with audit:
        space = on_device(getattr(riemopt, manifold), name)
        for method, letters in METHODS[manifold].items():
            inputs = [torch.empty(512, 1 if letter == "t" else 5, device=name) for letter in letters]
            assert all(result.device.type == name for result in tree_leaves(getattr(space, method)(*inputs)))


@pytest.mark.slow
@pytest.mark.parametrize("manifold", METHODS)
def test_every_backward_pass(manifold, audit):
    """Autograd needs the driver of any device but the CPU and the meta device."""
    with audit:
        space = on_device(getattr(riemopt, manifold), "meta")
        for method, letters in METHODS[manifold].items():
            shapes = [(512, 1 if letter == "t" else 5) for letter in letters]
            inputs = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
            results = tree_leaves(getattr(space, method)(*inputs))
            slopes = [torch.empty_like(result) for result in results]
            gradients = torch.autograd.grad(results, inputs, slopes, materialize_grads=True)
            assert [gradient.shape for gradient in gradients] == shapes


@each_device
@pytest.mark.slow
def test_pairwise_work_under_a_learned_curvature(name, audit):
    with audit, torch.no_grad():
        ball, x = on_device(riemopt.PoincareBall, name, learnable=True), torch.empty(64, 40, device=name)
        assert ball.cdist(x, x).shape == ball.dist2plane(x.unsqueeze(1), x, x).shape == (64, 64)
        assert ball.centroid(x, torch.empty(3, 64, device=name)).shape == (3, 40)


@pytest.mark.parametrize(
    ("name", "rule"),
    [("cuda", "Adam"), ("mps", "Adam"), ("cuda", "SGD"), ("mps", "RMSprop"), ("mps", "Rprop")],
)
@pytest.mark.long
def test_a_step(name, rule, audit, monkeypatch):
    # An MPS that cannot check the range of an index by itself must be waited for.
    monkeypatch.setitem(devices.LACKING, "mps", devices.LACKING["mps"] - {"_assert_async.msg"})
    groups = []
    for kind in (riemopt.Euclidean, riemopt.Sphere, riemopt.PoincareBall, riemopt.Lorentz):
        p = torch.empty(512, 4, device=name)
        p.grad = torch.empty_like(p)
        groups.append({"params": [p], "manifold": on_device(kind, name)})
    opt = optimizer(rule, groups, lr=torch.full((), 0.1, device=name), stabilize=2, max_grad_norm=1.0)
    with audit:
        opt.step()
        opt.step(rows=torch.empty(512, dtype=torch.bool, device=name))
        opt.step(rows=torch.empty(9, dtype=torch.long, device=name))
    assert all(value.device.type == name for state in opt.state.values() for value in state.values())


PRIORS = {
    "VonMisesFisher": lambda new: riemopt.VonMisesFisher(new(7, 5), new(7)),
    "WrappedNormal": lambda new: riemopt.WrappedNormal(new(7, 5), new(7, 1)),
    "RiemannianNormal": lambda new: riemopt.RiemannianNormal(new(7, 5), new(7)),
    "MatrixFisher": lambda new: riemopt.MatrixFisher(new(7, 3, 3)),
    "Wishart": lambda new: riemopt.Wishart(5.0, new(7, 3, 3)),
    "InverseWishart": lambda new: riemopt.InverseWishart(5.0, new(7, 3, 3)),
    "UniformSphere": lambda new: riemopt.UniformSphere(5, device="mps"),
    "UniformStiefel": lambda new: riemopt.UniformStiefel(5, 2, device="mps"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_on_mps_makes_no_float64(name):
    def without_float64(operation, args, kwargs):
        result = operation(*args, **kwargs)
        tensors = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        assert not any(t.is_mps and t.dtype is torch.float64 for t in tensors), operation
        return result

    with FakeTensorMode(allow_non_fake_inputs=True), WithoutDriver(), Intercepted(without_float64):
        prior = PRIORS[name](lambda *shape: torch.empty(shape, device="mps"))
        log_prob = prior.log_prob(torch.empty(7, *prior.event_shape, device="mps"))
    assert log_prob.is_mps and log_prob.shape == (7,)


def test_the_audit_can_fail():
    with FakeTensorMode(), Intercepted(audited):
        with pytest.raises(AssertionError, match="float64"):
            torch.empty(2, device="mps", dtype=torch.float64)
        with pytest.raises(AssertionError, match="_local_scalar_dense"):
            torch.empty((), device="cuda").item()


@pytest.mark.parametrize("kind", [riemopt.PoincareBall, riemopt.Lorentz])
def test_moving_a_model_to_mps_makes_no_float64(kind):
    with FakeTensorMode(), WithoutDriver():
        manifold = kind(0.3)
        with Intercepted(audited), torch.no_grad():
            manifold._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="mps"))
            assert manifold.dist0(torch.empty(3, 4, device="mps")).is_mps


def test_nothing_is_read_while_a_cuda_graph_is_captured(monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda = True

    x = torch.zeros(1).as_subclass(OnCuda)
    for is_capturing in (False, True):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda state=is_capturing: state)
        assert modes.has_values(x) is not is_capturing


@pytest.mark.parametrize("rows", [[4, 1], torch.arange(6) > 2], ids=["index", "mask"])
def test_rows_from_the_host_are_copied_before_the_step_returns(rows, monkeypatch):
    p, copies, move = torch.empty(6, 2, device="meta"), [], torch.Tensor.to
    p.grad = torch.empty_like(p)

    def spy(tensor, *args, **kwargs):
        moved = move(tensor, *args, **kwargs)
        copies.extend([kwargs.get("non_blocking", False)] * (tensor.is_cpu and moved.is_meta))
        return moved

    monkeypatch.setattr(torch.Tensor, "to", spy)
    optimizer("SGD", [p]).step(rows=rows)
    assert copies == [False]
