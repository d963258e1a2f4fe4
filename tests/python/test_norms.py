"""The norms and their gradients, beyond the operator table."""

import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from numerics import BF16, F16, F32, F64, assert_close, assert_same_bits, normal
from table.norms import gradients, layer_norm


def tensors(count, *shape, dtype=F32):
    return [normal(*shape, dtype=dtype, seed=seed) for seed in range(count)]


@pytest.mark.any_lanes
@pytest.mark.parametrize("mean", [5e4, -3e7])
def test_a_large_mean_does_not_cancel(mean, ops):
    x = np.tile(mean + np.array([0, 2, 4, 6]), (2, 251)).astype(F32)
    want = np.tile([-3, -1, 1, 3], (2, 251)) / np.sqrt(5)
    assert_close(ops.layer_norm(x, 1004, eps=0), want, 4)
    grad, weight = normal(2, 1004), normal(1004)
    wants, bounds = gradients(True, grad.astype(F64), x.astype(F64), (1004,), 0, weight)
    for got, *exact in zip(
        ops.layer_norm_backward(grad, x, 1004, weight, eps=0), wants, bounds, strict=True
    ):
        assert_close(got, exact[0], 1, exact[1])


@pytest.mark.any_lanes
def test_a_constant_row_is_normalized_to_zero(ops):
    x = np.repeat(np.array([[0.1], [-12345.678], [1e15]], F32), 1004, 1)
    assert_array_equal(ops.layer_norm(x, 1004), 0)


@pytest.mark.any_lanes
def test_squares_that_overflow_float16(ops):
    x = np.tile(np.array([3000, -4000], F16), (2, 52))
    assert_array_equal(ops.layer_norm(x, 104), np.sign(x))
    normalized, total = ops.add_rms_norm(x, x, np.ones(104, F16), 0)
    assert_close(normalized, x.astype(F64) / np.sqrt(12.5e6))
    assert_array_equal(total, 2 * x)


@pytest.mark.any_lanes
def test_the_gradient_of_a_bias_over_many_rows(ops):
    grad = np.tile(np.array([100.1, -0.3], F32), (200_000, 1))
    _, total = ops.layer_norm_backward(grad, grad, 2, bias=np.zeros(2, F32))
    assert_allclose(total, [20_020_000, -60_000], rtol=2e-6)


def test_the_gradient_of_a_bfloat16_bias_is_rounded_once():
    ones = np.ones((4096, 3), BF16)
    assert_array_equal(sw.layer_norm_backward(ones, ones, 3, bias=ones[0])[1], 4096)


@pytest.mark.parametrize("shape", [(33, 3001), (2051, 70), (7, 611, 33)])
def test_gradients_have_the_same_bits_for_any_threads_and_layout(shape):
    (grad, x), (weight, bias) = tensors(2, *shape), tensors(2, shape[-1])
    sw.set_num_threads(1)
    wants = sw.layer_norm_backward(grad, x, shape[-1], weight, bias)
    for threads, arrange in ((2, np.copy), (3, np.asfortranarray), (7, np.copy)):
        sw.set_num_threads(threads)
        gots = sw.layer_norm_backward(arrange(grad), arrange(x), shape[-1], weight, bias)
        for got, want in zip(gots, wants, strict=True):
            assert_same_bits(got, want)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("columns", [1, 5, 48, 67, 256])
def test_a_row_has_the_same_bits_in_any_layout_and_batch(columns):
    x, (weight, bias) = normal(100, columns), tensors(2, columns)
    for call in (
        lambda x: sw.layer_norm(x, columns, weight, bias, return_statistics=True),
        lambda x: sw.add_rms_norm(x, x, weight, 0.1),
    ):
        alone = [np.stack(results) for results in zip(*map(call, x), strict=True)]
        for batch in (x, np.asfortranarray(x)):
            for got, want in zip(call(batch), alone, strict=True):
                assert_same_bits(got, want)


@pytest.mark.parametrize("on", sw.devices())
def test_gradients_need_no_temporary_like_the_input(on):
    sw.set_num_threads(2)
    x, weight = sw.empty((8192, 1024), BF16, device=on), sw.empty((1024,), BF16, device=on)
    plan = sw.plan("layer_norm_backward", x, x, 1024, weight, weight)
    assert plan.workspace_bytes <= 2 * 8192 * 1024 // 7


@pytest.mark.any_lanes
@pytest.mark.on_accelerators(shape=[(3, 104)])
@pytest.mark.parametrize("shape", [(3, 104), (70, 9)])
def test_each_result_of_add_rms_norm_may_overwrite_either_operand(shape, ops):
    weight = normal(shape[-1], dtype=F16)
    wants = ops.add_rms_norm(*tensors(2, *shape, dtype=F16), weight, 0.1)
    for places in itertools.permutations(range(3), 2):
        arrays = tensors(3, *shape, dtype=F16)
        ops.add_rms_norm(*arrays[:2], weight, 0.1, out=tuple(arrays[i] for i in places))
        for place, want in zip(places, wants, strict=True):
            assert_same_bits(arrays[place], want)


