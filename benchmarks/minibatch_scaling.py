"""Time a minibatch step as the table grows, beside a step that moves the whole table.

python -m benchmarks.minibatch_scaling
"""

import argparse
import statistics
import time

import torch

from manifolds import ManifoldParameter, PoincareBall
from manifolds.distributions import WrappedNormal
from samplers import MinibatchSampler

WIDTH, BATCH, EXAMPLES_PER_ROW = 10, 512, 2
ball = PoincareBall()
prior = WrappedNormal(torch.zeros(WIDTH), 1.0, ball)


def build(n_rows: int, by_rows: bool) -> MinibatchSampler:
    """Pairs of points that should be near each other; the data grows with the table."""

    def log_likelihood(p, example):
        pair = p["points"] if by_rows else p["points"][example["pair"]]
        return -ball.dist2(pair[0], pair[1])

    return MinibatchSampler(
        log_likelihood,
        {"points": prior},
        {"points": ManifoldParameter(ball.random(n_rows, WIDTH), manifold=ball)},
        {"pair": torch.randint(n_rows, (EXAMPLES_PER_ROW * n_rows, 2))},
        rows={"points": "pair"} if by_rows else {},
        batch_size=BATCH,
        chains=1,
    )


def milliseconds(call) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    torch.manual_seed(0)
    samplers = {n: build(n, by_rows=True) for n in options.rows}
    times = {}
    for burnin in (True, False):
        for sampler in samplers.values():
            sampler.burnin = burnin
        rounds = [[milliseconds(s.step) for s in samplers.values()] for _ in range(options.steps)]
        times[burnin] = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"Ball of width {WIDTH}, batch {BATCH}, {torch.get_num_threads()} threads; median ms a step")
    print(f"{'rows':>10} {'warm-up':>9} {'sampling':>9} {'ratio':>6} {'shuffle':>8} {'whole table':>12}")
    for i, (n, sampler) in enumerate(samplers.items()):
        # The shuffle comes once an epoch, so a median hides it: this is its share of each step.
        shuffle = milliseconds(lambda n=n: torch.randperm(EXAMPLES_PER_ROW * n)) / sampler.steps_per_epoch
        whole = "-"
        if n <= 100_000:
            dense = build(n, by_rows=False)
            dense.burnin = False
            whole = f"{statistics.median(milliseconds(dense.step) for _ in range(5)):.1f}"
        warm, plain, ratio = times[True][i], times[False][i], times[False][i] / times[False][0]
        print(f"{n:>10,} {warm:>9.2f} {plain:>9.2f} {ratio:>6.2f} {shuffle:>8.3f} {whole:>12}")


if __name__ == "__main__":
    main()
