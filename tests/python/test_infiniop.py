"""Each of InfiniOP's operators through its C symbols, against float64."""

import itertools
import math
from ctypes import c_bool, c_float, c_int, c_size_t

import numpy as np
import pytest

from infiniop_client import ON_BOTH, call, sizes
from layouts import Guarded
from numerics import BF16, BOOL, F16, F32, F64, HALVES, INTEGERS, normal, rounded

FLOATS3 = (F32, F16, BF16)
EACH_FLOAT = pytest.mark.parametrize("dtype", FLOATS3, ids=str)
EACH_LAYOUT = pytest.mark.parametrize("layout", ["dense", "transposed", "padded", "reversed"])
# What InfiniCore's own tests allow in F32, F16 and BF16: atol and rtol, or one number for both.
ROUNDED = (1e-7, 1e-3, 1e-3)
TIGHT = (1e-7, 1e-3, 1e-2)
CLOSE = (1e-6, 1e-3, 1e-2)
LOOSE = (1e-5, 1e-3, 1e-2)
NORM = (1e-6, 2e-3, 1e-2)
SUMMED = (1e-5, (1e-3, 1e-2), (5e-3, 1e-2))
PRODUCT = ((0, 1e-3), (0, 1e-2), (0, 5e-2))


def uniform(*shape, dtype=F32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).random(shape)).astype(dtype)


def blank(shape, dtype=F32, layout="dense"):
    return laid(np.full(shape, 77, dtype), layout)


def laid(values, layout):
    return Guarded(values, layout).array


def wide(*arrays):
    return [array.astype(F64) for array in arrays]


def check(got, want, tolerances):
    """As those tests do, against a reference in the same dtype."""
    bound = 1e-13 if got.dtype == F64 else tolerances[FLOATS3.index(got.dtype)]
    atol, rtol = np.broadcast_to(bound, 2)
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(*wide(got, rounded(want, got.dtype)), rtol=rtol, atol=atol)


def floats(*values):
    return tuple(map(c_float, values))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ELEMENTWISE = {
    "Add": (2, np.add, ROUNDED),
    "Sub": (2, np.subtract, ROUNDED),
    "Mul": (2, np.multiply, ROUNDED),
    "Div": (2, np.divide, TIGHT),
    "Clip": (3, lambda x, low, high: np.maximum(np.minimum(x, high), low), ROUNDED),
    "Relu": (1, lambda x: np.maximum(x, 0), ROUNDED),
    "Sigmoid": (1, sigmoid, TIGHT),
    "Tanh": (1, np.tanh, CLOSE),
    "Softplus": (1, lambda x: np.logaddexp(0, x), ROUNDED),
    "Gelu": (1, lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))), LOOSE),
    "GeluTanh": (1, gelu_tanh, LOOSE),
    "Silu": (1, lambda x: x * sigmoid(x), TIGHT),
    "SwiGLU": (2, lambda a, b: a * b * sigmoid(b), LOOSE),
    "Ones": (1, np.ones_like, ROUNDED),
    "Zeros": (1, np.zeros_like, ROUNDED),
    "ReluBackward": (2, lambda x, grad: np.where(x > 0, grad, 0), ROUNDED),
    "GeluBackward": (2, lambda x, grad: grad * gelu_tanh(x + 1e-30j).imag / 1e-30, CLOSE),
    "CrossEntropyLossBackward": (2, lambda p, t: (p - t) / math.prod(p.shape[:-1]), TIGHT),
}


