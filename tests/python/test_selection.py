"""topk, nonzero, random_sample and the routers: edges, PyTorch's keywords, and what is refused."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from devices import is_stand_in, on_accelerators
from numerics import BF16, F32, F64, assert_same_bits, normal
from table.selection import ordering

INF, NAN = np.inf, np.nan
X = np.ones((3, 8), F32)
DRAW = {"logits": X, "temperature": 1, "top_p": 1, "top_k": 2, "seed": 0.5}
GOOD = {
    "topk": {"input": X, "k": 2},
    "nonzero": {"input": X},
    "random_sample": DRAW,
    "topk_softmax": {"x": X, "topk": 2},
    "topk_router": {"x": X, "bias": X[0]},
}
BAD = [
    ("topk", {"k": 9}, ValueError, "k"),
    ("topk", {"k": -1}, ValueError, "k"),
    ("topk", {"dim": 2}, IndexError, "dim"),
    ("topk", {"out": (X[:, :2].copy(), X[:, :2].copy())}, TypeError, "indices"),
    ("topk", {"out": (X[:, :2], np.zeros((3, 2), int))}, ValueError, "values"),
    ("nonzero", {"out": np.zeros((23, 2), int)}, ValueError, "indices"),
    ("nonzero", {"out": np.zeros((24, 2), int), "as_tuple": True}, TypeError, "out"),
    ("nonzero", {"as_tuple": 1}, TypeError, "as_tuple"),
    ("random_sample", {"temperature": -1}, ValueError, "temperature"),
    ("random_sample", {"top_p": NAN}, ValueError, "top_p"),
    ("random_sample", {"seed": 1.0}, ValueError, "seed"),
    ("random_sample", {"dtype": "float32"}, TypeError, "dtype"),
    ("random_sample", {"logits": np.ones(129, F32), "dtype": "int8"}, TypeError, "dtype"),
    ("topk_softmax", {"topk": 9}, ValueError, "topk"),
    ("topk_softmax", {"x": X.astype(int)}, TypeError, "x"),
    ("topk_router", {"bias": X[0, :7]}, ValueError, "bias"),
    ("topk_router", {"bias": X[0].astype(F64)}, TypeError, "bias"),
    ("topk_router", {"groups": 3}, ValueError, "groups"),
    ("topk_router", {"topk_groups": 9}, ValueError, "topk_groups"),
]


@pytest.mark.parametrize(("name", "changes", "error", "operand"), BAD)
def test_bad_call(name, changes, error, operand):
    with pytest.raises(error, match=f"^{name}: {operand}: expected "):
        getattr(sw, name)(**GOOD[name] | changes)


def test_topk_of_special_values(ops):
    x = np.array([0.0, NAN, -INF, -0.0, INF, -NAN, 1e-45, 0.0], F32)
    values, indices = ops.topk(x, 8)
    assert indices.tolist() == [1, 5, 4, 6, 0, 3, 7, 2]
    assert_array_equal(values.view("u4"), x[indices].view("u4"))
    assert ops.topk(x, 7, largest=False)[1].tolist() == [2, 0, 3, 7, 6, 4, 1]


ARRANGEMENTS = {
    "rising": np.arange,
    "falling": lambda n: -np.arange(n),
    "equal": np.zeros,
    "three_levels": lambda n: np.arange(n) * 7 % 3,
    "hidden": lambda n: np.where(np.arange(n) % 999 == 998, 1, -INF),
    "nan": lambda n: np.where(np.arange(n) % 3 == 2, NAN, normal(n)),
}


@on_accelerators(dtype=[F32], arrangement=["three_levels", "nan"])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_topk_at_every_threshold(arrangement, dtype, ops):
    lengths, counts = (33, 513, 1024, 2049, 9001), (1, 2, 17, 32, 33, 64, 65, 128, 129, 1025)
    if ops.device != "cpu":
        lengths, counts = (1023, 1024, 2049), (1, 33, 1025)
    for length, largest in itertools.product(lengths, (True, False)):
        x = ARRANGEMENTS[arrangement](length).astype(dtype)
        want = ordering(x, largest=largest)
        for k in (*(k for k in counts if k < length), length):
            assert_array_equal(ops.topk(x, k, largest=largest)[1], want[:k])


def test_topk_of_the_extreme_integers(ops):
    info = np.iinfo("int64")
    x = np.tile(np.array([info.min, 0, info.max]), 700)
    for k, largest in itertools.product((5, 701, 2000), (True, False)):
        assert_array_equal(ops.topk(x, k, largest=largest)[1], ordering(x, largest=largest)[:k])


def test_topk_as_in_torch(torch):
    x = torch.randperm(120).reshape(4, 5, 6)
    for input, k, keywords in (
        (x, 3, {}),
        (x.float(), 4, {"dim": 0, "largest": False}),
        (x.bfloat16(), 0, {"dim": -2}),
        (x.to(torch.uint8)[:0], 2, {}),
        *((x[0, 0, 0], k, {"dim": dim}) for k in (0, 1) for dim in (0, -1)),
    ):
        got, want = sw.topk(input, k, **keywords), torch.topk(input, k, **keywords)
        torch.testing.assert_close((got.values, got.indices), tuple(want), rtol=0, atol=0)
    assert torch.equal(sw.topk(x, 2, 1, True, False).values, torch.topk(x, 2, 1).values)


def test_nonzero_of_special_values(ops):
    for dtype in (F32, BF16):
        x = np.array([-0.0, NAN, 0.0, 1e-39, -INF], dtype)
        assert ops.nonzero(x).tolist() == [[1], [3], [4]]
    assert ops.nonzero(np.array([0, 2, 128], "uint8").view(bool)).tolist() == [[1], [2]]


def test_nonzero_as_tuple(ops):
    x = normal(3, 4, 5) > 0
    for input in (x, x[:0], x & False, np.array(True), np.array(False)):
        got = ops.nonzero(input, as_tuple=True)
        assert_array_equal(got, np.atleast_1d(input).nonzero(), strict=True)


def test_nonzero_as_in_torch(torch):
    for x in (torch.randn(4, 5).relu().T, torch.tensor(3), torch.tensor(0.0), torch.ones(2, 0)):
        for as_tuple in (False, True):
            want = torch.nonzero(x, as_tuple=as_tuple)
            torch.testing.assert_close(sw.nonzero(x, as_tuple=as_tuple), want)
        out = torch.empty(0, dtype=torch.int64)
        assert sw.nonzero(x, out=out) is out
        assert torch.equal(out, torch.nonzero(x))


@pytest.mark.parametrize("density", [0, 1e-4, 0.5, 1])
def test_nonzero_on_any_threads(density):
    x = np.random.default_rng(0).random((7, 1, 3001, 19)) < density
    for threads in (1, 2, 7):
        sw.set_num_threads(threads)
        assert_array_equal(sw.nonzero(x), np.argwhere(x))


@pytest.mark.parametrize("on", sw.devices())
@pytest.mark.parametrize("size", [None, 5])
def test_a_plan_of_nonzero_has_a_bound_and_a_count(size, on):
    x = normal(90, 100) > 0
    want = np.argwhere(x)
    input = sw.asarray(x, device=on)
    out = sw.asarray(np.full((size or x.size, 2), -1), device=on), sw.empty((), "int64", on)
    sw.plan("nonzero", input, size=size)(input, out=out)
    assert out[1].item() == len(want)
    assert_array_equal(out[0].numpy()[: len(want)], want[:size])
    assert (out[0].numpy()[len(want) :] == -1).all()


def test_nonzero_never_allocates_its_bound():
    x = np.zeros((1000, 1000), bool)
    x[5, 7] = True
    tracemalloc.start()
    got = sw.nonzero(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert got.tolist() == [[5, 7]]
    assert peak < 10_000


def test_non_zero():
    x = normal(5, 6) > 0
    assert_same_bits(sw.cann.non_zero(x), np.argwhere(x))
    assert_same_bits(sw.cann.non_zero(x, True, "int32"), np.argwhere(x).T.astype("int32"))
    with pytest.raises(TypeError, match="dtype: expected int32 or int64, got int16"):
        sw.cann.non_zero(x, dtype="int16")


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        *(({"top_k": k}, [1, 4, 2, 3]) for k in (-1, 0, 4, 99)),
        ({"top_p": 7.5}, [1, 4, 2, 3]),
        # Unlike in sample, top_p is a share of everything, and cuts a token in two.
        ({"top_p": 0.5}, [0, 4, 0, 1]),
        ({"top_k": 2, "top_p": 0.6}, [0, 4, 0, 2]),
        ({"top_k": 2, "top_p": 0.8}, [0, 4, 0, 3]),
        *((greedy, [0, 1, 0, 0]) for greedy in ({"top_p": 0}, {"top_k": 1}, {"temperature": 0})),
    ],
    ids=str,
)
def test_random_sample(options, weights, ops):
    draws = 30 if is_stand_in(ops.device) else 210
    logits = np.broadcast_to(np.log([0.1, 0.4, 0.2, 0.3]).astype(F32), (draws, 4))
    seeds = (np.arange(draws) + 0.5) / draws
    options = {"temperature": 1, "top_p": 1, "top_k": 0} | options
    picks = ops.random_sample(logits, seed=seeds, dtype="uint8", **options)
    assert picks.dtype == np.uint8
    shares = np.bincount(picks, minlength=4) / draws
    assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0, atol=1 / draws)


def test_random_sample_in_cann():
    logits = np.array([1, 5, 5, 5], "float16")
    assert [sw.cann.random_sample(logits, 1, 1, 2, seed) for seed in (0, 0.5, 0.51)] == [1, 1, 2]
    for name, value in (("top_p", 0), ("top_k", 0)):
        with pytest.raises(ValueError, match=f"^random_sample: {name}: "):
            sw.cann.random_sample(**DRAW | {name: value})


def test_the_router_gives_other_groups_the_score_zero(ops):
    """So where the best groups' scores are negative, their experts lose."""
    bias = np.array([-3, -3, -1, -2, -4, -4], F32)
    values, indices = ops.topk_router(np.zeros((1, 6), F32), bias, 3.0, 5, 3, 1)
    assert indices.tolist() == [[0, 1, 4, 5, 2]]
    assert_allclose(values, 0.6, rtol=1e-6)


def test_the_routers_under_their_other_names():
    assert (sw.topksoftmax, sw.topkrouter) == (sw.topk_softmax, sw.topk_router)
