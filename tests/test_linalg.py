"""`riemopt.linalg` against SciPy, mpmath and finite differences."""

import mpmath
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck

import riemopt
from riemopt import linalg
from riemopt.manifolds._foreign.library import geoopt

# PyTorch's forward mode scripts some functions of its own when it is first used.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is (deprecated|not supported)")
F64 = torch.float64
FUNCTIONS = {
    "expm": (linalg.expm, scipy.linalg.expm),
    "logm": (linalg.logm, scipy.linalg.logm),
    "sqrtm": (linalg.sqrtm, scipy.linalg.sqrtm),
    "powm": (lambda x: linalg.powm(x, -0.3), lambda x: scipy.linalg.fractional_matrix_power(x, -0.3)),
    "cube": (lambda x: linalg.powm(x, 3), lambda x: x @ x @ x),
    "funcm": (lambda x: linalg.sym_funcm(x, torch.cos), scipy.linalg.cosm),
    "clamp": (
        lambda x: linalg.clamp_eigenvalues(x, 1.5, 2.5),
        lambda x: scipy.linalg.funm(x, lambda values: values.real.clip(1.5, 2.5)),
    ),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def with_eigenvalues(*values, dtype=F64):
    axes = riemopt.Stiefel().random(len(values), len(values), dtype=dtype).detach()
    return (axes * torch.tensor(values, dtype=F64)) @ axes.mH


@each_function
@pytest.mark.parametrize("dtype", [F64, torch.complex128])
def test_values_are_scipys(name, dtype):
    ours, theirs = FUNCTIONS[name]
    x = with_eigenvalues(0.1, 1, 2, 3, dtype=dtype)
    # The roots of SciPy 1.13 are long doubles, which PyTorch lacks.
    expected = torch.tensor(theirs(x.numpy()).astype(x.numpy().dtype))
    torch.testing.assert_close(ours(x), expected, rtol=1e-11, atol=1e-11)


@each_function
@pytest.mark.parametrize("values", [(1, 1, 1), (1, 2, 2), (2, 2 + 1e-9, 3), (1, 1 + 1e-5, 1 + 4e-4)], ids=str)
@pytest.mark.parametrize("dtype", [F64, torch.complex128])
@pytest.mark.slow
def test_two_derivatives_at_repeated_eigenvalues(name, values, dtype):
    x = with_eigenvalues(*values, dtype=dtype).requires_grad_()
    assert gradcheck(FUNCTIONS[name][0], x, fast_mode=True, check_forward_ad=True, rtol=1e-6)
    assert gradgradcheck(FUNCTIONS[name][0], x, fast_mode=True, check_fwd_over_rev=True, rtol=1e-5)


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-9, 5e-6, 7e-6, 1e-3, 1e6])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_slope_between_two_eigenvalues_against_50_digits(gap, scale):
    a, b = scale, scale * (1 + gap)
    x = torch.tensor([a, b], dtype=F64).diag().requires_grad_()
    slope = 2 * torch.autograd.grad(linalg.logm(x)[0, 1], x)[0][0, 1].item()
    with mpmath.workdps(50):
        assert abs(slope / (mpmath.log(mpmath.mpf(b) / a) / (mpmath.mpf(b) - a) if gap else 1 / a) - 1) < 1e-8


def test_higher_derivatives_by_any_mix_of_modes():
    """The logarithm undoes the exponential, so the result is linear."""
    x, probe = torch.zeros(2, 2, dtype=F64), torch.randn(2, 2, dtype=F64)

    def linear(x):
        return (probe * linalg.logm(linalg.expm(x + x.T))).sum()

    forward, reverse = torch.func.jacfwd, torch.func.jacrev
    for derivative in (forward(forward(linear)), reverse(forward(linear)), reverse(reverse(reverse(linear)))):
        assert derivative(x).abs().max() < 1e-12


