"""A kernel of each family compiles to machine code for NVIDIA's and AMD's GPUs, which takes no GPU."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch

import riemopt
from riemopt._compiler.triton import check, jit
from riemopt._params.groups import ManifoldOptimizer
from riemopt.samplers._moves.dynamics import Dynamics
from tests.optim.support import F32, F64, optimizer, table

from .support import act_as_a_gpu, assert_steps_agree

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
SLICES = [(0, 0, 16), (1, 0, 16), (0, 3, 17), (2, 1, 32)]


def step(rule, manifold, shape, dtype, rows=None, **options):
    p = riemopt.ManifoldParameter(manifold.origin(shape, dtype=dtype).detach(), manifold)
    p.grad = torch.zeros_like(p)
    optimizer(rule, [p], **options).step(rows=rows)


def bundle(dtype):
    spaces = [(riemopt.Euclidean(), (3,)), (riemopt.Euclidean(), (1, 20_000)), (riemopt.Sphere(), (3, 8))]
    params = [riemopt.ManifoldParameter(m.origin(shape, dtype=dtype).detach(), m) for m, shape in spaces]
    params += [torch.nn.Parameter(torch.zeros(3, 8, dtype=half)) for half in (torch.bfloat16, torch.float16)]
    for p in params:
        p.grad = torch.zeros_like(p)
    optimizer("Rprop", params).step()


def both_ways(function, *shapes, dtype):
    function(*[torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]).sum().backward()


def leap(dtype):
    x = torch.zeros(4, 10, dtype=dtype)
    Dynamics(riemopt.Sphere(), x).leap(x, x, x, x[:, :1], 0.5)


FAMILIES = {
    "dense Adam": lambda t: step("Adam", riemopt.PoincareBall(), (3, 64), t, lr=torch.tensor(0.1)),
    "SGD by rows": lambda t: step("SGD", riemopt.Lorentz(), (3, 10), t, torch.tensor([1]), stabilize=1),
    "Rprop by a mask": lambda t: step("Rprop", riemopt.Sphere(), (3, 3), t, torch.arange(3) > 0),
    "RMSprop on long rows": lambda t: step("RMSprop", riemopt.Euclidean(), (3, 5000), t),
    "a shared row": lambda t: step("Adam", riemopt.Sphere(), (1, 150_001), t),
    "a bundle": bundle,
    "small matrices": lambda t: step("SGD", riemopt.Stiefel(), (3, 3, 2), t),
    "a map with a bias": lambda t: both_ways(
        riemopt.PoincareBall(learnable=True).mobius_add, (3, 50), (50,), dtype=t
    ),
    "a broadcast map": lambda t: both_ways(riemopt.Sphere().dist, (3, 1, 2500), (2, 2500), dtype=t),
    "a kick and a drift": leap,
}


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """Choose a target, and get a function that compiles a `Function` for some arguments."""

    def choose(*target):
        gpu = triton.backends.compiler.GPUTarget(*target)
        driver = SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: gpu
        )
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        defined = functools.cache(lambda function: jit.define(function.source, interpreted=False))
        # A warm-up reads the arguments as a launch does, and stops short of running the code.
        return lambda function, *given: defined(function).warmup(*given, grid=(1,), **jit.OPTIONS)

    return choose


@pytest.fixture
def launches_of(monkeypatch):
    """A function that gives the function, number of programs and arguments of each launch of some work."""

    def record(work):
        launches = []
        monkeypatch.setattr(
            jit.Function, "__call__", lambda f, count, *given: launches.append((f, count, given))
        )
        # No kernel runs here, so the check that points start on their manifold has nothing to go on.
        monkeypatch.setattr(ManifoldOptimizer, "_check_start", lambda *_: False)
        with riemopt.set_backend("triton"):
            work()
        assert launches
        return launches

    return record


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_machine_code_is_made(family, dtype, target, compile_for, launches_of, monkeypatch):
    if FAMILIES[family] is not leap:
        act_as_a_gpu(monkeypatch)
    launches, compile = launches_of(lambda: FAMILIES[family](dtype)), compile_for(*TARGETS[target])
    for function, _, given in launches:
        compiled, integers = compile(function, *given), function.source.integers
        assert compiled.asm["hsaco" if target.startswith("gfx") else "cubin"].startswith(b"\x7fELF")
        assert [compiled.src.signature[name] for name in integers] == ["i64"] * len(integers)


@pytest.mark.parametrize("manifold", [riemopt.PoincareBall(), riemopt.Lorentz()], ids=str)
def test_odd_widths_take_little_more_float64_work(manifold, compile_for, launches_of):
    compile, rows, work = compile_for(*TARGETS["sm_80"]), 1024, {}
    for width in (64, 50, 65):
        *_, (function, programs, given) = launches_of(
            functools.partial(step, "Adam", manifold, (rows, width), F32)
        )
        ptx = compile(function, *given).asm["ptx"]
        # With no loop, no thread runs an instruction twice.
        assert not any(line.lstrip().startswith(("for ", "while ")) for line in function.source.lines)
        arithmetic = re.findall(r"(?m)^\s*(?:@\S+ )?(?!ld|st|mov|selp|\.)[\w.]+\.f64", ptx)
        work[width] = len(arithmetic) * 32 * jit.WARPS * programs / (rows * width)
    assert work[64] > 5 and max(work[50], work[65]) <= 1.5 * work[64]


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_triton_builds_one_kernel_for_all_addresses(target, compile_for, launches_of):
    x, compile = torch.zeros(40, 5), compile_for(*TARGETS[target])
    launches = launches_of(lambda: [riemopt.Sphere().dist(x[i:][:n], x[j:][:n]) for i, j, n in SLICES])
    assert len(launches) == len(SLICES)
    assert len({compile(function, *given).hash for function, _, given in launches}) == 1


def test_aligned_rows_are_loaded_sixteen_bytes_at_a_time(compile_for, launches_of):
    [(function, _, given)] = launches_of(lambda: step("SGD", riemopt.Euclidean(), (3, 768), F32))
    assert "ld.global.v4" in compile_for(*TARGETS["sm_80"])(function, *given).asm["ptx"]


def test_a_gpu_too_old_for_a_kernel_takes_pytorch_operations(compile_for, monkeypatch, no_kernels_yet):
    compile, interpret = compile_for("cuda", 60, 32), jit.Function.__call__

    def launch(function, programs, *given):
        compile(function, *given)
        interpret(function, programs, *given)

    monkeypatch.setattr(jit.Function, "__call__", launch)
    monkeypatch.setattr(check, "TRUSTED_DEVICES", ())
    monkeypatch.setattr(check, "_has_warned", False)
    with pytest.warns(RuntimeWarning, match="a Triton kernel cannot be used"):
        assert_steps_agree("triton", "cpu", "Adam", table("ball"), "dense", 1e-12)
