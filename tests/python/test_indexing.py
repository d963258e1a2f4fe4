"""Operators that follow indices: PyTorch's keywords, CANN's rules, and what is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stridewise as sw
from devices import Operators, on_accelerators
from numerics import BF16, F16, F32, assert_close, assert_same_bits, normal
from test_errors import assert_refused

X, IDS = np.ones((3, 4), F32), np.array([2, 0])
GOOD = {
    "embedding": {"input": IDS, "weight": X},
    "embedding_backward": {"grad": X[:2], "input": IDS, "weight": X},
    "index_select": {"input": X, "dim": 0, "index": IDS},
    "gather_v2": {"x": X, "indices": np.array([0, 3, 1]), "axis": 1},
}
WRAPS = {"negative_index_support": True}
BAD = [
    ("embedding_backward", {"grad": X}, ValueError, "grad | [2, 4] | [3, 4]"),
    ("embedding_backward", {"grad": X[:2].astype(F16)}, TypeError, "grad | float32 | float16"),
    ("embedding_backward", {"weight": X.astype(int)}, TypeError, "weight | floating | int64"),
    ("embedding_backward", {"input": IDS + 1}, IndexError, "input | 3 rows | 3"),
    ("embedding_backward", {"input": IDS - 1}, IndexError, "input | 3 rows | -1"),
    ("embedding_backward", {"padding_idx": -4}, IndexError, "padding_idx | 3 rows | -4"),
    ("embedding_backward", {"max_norm": 1.0}, ValueError, "max_norm | None | "),
    ("embedding_backward", {"sparse": True}, ValueError, "sparse | False | "),
    ("index_select", {"index": IDS + 1}, IndexError, "index | 3 elements | 3"),
    ("index_select", {"index": IDS - 1}, IndexError, "index | 3 elements | -1"),
    ("index_select", {"index": IDS[None]}, ValueError, "index | 1 axes | [1, 2]"),
    ("index_select", {"index": IDS * 1.0}, TypeError, "index | integer | float64"),
    ("index_select", {"dim": 2}, IndexError, "dim | -2 to 1 | 2"),
    ("index_select", {"input": X[0, 0, ...]}, ValueError, "index | one index | [2]"),
    ("gather_v2", {"indices": np.array([0, -1, 0])}, IndexError, "indices | 4 elements | -1"),
    ("gather_v2", {"indices": np.array([0, -5, 0])} | WRAPS, IndexError, "indices | 4 | -5"),
    ("gather_v2", {"indices": np.array([0, 4, 0])} | WRAPS, IndexError, "indices | 4 | 4"),
    ("gather_v2", {"indices": np.full(3, 2**64 - 1, "u8")} | WRAPS, IndexError, "indices | 4 | 18"),
    ("gather_v2", {"axis": -3}, IndexError, "axis | -2 to 1 | -3"),
    ("gather_v2", {"axis": 0, "batch_dims": 1}, ValueError, "batch_dims | 0 to 0 | 1"),
    ("gather_v2", {"batch_dims": -2}, ValueError, "batch_dims | 0 to 1 | -2"),
    ("gather_v2", {"indices": IDS, "batch_dims": 1}, ValueError, "indices | [3] | [2]"),
    ("gather_v2", {"indices": np.zeros([1] * 16, int)}, ValueError, "out | 16 axes | 17"),
]


@pytest.mark.parametrize("row", BAD, ids=lambda row: f"{row[0]}-{row[3]}")
def test_bad_call(row):
    assert_refused(*row, GOOD[row[0]])


def test_skipping_needs_rows_to_keep():
    with pytest.raises(ValueError, match=r"^embedding: out: .*skip_out_of_range"):
        sw.embedding(IDS, X, skip_out_of_range=True)


@pytest.mark.parametrize("index", [3, -1, 2**32, -(2**63)])
def test_a_bad_index_changes_nothing(index, ops):
    ids, dst = np.array([1, index, 0]), normal(3, 4)
    for call in (
        lambda: ops.add_rows(dst, X, ids),
        lambda: ops.index_select(X, 0, ids, out=dst),
        lambda: ops.embedding_backward(X, ids, X, out=dst),
    ):
        with pytest.raises(IndexError, match=f"got {index}"):
            call()
        assert_same_bits(dst, normal(3, 4))
    ops.embedding(ids, X, skip_out_of_range=True, out=dst)
    assert_same_bits(dst, np.stack([X[0], normal(3, 4)[1], X[0]]))


def test_an_empty_table_skips_everything(ops):
    out = normal(2, 4)
    ops.embedding(IDS, X[:0], skip_out_of_range=True, out=out)
    assert_same_bits(out, normal(2, 4))


def test_add_rows_refuses():
    dst = np.zeros((1, 2, 4), F32)
    for arguments, error, operand in (
        ((dst, X[:, :3], IDS), ValueError, "src"),
        ((dst, X.astype(F16), IDS), TypeError, "src"),
        ((dst, X, np.zeros(3, int)), ValueError, "idx"),
        ((dst, X, IDS * 1.0), TypeError, "idx"),
        ((np.broadcast_to(dst, (2, 2, 4)), X, IDS), ValueError, "dst"),
    ):
        with pytest.raises(error, match=f"^add_rows: {operand}: "):
            sw.add_rows(*arguments)
    assert not dst.any()


def test_cann_names():
    dst = np.zeros((1, 2, 4), F32)
    assert sw.cann.add_rows(dst, normal(3, 4), IDS[None].astype("uint32")) is dst
    assert_same_bits(dst[0], normal(3, 4)[IDS])
    x, indices = normal(2, 3, 4), np.array([[[1, -4]], [[3, 0]]], "int32")
    want = np.stack([x[i][:, indices[i]] for i in range(2)])
    assert_same_bits(sw.cann.gather_v2(x, indices, -1, -2, True), want)
    assert_same_bits(sw.cann.rearrange(x.T), x.T)


def test_bits_are_copied_as_they_are(ops):
    signalling = np.array([0x7F81, 0xFFA5, 0x8000], "uint16")
    got = ops.index_select(signalling.view(BF16), 0, np.array([2, 1, 0]))
    assert_array_equal(got.view("uint16"), signalling[::-1])


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2, "scale_grad_by_freq": True}], ids=str)
def test_embedding_and_its_gradient_as_in_torch(options, torch):
    ids, grad = torch.randint(7, (5, 30)), torch.randn(5, 30, 9, dtype=torch.float64)
    weight = torch.randn(8, 9, dtype=torch.float64, requires_grad=True)
    want = torch.nn.functional.embedding(ids, weight, **options)
    want.backward(grad)
    assert torch.equal(sw.embedding(ids, weight.detach(), **options), want)
    got = sw.embedding_backward(grad, ids, weight.detach(), **options)
    torch.testing.assert_close(got, weight.grad)


def test_index_select_as_in_torch(torch):
    for shape, dim, index in (
        ((), 0, [0]),
        ((), -1, 0),
        ((3, 0), 0, [2]),
        ((3, 0), 1, []),
        ((2, 3), 1, 2),
    ):
        x, index = torch.randn(shape), torch.tensor(index, dtype=torch.int32)
        assert torch.equal(sw.index_select(x, dim, index), torch.index_select(x, dim, index))


@on_accelerators(dtype=[F32])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_one_token_100_000_times(dtype, ops):
    """A running total would be off by far more, in float32 too."""
    count = 100_000 if ops.device == "cpu" else 33_000
    row = np.array([100.1, -0.3], dtype)
    got = ops.embedding_backward(
        np.tile(row, (count, 1)), np.ones(count, int), np.tile(row, (3, 1))
    )
    assert_close(got, np.outer([0, count, 0], row.astype(float)), ulps=16)


def gradient_arguments():
    ids = np.minimum(np.random.default_rng(0).zipf(1.5, 3000), 99)
    return normal(3000, 40), ids, normal(100, 40)


def test_the_gradient_has_the_same_bits_on_any_threads():
    sw.set_num_threads(1)
    want = sw.embedding_backward(*gradient_arguments())
    for threads in (2, 3, 7):
        sw.set_num_threads(threads)
        assert_same_bits(sw.embedding_backward(*gradient_arguments()), want)


def test_the_gradient_has_the_same_bits_on_any_device(device):
    want = sw.embedding_backward(*gradient_arguments())
    assert_same_bits(Operators(device).embedding_backward(*gradient_arguments()), want)


def test_rows_that_lie_over_2_31_elements_apart():
    step = 2**30 + 64
    rows = np.lib.stride_tricks.as_strided(np.empty(2 * step + 64, F16), (3, 64), (2 * step, 2))
    rows[:] = packed = normal(3, 64, dtype=F16)
    ids = np.array([2, 0, 2])
    assert_same_bits(sw.index_select(rows, 0, ids), packed[ids])
    assert_same_bits(sw.index_select(rows.T, 1, ids), packed[ids].T)
    assert_same_bits(
        sw.embedding_backward(rows, ids, rows), sw.embedding_backward(packed, ids, rows)
    )
    assert_array_equal(sw.topk(rows, 2, 0).indices, sw.topk(packed, 2, 0).indices)
    assert_array_equal(sw.nonzero(rows[:, 5]), np.argwhere(packed[:, 5]))
    assert_same_bits(sw.add_rows(rows, packed, ids), packed + packed[ids])
