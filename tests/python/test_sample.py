"""What sample draws, over an even grid of uniform numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import references as ref
from devices import is_stand_in, on_accelerators
from numerics import BF16, F32, F64, FLOATS, normal

INF, NAN = np.inf, np.nan
ALMOST_ONE = np.nextafter(1, 0)
TENTHS = np.log([0.1, 0.4, 0.2, 0.3])


def draw(ops, logits, uniform, **options):
    return ops.sample(np.broadcast_to(logits, (len(uniform), len(logits))), uniform, **options)


def draws(ops):
    """A draw is a block of threads, which the stand-in emulates one by one."""
    return 30 if is_stand_in(ops.device) else 600


def shares(ops, logits, **options):
    picks = draw(ops, logits, (np.arange(draws(ops)) + 0.5) / draws(ops), **options)
    return np.bincount(picks, minlength=len(logits)) / draws(ops)


@on_accelerators(dtype=[F32, BF16])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("count", [7, 1001])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.3}, {"top_k": 5}, {"top_p": 0.7}, {"top_k": 300, "top_p": 0.9}],
    ids=str,
)
def test_distribution(options, count, dtype, ops):
    logits = (2 * normal(count)).astype(dtype)
    order, running = ref.running_probabilities(logits.astype(F64), **options)
    got = shares(ops, logits, **options)
    assert_allclose(got[order].cumsum(), running, rtol=0, atol=0.51 / draws(ops))
    assert not np.delete(got, order).any()


@on_accelerators(dtype=[F32])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(
    ("logits", "options", "weights"),
    [
        *((TENTHS, {"top_k": k}, [1, 4, 2, 3]) for k in (0, 4, 5, 2**62)),
        (TENTHS, {"top_k": 1}, [0, 1, 0, 0]),
        (TENTHS, {"top_k": 3}, [0, 4, 2, 3]),
        *((TENTHS, {"top_p": p}, [0, 1, 0, 0]) for p in (0, 1e-30, 0.39)),
        (TENTHS, {"top_p": 0.41}, [0, 4, 0, 3]),
        (TENTHS, {"top_p": 0.91}, [1, 4, 2, 3]),
        # top_p is a share of what top_k keeps.
        (TENTHS, {"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
        (TENTHS, {"temperature": 0.5}, [1, 16, 4, 9]),
        *((TENTHS, {"temperature": t}, [0, 1, 0, 0]) for t in (0, 1e-30, 5e-324)),
        *((TENTHS, {"temperature": t}, [1, 1, 1, 1]) for t in (1e30, 1e300)),
        (TENTHS + 1000, {}, [1, 4, 2, 3]),
        # Among equals the lower index comes first.
        ([1, 5, 5, 5], {"temperature": 0}, [0, 1, 0, 0]),
        ([1, 5, 5, 5], {"top_k": 2}, [0, 1, 1, 0]),
        ([5, 5, 5, 5], {"top_p": 0.5}, [1, 1, 0, 0]),
        ([0] * 300, {}, [1] * 300),
        ([0] * 300, {"top_k": 3}, [1] * 3 + [0] * 297),
        ([0] * 300, {"top_p": 0.5}, [1] * 150 + [0] * 150),
        *(([-INF, 2, -INF, 2], o, [0, 1, 0, 1]) for o in ({}, {"top_k": 3}, {"temperature": 1e99})),
        ([3e38, -3e38, 3e38], {}, [1, 0, 1]),
        ([-INF, -INF], {}, [1, 0]),
        ([0, INF, INF], {}, [0, 1, 0]),
        ([0, INF, NAN, NAN], {"top_k": 2}, [0, 0, 1, 0]),
    ],
)
def test_edges(logits, options, weights, dtype, ops):
    logits, weights = np.array(logits, dtype), np.array(weights)
    got = shares(ops, logits, **options)
    assert_allclose(got, weights / weights.sum(), rtol=0, atol=1 / draws(ops))
    assert weights[draw(ops, logits, np.array([0, ALMOST_ONE]), **options)].all()


@pytest.mark.parametrize("options", [{}, {"top_k": 40}, {"top_p": 0.999999}], ids=str)
def test_a_few_tokens_allowed_in_a_vocabulary(options, ops):
    logits = np.full(128_256, -INF, F32)
    logits[[17, 70_000, -1]] = np.log([0.2, 0.3, 0.5])
    picks = draw(ops, logits, np.array([0, 0.49, 0.51, 0.79, 0.81, ALMOST_ONE]), **options)
    assert picks.tolist() == [128_255, 128_255, 70_000, 70_000, 17, 17]


@pytest.mark.parametrize("levels", [1, 3])
@pytest.mark.parametrize("options", [{}, {"top_k": 5000}, {"top_p": 0.61371}], ids=str)
def test_ties_in_a_long_row(options, levels, ops):
    """Equal logits are taken by rising index, however a kernel shares the row out."""
    logits = np.random.default_rng(0).integers(levels, size=20_011).astype(F32)
    order, running = ref.running_probabilities(logits.astype(F64), **options)
    ranks = np.linspace(0, len(order) - 1, 6).astype(int)
    middles = (np.append(0, running)[ranks] + running[ranks]) / 2
    assert draw(ops, logits, middles, **options).tolist() == order[ranks].tolist()