@pytest.mark.parametrize("dtype", [*FLOATS3, F64], ids=str)
@pytest.mark.parametrize("stem", ELEMENTWISE)
def test_elementwise(stem, dtype):
    count, reference, tolerances = ELEMENTWISE[stem]
    create = floats(1, 20) if stem == "Softplus" else ()
    layouts = ("dense", "transposed", "stepped", "reversed")
    for shape, shift, turn in [((5, 13, 301), 0, 0), ((3, 4, 37), 0.5, 1), ((), 0, 0)]:
        values = [np.asarray(uniform(*shape, seed=i) - shift).astype(dtype) for i in range(count)]
        values = [np.where(value == 0, np.ones_like(value), value) for value in values]
        want = reference(*wide(*values))
        for place in range(-1, count):
            inputs = [laid(value, layouts[turn * (i + 1)]) for i, value in enumerate(values)]
            out = Guarded(np.zeros(shape, dtype), "padded")
            if place < 0:
                call(stem, out.array, *inputs, create=create)
                check(out.take(), want, tolerances)
            else:
                check(call(stem, inputs[place], *inputs, create=create), want, tolerances)


def test_elementwise_corners():
    x = np.array([np.nan, -3, 0, 3, 30], F32)
    got = call("ReluBackward", blank(5), x, np.full(5, 2, F32))
    np.testing.assert_array_equal(got, [0, 0, 0, 2, 2])
    got = call("Softplus", blank(4), x[1:], create=floats(2, 5))
    check(got, [math.log1p(math.exp(-6)) / 2, math.log(2) / 2, 3, 30], ROUNDED)
    a, row = uniform(4, 5), np.broadcast_to(uniform(5), (4, 5))
    check(call("Add", blank((4, 5), layout="transposed"), a, row), sum(wide(a, row)), ROUNDED)
    call("Add", blank((0, 5)), blank((0, 5)), blank((0, 5)))
    for dtype in ("i4", "i8"):
        a = np.array([2**30 + 1, -7], dtype)
        np.testing.assert_array_equal(call("Add", blank(2, dtype), a, a[::-1]), [2**30 - 6] * 2)
    for dtype in (BOOL, *INTEGERS):
        assert (call("Ones", blank(3, dtype), blank(3, dtype)) == 1).all()
        assert not call("Zeros", blank(3, dtype), blank(3, dtype)).any()
    assert (call("Ones", blank(3, "u1"), blank(3, "u1"), code=1) == 1).all()  # BYTE


@pytest.mark.parametrize("dtype", [*FLOATS3, F64, *INTEGERS[:4], BOOL], ids=str)
def test_predicates(dtype):
    a, b = ((uniform(6, 40, seed=seed) * 3).astype(int).astype(dtype) for seed in (0, 1))
    for stem, reference in [
        ("Equal", np.equal),
        ("LogicalAnd", np.logical_and),
        ("LogicalOr", np.logical_or),
    ]:
        got = call(stem, blank(a.shape, BOOL, "padded"), laid(a, "transposed"), b)
        np.testing.assert_array_equal(got, reference(*wide(a, b)))
    assert call("AllEqual", np.zeros(1, BOOL), laid(a, "reversed"), a).item()
    assert not call("AllEqual", np.ones((), BOOL), a, b).item()


def test_equality_is_by_value():
    a, b = np.array([np.nan, -0.0], F32), np.array([np.nan, 0.0], F32)
    assert call("Equal", blank(2, BOOL), a, b).tolist() == [False, True]
    assert not call("AllEqual", np.ones(1, BOOL), a, a).item()


@EACH_FLOAT
@EACH_LAYOUT
def test_silu_and_mul(dtype, layout):
    x = laid(uniform(3, 4, 38, dtype=dtype), layout)
    gate, up = wide(x[..., :19], x[..., 19:])
    check(call("SiluAndMul", blank(up.shape, dtype, layout), x), gate * sigmoid(gate) * up, CLOSE)