@pytest.mark.slow
def test_exponents_and_bounds_may_be_learned():
    x = torch.stack([with_eigenvalues(1, 1, 3), with_eigenvalues(0.5, 2, 2)]).requires_grad_()
    numbers = torch.tensor([1.5, 0.7], dtype=F64, requires_grad=True)
    torch.testing.assert_close(linalg.powm(x, numbers)[1], linalg.powm(x[1], 0.7))
    for function in (
        linalg.powm,
        linalg.clamp_eigenvalues,
        lambda x, high: linalg.clamp_eigenvalues(x, max=high),
    ):
        assert gradgradcheck(function, (x, numbers), fast_mode=True)
        assert gradcheck(function, (x, numbers), fast_mode=True)
    assert gradcheck(lambda x, a: linalg.sym_funcm(x, lambda values: (a[0] * values).sin()), (x, numbers))


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_the_root_of_a_singular_matrix_has_a_bounded_gradient(dtype):
    x = torch.stack([with_eigenvalues(0, 0, 1, 4) for _ in range(20)]).to(dtype).requires_grad_()
    root = linalg.sqrtm(x)
    torch.testing.assert_close(root @ root, x)
    assert torch.autograd.grad(root, x, torch.ones_like(x))[0].abs().max() < 5


def test_geoopts_names():
    assert set(geoopt.linalg.batch_linalg.__all__) <= set(linalg.__all__)
    x = with_eigenvalues(0.5, 1, 3)
    torch.testing.assert_close(linalg.sym_inv_sqrtm2(x), geoopt.linalg.sym_inv_sqrtm2(x))
    torch.testing.assert_close(linalg.sym_inv_sqrtm1(x), geoopt.linalg.sym_inv_sqrtm2(x)[0])
    torch.testing.assert_close(linalg.expm(x.tril()), geoopt.linalg.expm(x.tril()))


@each_function
def test_autocast_vmap_meta_and_nan(name):
    function = FUNCTIONS[name][0]
    x = torch.stack([with_eigenvalues(1, 1, 2).float(), torch.full((3, 3), torch.nan)])
    expected = function(x)
    assert expected[0].isfinite().all() and expected[1].isnan().all()
    with torch.autocast("cpu"):
        torch.testing.assert_close(function(x), expected, equal_nan=True)
        assert function(x.bfloat16()).dtype == torch.float32
    torch.testing.assert_close(torch.vmap(function)(x), expected, equal_nan=True)
    assert function(x.to("meta")).shape == x.shape and function(x[:0]).shape == (0, 3, 3)


@pytest.mark.long
def test_one_compiled_graph_with_two_derivatives():
    def cost(x):
        return linalg.logm(linalg.clamp_eigenvalues(x, 0.1)).sin().sum()

    x = with_eigenvalues(1, 1, 2).requires_grad_()
    compiled = torch.compile(cost, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(cost(x), x))
    hessian = torch.func.jacrev(torch.func.grad(cost))
    compiled = torch.compile(hessian, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x.detach()), hessian(x.detach()))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.logm(-torch.eye(2)), torch.linalg.LinAlgError, "logm is not positive definite"),
        (lambda: linalg.sqrtm(-torch.eye(2)), torch.linalg.LinAlgError, "eigenvalue of -1"),
        (lambda: linalg.powm(torch.ones(2, 2), -1), torch.linalg.LinAlgError, "not positive definite"),
        (lambda: linalg.logm(torch.ones(2, 3)), ValueError, "square matrices"),
        (lambda: linalg.expm(torch.ones(2, 2, dtype=torch.int64)), TypeError, "floating-point"),
        (lambda: linalg.powm(torch.eye(2), "2"), TypeError, "exponent must be a number"),
        (lambda: linalg.clamp_eigenvalues(torch.eye(2)), ValueError, "min, max or both"),
        (lambda: linalg.clamp_eigenvalues(torch.eye(2), 2, 1), ValueError, "must not exceed"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
