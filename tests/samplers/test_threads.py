"""What a sampler switches, it switches for its own thread alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import distributions as td

import riemopt
from riemopt._support.randomness import seeded

from .targets import SEEDS

QUIET = {"progress": False, "check": False}
DATA = torch.linspace(0, 2, 40)
CPU = torch.device("cpu")


def minibatches(seed, visit=lambda: None):
    def log_prob(x):
        visit()
        batch = torch.nn.functional.dropout(DATA[torch.randint(40, (8,))], 0.1)
        return 5 * td.Normal(x, 1.0).log_prob(batch).sum()

    return riemopt.sample(log_prob, torch.zeros(()), 2, 10, 10, n_steps=2, seed=seed, **QUIET).draws


def model(visit):
    def likelihood(sites):
        visit()
        return td.Normal(sites["p"][0], 1.0).log_prob(DATA)

    return riemopt.BayesianModel({"p": lambda _: visit() or td.Dirichlet(torch.ones(3))}, likelihood)


JOBS = {
    "minibatches": minibatches,
    "chains": lambda seed, visit: riemopt.sample(model(visit), None, 2, 10, 10, seed=seed, **QUIET).draws,
    "predictions": lambda seed, visit: model(visit).prior_predictive(
        30, lambda s: td.Beta(s["p"], 1), seed=seed
    ),
}


@SEEDS
@pytest.mark.filterwarnings("ignore:log_prob is random")
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_another_thread_keeps_its_draws_and_its_validation(seed, job):
    def neighbour():
        with pytest.raises(ValueError, match="scale"):
            td.Normal(0.0, -1.0)
        with pytest.raises(ValueError, match="support"):
            td.Exponential(1.0).expand([2]).log_prob(-torch.ones(2))
        assert td.Dirichlet.rsample is rsample and not torch._is_all_true(torch.tensor(False))
        return torch.rand(()).item(), np.random.random(), random.random()

    def restart():
        for start in (torch.manual_seed, np.random.seed, random.seed):
            start(1)

    rsample, seen, alone = td.Dirichlet.rsample, [], JOBS[job](seed, lambda: None)
    restart()
    with ThreadPoolExecutor(1) as other:
        # The neighbour takes its turn in the middle of each call of the user's function.
        beside = JOBS[job](seed, lambda: seen.append(other.submit(neighbour).result()))
    seen.append(neighbour())
    restart()
    assert len(seen) > 3 and seen == [neighbour() for _ in seen]
    if job != "predictions":  # which take a loop once NumPy's generator has moved, whoever moved it
        torch.testing.assert_close(beside, alone, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:log_prob is random")
def test_two_threads_sample_at_once():
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(minibatches, range(2)))
    torch.testing.assert_close(together, list(map(minibatches, range(2))), rtol=0, atol=0)
    assert vars(td.Distribution)["_validate_args"] is True


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(9),
        lambda: torch.randperm(9),
        lambda: torch.randint(3, 90, (9,)),
        lambda: torch.randint_like(DATA, 3, 90),
        lambda: torch.randint_like(DATA, 90, dtype=torch.int64),
        lambda: torch.randint_like(DATA, torch.tensor(90)),
        lambda: torch.rand_like(DATA),
        lambda: torch.randn_like(DATA.view(5, 8).T, dtype=torch.float64),
        lambda: torch.vmap(torch.randn_like, randomness="different")(DATA),
        lambda: torch.empty(9).exponential_(),
        lambda: torch.multinomial(DATA, 9),
        lambda: torch.native_dropout(DATA, 0.3, True)[0],
        lambda: td.Gamma(DATA + 1, 1.0).sample(),
        lambda: td.Poisson(DATA).sample(),
        lambda: td.Binomial(9, DATA / 3).sample(),
        lambda: td.Normal(DATA, 1.0).sample(),
        lambda: torch.vmap(lambda x: x + torch.randn(()), randomness="different")(DATA),
        lambda: next(iter(torch.utils.data.DataLoader(DATA, 9, shuffle=True))),
    ],
)
def test_seeded_draws_are_those_of_the_global_generator_and_leave_it_alone(draw):
    torch.manual_seed(3)
    expected, before = draw(), torch.get_rng_state()
    with seeded(3, CPU):
        torch.testing.assert_close(draw(), expected)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_a_compiled_function_stays_compiled_after_a_seeded_call():
    calls = []

    def backend(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    noisy = torch.compile(lambda x: x + torch.randn_like(x), backend=backend)
    before = torch.get_rng_state()
    with seeded(0, CPU):
        noisy(DATA)
    assert torch.equal(torch.get_rng_state(), before)
    noisy(DATA)
    assert len(calls) == 2
