"""Samplers and priors on a stand-in for MPS, which lacks float64 and some operations."""

import pytest
import torch
from torch.distributions import Normal

import riemopt

from .stand_in import DEVICE, stand_in


@pytest.fixture(autouse=True)
def generators_on_the_cpu(monkeypatch):
    """The meta device has none of its own."""
    generator = torch.Generator

    class OnTheCpu(type):
        def __call__(cls, *args, **kwargs):
            return generator()

        def __instancecheck__(cls, value):
            return isinstance(value, generator)

    riemopt.sample  # noqa: B018 - its annotations name the real class
    monkeypatch.setattr(torch, "Generator", OnTheCpu("Generator", (), {}))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    torch.manual_seed(0)


def on_device(*numbers):
    return [torch.tensor(number).to(DEVICE) for number in numbers]


def assert_mean(draws, expected, effective):
    assert ((draws.mean(0) - expected).abs() <= 5 * draws.std(0) / effective**0.5).all()


def test_priors_that_take_gamma_draws():
    with stand_in("mps"):
        loc, kappa, df, scale = on_device([1.0, 0, 0, 0], 3.0, 5.0, [[2.0, 1], [1, 3]])
        directions = riemopt.VonMisesFisher(loc, kappa).rsample((2000,)).cpu()
        matrices = riemopt.Wishart(df, scale).rsample((2000,)).cpu()
    # I₂(3)/I₁(3).
    assert_mean(directions, torch.tensor([0.567924, 0, 0, 0]), 2000)
    assert_mean(matrices, 5 * torch.tensor([[2.0, 1], [1, 3]]), 2000)


@pytest.mark.slow
# So few draws are warned of.
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("options", [{"warmup": 150}, {"method": "smc"}], ids=["chains", "smc"])
def test_a_posterior(options):
    with stand_in("mps"):
        zeros, one = on_device([0.0] * 4, 1.0)
        model = riemopt.BayesianModel({"x": Normal(zeros, one)}, lambda p: -0.5 * (p["x"] - 1).square().sum())
        sizes = {"chains": 8, "draws": 25} if "warmup" in options else {"chains": 1, "draws": 200}
        trace = riemopt.sample(model, seed=0, progress=False, **sizes, **options)
        assert "x[0]" in str(trace.summary())
        draws = trace.draws["x"].cpu().flatten(0, 1)
    assert_mean(draws, 0.5, 50)
