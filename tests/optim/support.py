import pytest
import torch

import riemopt

F32, F64 = torch.float32, torch.float64

# Each rule with all of its state switched on.
RULES = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.1},
    "Adam": {"lr": 0.05, "amsgrad": True},
    "RMSprop": {"lr": 0.01, "momentum": 0.5, "centered": True},
    "Rprop": {"lr": 0.05},
}
SPACES = {
    "flat": (riemopt.Euclidean, (5,)),
    "sphere": (riemopt.Sphere, (5,)),
    "ball": (lambda: riemopt.PoincareBall(0.7), (5,)),
    "stiefel": (riemopt.Stiefel, (4, 2)),
}

each_rule = pytest.mark.parametrize("rule", RULES)
each_space = pytest.mark.parametrize("space", SPACES)
each_backend = pytest.mark.parametrize("fused", [None, False], ids=["fused", "torch"])


def optimizer(rule, params, **options):
    return getattr(riemopt, f"Riemannian{rule}")(params, **{**RULES[rule], **options})


def table(space, rows=12, dtype=F64, device="cpu"):
    make, shape = SPACES[space]
    manifold = make()
    return riemopt.ManifoldParameter(manifold.random(rows, *shape, dtype=dtype).to(device), manifold)


def twin(p):
    return riemopt.ManifoldParameter(p.detach().clone(), p.manifold)


def step_rows(opt, p, gradient, index, how):
    """One step on `index` alone, chosen in one of the ways there are."""
    if how == "dense":
        p.grad = gradient.clone()
    elif how == "rows":
        p.grad = gradient.clone()
        return opt.step(rows=index)
    elif how == "lazy":
        p.grad = torch.zeros_like(gradient).index_copy(0, index, gradient[index])
        opt.param_groups[0]["lazy"] = True
    else:
        # Each row twice, at half its value, as repeated look-ups give it.
        twice = torch.cat([index, index.flip(0)])
        p.grad = torch.sparse_coo_tensor(twice[None], gradient[twice] / 2, p.shape, check_invariants=True)
    return opt.step()


def snapshot(opt, p):
    return {"x": p.detach().clone(), **{name: value.clone() for name, value in opt.state.get(p, {}).items()}}


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
