"""`riemopt.minimize` beside Pymanopt, on problems whose answers come from linear algebra.

Both libraries get the same float64 PyTorch function and the same start, and stop at a gradient norm of 1e-6,
Pymanopt's default. A run counts only if its cost is within 1e-8 of the answer. Both use one thread,
since the idle threads of NumPy and of PyTorch slow each other down.
Needs `pip install pymanopt threadpoolctl`.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import numpy as np
import pymanopt
import scipy.linalg
import threadpoolctl
import torch
from pymanopt import manifolds as theirs
from pymanopt import optimizers

import riemopt

GRADIENT_NORM, COST_ERROR = 1e-6, 1e-8


class Task(NamedTuple):
    name: str
    ours: riemopt.Manifold
    theirs: object
    start: np.ndarray
    least: float
    loss: object
    # The cost, its Euclidean gradient and its Hessian-vector product, in NumPy.
    by_hand: tuple


def subspace(n, p, rng):
    a = rng.standard_normal((n, n))
    a = (a + a.T) / (2 * n) ** 0.5
    tensor, start = torch.from_numpy(a), np.linalg.qr(rng.standard_normal((n, p)))[0]
    by_hand = lambda x: -np.sum(x * (a @ x)), lambda x: -2 * (a @ x), lambda x, u: -2 * (a @ u)
    least = -np.linalg.eigvalsh(a)[-p:].sum()
    spaces = riemopt.Grassmann(), theirs.Grassmann(n, p)
    return Task(f"subspace {n}×{p}", *spaces, start, least, lambda x: -(x * (tensor @ x)).sum(), by_hand)


def procrustes(n, rng):
    rotation = scipy.linalg.expm((s := rng.standard_normal((n, n)) / n**0.5) - s.T)
    a = rng.standard_normal((10 * n, n)) / (10 * n) ** 0.5
    b = a @ rotation + 0.1 * a.std() * rng.standard_normal(a.shape)
    u, _, vh = np.linalg.svd(a.T @ b)
    ta, tb = torch.from_numpy(a), torch.from_numpy(b)
    by_hand = (
        lambda x: np.sum((a @ x - b) ** 2),
        lambda x: 2 * a.T @ (a @ x - b),
        lambda x, v: 2 * a.T @ (a @ v),
    )
    spaces = riemopt.SpecialOrthogonal(), theirs.SpecialOrthogonalGroup(n)
    least = by_hand[0](u @ vh)
    return Task(
        f"Procrustes {n}×{n}", *spaces, np.eye(n), least, lambda x: (ta @ x - tb).square().sum(), by_hand
    )


def spd_mean(n, count, rng):
    """Pairs C·exp(±S)·Cᵀ lie opposite each other about CCᵀ, which is therefore their mean."""
    c = scipy.linalg.expm(rng.standard_normal((n, n)) / (2 * n**0.5))
    logs = [(s + s.T) / (2 * n) ** 0.5 for s in rng.standard_normal((count // 2, n, n))]
    points = np.array([c @ scipy.linalg.expm(sign * s) @ c.T for s in logs for sign in (1, -1)])
    whiten = np.linalg.inv(np.linalg.cholesky(points))
    tensor, back = torch.from_numpy(whiten), whiten.transpose(0, 2, 1)

    def gradient(x):
        values, vectors = np.linalg.eigh(whiten @ x @ back)
        frame = back @ vectors
        return np.mean(frame * (2 * np.log(values) / values)[:, None] @ frame.transpose(0, 2, 1), 0)

    def hessian(x, u):
        values, vectors = np.linalg.eigh(whiten @ x @ back)
        frame, slopes = back @ vectors, 2 * np.log(values) / values
        gaps = values[:, :, None] - values[:, None] + np.eye(n)
        own = np.eye(n) * (2 * (1 - np.log(values)) / values**2)[:, None]
        divided = (slopes[:, :, None] - slopes[:, None]) / gaps + own
        return np.mean(
            frame @ (divided * (frame.transpose(0, 2, 1) @ u @ frame)) @ frame.transpose(0, 2, 1), 0
        )

    return Task(
        f"mean of {count} SPD {n}×{n}",
        riemopt.SymmetricPositiveDefinite(),
        theirs.SymmetricPositiveDefinite(n),
        np.eye(n),
        2 * sum(np.sum(s * s) for s in logs) / count,
        lambda x: torch.linalg.eigvalsh(tensor @ x @ tensor.mT).log().square().sum() / count,
        (lambda x: np.sum(np.log(np.linalg.eigvalsh(whiten @ x @ back)) ** 2) / count, gradient, hessian),
    )


def contenders(task):
    """For each side and method, a function that solves the task and returns the point."""

    def ours(method, gtol):
        x = riemopt.ManifoldParameter(torch.tensor(task.start), task.ours)
        return riemopt.minimize(lambda: task.loss(x), x, method, gtol=gtol).x.numpy()

    def peer(optimizer, by_hand):
        if by_hand:
            cost, gradient, hessian = map(pymanopt.function.numpy(task.theirs), task.by_hand)
            problem = pymanopt.Problem(
                task.theirs, cost, euclidean_gradient=gradient, euclidean_hessian=hessian
            )
        else:
            problem = pymanopt.Problem(task.theirs, pymanopt.function.pytorch(task.theirs)(task.loss))
        solver = optimizer(verbosity=0, min_gradient_norm=GRADIENT_NORM)
        return solver.run(problem, initial_point=task.start.copy()).point

    found = {}
    for side, gtol in (("riemopt", GRADIENT_NORM), ("riemopt to full precision", 0.0)):
        for method in ("lbfgs", "cg", "trust-region"):
            found[side, method] = lambda method=method, gtol=gtol: ours(method, gtol)
    for side, by_hand in (("Pymanopt with PyTorch", False), ("Pymanopt with NumPy by hand", True)):
        for kind in (optimizers.ConjugateGradient, optimizers.TrustRegions, optimizers.SteepestDescent):
            found[side, kind.__name__] = lambda kind=kind, by_hand=by_hand: peer(kind, by_hand)
    return found


def measure(task, repeats, clock):
    solvers, times, errors = contenders(task), {}, {}
    rounds, deadline = 0, clock() + 2
    # Small problems are repeated more often, for as steady a median.
    while rounds <= repeats or clock() < deadline:
        rounds += 1
        for key, solve in solvers.items():
            rivals = [min(spent) for other, spent in times.items() if other[0] == key[0]]
            if key in times and min(times[key]) > 3 * min(rivals):
                continue  # It is out of the running, and its one time stands.
            start = clock()
            point = solve()
            times.setdefault(key, []).append(clock() - start)
            errors[key] = abs(task.by_hand[0](point) - task.least)
    print(f"\n{task.name}")
    best = {}
    for (side, method), spent in times.items():
        median, error = statistics.median(spent[1:] or spent), errors[side, method]
        print(f"  {side:28} {method:18} {1e3 * median:8.1f} ms   cost error {error:.0e}")
        if error <= COST_ERROR:
            best[side] = min(best.get(side, median), median)
    for side in best:
        if side.startswith("Pymanopt"):
            print(f"  best of {side} / best of riemopt: {best[side] / best['riemopt']:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    threadpoolctl.threadpool_limits(1)
    torch.set_num_threads(1)
    tasks = [subspace(100, 3, rng), subspace(300, 5, rng), procrustes(3, rng), procrustes(50, rng)]
    # Imports happen on the first call, and are not what is compared.
    for solve in contenders(tasks[2]).values():
        solve()
    for task in [*tasks, spd_mean(5, 20, rng), spd_mean(30, 50, rng)]:
        measure(task, options.repeats, time.process_time if options.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
