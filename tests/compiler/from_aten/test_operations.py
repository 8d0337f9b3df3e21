"""Compiled values and gradients equal autograd's, infinities and NaNs included."""

import math
import random

import mpmath
import numpy as np
import pytest
import torch

from riemopt._compiler.from_aten import CompiledFunction, lower

from .catalogue import ALONG_AXES, BINARY, DISTRIBUTIONS, ORDERS, OTHERS, UNARY
from .support import assert_equal_to_autograd, compiled, with_gradient

SPECIAL = [0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]
EDGES = [*SPECIAL, 0.5, -2.5, 30.0, -30.0, 100.0, 800.0, -800.0, 1e-310, 1e200, -1e200]


@pytest.fixture(autouse=True)
def _unvalidated(_pytorch_defaults):
    torch.distributions.Distribution.set_default_validate_args(False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("width", [1, len(EDGES)], ids=["scalars", "loops"])
@pytest.mark.slow
def test_each_elementwise_function_at_the_edges(width, dtype):
    def each(x):
        unary = [function(row) for function, row in zip(UNARY.values(), x[0], strict=False)]
        binary = [function(a, b) for function, a, b in zip(BINARY.values(), x[1], x[2], strict=False)]
        return torch.stack(unary + binary)

    shape, edges = (3, len(UNARY), width), torch.tensor(EDGES, dtype=dtype)
    program = compiled(each, torch.randn(shape, dtype=dtype))
    assert_equal_to_autograd(program, each, torch.randn(shape, dtype=dtype))
    for turn in range(len(EDGES)):
        x = torch.stack([edges.roll(turn), edges.roll(turn), edges.roll(2 * turn)])[:, None, :width]
        assert_equal_to_autograd(program, each, x.expand(shape).clone())


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "asinh", "acosh", "atanh"]
)
@pytest.mark.slow
def test_vector_functions_are_good_to_a_few_roundings(name):
    sizes = np.concatenate(
        [np.geomspace(1e-300, 1e300, 101), np.geomspace(1e-3, 709, 150), [5e-324, 1.7e308]]
    )
    x = np.concatenate([sizes, -sizes, 1 + sizes, 1 - sizes])
    program = CompiledFunction(lower(lambda given: [[getattr(torch, name)(given[0])]], [[torch.tensor(x)]]))
    x = np.where(getattr(torch, name)(torch.tensor(x)).isfinite(), x, 1.5 if name == "acosh" else 0.5)
    with mpmath.workdps(40):
        exact = [
            float(getattr(mpmath, name)(max(value, -1e4) if "exp" in name else value)) for value in x.tolist()
        ]
    np.testing.assert_allclose(program(x[None])[0][0], exact, rtol=4 * np.finfo(float).eps, atol=1e-320)


# Large operands take these by other code than small ones: BLAS, LAPACK, or a routine.
BY_SIZE = ["large_products", "cholesky", "triangular", "matrix_exp", "sort", "scans", "look_ups", "extremes"]
SOAK = pytest.mark.soak
# What PyTorch 2.9 itself says of these.
TOO_NEW = {"ranks": "derivative for aten::aminmax", "indices_under_vmap": "calling .item() on a Tensor"}


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        *((name, (4, 3), torch.float64) for name in OTHERS),
        *(
            pytest.param(name, (30, 14), torch.float64, marks=() if name in BY_SIZE else SOAK)
            for name in OTHERS
        ),
        *(
            pytest.param(name, (18, 5), torch.float32, marks=() if "products" in name else SOAK)
            for name in OTHERS
        ),
    ],
)
@pytest.mark.slow
def test_each_other_operation(name, shape, dtype):
    if name in TOO_NEW:
        try:
            with_gradient(OTHERS[name])([torch.ones(shape, dtype=dtype)])
        except RuntimeError as error:
            assert TOO_NEW[name] in str(error)
            pytest.skip("this PyTorch cannot compute it")
    program = compiled(OTHERS[name], torch.randn(shape, dtype=dtype))
    assert_equal_to_autograd(program, OTHERS[name], torch.randn(shape, dtype=dtype))


@pytest.mark.parametrize("shape", [(4, 3), pytest.param((30, 15), marks=SOAK)])
@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.slow
def test_each_operation_on_order_among_equals_and_nans(name, shape):
    program = compiled(ORDERS[name], torch.randn(shape, dtype=torch.float64))
    for share in [0, 0, 0, 0.1, 0.1, 0.3, 0.3, 0.6]:
        x = (2 * torch.randn(shape, dtype=torch.float64)).round() / 2
        special = torch.tensor([math.inf, -math.inf, math.nan])[torch.randint(3, shape)]
        assert_equal_to_autograd(program, ORDERS[name], torch.where(torch.rand(shape) < share, special, x))


@pytest.mark.parametrize("shape", [(4, 3), pytest.param((30, 14), marks=SOAK)])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.slow
def test_each_distribution(name, shape):
    program = compiled(DISTRIBUTIONS[name], torch.randn(shape, dtype=torch.float64))
    assert_equal_to_autograd(program, DISTRIBUTIONS[name], torch.randn(shape, dtype=torch.float64))


# A step function would turn a difference in the last digit into a large one.
STEPS = {"floor", "ceil", "trunc", "round", "frac", "sign", "nan_to_num"}


def random_density(rng):
    """A few operations, each on earlier results or on data, and then the terms of a sum."""
    families = [[name for name in UNARY if name not in STEPS], list(BINARY), list(ALONG_AXES)]
    plan = [
        (rng.choice(rng.choice(families)), rng.random(), rng.randrange(k + 2))
        for k in range(rng.randint(3, 8))
    ]
    shape = rng.choice([(2, 1), (2, 3), (4, 3), (6, 5), (18, 2), (20, 17)])
    data = torch.randn(shape, dtype=torch.float64)

    def density(x):
        values = [x, data]
        for name, broadcast, other in plan:
            last = values[-1] if len(values) > 2 else x
            if name in BINARY:
                values.append(BINARY[name](last, values[other][0] if broadcast < 0.3 else values[other]))
            else:
                values.append((UNARY | ALONG_AXES)[name](last))
        return torch.cat([values[-1].flatten(), values[-2].sum()[None]])

    return density, shape


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(n, marks=SOAK) for n in range(25, 400))])
@pytest.mark.slow
def test_random_densities(seed):
    torch.manual_seed(seed)
    density, shape = random_density(random.Random(seed))
    program = compiled(density, torch.randn(shape, dtype=torch.float64))
    for spoilt in (0, 0, 1, 1, 1, 3):
        x = torch.randn(shape, dtype=torch.float64)
        special = torch.tensor([0.0, math.inf, -math.inf, math.nan], dtype=x.dtype)
        x.view(-1)[torch.randint(x.numel(), (spoilt,))] = special[torch.randint(4, (spoilt,))]
        assert_equal_to_autograd(program, density, x, tolerance=1e-6)
