"""One timed MCMC run in a fresh process: `python -m benchmarks._sample_runs LIBRARY MODEL ...`.

The clock starts after the library is imported, and stops when the draws are in memory. So warm-up, tracing
and compilation count on every side. The quantities whose effective sample size matters go to a file.
"""

import os
import sys
import time

import numpy as np

WEIGHTS = np.linspace(0, 20, 10)
EFFECTS = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]
ERRORS = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]


def _schools_columns(draws):
    return np.concatenate([draws["mu"][..., None], draws["tau"][..., None], draws["z"]], -1)


def run_riemopt(model, chains, warmup, draws, variant, seed):
    import torch
    from torch.distributions import HalfCauchy, Normal, constraints

    import riemopt

    weights, effects, errors = (torch.tensor(v, dtype=torch.float32) for v in (WEIGHTS, EFFECTS, ERRORS))

    def schools(p):
        prior = Normal(0, 5).log_prob(p["mu"]) + HalfCauchy(5).log_prob(p["tau"])
        likelihood = Normal(p["mu"] + p["tau"] * p["z"], errors).log_prob(effects)
        return prior + (Normal(0, 1).log_prob(p["z"]) + likelihood).sum()

    def run():
        options = {"chains": chains, "warmup": warmup, "draws": draws, "seed": seed, "progress": False}
        options |= {"method": "auto" if variant == "checked" else variant, "check": variant == "checked"}
        if model == "sphere":
            x = riemopt.ManifoldParameter(torch.eye(10)[0], manifold=riemopt.Sphere())
            return riemopt.sample(lambda x: (weights * x**2).sum(), x, **options).draws["x"].numpy() ** 2
        init = {"mu": 0.0, "tau": 1.0, "z": torch.zeros(8)}
        return _schools_columns(
            riemopt.sample(schools, init, constraints={"tau": constraints.positive}, **options).draws
        )

    return run


def run_numpyro(model, chains, warmup, draws, variant, seed):
    import numpyro

    if variant == "parallel":
        numpyro.set_host_device_count(chains)
    import jax
    import jax.numpy as jnp
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    def sphere():
        z = numpyro.sample("z", dist.Normal(jnp.zeros(10), 1))
        numpyro.factor("density", (WEIGHTS * z**2).sum() / (z**2).sum())

    def schools():
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        z = numpyro.sample("z", dist.Normal(jnp.zeros(8), 1))
        numpyro.sample("y", dist.Normal(mu + tau * z, jnp.array(ERRORS)), obs=jnp.array(EFFECTS))

    def run():
        kernel = NUTS(sphere if model == "sphere" else schools)
        sizes = {"num_warmup": warmup, "num_samples": draws, "num_chains": chains}
        mcmc = MCMC(kernel, **sizes, chain_method=variant, progress_bar=False)
        mcmc.run(jax.random.PRNGKey(seed))
        found = {name: np.asarray(values) for name, values in mcmc.get_samples(group_by_chain=True).items()}
        if model == "sphere":
            return found["z"] ** 2 / (found["z"] ** 2).sum(-1, keepdims=True)
        return _schools_columns(found)

    return run


def run_pyro(model, chains, warmup, draws, variant, seed):
    """Eight schools only, one chain after another, with Pyro's JIT."""
    import pyro
    import pyro.distributions as dist
    import torch
    from pyro.infer import MCMC, NUTS

    effects, errors = torch.tensor(EFFECTS), torch.tensor(ERRORS)

    def schools():
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
        z = pyro.sample("z", dist.Normal(torch.zeros(8), 1).to_event(1))
        pyro.sample("y", dist.Normal(mu + tau * z, errors).to_event(1), obs=effects)

    def run():
        pyro.set_rng_seed(seed)
        found = []
        for _ in range(chains):
            kernel = NUTS(schools, jit_compile=True, ignore_jit_warnings=True)
            mcmc = MCMC(kernel, num_samples=draws, warmup_steps=warmup, disable_progbar=True)
            mcmc.run()
            found.append(_schools_columns(mcmc.get_samples()))
        return np.stack(found)

    return run


def run_mici(model, chains, warmup, draws, variant, seed):
    """The sphere only, with hand-written derivatives."""
    import mici

    def run():
        rng = np.random.default_rng(seed)
        starts = rng.standard_normal((chains, 10))
        found = mici.sample_constrained_hmc_chains(
            warmup,
            draws,
            list(starts / np.linalg.norm(starts, axis=1, keepdims=True)),
            neg_log_dens=lambda x: -(WEIGHTS * x**2).sum(),
            constr=lambda x: np.array([x @ x - 1]),
            grad_neg_log_dens=lambda x: -2 * WEIGHTS * x,
            jacob_constr=lambda x: 2 * x[None],
            seed=rng,
            display_progress=False,
        )
        return np.stack(found.traces["pos"]) ** 2

    return run


if __name__ == "__main__":
    library, model, chains, warmup, draws, variant, seed, path = sys.argv[1:]
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    run = globals()[f"run_{library}"](model, int(chains), int(warmup), int(draws), variant, int(seed))
    start = time.perf_counter()
    values = run()
    np.savez(path, seconds=time.perf_counter() - start, values=values)
