"""Optimizer steps: runs beside PyTorch's optimizers, stochastic rounding, and refusals."""

import numpy as np
import pytest

import stridewise as sw
from devices import Operators
from numerics import BF16, F16, F32, F64, assert_same_bits, normal
from stridewise import cann

STEPS = range(1, 31)


def follow(torch, optimizer, step, **options):
    """Our step and PyTorch's optimizer, on the same float64 gradients."""
    ours = normal(5, 33, dtype=F64)
    theirs = torch.from_numpy(ours.copy())
    stepper = optimizer([theirs], **options)
    for count in STEPS:
        grad = normal(5, 33, dtype=F64, seed=count) / count
        theirs.grad = torch.from_numpy(grad)
        stepper.step()
        step(ours, grad, count)
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-12, atol=1e-14)


def zeros(count):
    return [np.zeros((5, 33)) for _ in range(count)]


def test_adamw_has_torchs_defaults(torch):
    m, v = zeros(2)
    follow(torch, torch.optim.AdamW, lambda p, g, t: sw.adamw_step(p, g, m, v, t))


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("maximize", [False, True])
def test_both_adams_follow_torch(torch, amsgrad, maximize):
    rates = {"lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.3}
    options = rates | {"amsgrad": amsgrad, "maximize": maximize}
    m, v, peak, m2, v2, peak2 = zeros(6)

    def by_step(p, g, t):
        more = {"max_exp_avg_sq": peak if amsgrad else None, "maximize": maximize}
        sw.adamw_step(p, g, m, v, t, *rates.values(), **more)

    def by_powers(p, g, t):
        powers = 0.7 ** (t - 1), 0.9 ** (t - 1)
        cann.apply_adam_w(
            p, m2, v2, *powers, 0.02, 0.3, 0.7, 0.9, 1e-3, g, peak2, amsgrad, maximize
        )

    follow(torch, torch.optim.AdamW, by_step, **options)
    follow(torch, torch.optim.AdamW, by_powers, **options)


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_follows_torch(torch, nesterov):
    (accum,) = zeros(1)

    def step(p, g, _):
        cann.apply_momentum(p, accum, 0.1, g, 0.9, nesterov)

    follow(torch, torch.optim.SGD, step, lr=0.1, momentum=0.9, nesterov=nesterov)


def test_coefficients_keep_their_digits_in_float32():
    """Worked out in float32, 1 - beta2 would be 1.3e-5 off, and the decay 0.1% or more."""
    p, g, m, v = np.ones(3, F32), np.ones(3, F32), np.zeros(3, F32), np.zeros(3, F32)
    sw.adamw_step(p, g, m, v, 1, lr=0.5, weight_decay=0)
    np.testing.assert_allclose([v[0], p[0]], [1e-3, 0.5], rtol=3e-7)


def test_a_step_returns_what_it_updated(torch):
    p, g, m, v = (torch.ones(3) for _ in range(4))
    assert [*map(id, sw.adamw_step(p, g, m, v, torch.tensor(2.0)))] == [id(p), id(m), id(v)]
    assert [t._version for t in (p, g, m, v)] == [1, 0, 1, 1]
    assert sw.apply_gradient_descent(p, 1, g, out=p) is p
    with pytest.raises(ValueError, match="out: expected var itself"):
        sw.apply_gradient_descent(p, 1, g, out=m)


def test_a_plan_takes_new_scalars():
    planned, called = ([np.ones(9, F32) for _ in range(4)] for _ in range(2))
    plan = sw.plan("adamw_step", *planned, 1, betas=(0.5, 0.6))
    for step in (1, 2, 3):
        plan(*planned, step=step, lr=0.1 / step)
        sw.adamw_step(*called, step, 0.1 / step, (0.5, 0.6))
    assert_same_bits(planned, called)


def descended(ops, var, seed, alpha=2.0**-10):
    delta = np.ones(var.shape, BF16)
    return ops.apply_gradient_descent(var, alpha, delta, stochastic_rounding_seed=seed)


def test_stochastic_rounding_keeps_small_updates():
    kept, lost = np.ones(20_000, BF16), np.ones(20_000, BF16)
    for seed in range(100):
        descended(sw, kept, seed)
        descended(sw, lost, None)
    assert (lost == 1).all()
    # Each step moves a quarter of the elements by 2^-8, independently of other steps.
    assert kept.astype(F64).mean() == pytest.approx(1 - 100 * 2.0**-10, abs=5e-4)
    assert kept.astype(F64).std() == pytest.approx(2.0**-8 * np.sqrt(100 * 3 / 16), rel=0.03)


def test_stochastic_rounding_picks_a_neighbour_by_its_nearness():
    var = np.tile(np.array([1.5, -1.5, 3], BF16), (100_000, 1))
    exact = var[0].astype(F64) - 0.001
    got = descended(sw, var, 5, 0.001).astype(F64)
    assert (abs(got - exact) < [2.0**-7, 2.0**-7, 2.0**-6]).all()
    np.testing.assert_allclose(got.mean(0), exact, atol=5e-5, rtol=0)
    moved = got[:, 0] != 1.5
    assert abs(np.corrcoef(moved[1:], moved[:-1])[0, 1]) < 0.015


def test_stochastic_rounding_leaves_exact_and_special_values():
    var = np.array([np.nan, np.inf, -np.inf, 0.0, 1.0, 1e-39] * 50, BF16)
    assert_same_bits(descended(sw, var.copy(), 1, 0), var)


def test_adamw_draws_new_noise_at_each_step_and_for_its_moments():
    p, m, v = (np.ones(20_000, BF16) for _ in range(3))
    for step in range(1, 51):
        sw.adamw_step(p, np.zeros_like(p), m, v, step, lr=0, stochastic_rounding_seed=0)
    assert v.astype(F64).mean() == pytest.approx(0.999**50, abs=5e-4)
    assert v.astype(F64).std() < 0.015


def stepped_with_noise(ops, turned, seed):
    values = [abs(normal(37, 150, dtype=BF16, seed=i)) for i in range(4)]
    values[2] = values[2].astype(F32)
    if turned:
        values = [np.asfortranarray(v) if i != 1 else v for i, v in enumerate(values)]
    return ops.adamw_step(*values, 3, stochastic_rounding_seed=seed)


@pytest.mark.parametrize("turned", [False, True])
def test_stochastic_rounding_has_the_same_bits_everywhere(ops, turned):
    sw.set_num_threads(1)
    want = stepped_with_noise(Operators("cpu"), False, 2**40 + 7)
    sw.set_num_threads(3)
    for got, same in zip(stepped_with_noise(ops, turned, np.array(2**40 + 7)), want, strict=True):
        assert_same_bits(got, same)
    assert (stepped_with_noise(Operators("cpu"), False, 7)[0] != want[0]).any()


READ_ONLY = np.broadcast_to(np.ones(4, F32), 4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"step": 0}, ValueError, "step: expected a finite number of 1 or more, got 0"),
        ({"step": np.zeros(1, F32)}, ValueError, "step: expected a number of 1 or more, got 0"),
        ({"lr": np.nan}, ValueError, "lr: expected a finite number"),
        ({"lr": np.ones(2, F32)}, ValueError, "lr: expected a number or a tensor of one element"),
        ({"betas": (0.9, 1)}, ValueError, "beta2: .* below 1, got 1"),
        ({"betas": 0.9}, TypeError, "betas: expected a pair of numbers, got 0.9"),
        ({"grad": np.ones(1, F32)}, ValueError, r"grad: expected shape \[4\]"),
        ({"exp_avg": np.ones(4)}, TypeError, "exp_avg: expected dtype float32.*sw.cast"),
        ({"param": np.ones(4, int)}, TypeError, "param: expected a floating-point dtype"),
        ({"param": np.ones(4, F16), "stochastic_rounding_seed": 1}, TypeError, "only bfloat16"),
        ({"stochastic_rounding_seed": 0.5}, TypeError, "seed: expected an integer"),
        ({"exp_avg_sq": READ_ONLY}, ValueError, "exp_avg_sq: expected writable memory"),
        ({"exp_avg": "param"}, ValueError, "exp_avg: expected memory apart from param"),
        ({"grad": "param"}, ValueError, "param: expected memory apart from grad"),
    ],
)
def test_a_bad_step_writes_nothing(changes, error, message):
    good = {name: np.ones(4, F32) for name in ("param", "grad", "exp_avg", "exp_avg_sq")}
    changes = {name: good[v] if isinstance(v, str) else v for name, v in changes.items()}
    with pytest.raises(error, match=message):
        sw.adamw_step(**good | {"step": 1} | changes)
    assert all((tensor == 1).all() for tensor in good.values())


def test_a_target_in_place_must_have_the_full_shape():
    ones = [np.ones(shape, F32) for shape in ((2, 3), 3, (2, 3), (2, 3))]
    assert [r.shape for r in cann.adam_apply_one(*ones, *[0.5] * 6)] == [(2, 3)] * 3
    with pytest.raises(ValueError, match=r"input1: expected shape \[2, 3\]"):
        cann.adam_apply_one_assign(*ones, *[0.5] * 6)