def rms_norm(x, w):
    return x * w / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("shape", [(5, 70), (3, 4, 70)])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [*itertools.product(HALVES, FLOATS3), (F32, F32), (F64, F64)],
    ids=str,
)
def test_rms_norms(shape, dtype, weight_dtype):
    a, b = (laid(uniform(*shape, dtype=dtype, seed=seed), "padded") for seed in (0, 1))
    w, eps = uniform(70, dtype=weight_dtype), floats(1e-5)

    def want(x):
        return x * w.astype(F64) / np.sqrt((x * x).mean(-1, keepdims=True) + eps[0].value)

    total, alone = sum(wide(a, b)), want(a.astype(F64))
    check(call("RMSNorm", blank(shape, dtype), a, w, create=eps), alone, NORM)
    x = a.copy()
    check(call("RMSNorm", x, x, w, create=eps), alone, NORM)
    for y, residual in [(blank(shape, dtype), blank(shape, dtype, "padded")), (b, a)]:
        check(call("AddRMSNorm", y, residual, a, b, w, create=eps), want(total), NORM)
        check(residual, total, ROUNDED)


@EACH_FLOAT
@EACH_LAYOUT
@pytest.mark.parametrize("shape", [(33,), (3, 4, 33)])
def test_layer_norm(dtype, layout, shape):
    x = laid(normal(*shape, dtype=dtype), layout)
    w, bias = (laid(uniform(33, dtype=dtype, seed=seed), "stepped") for seed in (0, 1))
    deviation = np.sqrt(x.astype(F64).var(-1) + 1e-5)
    normalized = (x.astype(F64) - x.astype(F64).mean(-1, keepdims=True)) / deviation[..., None]
    scaled = normalized * w.astype(F64)
    for y, added, want in [(blank(shape, dtype), None, scaled), (x, bias, scaled + wide(bias)[0])]:
        xhat, std = blank(shape, dtype, layout), blank(shape[:-1], dtype)
        check(call("LayerNorm", y, xhat, std, x, w, added, create=floats(1e-5)), want, LOOSE)
        check(xhat, normalized, LOOSE)
        check(std, deviation, LOOSE)


@EACH_FLOAT
@EACH_LAYOUT
def test_softmaxes(dtype, layout):
    values = normal(3, 5, 21, dtype=dtype)
    for axis in (0, 1, -1):
        want = softmax(values.astype(F64), axis)
        for stem, expected in [("Softmax", want), ("LogSoftmax", np.log(want))]:
            x = laid(values, layout)
            check(call(stem, blank(x.shape, dtype), x, create=[axis]), expected, SUMMED)
            check(call(stem, x, x, create=[axis]), expected, SUMMED)
    seen = np.tri(5, 21, 16, bool)
    x = laid(np.where(seen, values, np.nan).astype(dtype), layout)
    want = softmax(np.where(seen, values.astype(F64), -np.inf))
    check(call("CausalSoftmax", blank((5, 21), dtype), x[0]), want[0], SUMMED)
    check(call("CausalSoftmax", x, x), want, SUMMED)
    assert not x[:, ~seen].any()


@EACH_FLOAT
@pytest.mark.parametrize("rows", [(), (7,), (2, 3, 4)])
@pytest.mark.parametrize(("layout", "index"), [("dense", "i8"), ("transposed", "i4")])
def test_cross_entropy(dtype, rows, layout, index):
    x = laid(normal(*rows, 11, dtype=dtype), layout)
    target = np.asarray((np.arange(math.prod(rows)) * 5 % 14 - 2).reshape(rows), index)
    target = target if rows else np.array(3, index)
    want = -(np.log(softmax(x.astype(F64))) * (target[..., None] == np.arange(11))).sum(-1)
    check(call("CrossEntropy", blank(rows, dtype), x, target), want, SUMMED)


