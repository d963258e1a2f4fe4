"""Convolutions: what the operator table does not reach."""

import numpy as np
import pytest

import stridewise as sw
from devices import on_accelerators
from layouts import Guarded
from numerics import BF16, F16, F32, F64, FLOATS, assert_close, assert_same_bits, normal, widened
from stridewise import cann
from table.convolution import convolve, roundings


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def assert_is_convolution(got, *tensors, **keywords):
    wide = [widened(tensor) for tensor in tensors]
    with np.errstate(invalid="ignore"):
        slack = roundings(*map(np.abs, wide), **keywords)
        assert_close(got, convolve(*wide, **keywords), 0.5, slack)


@pytest.mark.any_lanes
def test_random_geometries_are_exact_on_small_integers(ops):
    random = np.random.default_rng(0)
    for _ in range(150 if ops.device == "cpu" else 12):
        axes = random.integers(1, 4)
        taps, strides, dilations = random.integers(1, 5, (3, axes))
        pads = random.integers(0, 5, (axes, 2))
        least = np.maximum((taps - 1) * dilations + 1 - pads.sum(1), 1)
        elements = least + random.integers(0, (400, 40, 9)[axes - 1], axes)
        groups, rows, channels = map(int, random.choice((1, 1, 2, 5, 17), 3))
        batch = random.integers(1, 4) if groups < 17 else 1
        x = random.integers(-4, 5, (batch, groups * channels, *elements)).astype(F32)
        weight = random.integers(-4, 5, (groups * rows, channels, *taps)).astype(F32)
        if random.integers(2):
            x, weight = channels_last(x), channels_last(weight)
        options = (
            None,
            *(values.ravel().tolist() for values in (strides, pads, dilations)),
            groups,
        )
        got = getattr(ops, f"conv{axes}d")(x, weight, *options)
        assert np.array_equal(got, convolve(x, weight, *options)), (x.shape, weight.shape, options)


@on_accelerators(dtype=[F32])
@pytest.mark.any_lanes
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "kernel", "keywords"),
    [
        ((2, 67, 6, 11), (3, 3), {"padding": 1}),
        ((1, 200, 8, 9), (7, 7), {"padding": (3, 4), "stride": 2}),
        ((1, 5, 2, 530), (2, 3), {"padding": (0, 1, 7, 2), "dilation": 2}),
        ((1, 16, 3, 4, 2), (2, 3, 4), {"padding": "same"}),
    ],
)
def test_depthwise_with_the_channels_last(ops, dtype, shape, kernel, keywords):
    name, groups = f"conv{len(kernel)}d", shape[1]
    x, weight = normal(*shape, dtype=dtype), normal(groups, 1, *kernel, dtype=dtype)
    bias = normal(groups, dtype=dtype)
    weight.flat[0] = np.inf  # gives NaN where it meets the padding
    keywords = keywords | {"groups": groups}
    assert "a group in each lane" in sw.plan(name, channels_last(x), weight, **keywords).explain()
    got = getattr(ops, name)(channels_last(x), weight, bias, **keywords)
    assert_is_convolution(got, x, weight, bias, **keywords)
    if ops.device == "cpu":
        out = Guarded(np.zeros_like(np.moveaxis(got, 1, -1)), "padded")
        between_guards = Guarded(np.moveaxis(x, 1, -1), "padded").array
        x, result = (np.moveaxis(array, -1, 1) for array in (between_guards, out.array))
        getattr(sw, name)(x, weight, bias, **keywords, out=result)
        assert_same_bits(np.moveaxis(out.take(), -1, 1), got)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("dtype", [F32, F16, F64], ids=str)
