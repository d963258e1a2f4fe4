"""mse_loss, smooth_l1_loss and kl_div beyond the operator table."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from numerics import F16, F32, F64, normal
from stridewise import cann

NAN, INF = math.nan, math.inf
REDUCTIONS = (
    {},
    *({"reduction": name} for name in ("none", "sum", "mean", "elementwise_mean")),
    {"size_average": False},
    {"size_average": True, "reduction": "none"},
    {"reduce": False},
    {"reduce": True, "reduction": "sum"},
    {"size_average": False, "reduce": False},
)
VARIANTS = (
    ("mse_loss", {}),
    ("mse_loss", {"weight": True}),
    *(("smooth_l1_loss", {"beta": beta}) for beta in (0.0, 0.3, 1)),
    *(("kl_div", {"log_target": logs}) for logs in (False, True)),
)
SHAPES = (((4, 5), (4, 5)), ((), ()), ((0, 3), (0, 3)), ((4, 5), (5,)), ((5,), (4, 1)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_losses_and_gradients_as_in_torch(name, options, torch):
    reductions = (*REDUCTIONS, *([{"reduction": "batchmean"}] if name == "kl_div" else []))
    for (a, b), reduction in itertools.product(SHAPES, reductions):
        input = torch.from_numpy(normal(*a, dtype=F64)).requires_grad_()
        target = torch.from_numpy(normal(*b, dtype=F64, seed=1)).abs()
        keywords = options | reduction
        if "weight" in options:
            if (
                "reduction" not in reduction
                or len(reduction) > 1
                or "elementwise_mean" in reduction.values()
            ):
                continue  # with a weight, PyTorch knows only the three current names
            keywords["weight"] = input.detach().abs() + 1
        want = getattr(torch.nn.functional, name)(input, target, **keywords)
        grad = torch.from_numpy(normal(*want.shape, dtype=F64, seed=2))
        want.backward(grad)
        arguments = input.detach(), target
        torch.testing.assert_close(
            getattr(sw, name)(*arguments, **keywords), want.detach(), equal_nan=True
        )
        torch.testing.assert_close(
            getattr(sw, f"{name}_backward")(grad, *arguments, **keywords), input.grad
        )


def test_the_old_reduction_arguments_by_position():
    x, y = normal(4, 5), normal(4, 5, seed=1)
    assert sw.mse_loss(x, y, False) == sw.mse_loss(x, y, None, None, "sum")
    assert sw.smooth_l1_loss(x, y, None, False).shape == (4, 5)


def test_sums_of_halves_accumulate_in_float32(ops):
    x = np.full(90_000, 300, F16)
    x[1:] = 2
    assert ops.mse_loss(x, np.zeros_like(x)) == 5
    assert_allclose(ops.mse_loss_backward(100.0, x, np.zeros_like(x))[:2], [2 / 3, 4 / 900], 1e-3)


def test_targets_of_zero_and_below(ops):
    x, target = F32.type([1, -INF, NAN, 1, 1]), F32.type([0, 0, 0, -1, NAN])
    terms = ops.kl_div(x, target, reduction="none")
    assert_array_equal(terms, [0, NAN, NAN, NAN, NAN])
    assert not np.signbit(terms[0])
    assert ops.kl_div(x[:1], target[:1], reduction="sum") == 0


def test_a_beta_of_zero_gives_the_absolute_error():
    x, zeros = F32.type([-2, 0, 0.25, NAN]), np.zeros(4, F32)
    assert_array_equal(cann.smooth_l1_loss_v2(x, zeros, 0, "none"), np.abs(x))
    assert_array_equal(cann.smooth_l1_loss_grad_v2(x, zeros, zeros + 3, 0, "none"), [-3, 0, 3, NAN])


@pytest.mark.parametrize("name", ["mse_loss", "smooth_l1_loss", "kl_div"])
def test_no_temporary_has_the_size_of_the_input(name):
    x = sw.empty((4096, 4096), "float32")
    for plan in (sw.plan(name, x, x), sw.plan(f"{name}_backward", 1.0, x, x)):
        assert plan.workspace_bytes < 65536 * sw.get_num_threads()


def test_cann_losses():
    x, y, dout = (
        normal(4, 5, dtype=F64),
        np.abs(normal(4, 5, dtype=F64, seed=1)),
        np.ones((2, 1, 1)),
    )
    assert_allclose(cann.kl_div_v2(x, y), (y * (np.log(y) - x)).mean())
    assert_allclose(cann.kl_div_v2(x, y, "batchmean", True), (np.exp(y) * (y - x)).sum() / 4)
    assert_allclose(cann.smooth_l1_loss_v2(x, y, 100), ((x - y) ** 2).mean() / 200)
    assert_allclose(cann.mse_loss_grad(x[0], y, dout), 2 * (x[0] - y) * dout / 40, strict=True)
    assert_allclose(cann.smooth_l1_loss_grad_v2(x, y, dout), (x - y).clip(-1, 1) * dout / 40)
    for loss in (cann.kl_div_v2, cann.smooth_l1_loss_v2):
        assert loss(x[:0], y[:0], reduction="sum") == 0
        assert np.isnan(loss(x[:0], y[:0]))


X = normal(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sw.mse_loss(X.astype(int), X), TypeError, "input: expected a floating-point"),
        (lambda: sw.kl_div(X, X.astype(F16)), TypeError, "target: expected dtype float32"),
        (lambda: sw.mse_loss(X, X.T), ValueError, "target: expected axes that broadcast"),
        (lambda: sw.mse_loss(X, X, weight=X[0]), ValueError, r"weight: expected shape \[2, 3\]"),
        (lambda: sw.mse_loss(X, X, reduction="batchmean"), ValueError, "reduction: expected one"),
        (lambda: sw.smooth_l1_loss(X, X, beta=-1), ValueError, "beta: expected a number that is"),
        (lambda: sw.kl_div_backward(X, X, X), ValueError, "grad: expected one element"),
        (lambda: sw.kl_div_backward(X.T, X, X, reduce=False), ValueError, "grad: expected a shape"),
        (lambda: sw.mse_loss_backward(np.ones(()), X, X), TypeError, "grad: expected dtype"),
        (lambda: cann.smooth_l1_loss_grad_v2(X, X, X, -1), ValueError, "sigma: expected a number"),
        (lambda: cann.smooth_l1_loss_v2(X, X[0]), ValueError, r"label: expected shape \[2, 3\]"),
        (lambda: cann.kl_div_v2(X, X[0]), ValueError, r"target: expected shape \[2, 3\]"),
    ],
)
def test_a_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