@EACH_FLOAT
@pytest.mark.parametrize(
    "batches",
    [((), (), ()), ((3,),) * 3, ((3,), (1,), (3,)), ((3,), (3,), ()), ((3,), (), (1,))],
    ids=str,
)
def test_gemm(dtype, batches):
    for layouts in itertools.product(("padded", "transposed"), repeat=3):
        c, a, b = (
            laid(uniform(*batch, *shape, dtype=dtype), layout)
            for batch, shape, layout in zip(
                batches, [(5, 9), (5, 33), (33, 9)], layouts, strict=True
            )
        )
        product = np.broadcast_to(np.matmul(*wide(a, b)), c.shape)
        want = 0.5 * product + 2 * c.astype(F64)
        check(call("Gemm", c, a, b, run=floats(0.5, 2)), want, PRODUCT)
        c[...] = np.nan
        check(call("Gemm", c, a, b, run=floats(1, 0)), product, PRODUCT)


@pytest.mark.parametrize("dtype", [*FLOATS3, F64], ids=str)
@pytest.mark.parametrize("shape", [(), (1,)])
def test_dot(dtype, shape):
    a, b = uniform(300, dtype=dtype)[::3], uniform(100, dtype=dtype)
    check(call("Dot", blank(shape, dtype), a, b), np.dot(*wide(a, b)).reshape(shape), SUMMED)


@EACH_FLOAT
@pytest.mark.parametrize("n", [1, 2, 3])
@pytest.mark.parametrize("plain", [False, True])
def test_conv(dtype, n, plain):
    pads, strides, dilations = (
        ([0] * 3, [1] * 3, [1] * 3) if plain else ([2, 0, 1], [2, 1, 3], [1, 2, 1])
    )
    x = laid(uniform(2, 3, *(9, 8, 7)[:n], dtype=dtype), "dense" if plain else "transposed")
    w, bias = uniform(4, 3, *(3, 2, 2)[:n], dtype=dtype), uniform(4, dtype=dtype)
    padded = np.pad(x.astype(F64), [(0, 0), (0, 0), *((pad, pad) for pad in pads[:n])])
    spans = [step * (taps - 1) + 1 for step, taps in zip(dilations, w.shape[2:], strict=False)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, 2 + n))
    windows = windows[(..., *(slice(None, None, step) for step in strides[:n] + dilations[:n]))]
    places, taps = "xyz"[:n], "ijk"[:n]
    want = np.einsum(f"nc{places}{taps},mc{taps}->nm{places}", windows, w.astype(F64))
    want += 0 if plain else bias.astype(F64).reshape(4, *[1] * n)
    lists = [None if plain else sizes(values[:n]) for values in (pads, strides, dilations)]
    y = blank(want.shape, dtype)
    check(call("Conv", y, x, w, None if plain else bias, create=[*lists, c_size_t(n)]), want, LOOSE)


@pytest.mark.parametrize(
    ("code", "dtype"),
    [(1, "u1"), (2, "u1"), (11, "u1"), (12, "u2"), (15, "u2"), (16, "u4"), (17, "u8"), (18, "V16")],
)
def test_rearrange_keeps_every_bit(code, dtype):
    source = np.random.default_rng(0).integers(0, 256, 120 * np.dtype(dtype).itemsize, "u1")
    source = source.view(dtype).reshape(2, 3, 4, 5)
    repeated = np.broadcast_to(source[0, 0, 0], source.shape)
    for src in (source[::-1, :, ::-1], repeated, source[0, 0, 0, 0, ...]):
        dst = np.zeros(src.shape[::-1], dtype).T
        assert call("Rearrange", dst, src, code=code).tobytes() == src.tobytes()


@EACH_FLOAT
@pytest.mark.parametrize(("layout", "index"), [("dense", "i8"), ("padded", "i4")])
def test_embedding_leaves_the_rows_of_unknown_ids(dtype, layout, index):
    ids, weight = np.array([[4, -1, 0], [5, 2, 2]], index), laid(uniform(5, 9, dtype=dtype), layout)
    want = np.where(((ids >= 0) & (ids < 5))[..., None], weight.astype(F64)[ids % 5], 77)
    np.testing.assert_array_equal(
        *wide(call("Embedding", blank(want.shape, dtype), ids, weight), want)
    )