def test_results_that_share_memory_are_refused():
    x, residual, other = tensors(3, 3, 4)
    with pytest.raises(ValueError, match="sum: expected memory apart from normalized"):
        sw.add_rms_norm(x, residual, out=(x, x))
    with pytest.raises(ValueError, match="std: expected memory apart from input"):
        sw.layer_norm(x, 4, return_statistics=True, out=(residual, other, x[:, 0]))
    assert_same_bits(x, normal(3, 4))


@pytest.mark.parametrize(
    ("shape", "row"), [((5, 33), (33,)), ((2, 3, 4, 5), (4, 5)), ((3, 4), (3, 4)), ((0, 4), (4,))]
)
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *(("layer_norm", each) for each in ((), ("weight",), ("bias",), ("weight", "bias"))),
        *(("rms_norm", each) for each in ((), ("weight",))),
    ],
)
def test_norms_and_gradients_agree_with_torch(name, parameters, shape, row, torch):
    grad, x = map(torch.from_numpy, tensors(2, *shape, dtype=F64))
    given = dict(zip(parameters, map(torch.from_numpy, tensors(2, *row, dtype=F64)), strict=False))
    got = getattr(sw, name)(x, torch.Size(row), **given)
    gots = getattr(sw, f"{name}_backward")(grad, x, list(row), **given)
    leaves = [leaf.requires_grad_() for leaf in (x, *given.values())]
    want = getattr(torch.nn.functional, name)(x, row, **given)
    torch.testing.assert_close(got, want.detach())
    torch.testing.assert_close(
        tuple(gots) if parameters else (gots,), torch.autograd.grad(want, leaves, grad)
    )


def test_add_rms_norm_takes_its_axes_from_the_weight():
    (x, residual), weight = tensors(2, 2, 3, 5), normal(3, 5)
    results = sw.add_rms_norm(x, residual, weight, 0.1)
    assert_same_bits(results.sum, x + residual)
    assert_same_bits(results.normalized, sw.rms_norm(x + residual, (3, 5), weight, 0.1))
    assert_same_bits(sw.add_rms_norm(x, residual)[0], sw.rms_norm(x + residual, 5))
    for got in sw.add_rms_norm_backward(x, x, residual):
        assert_allclose(got, sw.rms_norm_backward(x, x + residual, 5), rtol=1e-6)


def test_the_layer_norm_of_operators_rs():
    x, (scale, bias) = normal(3, 40, dtype=F16), tensors(2, 40)
    want = layer_norm(x.astype(F64), (40,), scale, bias, 0.5)
    assert sw.cann.layer_norm(x, scale, bias, 0.5, out=x) is x
    assert_close(x, want)


X, ROW = np.ones((3, 4), BF16), np.ones(4, BF16)
GOOD = {
    "layer_norm": {"input": X, "normalized_shape": 4},
    "layer_norm_backward": {"grad": X, "input": X, "normalized_shape": 4},
    "rms_norm": {"input": X, "normalized_shape": 4},
    "add_rms_norm": {"x": X, "residual": X},
    "add_rms_norm_backward": {"grad": X, "x": X, "residual": X},
}


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("layer_norm", {"normalized_shape": ()}, ValueError, "normalized_shape: expected the last"),
        ("layer_norm", {"normalized_shape": (1, 3, 4)}, ValueError, "normalized_shape: expected"),
        ("layer_norm", {"input": X.astype(int)}, TypeError, "input: expected a floating-point"),
        ("layer_norm", {"bias": X}, ValueError, "bias: expected shape [4] (normalized_shape)"),
        ("layer_norm", {"weight": ROW.astype(F64)}, TypeError, "weight: expected dtype bfloat16"),
        ("layer_norm_backward", {"bias": ROW[1:]}, ValueError, "bias: expected shape [4]"),
        ("layer_norm_backward", {"grad": ROW}, ValueError, "grad: expected shape [3, 4] (that of"),
        ("rms_norm", {"weight": ROW.astype(F16)}, TypeError, "weight: expected dtype bfloat16"),
        (
            "add_rms_norm",
            {"residual": X.astype(F32)},
            TypeError,
            "residual: expected dtype bfloat16",
        ),
        ("add_rms_norm", {"residual": ROW}, ValueError, "residual: expected shape [3, 4]"),
        ("add_rms_norm", {"weight": ROW[1:]}, ValueError, "weight: expected the last axes of x's"),
        ("add_rms_norm_backward", {"grad_sum": X.T}, ValueError, "grad_sum: expected shape [3, 4]"),
    ],
)
def test_bad_call(name, changes, error, message):
    with pytest.raises(error, match=re.escape(f"{name}: {message}")):
        getattr(sw, name)(**GOOD[name] | changes)
