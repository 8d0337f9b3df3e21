"""Muon against `torch.optim` on flat parameters, and against a general solver on orthonormal ones."""

import copy
import io

import numpy as np
import pytest
import scipy.optimize
import torch

import riemopt

F64 = torch.float64


def run(optimizer, params, steps=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for p in params:
            p.grad = torch.randn(p.shape, dtype=p.dtype, generator=generator)
        optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "weight_decay": 0, "momentum": 0.5, "adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5), "eps": 1e-3},
    ],
)
def test_flat_matrices_take_pytorchs_steps(options):
    ours = [torch.randn(shape, requires_grad=True) for shape in [(7, 3), (3, 7), (4, 4), (1, 5), (7, 3)]]
    theirs = copy.deepcopy(ours)
    reference = torch.optim.Muon(theirs, lr=0.1, **options)
    run(riemopt.RiemannianMuon(ours, lr=0.1, **options), ours)
    run(reference, theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    resumed = riemopt.RiemannianMuon(ours)
    resumed.load_state_dict(reference.state_dict())
    run(resumed, ours)
    run(reference, theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_filters_are_matrices_and_the_rest_goes_to_adamw():
    filters, bias, table = (torch.randn(shape, requires_grad=True) for shape in [(4, 2, 3), (4,), (5, 3)])
    matrix, *others = (t.detach().clone().requires_grad_() for t in (filters.flatten(1), bias, table))
    ours = riemopt.RiemannianMuon(
        [{"params": [filters, bias]}, {"params": [table], "use_muon": False}], lr=0.1
    )
    theirs = [torch.optim.Muon([matrix], lr=0.1), torch.optim.AdamW(others, lr=0.01, weight_decay=0.1)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (ours, *theirs)]
    for _ in range(3):
        for p, twin in zip((filters, bias, table), (matrix, *others), strict=True):
            p.grad = torch.randn_like(p)
            twin.grad = p.grad.reshape(twin.shape)
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
    torch.testing.assert_close([filters.flatten(1), bias, table], [matrix, *others])


def direction_of(manifold, x, gradient):
    p = riemopt.ManifoldParameter(x.detach().clone(), manifold)
    p.grad = gradient
    riemopt.RiemannianMuon([p], lr=1e-7).step()
    return (x - p.detach()) / 1e-7


def best_slope(x, gradient):
    """By duality, no tangent of norm 1 does better than the nuclear norm of G + XS, for any symmetric S."""
    x, gradient, p = x.numpy(), gradient.numpy(), x.shape[1]

    def bound(entries, smoothing):
        s = entries.reshape(p, p)
        left, sizes, right = np.linalg.svd(gradient + x @ (s + s.T), full_matrices=False)
        smoothed = np.hypot(sizes, smoothing)
        slope = x.T @ (left * sizes / smoothed) @ right
        return smoothed.sum(), (slope + slope.T).ravel()

    entries = np.zeros(p * p)
    for smoothing in (1e-1, 1e-3, 1e-5):
        entries = scipy.optimize.minimize(bound, entries, smoothing, jac=True, method="BFGS").x
    return bound(entries, 1e-12)[0]


@pytest.mark.parametrize("shape", [(3, 1), (3, 2), (4, 4), (5, 5), (5, 3), (6, 5), (8, 4), (12, 3)], ids=str)
@pytest.mark.parametrize("spectrum", ["random", "graded", "rank one"])
@pytest.mark.slow
def test_the_direction_is_the_steepest_under_the_spectral_norm(shape, spectrum):
    for x in riemopt.Stiefel().random(2, *shape, dtype=F64).detach():
        sizes = {"random": torch.ones(shape[1]), "graded": torch.logspace(0, -3, shape[1])}
        sizes = sizes.get(spectrum, torch.eye(shape[1])[0])
        gradient = (torch.randn_like(x) * sizes) @ riemopt.Stiefel().random(shape[1], shape[1], dtype=F64)
        direction = direction_of(riemopt.Stiefel(), x, gradient)
        assert (x.T @ direction + direction.T @ x).abs().max() < 1e-6
        assert torch.linalg.matrix_norm(direction, 2) < 1 + 1e-6
        assert (gradient * direction).sum() > 0.995 * best_slope(x, gradient)


def test_every_kind_of_frame_takes_that_direction():
    x = riemopt.Stiefel().random(2, 12, 3, dtype=F64).detach()
    gradient = torch.randn_like(x)
    expected = torch.stack([direction_of(riemopt.Stiefel(), *pair) for pair in zip(x, gradient, strict=True)])
    close = {"rtol": 0, "atol": 1e-6}
    torch.testing.assert_close(direction_of(riemopt.Stiefel(canonical=True), x, gradient), expected, **close)
    filters = [t[0].T.reshape(3, 3, 2, 2) for t in (x, gradient, expected)]
    torch.testing.assert_close(direction_of(riemopt.SemiOrthogonal(), *filters[:2]), filters[2], **close)
    left, _, right = torch.linalg.svd(gradient - x @ (x.mT @ gradient), full_matrices=False)
    torch.testing.assert_close(
        direction_of(riemopt.Grassmann(), x, gradient), left @ right, rtol=0, atol=3e-3
    )


@pytest.mark.parametrize(
    ("manifold", "shape", "dtype"),
    [
        (riemopt.Stiefel(), (40, 8), torch.float32),
        (riemopt.SemiOrthogonal(), (6, 2, 5), torch.float32),
        (riemopt.SpecialOrthogonal(), (4, 3, 3), F64),
        (riemopt.Stiefel(), (7, 2), torch.complex64),
    ],
)
@pytest.mark.slow
def test_frames_stay_orthonormal_and_converge(manifold, shape, dtype):
    x, target = (manifold.random(*shape, dtype=dtype).detach() for _ in range(2))
    p = riemopt.ManifoldParameter(x, manifold)
    optimizer = riemopt.RiemannianMuon([p], momentum=0.5)
    abuse = [(1e3, 1e30), (1.0, 1e-30), (0.5, 0.0), (0.0, 1.0)]
    for lr, scale in abuse + [(0.3 * 0.95**i, 1.0) for i in range(120)]:
        optimizer.param_groups[0].update(lr=lr, momentum=0.5 if scale == 1 and lr else 0)
        p.grad = scale * (p.detach() - target)
        with torch.autocast("cpu"):
            optimizer.step()
        manifold.assert_check_point_on_manifold(p, atol=2e-6, rtol=0)
    assert (p - target).abs().max() < 0.01


def mixed():
    torch.manual_seed(0)
    manifolds = [(riemopt.Stiefel(), (6, 2)), (riemopt.Sphere(), (3, 4)), (riemopt.Euclidean(), (3, 2))]
    return [riemopt.ManifoldParameter(m.random(*shape), m) for m, shape in manifolds] + [
        torch.randn(3, requires_grad=True)
    ]


def test_a_saved_or_copied_optimiser_goes_on_exactly():
    params = mixed()
    optimizer = riemopt.RiemannianMuon(params, lr=0.1)
    run(optimizer, params)
    file, copied, loaded = io.BytesIO(), copy.deepcopy(optimizer), copy.deepcopy(params)
    torch.save(optimizer.state_dict(), file)
    resumed = riemopt.RiemannianMuon(loaded)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (optimizer, copied, resumed):
        run(each, each.param_groups[0]["params"], seed=1)
        torch.testing.assert_close(each.param_groups[0]["params"], params, rtol=0, atol=0)
    with pytest.raises(ValueError, match="saved by Adam"):
        resumed.load_state_dict(riemopt.RiemannianAdam(params).state_dict())
    with torch.no_grad():
        for p in params[:2]:
            p *= 2
    optimizer.stabilize()
    torch.testing.assert_close(params, loaded)


@pytest.mark.parametrize("bad", range(4))
def test_a_gradient_that_is_not_finite_stops_only_its_own_parameter(bad):
    params, before = mixed(), mixed()
    for i, p in enumerate(params):
        p.grad = torch.randn_like(p) * (torch.inf if i == bad else 1)
    with pytest.raises(riemopt.NonFiniteGradientError, match=f"parameter 'p{bad}'"):
        riemopt.RiemannianMuon([(f"p{i}", p) for i, p in enumerate(params)]).step()
    assert [torch.equal(*pair) for pair in zip(params, before, strict=True)] == [i == bad for i in range(4)]


def test_a_step_reads_no_value_off_the_cpu():
    params = [riemopt.ManifoldParameter(p.detach().to("meta"), getattr(p, "manifold", None)) for p in mixed()]
    for p in params:
        p.grad = torch.empty_like(p)
    optimizer = riemopt.RiemannianMuon(params)
    optimizer.step()
    assert optimizer.state[params[0]]["momentum_buffer"].is_meta


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"lr": -1}, ValueError, "lr must be"),
        ({"momentum": 1}, ValueError, "momentum must be"),
        ({"ns_steps": 100}, ValueError, "below 100"),
        ({"ns_coefficients": (1, 2)}, TypeError, "three numbers"),
        ({"adjust_lr_fn": "rms"}, ValueError, "match_rms_adamw"),
        ({"adam_betas": (0.9, 1)}, ValueError, r"adam_betas\[1\]"),
        ({"use_muon": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        riemopt.RiemannianMuon(mixed(), **options)


def test_bad_parameters_are_refused_before_anything_moves():
    params, before = mixed(), mixed()
    for p in params:
        p.grad = torch.ones_like(p)
    params[2].grad = params[2].grad.to_sparse()
    with pytest.raises(ValueError, match="use_muon=False"):
        riemopt.RiemannianMuon(params).step()
    with pytest.raises(ValueError, match="must start on"):
        riemopt.RiemannianMuon(
            [{"params": [params[3]]}, {"params": [off_stiefel()], "manifold": riemopt.Stiefel()}]
        ).step()
    torch.testing.assert_close(params, before, rtol=0, atol=0)


def off_stiefel():
    p = torch.ones(3, 2, requires_grad=True)
    p.grad = torch.ones_like(p)
    return p