def rope(x, positions, sin, cos, algo):
    x, sin, cos = wide(x, sin[positions][..., None, :], cos[positions][..., None, :])
    half = x.shape[-1] // 2
    u, v = (np.s_[..., :half], np.s_[..., half:]) if algo else (np.s_[..., ::2], np.s_[..., 1::2])
    x[u], x[v] = x[u] * cos - x[v] * sin, x[u] * sin + x[v] * cos
    return x


@pytest.mark.parametrize("dtype", [*FLOATS3, F64], ids=str)
@pytest.mark.parametrize("algo", [0, 1])
def test_rope(dtype, algo):
    tables = [function(normal(20, 6)).astype(dtype) for function in (np.sin, np.cos)]
    forms = itertools.cycle([((5,), (5,)), ((2, 5), (5,)), ((2, 5), (2, 5))])
    for index, (tokens, placed) in zip(INTEGERS, forms, strict=False):
        x = laid(uniform(*tokens, 3, 12, dtype=dtype), "padded")
        positions = (uniform(*placed) * 20).astype(index)
        want = rope(x, positions, *tables, algo)
        for y in (blank(x.shape, dtype), x):
            check(call("RoPE", y, x, positions, *tables, create=[algo]), want, SUMMED)


@EACH_FLOAT
@pytest.mark.parametrize("axes", [(), (1,), (2, 0), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reductions(dtype, axes, keep):
    x = laid(uniform(3, 4, 5, dtype=dtype), "reversed")
    values, along = x.astype(F64), (sizes(axes) if axes else None, c_size_t(len(axes)))
    total = values.sum(axes, keepdims=keep)
    extras = (*along, c_bool(keep))
    check(call("Sum", blank(total.shape, dtype), x, create=extras, run=extras), total, SUMMED)
    for given, wanted in itertools.product((BOOL, "u1"), repeat=2):
        flags = laid((values * 9).astype("u1").astype(given), "transposed")
        got = call("All", blank(total.shape, wanted), flags, create=extras, run=extras)
        np.testing.assert_array_equal(got.view("u1"), flags.all(axes, keepdims=keep))
    for unbiased in (False, True):
        extras = (*along, c_bool(unbiased), c_bool(keep))
        want = values.var(axes, ddof=int(unbiased), keepdims=keep)
        var, mean = (blank(total.shape, dtype, "padded") for _ in range(2))
        check(call("Var", blank(total.shape, dtype), x, create=extras, run=extras), want, SUMMED)
        check(call("VarMean", var, mean, x, create=extras, run=extras), want, SUMMED)
        check(mean, values.mean(axes, keepdims=keep), SUMMED)


# random_val, topp, topk and temperature.
DRAWS = [
    *((0, 0.9, 5, 1), (0.7, 0, 5, 1), (0.7, 0.9, 1, 1), (0.7, 0.9, 5, 0)),
    *itertools.product((0.13, 0.62, 0.97), (0.4, 1), (-1, 0, 3, 500), (0.5, 2)),
]


def draw(logits, random_val, topp, topk, temperature):
    logits = logits.astype(F64)
    if 0 in (random_val, topp, temperature) or topk == 1:
        return logits.argmax()
    order = np.argsort(-logits, kind="stable")
    sums = np.exp((logits[order] - logits.max()) / temperature).cumsum()
    kept = sums[:topk][-1] if topk > 0 else sums[-1]
    return order[np.searchsorted(sums, random_val * min(kept, topp * sums[-1]))]


def draw_extras(random_val, topp, topk, temperature):
    return (*floats(random_val, topp), topk, c_float(temperature))


@pytest.mark.parametrize("dtype", [*FLOATS3, F64], ids=str)
def test_random_sample(dtype):
    logits = np.tile(normal(50, dtype=dtype), 2)  # every logit has a tie
    for numbers, index in zip(DRAWS, itertools.cycle(INTEGERS)):
        got = call("RandomSample", blank((), index), logits, run=draw_extras(*numbers))
        assert got == draw(logits, *numbers), numbers


def test_random_sample_batch():
    rows = len(DRAWS)
    logits, kinds = laid(normal(rows, 100), "padded"), (c_float, c_float, c_int, c_float)
    lists = [(kind * rows)(*(numbers[i] for numbers in DRAWS)) for i, kind in enumerate(kinds)]
    got = call("RandomSampleBatch", blank(rows, "i4", "reversed"), logits, run=[*lists, rows])
    assert got.tolist() == [draw(row, *numbers) for row, numbers in zip(logits, DRAWS, strict=True)]


def attend(q, k, v, scale, slopes=None):
    """The last tokens' q [S, Hq, D] over k and v [Hkv, T, D]."""
    q, k, v = wide(q, *(np.repeat(rows, q.shape[1] // len(rows), 0) for rows in (k, v)))
    ahead = np.arange(k.shape[1]) - np.arange(k.shape[1] - len(q), k.shape[1])[:, None]
    scores = scale * np.einsum("shd,htd->hst", q, k)
    scores += 0 if slopes is None else slopes[:, None, None] * ahead
    return np.einsum("hst,htd->shd", softmax(np.where(ahead > 0, -np.inf, scores)), v)


@EACH_FLOAT
@pytest.mark.parametrize(("tokens", "pos"), [(5, 0), (1, 9), (3, 7)])
def test_attention(dtype, tokens, pos):
    fused = normal(tokens, 8, 16, dtype=dtype).swapaxes(0, 1)
    q, k, v = fused[:4], fused[4:6], fused[6:]
    caches = [laid(normal(2, 12, 16, dtype=dtype, seed=seed), "padded") for seed in (1, 2)]
    want = np.array(wide(*caches))
    want[:, :, pos : pos + tokens] = wide(k, v)
    out = call("Attention", blank((tokens, 4, 16), dtype), q, k, v, *caches, create=[c_size_t(pos)])
    check(out, attend(q.swapaxes(0, 1), *want[:, :, : pos + tokens], 0.25), SUMMED)
    np.testing.assert_array_equal(wide(*caches), want)


@EACH_FLOAT
@EACH_LAYOUT
def test_cache_writes(dtype, layout):
    caches = [blank((2, 3, 8, width), dtype, layout) for width in (6, 4)]
    new = [laid(uniform(2, 3, 2, width, dtype=dtype), layout) for width in (6, 4)]
    want = wide(*caches)
    call("KVCaching", *caches, *new, np.array([6, 1], "i4"))
    call("PagedCaching", *caches, *(rows[:, :, 0] for rows in new), np.array([-1, 13], "i8"))
    for cache, expected, rows in zip(caches, want, wide(*new), strict=True):
        expected[0, :, 6:8], expected[1, :, 1:3] = rows
        expected[1, :, 5] = rows[1, :, 0]
        np.testing.assert_array_equal(cache.astype(F64), expected)


@EACH_FLOAT
@pytest.mark.parametrize(("index", "alibi"), [("i4", False), ("u4", True), ("i8", True)])
@pytest.mark.parametrize("queries", [(1, 1), (3, 2)], ids=["decode", "prefill"])
def test_paged_attention(dtype, index, alibi, queries):
    caches = [laid(normal(5, 2, 4, width, dtype=dtype), "padded") for width in (24, 16)]
    tables, lengths = np.array([[3, 0, 4], [1, 999, 999]], index), np.array([10, 3], index)
    starts, slopes = np.cumsum([0, *queries]).astype(index), uniform(4) if alibi else None
    q = laid(normal(sum(queries), 4, 24, dtype=dtype), "padded")
    stem, packing = ("PagedAttention", []) if len(q) == 2 else ("PagedAttentionPrefill", [starts])
    out = blank((len(q), 4, 16), dtype)
    call(stem, out, q, *caches, tables, lengths, *packing, slopes, create=floats(0.25))
    for s, length in enumerate(lengths.tolist()):
        t, rows = np.arange(length), slice(starts[s], starts[s + 1])
        k, v = (cache[tables[s, t // 4], :, t % 4].swapaxes(0, 1) for cache in caches)
        check(out[rows], attend(q[rows], k, v, 0.25, slopes), SUMMED)


def best(scores, count):
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


@EACH_FLOAT
@pytest.mark.parametrize(("topk", "norm"), [(1, 0), (8, 1), (8, 0), (60, 7)])
def test_topksoftmax(dtype, topk, norm):
    x, values, indices = (
        normal(5, 70, dtype=dtype)[:, :60],
        blank((5, topk)),
        blank((5, topk), "i4"),
    )
    call("Topksoftmax", values, indices, x, run=[c_size_t(topk), norm])
    np.testing.assert_array_equal(indices, best(x.astype(F64), topk))
    want = np.take_along_axis(softmax(x.astype(F64)), indices, 1)
    check(values, want / (want.sum(1, keepdims=True) if norm else 1), SUMMED)


@EACH_FLOAT
@pytest.mark.parametrize("topk", [2, 8, 256])
def test_topkrouter(dtype, topk):
    x, bias = normal(3, 300, dtype=dtype)[:, :256], normal(256) / 2
    values, indices = blank((3, topk)), blank((3, topk), "i4")
    call("Topkrouter", values, indices, x, bias, run=[c_float(2), c_size_t(topk)])
    affinities = sigmoid(x.astype(F64))
    scores = (affinities + bias).reshape(3, 8, 32)
    losers = best(np.sort(scores)[..., -2:].sum(-1), 8)[:, 4:]
    np.put_along_axis(scores, losers[..., None], 0, 1)
    np.testing.assert_array_equal(indices, best(scores.reshape(3, 256), topk))
    chosen = np.take_along_axis(affinities, indices, 1)
    check(values, 2 * chosen / (chosen.sum(1, keepdims=True) + 1e-9), SUMMED)


@ON_BOTH
def test_a_llama_layer_in_place_on_fused_buffers(device):
    fused = normal(3, 8 * 16, dtype=F16)
    heads, w = fused.reshape(3, 8, 16), uniform(16, dtype=F16)
    q, rest = heads[:, :4], heads[:, 4:].copy()
    want = rms_norm(*wide(q, w))
    check(call("RMSNorm", q, q, w, create=floats(1e-5), device=device), want, NORM)
    tables = np.array([7, 8, 9], "u4"), uniform(10, 8, dtype=F16), uniform(10, 8, dtype=F16, seed=1)
    want = rope(q, *tables, 0)
    check(call("RoPE", q, q, *tables, create=[0], device=device), want, SUMMED)
    np.testing.assert_array_equal(heads[:, 4:], rest)

    bias = np.broadcast_to(uniform(5, dtype=F16), (4, 3, 5))
    scores = call("Rearrange", blank(bias.shape, F16), bias, device=device)
    a, b = q.swapaxes(0, 1), normal(5, 4, 16, dtype=F16).transpose(1, 2, 0)
    want = np.matmul(*wide(a, b)) / 4 + bias
    check(call("Gemm", scores, a, b, run=floats(0.25, 1), device=device), want, SUMMED)
    want = softmax(np.where(np.tri(3, 5, 2), scores.astype(F64), -np.inf))
    check(call("CausalSoftmax", scores, scores, device=device), want, SUMMED)

    gate, up = fused[:, :64], fused[:, 64:]
    want = ELEMENTWISE["SwiGLU"][1](*wide(up, gate))
    check(call("SwiGLU", gate, up, gate, device=device), want, LOOSE)
    numbers = (0.62, 0.9, 5, 1)
    token = call("RandomSample", blank((), "i8"), up[0], run=draw_extras(*numbers), device=device)
    assert token == draw(up[0], *numbers)
