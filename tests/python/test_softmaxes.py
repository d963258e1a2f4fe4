"""The softmaxes and their gradients, beyond the operator table."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stridewise as sw
from numerics import BF16, F16, F32, F64, assert_close, assert_same_bits, normal

BOTH = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


@pytest.mark.any_lanes
@pytest.mark.parametrize("logit", [1e4, -3e8, 1e30, 3e38, -3e38])
def test_equal_logits_of_any_size(logit, ops):
    x, grad = np.full((4, 4), logit, F32), np.eye(4, dtype=F32)
    for dim in (0, 1):
        assert_close(ops.log_softmax(x, dim), np.full((4, 4), -math.log(4)), 2)
    assert_close(ops.log_softmax_backward(grad, x, 1), np.eye(4) - 0.25)
    assert_close(ops.softmax_backward(grad, x, 1), (np.eye(4) - 0.25) / 4)


@pytest.mark.any_lanes
def test_the_log_of_a_probability_near_one(ops):
    gaps = np.array([5, 20, 50, 80.0])
    x = np.stack([np.full(4, 3), 3 - gaps, np.full(4, -np.inf), 3 - gaps], 1).astype(F32)
    got = ops.log_softmax(x, 1)
    assert_close(got[:, 0], -np.log1p(2 * np.exp(-gaps)), 4)
    assert_array_equal(got[:, 2], -np.inf)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("columns", [1, 5, 48, 67, 256])
@BOTH
def test_a_row_has_the_same_bits_in_any_layout_and_batch(name, columns):
    x, grad = (normal(100, columns, seed=seed) for seed in range(2))
    for call in (
        lambda grad, x, dim: getattr(sw, name)(x, dim),
        getattr(sw, f"{name}_backward"),
        lambda grad, x, dim: getattr(sw, f"{name}_backward")(grad, x, dim, output=x),
    ):
        alone = np.stack([call(grad[i], x[i], 0) for i in range(len(x))])
        assert_same_bits(call(grad, x, 1), alone)
        assert_same_bits(call(grad.T.copy(), x.T.copy(), 0).T, alone)


@pytest.mark.any_lanes
def test_hidden_columns_do_not_reach_the_causal_gradient(ops):
    x, grad = (normal(2, 70, 65, seed=seed) for seed in range(2))
    want = ops.causal_softmax_backward(grad, x)
    hidden = ~np.tri(70, 65, -5, dtype=bool)
    x[:, hidden], grad[:, hidden] = np.nan, np.inf
    assert_same_bits(ops.causal_softmax_backward(grad, x), want)
    assert_array_equal(want[:, hidden], 0)


@BOTH
def test_every_form_of_the_call(name, torch):
    ours, functional = getattr(sw, name), getattr(torch.nn.functional, name)
    x, close = torch.from_numpy(normal(3, 4, 5)), torch.testing.assert_close
    close(ours(x, 1, torch.float64), getattr(torch, name)(x, 1, torch.float64))
    close(ours(x, 1, 5, torch.float16), functional(x, 1, 5, torch.float16))
    close(ours(x, axis=-1, _stacklevel=2), functional(x, dim=-1, _stacklevel=2))
    for whole in (x.int(), x > 0):
        close(ours(whole, 0, dtype="float32"), functional(whole, 0, dtype=torch.float32))
    for rank in range(6):
        x = torch.from_numpy(np.asarray(normal(*[3] * rank)))
        with pytest.warns(UserWarning, match="Implicit"):
            want = functional(x)
        with pytest.warns(UserWarning, match="implicit axis") as caught:
            close(ours(x), want)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("float16", "float32"), ("float64", "float32")]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 70, 3)])
@BOTH
def test_gradients_agree_with_autograd(name, shape, dtypes, torch):
    stored, dtype = (getattr(torch, each) for each in dtypes)
    x = torch.from_numpy(np.asarray(normal(*shape))).to(stored).requires_grad_()
    grad, dim = torch.from_numpy(np.asarray(normal(*shape, seed=1))), len(shape) // 2
    output = getattr(torch, name)(x, dim, dtype)
    (want,) = torch.autograd.grad(output, x, grad)
    for saved in (None, output.detach()):
        got = getattr(sw, f"{name}_backward")(grad, x.detach(), dim, dtype, output=saved)
        torch.testing.assert_close(
            got, want, atol=1e-5, rtol=1e-3 if stored.itemsize == 2 else 1e-5
        )


X = np.ones((3, 4), F32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grad": X[0]}, ValueError, "grad: expected shape [3, 4] (that of the result), got [4]"),
        ({"grad": X.astype(F64)}, TypeError, "grad: expected dtype float32"),
        ({"dtype": BF16}, TypeError, "grad: expected dtype bfloat16"),
        ({"output": X.T}, ValueError, "output: expected shape [3, 4]"),
        ({"output": X.astype(F16)}, TypeError, "output: expected dtype float32"),
        ({"input": X.astype(int)}, TypeError, "input: expected a floating-point dtype"),
        ({"dim": 2}, IndexError, "dim: expected an axis from -2 to 1, got 2"),
    ],
)
@BOTH
def test_bad_gradients(name, changes, error, message):
    with pytest.raises(error, match=re.escape(f"{name}_backward: {message}")):
        getattr(sw, f"{name}_backward")(**{"grad": X, "input": X, "dim": 1} | changes)


@BOTH
def test_an_argument_given_twice(name):
    with pytest.raises(TypeError, match=f"^{name}: dtype: expected one value, got two"):
        getattr(sw, name)(X, 1, F64, dtype=F64)
    with pytest.raises(TypeError, match=f"^{name}: axis: expected one value, got two"):
        getattr(sw, name)(X, 1, axis=1)