@pytest.mark.parametrize(
    ("shape", "rows", "kernel", "keywords"),
    [
        ((3, 20, 9, 10), 80, (3, 3), {"padding": 1}),
        ((2, 38, 21, 20), 126, (5, 5), {"padding": (2, 0), "stride": 2, "groups": 2}),
        ((1, 16, 4, 600), 64, (3, 3), {"dilation": (1, 2)}),
    ],
)
def test_rows_in_the_lanes(dtype, shape, rows, kernel, keywords):
    x = channels_last(normal(*shape, dtype=dtype))
    weight = normal(rows, shape[1] // keywords.get("groups", 1), *kernel, dtype=dtype)
    tensors = x, channels_last(weight), normal(rows, dtype=dtype)
    assert "rows in the lanes" in sw.plan("conv2d", *tensors, **keywords).explain()
    got = sw.conv2d(*tensors, **keywords)
    assert_is_convolution(got, *tensors, **keywords)
    for layout in ("dense", "padded", "unaligned"):
        out = Guarded(np.zeros_like(np.moveaxis(got, 1, -1)), layout)
        sw.conv2d(*tensors, **keywords, out=np.moveaxis(out.array, -1, 1))
        assert_same_bits(np.moveaxis(out.take(), -1, 1), got)


@pytest.mark.any_lanes
@pytest.mark.parametrize("rows", [1, 16])
def test_an_infinite_weight_times_the_padding_is_nan(ops, rows):
    weight = np.ones((rows, 2, 3), F32)
    weight[:, 1, 0] = np.inf
    got = ops.conv1d(np.ones((2, 3), F32), weight, padding=1)
    assert np.array_equal(got, [[np.nan, np.inf, np.inf]] * rows, equal_nan=True)


@pytest.mark.parametrize(("channels", "groups"), [(40, 1), (40, 5), (40, 40), (3, 1)])
def test_bits_do_not_depend_on_threads_batch_or_layout(channels, groups):
    x, weight, bias = normal(3, channels, 29, 31), normal(40, channels // groups, 3, 3), normal(40)

    def convolved(x, weight):
        return sw.conv2d(x, weight, bias, padding=1, groups=groups)

    sw.set_num_threads(1)
    want = convolved(x, weight)
    for threads in (2, 3, 7):
        sw.set_num_threads(threads)
        assert_same_bits(convolved(x, weight), want)
        assert_same_bits(convolved(x[1], weight), want[1])
        assert_same_bits(convolved(channels_last(x), channels_last(weight)), want)


@pytest.mark.parametrize(
    ("kernel", "keywords"),
    [
        ((3,), {"dilation": 1000}),
        ((3, 3), {"padding": 1}),
        ((3, 3), {"dilation": 400, "stride": 3}),
        ((7, 7), {"groups": 64}),
        ((1, 1), {}),
        ((3, 3, 3), {"padding": "same"}),
    ],
)
def test_the_workspace_is_bounded_whatever_the_image(kernel, keywords):
    sw.set_num_threads(2)
    weight = np.ones((64, 64 // keywords.get("groups", 1), *kernel), BF16)
    for side in (2100, 30_000):
        shape = (8, 64, *[side ** (2 if len(kernel) == 1 else 1)] * len(kernel))
        x = np.broadcast_to(np.ones((), BF16), shape)
        assert sw.plan(f"conv{len(kernel)}d", x, weight, **keywords).workspace_bytes < 6 << 20


@pytest.mark.any_lanes
def test_accelerators_need_no_workspace(device):
    x, weight = (sw.empty(shape, "float32", device=device) for shape in [(32, 32, 32, 32)] * 2)
    assert sw.plan("conv2d", x, weight, padding=100).workspace_bytes <= 256


@pytest.mark.any_lanes
@pytest.mark.parametrize("rows", [1, 16])
def test_steps_beyond_32_bits(ops, rows):
    x, weight, far = normal(1, 2, 40), normal(rows, 2, 3), 2**40
    middle = sw.conv1d(x, weight[..., 1:2])
    assert_close(ops.conv1d(x, weight, padding=far, dilation=far), middle, 0.5, 32)
    got = ops.conv1d(x, weight, stride=far, padding=far)
    assert_is_convolution(got[..., 1:2], x[..., :3], weight)
    assert got.shape == (1, rows, 3)
    assert not got[..., ::2].any()
    # With every axis in use, which takes the most arguments.
    x, weight = normal(2, 4, 3, 4, 5), normal(2 * rows, 2, 1, 1, 3)
    got = ops.conv3d(x, weight, None, 1, (0, 0, far), (1, 1, far), 2)
    assert_is_convolution(got, x, weight[..., 1:2], groups=2)


@on_accelerators(dtype=[F16])
@pytest.mark.any_lanes
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_sums_are_wider_than_the_dtype(ops, dtype):
    x, weight = np.full((1, 512, 4, 4), 256, dtype), np.ones((2, 512, 3, 3), dtype)
    weight[0, 256:] = -1
    weight[1] = 2.0**-8
    assert np.array_equal(ops.conv2d(x, weight)[0, :, 0, 0], [0, 4608])


@pytest.mark.any_lanes
def test_an_input_without_elements_gives_the_bias(ops):
    bias = normal(4)
    got = ops.conv2d(normal(2, 0, 5, 5), normal(4, 0, 3, 3), bias)
    assert np.array_equal(got, np.broadcast_to(bias[:, None, None], (2, 4, 3, 3)))
    out = np.full((1, 4, 2), np.nan, F32)
    assert not ops.conv1d(normal(1, 3, 0), normal(4, 3, 1), padding=1, out=out).any()


def test_the_result_is_laid_out_as_in_torch(torch):
    def last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    for axes, channels, taps in ((1, 3, 3), (2, 3, 3), (2, 3, 1), (2, 1, 3), (3, 8, 2)):
        name = f"conv{axes}d"
        x, weight = torch.randn(2, channels, *[5] * axes), torch.randn(4, channels, *[taps] * axes)
        for pair in ((x, weight), (last(x), weight), (x, last(weight)), (last(x)[0], weight)):
            got, want = getattr(sw, name)(*pair), getattr(torch.nn.functional, name)(*pair)
            torch.testing.assert_close(got, want, check_stride=True, atol=1e-4, rtol=0)


def test_arguments_stand_in_the_order_of_torch(torch):
    x, weight, bias = torch.randn(2, 4, 9, 9), torch.randn(6, 2, 3, 2), torch.randn(6)
    for options in ((2, 1, 3, 2), ((2,), [1], (1, 2), 2), (1, "same", 3, 2), (2, "valid", 1, 2)):
        want = torch.nn.functional.conv2d(x, weight, bias, *options)
        torch.testing.assert_close(sw.conv2d(x, weight, bias, *options), want, atol=1e-4, rtol=0)


def test_cann_conv_takes_four_pads_and_strides_that_leave_a_remainder():
    x, weight, bias = normal(2, 3, 9, 10), normal(4, 3, 3, 2), normal(4)
    out = np.empty((2, 4, 4, 6), F32)
    assert cann.conv(x, weight, bias, (2, 3), (2, 1), (1, 2, 3, 5), out=out) is out
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (3, 5)])
    assert_is_convolution(out, padded, weight, bias, stride=(2, 3), dilation=(2, 1))
    assert_is_convolution(cann.conv(x, weight), x, weight)
    with pytest.raises(ValueError, match="pads: expected top, bottom, left and right"):
        cann.conv(x, weight, pads=(1, 1))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"input": normal(5, 5)}, ValueError, "input: expected 3 to 4 axes"),
        ({"input": normal(1, 3, 5, 5)}, ValueError, "input: expected 1 x 4 channels"),
        ({"input": normal(0, 4, 2, 5)}, ValueError, r"extents \[3, 3\] after padding, got \[2, 5"),
        ({"input": np.ones((1, 4, 5, 5), bool)}, TypeError, "input: expected a numeric dtype"),
        ({"weight": normal(6, 4, 3)}, ValueError, "weight: expected 4 axes"),
        ({"weight": normal(6, 4, 0, 3)}, ValueError, "weight: expected a kernel with no empty"),
        ({"weight": normal(6, 4, 3, 3, dtype=F16)}, TypeError, "weight: .*sw.cast"),
        ({"bias": normal(1)}, ValueError, r"bias: expected shape \[6\]"),
        ({"bias": normal(6, dtype=F16)}, TypeError, "bias: .*sw.cast"),
        ({"groups": 0}, ValueError, "groups: expected a positive divisor"),
        ({"groups": 4}, ValueError, "groups: expected a positive divisor"),
        ({"stride": 0}, ValueError, "stride: expected at least 1"),
        ({"stride": ()}, ValueError, "stride: expected one integer or"),
        ({"stride": 2, "padding": "same"}, ValueError, "stride: expected 1 with padding 'same'"),
        ({"dilation": (1, 0)}, ValueError, "dilation: expected at least 1"),
        ({"dilation": 2**62}, ValueError, "dilation: expected a kernel that spans"),
        ({"padding": -1}, ValueError, "padding: expected at least 0"),
        ({"padding": (1, 1, 1)}, ValueError, "padding: expected one integer or"),
        ({"padding": "full"}, ValueError, "padding: expected .*'valid', 'same'"),
        ({"padding": 2**62}, ValueError, "padding: expected under"),
        ({"padding": 2**40}, ValueError, "expected"),
        ({"out": normal(1, 6, 5, 5)}, ValueError, r"out: expected shape \[1, 6, 3, 3\]"),
    ],
)
def test_a_bad_call_is_refused(changes, error, words):
    with pytest.raises(error, match=f"conv2d: .*{words}"):
        sw.conv2d(**{"input": normal(1, 4, 5, 5), "weight": normal(6, 4, 3, 3)} | changes)


def test_the_result_may_not_overwrite_the_input():
    x = normal(1, 4, 5, 5)
    with pytest.raises(ValueError, match="overlap"):
        sw.conv2d(x, normal(4, 4, 3, 3), padding=1, out=x)
    assert_same_bits(x, normal(1, 4, 5, 5))
