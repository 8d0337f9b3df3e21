"""What can be counted of the GPU kernels with no GPU: launches, the host's time, and float64 instructions.

Kernels are compiled for sm_80 and not run. It needs Triton. Usage: python -m benchmarks.gpu_counts
"""

import re
from types import SimpleNamespace

import torch
import triton

import riemopt
from riemopt._compiler.triton import jit

from ._timing import medians

ROWS = 1024
FLOAT64_ARITHMETIC = re.compile(r"(?m)^\s*(?:@\S+ )?(?!ld|st|mov|selp|\.)[\w.]+\.f64")

launches = []


def stepper(params):
    optimizer = riemopt.RiemannianAdam(params)
    for p in params:
        p.grad = torch.zeros_like(p)

    def step(backend="triton"):
        launches.clear()
        with riemopt.set_backend(backend):
            optimizer.step()

    # The first step checks the points, which takes kernels that really run.
    step("torch")
    return step


def at_origin(manifold, *shape):
    return riemopt.ManifoldParameter(manifold.origin(shape).detach().clone(), manifold)


def float64_work(manifold, width):
    stepper([at_origin(manifold, ROWS, width)])()
    [(function, programs, arguments)] = launches
    compiled = jit.define(function.source, interpreted=False).warmup(*arguments, grid=(1,), **jit.OPTIONS)
    return len(FLOAT64_ARITHMETIC.findall(compiled.asm["ptx"])) * 32 * jit.WARPS * programs / (ROWS * width)


def main():
    target = triton.backends.compiler.GPUTarget("cuda", 80, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    jit.Function.__call__ = lambda function, programs, *given: launches.append((function, programs, given))
    transformer = list(torch.nn.Transformer(64, 2, dim_feedforward=256, batch_first=True).parameters())
    for name, params in {
        f"A transformer of {len(transformer)} parameters": transformer,
        "The same with 2,048 learned positions": [*transformer, at_origin(riemopt.Euclidean(), 1, 2048, 64)],
        "A flat (1, 2048, 4096)": [at_origin(riemopt.Euclidean(), 1, 2048, 4096)],
        "A flat row of 150,000": [at_origin(riemopt.Euclidean(), 1, 150_000)],
        "A sphere of 150,000": [at_origin(riemopt.Sphere(), 150_000)],
    }.items():
        seconds = medians({name: stepper(params)})[name]
        print(f"{name}: launches of {[count for _, count, _ in launches]} programs, {seconds * 1e3:.2f} ms")
    for manifold in (riemopt.PoincareBall(), riemopt.Lorentz()):
        work = {width: round(float64_work(manifold, width), 1) for width in (11, 50, 64, 65, 769)}
        print(f"Float64 instructions for each coordinate on the {manifold}, by width: {work}")


if __name__ == "__main__":
    main()
