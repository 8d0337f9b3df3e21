"""Edges a second with 50 negatives in ten dimensions: the trainer beside a geoopt loop, and gensim.

The geoopt loop (float64, batch 1,024) draws 50 uniform negatives for every edge. "The same work" makes
the trainer do so too, where by default up to 16 edges of one child share theirs.
"""

import argparse
import importlib.util
import statistics
import time

import numpy as np
import torch

from riemopt.embedding._trainer.training import Mix, Pace, Training, schedule
from riemopt.manifolds._foreign.library import geoopt

from ._hierarchies import add_graph_option, load

DIM, NEGATIVES, BATCH = 10, 50, 1024


def geoopt_loop(edges, sparse, batches=10):
    ball, pairs, size = geoopt.PoincareBall().double(), torch.from_numpy(edges.indices), len(edges.names)
    table = geoopt.ManifoldParameter(1e-3 * torch.randn(size, DIM, dtype=torch.float64), manifold=ball)
    optimizer = (geoopt.optim.SparseRiemannianSGD if sparse else geoopt.optim.RiemannianSGD)([table], lr=0.1)

    def run():
        for _ in range(batches):
            batch = pairs[torch.randint(len(pairs), (BATCH,))]
            rows = torch.cat([batch, torch.randint(size, (BATCH, NEGATIVES))], 1)
            points = torch.nn.functional.embedding(rows, table, sparse=sparse)
            optimizer.zero_grad()
            (-ball.dist(points[:, :1], points[:, 1:])).log_softmax(1)[:, 0].sum().neg().backward()
            optimizer.step()
        return batches * BATCH

    return run


def trainer(edges, epochs):
    training = Training(edges.matrix, DIM, seed=0, threads=torch.get_num_threads())

    def run():
        for pace, mix in epochs:
            training.epoch(int(torch.randint(10**6, ())), pace, mix)
        return len(epochs) * len(edges)

    return run


def gensim_loop(edges, count=3000):
    from gensim.models.poincare import PoincareModel

    model = PoincareModel([edge[:2] for edge in edges], size=DIM, negative=10, burn_in=0)

    @np.errstate(invalid="ignore")
    def run():
        for start in range(0, count, 10):
            model._train_on_batch(
                [model.all_relations[i * 73 % len(edges)] for i in range(start, start + 10)]
            )
        return count

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_graph_option(parser)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    edges = load(options.graph).closure()
    both_halves = [schedule(epoch, 2, 0.2, 4.0, NEGATIVES) for epoch in range(2)]
    runs = {
        "geoopt, sparse gradients": geoopt_loop(edges, sparse=True),
        "geoopt, dense gradients": geoopt_loop(edges, sparse=False),
        "trainer, the same work": trainer(edges, [(Pace(0.1, 4.0, group=1), Mix(NEGATIVES))]),
        "trainer, its defaults": trainer(edges, both_halves),
    }
    if importlib.util.find_spec("gensim"):
        runs["gensim, 10 negatives"] = gensim_loop(edges)
    rates = {name: [] for name in runs}
    for _ in range(options.rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            rates[name].append(run() / (time.perf_counter() - start))
    medians = {name: statistics.median(measured[1:]) for name, measured in rates.items()}
    print(f"{edges}, {torch.get_num_threads()} threads, median of {options.rounds} after a warm-up")
    peer = max(rate for name, rate in medians.items() if name.startswith("geoopt"))
    for name, rate in medians.items():
        print(f"{name:30} {rate:11,.0f} edges/s {rate / peer:7.1f}x")


if __name__ == "__main__":
    main()
