import pytest
import torch

import riemopt
from riemopt._compiler.triton import jit
from riemopt._support import modes
from riemopt._support.dispatch import Intercepted
from tests.optim.support import assert_same, optimizer, snapshot, step_rows

# Where Triton's kernels run: on a GPU if there is one, and else under its interpreter.
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(KERNEL_DEVICE == "cpu", reason="there is no GPU")


def definition():
    """A context in which formulas run as they are written, since a tracer might be watching."""
    return Intercepted(lambda operation, args, kwargs: operation(*args, **kwargs))


def act_as_a_gpu(monkeypatch):
    """From now on, the values of CPU tensors count as out of reach."""
    monkeypatch.setattr(modes, "_dispatches", lambda tensor: True)


# Operations that launch nothing.
_FREE = (
    "empty",
    "empty_strided",
    "new_empty",
    "detach",
    "view",
    "alias",
    "unsqueeze",
    "squeeze",
    "as_strided",
    "resolve_conj",
    "resolve_neg",
)


def operations_beside_kernels(work, launches, monkeypatch):
    """The PyTorch operations of `work` that may launch something. Its kernels are noted, and not run."""
    monkeypatch.setattr(jit.Function, "__call__", lambda f, *_: launches.append(f.source.name))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    names = [e.name.removeprefix("aten::") for e in profile.events() if e.name.startswith("aten::")]
    return [name for name in names if name not in _FREE]


def value_and_gradients(manifold, call, inputs, device):
    manifold.to(device)
    inputs = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    results = call(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    slopes = [torch.randn(r.shape, dtype=r.dtype, generator=generator).to(device) for r in results]
    gradients = torch.autograd.grad(
        results, [*inputs, *manifold.parameters()], slopes, materialize_grads=True
    )
    return [tensor.detach().cpu() for tensor in (*results, *gradients)]


def assert_map_agrees(backend, device, manifold, call, inputs, tolerance):
    with riemopt.set_backend(backend):
        found = value_and_gradients(manifold, call, inputs, device)
    manifold.cpu()
    with definition():
        wanted = value_and_gradients(manifold, call, inputs, "cpu")
    for actual, expected in zip(found, wanted, strict=True):
        assert actual.shape == expected.shape and actual.dtype == expected.dtype
        has_rows = expected.dim() > 1 or any(expected.shape == point.shape for point in inputs)
        size = 1 + (expected.abs().amax(-1, keepdim=True) if has_rows else expected.abs())
        assert ((actual - expected).abs() <= tolerance * size).all()


def after_steps(rule, start, how, device="cpu", steps=3, **options):
    """The point and state after some steps from `start`, with seeded gradients and rows."""
    p = riemopt.ManifoldParameter(start.detach().to(device, copy=True), start.manifold)
    opt, generator = optimizer(rule, [p], **options), torch.Generator().manual_seed(2)
    for _ in range(steps):
        gradient = torch.randn(p.shape, dtype=p.dtype, generator=generator).to(device)
        index = torch.randperm(len(p), generator=generator)[: len(p) * 2 // 3].to(device)
        if how == "repeats":
            step_rows(opt, p, gradient, torch.cat([index, index.flip(0)]), "rows")
        elif how == "mask":
            step_rows(opt, p, gradient, torch.isin(torch.arange(len(p), device=device), index), "rows")
        else:
            step_rows(opt, p, gradient, index, how)
    return {name: value.cpu() for name, value in snapshot(opt, p).items()}


def assert_steps_agree(backend, device, rule, start, how, tolerance, **options):
    with riemopt.set_backend(backend):
        actual = after_steps(rule, start, how, device, **options)
    with definition():
        expected = after_steps(rule, start, how, **options)
    assert_same(actual, expected, tolerance)
