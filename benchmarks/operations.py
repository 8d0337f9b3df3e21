"""How many operations a device without Triton is given, beside geoopt. float32.

The tensors are on the CPU, but say that they are not, so riemopt takes the way that it would on a GPU. Every
operation that PyTorch dispatches is counted, but for views and allocations, which launch nothing.
Usage: python -m benchmarks.operations
"""

import statistics
from unittest import mock

import torch

import riemopt
from riemopt._support.dispatch import observed
from riemopt.manifolds._foreign.library import geoopt

from .maps import METHODS, both_ways, operands
from .steps import points, stepper

RULES = {
    "Adam": ("Adam", {}),
    "SGD with momentum": ("SGD", {"momentum": 0.9}),
    "SGD": ("SGD", {}),
    "AdamW": ("AdamW", {}),
    "RMSprop": ("RMSprop", {}),
    "Rprop": ("Rprop", {}),
}
VECTORS = ("PoincareBall", "Lorentz", "Sphere")
# A manifold, the shapes of its parameters, and how many there are of each.
MODELS = [
    *[(name, [shape], 1) for name in VECTORS for shape in [(64, 8), (20_000, 50)]],
    *[(name, [(64, 8)], 20) for name in VECTORS],
    ("Stiefel", [(1024, 64)], 1),
    ("Stiefel", [(192, 192), (576, 192), (768, 192)], 16),
]


def count(call):
    names = []

    def note(operation, args, kwargs):
        if operation.namespace == "aten" and not operation.is_view:
            names.append(operation.overloadpacket.__name__)
        return operation(*args, **kwargs)

    call()
    with observed(note):
        call()
    return sum("empty" not in name and name != "_unsafe_view" for name in names)


def step_count(library, rule, options, name, shapes, copies):
    kind = getattr(library.optim, f"Riemannian{rule}", None)
    if kind is None:
        return "–"
    parameters = [p for shape in shapes for p in points(library, name, shape, copies)]
    return count(stepper(kind(parameters, lr=1e-4, **options), parameters))


def steps():
    print("| Ours / geoopt's | " + " | ".join(RULES) + " |")
    for name, shapes, copies in MODELS:
        cells = [
            " / ".join(str(step_count(lib, *rule, name, shapes, copies)) for lib in (riemopt, geoopt))
            for rule in RULES.values()
        ]
        sizes = ", ".join(f"{n:,}×{p}" for n, p in shapes)
        print(
            f"| {name}, {f'{copies} each of ' * (copies > 1)}{sizes} | " + " | ".join(cells) + " |",
            flush=True,
        )


def maps(shape=(200, 24)):
    ratios = []
    print("\n| Ours / geoopt's | Forward | Forward and backward |")
    for name, methods in METHODS.items():
        values = operands(getattr(riemopt, name)(), shape)
        for label, letters in methods.items():
            inputs, counts = [values[letter] for letter in letters], []
            for library in (riemopt, geoopt):
                method = getattr(getattr(library, name)(), label.split()[0])
                counts.append([count(lambda: method(*inputs)), count(both_ways(method, inputs))])  # noqa: B023
            pairs = list(zip(*counts, strict=True))
            ratios.append([ours / theirs for ours, theirs in pairs])
            print(f"| {name} {label} | " + " | ".join(f"{ours} / {theirs}" for ours, theirs in pairs) + " |")
    for way, column in zip(("forward", "both ways"), zip(*ratios, strict=True), strict=True):
        fewer = sum(ratio < 1 for ratio in column)
        print(f"{way}: median {statistics.median(column):.2f} of geoopt's, fewer in {fewer} of {len(column)}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        steps()
        maps()
