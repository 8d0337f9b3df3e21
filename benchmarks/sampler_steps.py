"""One step of RSGLD and SGHMC on a large table, beside the time that its noise alone takes.

    python -m benchmarks.sampler_steps

The closure hands back a gradient that was made beforehand, so the density costs nothing.
"""

import torch

import riemopt

from ._timing import medians


class _Prepared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gradient):
        ctx.gradient = gradient
        return x.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return ctx.gradient, None


def stepper(kind, shape):
    ball = riemopt.PoincareBall()
    x, gradient = riemopt.ManifoldParameter(ball.random(*shape, std=0.5), manifold=ball), torch.randn(shape)
    sampler = kind([x], epsilon=1e-6)
    return lambda: sampler.step(lambda: _Prepared.apply(x, gradient))


def main():
    for shape in ((200_000, 64), (200_000, 50)):
        table = torch.zeros(shape)
        contenders = {"randn_like": lambda table=table: torch.randn_like(table)}
        contenders |= {kind.__name__: stepper(kind, shape) for kind in (riemopt.RSGLD, riemopt.SGHMC)}
        times = medians(contenders, rounds=7)
        for name, seconds in times.items():
            ratio = seconds / times["randn_like"]
            print(f"ball {shape[0]:,}×{shape[1]}  {name:11}{seconds * 1e3:7.1f} ms  {ratio:5.2f}× randn_like")


if __name__ == "__main__":
    main()
