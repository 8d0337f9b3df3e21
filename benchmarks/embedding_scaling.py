"""Time for an epoch, and memory, on copies of a hierarchy that hang from one root; and a star."""

import argparse
import statistics
import time
import tracemalloc
import warnings

import numpy as np
import torch

import riemopt
from riemopt.embedding._trainer.training import Training, schedule

from ._hierarchies import add_graph_option, load


def copies(edges, count):
    """`count` copies of the graph that share its roots, so that both nodes and closure grow by `count`."""
    size, ends = len(edges.names), edges.indices
    is_root = np.diff(edges.matrix.indptr) == 0
    return riemopt.Edges(
        np.concatenate([np.where(is_root[ends], ends, ends + k * size) for k in range(count)])
    )


def measure(edges):
    """Edges in the closure, seconds for an epoch, and the peak megabytes of the closure and the trainer."""
    tracemalloc.start()
    matrix = edges.closure().matrix
    training = Training(matrix, dim=10, seed=0, threads=torch.get_num_threads())
    seconds = []
    # Two passes over a whole schedule, shortened to one epoch of each half.
    for number in range(4):
        start = time.perf_counter()
        training.epoch(number, *schedule(number % 2, 2, 0.2, 4.0, 50))
        seconds.append(time.perf_counter() - start)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return np.array([matrix.nnz, statistics.mean(seconds), peak])


def star(size):
    """Seconds to train on `size` children of one parent."""
    edges = riemopt.Edges(np.c_[np.arange(1, size + 1), np.zeros(size, int)])
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        riemopt.PoincareEmbedding(seed=0).fit(edges)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_graph_option(parser)
    edges = load(parser.parse_args().graph)
    riemopt.PoincareEmbedding(closure=True, epochs=2).fit([("a", "b"), ("b", "c")])
    results = {count: measure(copies(edges, count)) for count in (1, 3, 10)}
    for count, (total, seconds, megabytes) in results.items():
        _, slower, larger = results[count] / results[1]
        print(
            f"{count:2} copies, {total:9,.0f} edges: {seconds:5.2f} s an epoch ({slower:4.1f}x), "
            f"{megabytes:4.0f} MB ({larger:4.1f}x)"
        )
    small, large = star(20_000), star(200_000)
    print(f"a star of 20,000 edges: {small:.1f} s; of 200,000: {large:.1f} s ({large / small:.1f}x)")


if __name__ == "__main__":
    main()
