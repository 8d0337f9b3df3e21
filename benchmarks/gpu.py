"""Steps and whole networks on a GPU, beside geoopt and PyTorch's fused Adam. float32.

It prints the table for docs/devices.md. Usage: python -m benchmarks.gpu [--device DEVICE] [--shrink FACTOR]
"""

import argparse
import functools

import torch

import riemopt
from riemopt.manifolds._foreign.library import geoopt

from ._timing import medians
from .networks import CLASSES, FlatGraphNetwork, PoincareGraphNetwork, random_graph, trainer
from .steps import NAMES

TABLES = [
    ("PoincareBall", 2_000_000, 64),
    ("Sphere", 2_000_000, 50),
    ("Lorentz", 2_000_000, 11),
    ("PoincareBall", 20_000, 4096),
]
GRAPHS = [(2700, 100, 24), (200_000, 100, 96)]
# Steps are queued so many at a time, as in training, where nothing waits for each one.
QUEUED = 10


def queued(optimizer, backend="auto"):
    params = optimizer.param_groups[0]["params"]
    noise = [torch.randn_like(p) for p in params]
    # Alternating gradients keep the points from settling, and from running to the boundary.
    gradients = [noise, [-gradient for gradient in noise]] * (QUEUED // 2)

    def call():
        with riemopt.set_backend(backend):
            for step in gradients:
                for p, gradient in zip(params, step, strict=True):
                    p.grad = gradient
                optimizer.step()
        if not params[0].is_cpu:
            torch.accelerator.synchronize()

    return call


def step_times(name, shapes, device):
    starts = [getattr(riemopt, name)().random(shape, device=device).detach() for shape in shapes]
    calls = {}
    for label, library, backend in [
        ("ours", riemopt, "auto"),
        ("plain", riemopt, "torch"),
        ("geoopt", geoopt, "auto"),
    ]:
        manifold = getattr(library, name)().to(device)
        params = [library.ManifoldParameter(start.clone(), manifold) for start in starts]
        calls[label] = queued(library.optim.RiemannianAdam(params, lr=1e-4), backend)
    flat = [start.clone().requires_grad_() for start in starts]
    calls["flat"] = queued(torch.optim.Adam(flat, lr=1e-4, fused=True))
    return {label: seconds / QUEUED for label, seconds in medians(calls, rounds=3).items()}


def network_times(nodes, features, width, device):
    inputs, labels = random_graph(nodes, features), torch.randint(CLASSES, (nodes,))
    train = functools.partial(trainer, inputs=inputs, labels=labels, device=device)
    ours = train(PoincareGraphNetwork(riemopt, features, width), riemopt.RiemannianAdam)

    def plain():
        with riemopt.set_backend("torch"):
            ours()

    theirs = train(PoincareGraphNetwork(geoopt, features, width), geoopt.optim.RiemannianAdam)
    flat = train(FlatGraphNetwork(features, width), functools.partial(torch.optim.Adam, fused=True))
    return medians({"ours": ours, "plain": plain, "geoopt": theirs, "flat": flat}, rounds=3)


def print_row(work, times):
    cells = [f"{times[label] * 1e3:.3g} ms" for label in ("ours", "plain", "geoopt", "flat")]
    ratios = [f"{times['geoopt'] / times['ours']:.1f}×", f"{times['ours'] / times['flat']:.2f}×"]
    print("| " + " | ".join([work, *cells, *ratios]) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the numbers of rows and nodes by this")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA or ROCm device")
    torch.manual_seed(0)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{hardware}, PyTorch {torch.__version__}\n")
    print("| Work | riemopt | Its PyTorch path | geoopt | Flat twin | geoopt over ours | Ours over flat |")
    print("| --- " * 7 + "|")
    for name, rows, width in TABLES:
        rows = max(rows // arguments.shrink, 1)
        print_row(
            f"Adam, {NAMES.get(name, name)}, {rows:,}×{width:,}", step_times(name, [(rows, width)], device)
        )
    width = max(512 // arguments.shrink, 1)
    net = torch.nn.Transformer(2 * width, 2, dim_feedforward=8 * width, batch_first=True, device="meta")
    shapes = [*(p.shape for p in net.parameters()), (1, 2048, 2 * width)]
    print_row(f"Adam, a transformer of width {2 * width:,}", step_times("Euclidean", shapes, device))
    for nodes, features, width in GRAPHS:
        nodes = max(nodes // arguments.shrink, 1)
        print_row(
            f"Graph network, {nodes:,} nodes, width {width}", network_times(nodes, features, width, device)
        )


if __name__ == "__main__":
    main()
