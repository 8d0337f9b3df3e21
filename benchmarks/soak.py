"""100,000 float32 steps of each optimiser on each manifold, with gradients from 1e-20 to 1e20.

Every run must end on its manifold with finite parameters and state, with every row still able to move,
and without having grown in memory. The exit status is the number of runs that did not.
"""

import argparse
import resource
import sys

import torch

import riemopt

RULES = {
    "SGD": {"lr": 0.01, "momentum": 0.9},
    "Adam": {"lr": 0.01},
    "RMSprop": {"lr": 0.01, "momentum": 0.5, "centered": True},
    "Rprop": {"lr": 0.01},
}
SPACES = {
    "flat": (riemopt.Euclidean(), (5,)),
    "sphere": (riemopt.Sphere(), (5,)),
    "ball": (riemopt.PoincareBall(), (5,)),
    "stiefel": (riemopt.Stiefel(), (5, 2)),
    "lorentz": (riemopt.Lorentz(), (5,)),
    "grassmann": (riemopt.Grassmann(), (5, 2)),
    "rotations": (riemopt.SpecialOrthogonal(), (3, 3)),
    "spd": (riemopt.SymmetricPositiveDefinite(), (3, 3)),
    "product": (riemopt.ProductManifold((riemopt.Sphere(), 3), (riemopt.PoincareBall(), 2)), (5,)),
}
ROWS, POOL = 12, 1009
LEAK = 4 << 20


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def soak(rule, manifold, shape, steps):
    """What is wrong at the end of one run."""
    p = riemopt.ManifoldParameter(manifold.random(ROWS, *shape), manifold)
    optimizer = getattr(riemopt, f"Riemannian{rule}")([p], **RULES[rule])
    # Nine rows each keep to one scale, and three draw a new one for each gradient.
    exponents = torch.cat([torch.linspace(-20, 20, 9).expand(POOL, 9), 40 * torch.rand(POOL, 3) - 20], 1)
    scales = (10**exponents).reshape(POOL, ROWS, *[1] * len(shape))
    gradients = (scales * torch.randn(POOL, *p.shape)).unbind()
    for step, choice in enumerate(torch.randint(POOL, (steps,)).tolist()):
        if step == steps // 10:
            memory = peak_memory()
        p.grad = gradients[choice]
        optimizer.step()
    grown = peak_memory() - memory
    finite = all(tensor.isfinite().all() for tensor in (p, *optimizer.state[p].values()))
    on_manifold = manifold.check_point_on_manifold(p)

    # A row that can move answers a steady push, as strong as any it has met, and then one back. The second
    # is askew, since on a compact manifold the first can end exactly where its opposite has no slope.
    (push, askew), ends = 1e20 * torch.randn(2, *p.shape), []
    for gradient in (push, askew / 4 - push):
        p.grad = gradient
        for _ in range(100):
            optimizer.step()
        ends.append(p.detach().clone())
    stuck = int((ends[0] == ends[1]).flatten(1).all(1).sum())
    checks = {
        "not finite": not finite,
        "off the manifold": not on_manifold,
        f"{stuck} rows stuck": stuck,
        f"grew by {grown >> 20} MiB": grown > LEAK,
    }
    return [fault for fault, found in checks.items() if found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", nargs="*", help=f"any of {', '.join(SPACES)}; by default all")
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    failures = 0
    for space in arguments.spaces or SPACES:
        for rule in RULES:
            faults = soak(rule, *SPACES[space], arguments.steps)
            failures += bool(faults)
            print(f"{space:10} {rule:8} {', '.join(faults) or 'ok'}", flush=True)
    sys.exit(failures)


if __name__ == "__main__":
    main()
