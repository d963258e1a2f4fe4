"""Results have the same bits from run to run, on any threads, and in any place or batch."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stridewise as sw
from layouts import LAYOUTS, Guarded
from numerics import BF16, F32, FLOATS, HALVES, assert_same_bits, normal

each_instruction_set = pytest.mark.usefixtures("_each_instruction_set")
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
ATTENTION = "scaled_dot_product_attention"
GROUPED = {"is_causal": "bottom_right", "enable_gqa": True}

# From a maker of tensors to the arguments and keywords, at sizes that are shared among threads.
LARGE = {
    "gelu": lambda t: ([t(300_007)], {}),
    "add.transposed": lambda t: ([t(500, 601), t(601, 500).T], {}),
    "rope": lambda t: ([t(301, 9, 128), np.arange(301), t(301, 64), t(400, 64)[:301]], {}),
    "rearrange": lambda t: ([t(701, 600).T], {}),
    "sum.all": lambda t: ([t(700_001)], {}),
    "sum.inner": lambda t: ([t(301, 2001), 1], {}),
    "sum.outer": lambda t: ([t(20_001, 33), 0], {}),
    "sum.apart": lambda t: ([t(301, 5, 401), (0, 2)], {}),
    "argmax": lambda t: ([t(3, 200_001), 1], {}),
    "softmax.inner": lambda t: ([t(301, 1001), 1], {}),
    "softmax.outer": lambda t: ([t(301, 1001), 0], {}),
    "rms_norm": lambda t: ([t(301, 1001), 1001, t(1001)], {}),
    "linear.one_row": lambda t: ([t(1, 700), t(1001, 700)], {}),
    "linear.many_rows": lambda t: ([t(101, 300), t(403, 300), t(403)], {}),
    "matmul.one_row": lambda t: ([t(700), t(700, 1001)], {}),
    "matmul.batched": lambda t: ([t(5, 50, 300), t(5, 300, 70)], {}),
    "embedding": lambda t: ([np.arange(2000) % 97, t(97, 600)], {}),
    f"{ATTENTION}.decode": lambda t: ([t(6, 1, 64), *t(2, 2, 2001, 64)], GROUPED),
    f"{ATTENTION}.prefill": lambda t: ([t(6, 131, 32), *t(2, 2, 200, 32)], GROUPED),
    "sample": lambda t: ([t(16, 9001), np.arange(16) / 16], {"top_p": 0.9}),
}


def large_call(label, dtype=F32, seed=0):
    arguments, keywords = LARGE[label](lambda *shape: normal(*shape, dtype=dtype, seed=seed))
    return label.split(".")[0], arguments, keywords


@each_instruction_set
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("label", LARGE)
def test_any_run_on_any_threads(label, dtype):
    name, arguments, keywords = large_call(label, dtype)
    sw.set_num_threads(1)
    want = getattr(sw, name)(*arguments, **keywords)
    for threads in (1, 2, 3, 7, 7):
        sw.set_num_threads(threads)
        plan = sw.plan(name, *arguments, **keywords)
        used = max(map(int, re.findall(r"(\d+) threads?", plan.explain())))
        assert min(threads, 2) <= used <= threads
        assert_same_bits(plan(*arguments), want)


@pytest.mark.parametrize("label", LARGE)
def test_one_plan_from_several_threads(label):
    sw.set_num_threads(2)
    names, arguments, keywords = zip(*(large_call(label, seed=i) for i in range(3)), strict=True)
    plan = sw.plan(names[0], *arguments[0], **keywords[0])
    wanted = [plan(*each) for each in arguments]
    with ThreadPoolExecutor(3) as pool:
        for i, got in enumerate(pool.map(lambda each: plan(*each), arguments * 4)):
            assert_same_bits(got, wanted[i % 3])


ELEMENTWISE = {
    "silu": lambda a, b: sw.silu(a),
    "gelu": lambda a, b: sw.gelu(a),
    "gelu.tanh": lambda a, b: sw.gelu(a, "tanh"),
    "swiglu": sw.swiglu,
    "add": lambda a, b: sw.add(a, b, alpha=0.3),
    "div": sw.div,
    "cast": lambda a, b: sw.cast(a, BF16),
}


@each_instruction_set
@each_float
@pytest.mark.parametrize("function", ELEMENTWISE.values(), ids=ELEMENTWISE)
def test_an_element_anywhere(function, dtype):
    a, b = (4 * normal(2, 37, 131)).astype(dtype)
    # Rare values must not change the way that their neighbours take.
    a[::3, 7], a[1::3, 70] = -95, np.inf
    want = function(a, b)
    for part in (np.s_[5, 3, ...], np.s_[:, 9], np.s_[3, 8:], np.s_[2:, 71:], np.s_[::-1, ::2]):
        assert_same_bits(function(a[part], b[part]), want[part])
    for layout in LAYOUTS:
        assert_same_bits(function(Guarded(a, layout).array, Guarded(b, layout).array), want)
    repeated = np.broadcast_to(a[:, :1], a.shape)
    assert_same_bits(function(repeated, b), function(repeated.copy(), b))


ALONG_ROWS = {
    "softmax": lambda x: sw.softmax(x, -1),
    "rms_norm": lambda x: sw.rms_norm(x, x.shape[-1], normal(x.shape[-1], dtype=x.dtype)),
    "sum": lambda x: sw.sum(x, -1),
}


@each_instruction_set
@each_float
@pytest.mark.parametrize("function", ALONG_ROWS.values(), ids=ALONG_ROWS)
def test_a_row_anywhere(function, dtype):
    for shape in ((70, 3), (70, 33), (37, 257), (19, 4099), (5, 9001)):
        x = normal(*shape, dtype=dtype)
        want = function(x)
        for part in (3, np.s_[1:3], np.s_[::-2], np.s_[None, 2:]):
            assert_same_bits(function(x[part]), want[part])
        for layout in LAYOUTS:
            assert_same_bits(function(Guarded(x, layout).array), want)


@each_instruction_set
@each_float
@pytest.mark.parametrize("shape", [(5, 67, 33), (300, 3, 17), (2, 4100, 19)], ids=str)
def test_any_axis_is_like_the_last(shape, dtype):
    x = normal(*shape, dtype=dtype)
    for dim in (0, 1):
        packed = np.moveaxis(x, dim, -1).copy()
        assert_same_bits(np.moveaxis(sw.softmax(x, dim), dim, -1), sw.softmax(packed, -1))
        assert_same_bits(sw.sum(x, dim), sw.sum(packed, -1))


@pytest.fixture(params=["setting", "keyword"])
def invariant(request):
    sw.set_batch_invariant(request.param == "setting")
    return {"batch_invariant": True} if request.param == "keyword" else {}


@each_instruction_set
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("dtype", "stored"), [*((d, d) for d in FLOATS), *((F32, h) for h in HALVES)], ids=str
)
def test_a_row_of_a_product_in_any_batch(dtype, stored, order, invariant):
    for depth, width in ((777, 45), (64, 130), (2100, 3), (33, 1)):
        x, bias = normal(67, depth, dtype=dtype), normal(width, dtype=stored)
        weight = normal(width, depth, dtype=stored).copy(order)
        calls = [(sw.linear, [weight, bias], {})]
        if dtype == stored:
            calls.append((sw.matmul, [weight.T], {"out_dtype": F32} if dtype in HALVES else {}))
        for call, others, keywords in calls:
            want = call(x, *others, **keywords, **invariant)
            for part in (0, 66, np.s_[5:6], np.s_[3:5], np.s_[60:], np.s_[1:10], np.s_[::2]):
                assert_same_bits(call(x[part], *others, **keywords, **invariant), want[part])
            stacked = call(x[:66].reshape(11, 6, depth), *others, **keywords, **invariant)
            assert_same_bits(stacked.reshape(66, width), want[:66])


@each_instruction_set
@each_float
@pytest.mark.parametrize(
    ("heads", "key_heads", "tokens", "window"),
    [(2, 2, 70, None), (6, 2, 300, None), (4, 1, 150, 37), (2, 2, 150, 1)],
)
def test_decoding_agrees_with_prefill(heads, key_heads, tokens, window, dtype, invariant):
    q = normal(heads, tokens, 24, dtype=dtype)
    k, v = normal(2, key_heads, tokens, 24, dtype=dtype)

    def attend(start, end):
        operands = q[:, start:end], k[:, :end], v[:, :end]
        return sw.scaled_dot_product_attention(*operands, window=window, **GROUPED, **invariant)

    want = attend(0, tokens)
    for step in (1, 23):
        pieces = [attend(start, start + step) for start in range(0, tokens, step)]
        assert_same_bits(np.concatenate(pieces, 1), want)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("shape", [(8192, 256), (5003, 200), (777, 97)])
def test_a_sum_keeps_its_bits_when_threads_change_its_strategy(shape):
    x = normal(*shape)
    sw.set_num_threads(1)
    joined = sw.sum(x, 0)
    sw.set_num_threads(3)
    assert_same_bits(sw.sum(x, 0), joined)
