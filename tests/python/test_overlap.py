"""Overlap between an output and an input gives the right result, or is refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise as sw
from numerics import F16, F32, F64, assert_same_bits, normal

BUFFER_BYTES = 1024

# The inputs' shapes from the output's, the call, and whether the output may be exactly input 0.
CALLS = {
    "add": (lambda m, n: [(m, n), (n,)], sw.add, True),
    "swiglu": (lambda m, n: [(m, n), (m, n)], sw.swiglu, True),
    "rearrange": (lambda m, n: [(m, n)], sw.rearrange, True),
    "cast": (lambda m, n: [(m, n)], lambda x, **out: sw.cast(x, F32, **out), True),
    "softmax": (lambda m, n: [(m, n)], lambda x, **out: sw.softmax(x, 0, **out), True),
    "causal_softmax": (lambda m, n: [(m, n)], sw.causal_softmax, True),
    "rms_norm": (
        lambda m, n: [(m, n), (n,)],
        lambda x, weight, **out: sw.rms_norm(x, weight.shape, weight, **out),
        True,
    ),
    "sum": (lambda m, n: [(m, 2, n)], lambda x, **out: sw.sum(x, 1, **out), False),
    "matmul": (lambda m, n: [(m, n), (n, n)], sw.matmul, False),
    "linear": (lambda m, n: [(m, 2), (n, 2), (n,)], sw.linear, False),
    "embedding": (
        lambda m, n: [(m, n)],
        lambda table, **out: sw.embedding(np.arange(len(table))[::-1], table, **out),
        False,
    ),
    "attention": (lambda m, n: [(m, n), (2, n), (2, n)], sw.scaled_dot_product_attention, False),
}


def draw_view(data, buffer, shape, dtype):
    """Mostly whole elements apart; otherwise at any byte."""
    unit = data.draw(st.sampled_from([dtype.itemsize] * 3 + [1]))
    most = 9 * dtype.itemsize // unit
    strides = [unit * data.draw(st.integers(-most, most)) for _ in shape]
    below = -sum(min(stride * (n - 1), 0) for stride, n in zip(strides, shape, strict=True))
    start = below + unit * data.draw(st.integers(0, 160 // unit))
    return np.ndarray(shape, dtype, buffer, start, strides)


def bytes_of(view):
    offsets = np.tensordot(view.strides, np.indices(view.shape), 1)
    return (view.ctypes.data + offsets[..., None] + np.arange(view.itemsize)).ravel().tolist()


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=150)
@given(data=st.data(), shape=st.tuples(st.integers(1, 4), st.integers(1, 5)))
def test_views_of_one_buffer(name, data, shape):
    shapes_of, call, in_place = CALLS[name]
    # These bytes make finite, moderate floats at any offset.
    buffer = np.random.default_rng(0).integers(0x3C, 0x41, BUFFER_BYTES, np.uint8)
    dtype = data.draw(st.sampled_from([F16, F32, F64])) if name == "cast" else F32
    inputs = [draw_view(data, buffer, each, dtype) for each in shapes_of(*shape)]
    exactly = (inputs[0].shape, dtype) == (shape, F32) and data.draw(st.integers(0, 3)) == 3
    out = inputs[0] if exactly else draw_view(data, buffer, shape, F32)

    written = bytes_of(out)
    distinct = len(set(written)) == len(written)
    others = inputs[1:] if exactly and in_place else inputs
    apart = all(set(written).isdisjoint(bytes_of(view)) for view in others)
    result, want = call(*inputs), buffer.copy()
    try:
        call(*inputs, out=out)
    except ValueError:
        assert not (distinct and apart), "views that share no byte were refused"
    else:
        assert distinct, "an output that overlaps itself was accepted"
        np.ndarray(shape, F32, want, out.ctypes.data - buffer.ctypes.data, out.strides)[:] = result
    assert_same_bits(buffer, want)


@pytest.mark.parametrize(
    ("read", "written"),
    [
        (np.s_[:, ::2], np.s_[:, 1::2]),
        (np.s_[:, :300], np.s_[:, 300:]),
        (np.s_[::2], np.s_[::-2]),
        (np.s_[:, ::6], np.s_[:, 301::3]),
        (np.s_[::2, ::2], np.s_[1::2, -2::-2]),
    ],
)
def test_interleaved_slices_are_no_overlap(read, written):
    x = normal(400, 600)
    want = x.copy()
    want[written] = 3 * x[read]
    sw.mul(x[read], 3, out=x[written])
    assert_same_bits(x, want)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("strides", [(0, 4), (16, 0), (4, 4), (12, 4), (16, 2), None])
def test_self_overlapping_and_read_only_outputs(name, strides):
    shapes_of, call, _ = CALLS[name]
    buffer = np.zeros(BUFFER_BYTES, np.uint8)
    out = np.ndarray((3, 4), F32, buffer, 0, strides)
    out.flags.writeable = strides is not None
    with pytest.raises(ValueError, match="out: .*" + ("overlap" if strides else "read-only")):
        call(*(normal(*shape) for shape in shapes_of(3, 4)), out=out)
    assert not buffer.any()


def test_a_plan_checks_overlap_on_every_run():
    x = normal(20)
    plan, before = sw.plan("rearrange", x[:10], x[10:]), x.copy()
    with pytest.raises(ValueError, match="overlaps"):
        plan(x[:10], x[1:11])
    assert_same_bits(x, before)
    assert_same_bits(plan(x[:10], x[10:]), before[:10])
