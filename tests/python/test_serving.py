"""What the operators on caches promise beyond the operator table."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import references as ref
import stridewise as sw
from numerics import F16, F32, assert_close, assert_same_bits, normal, widened
from stridewise import cann
from table.model import Draw
from table.serving import paged_arguments


def paged(queries, lengths, page=16, heads=4, key_heads=2, width=16):
    draw = Draw(F32, "plain", (), 0)
    arguments = paged_arguments(draw, heads, key_heads, width, width, page, queries, lengths)
    integers = ("block_tables", "seq_lens", "cum_seq_lens_q")
    return arguments | {name: arguments[name].astype(np.int32) for name in integers}


def decoding(lengths, **shape):
    arguments = paged((1,) * len(lengths), lengths, **shape)
    del arguments["cum_seq_lens_q"]
    return arguments


@pytest.mark.parametrize(
    ("name", "index", "value", "error"),
    [
        ("seq_lens", 1, -1, IndexError),
        ("seq_lens", 2, 65, IndexError),
        ("block_tables", (0, 0), -1, IndexError),
        ("block_tables", (2, 2), 7, IndexError),
        ("cum_seq_lens_q", 0, 1, ValueError),
        ("cum_seq_lens_q", 1, -3, ValueError),
        ("cum_seq_lens_q", 1, 2**31 - 1, ValueError),
        ("cum_seq_lens_q", 2, 1, ValueError),
        ("cum_seq_lens_q", 2, 8, ValueError),  # more queries than tokens
        ("cum_seq_lens_q", 3, 11, ValueError),
        ("cum_seq_lens_q", 3, 13, ValueError),
    ],
)
def test_bad_lengths_and_tables_write_nothing(ops, name, index, value, error):
    calls = {"paged_attention_prefill": paged((2, 1, 9), (20, 5, 33))}
    if name != "cum_seq_lens_q":
        calls["paged_attention"] = decoding((20, 5, 33))
    for operator, arguments in calls.items():
        arguments[name][index] = value
        out = np.ones_like(arguments["q"])

        def call(operator=operator, arguments=arguments, out=out):
            getattr(ops, operator)(**arguments, out=out)
            sw.synchronize(ops.device)

        with pytest.raises(error, match=f"{operator}: {name}: expected .*, got "):
            call()
        assert_array_equal(out, 1)


def test_a_length_that_reaches_an_unset_entry_is_refused():
    arguments = decoding((32,))
    arguments["seq_lens"] += 1
    with pytest.raises(IndexError, match="block_tables: expected numbers of pages in a cache of 4"):
        sw.paged_attention(**arguments)


def test_parts_of_several_chunks_agree_with_the_reference():
    """So many heads of keys that each gets few parts."""
    arguments = decoding((1500, 3, 700), heads=300, key_heads=300, width=2)
    arguments["alibi_slopes"] = np.linspace(0, 0.02, 300, dtype=F32)
    want = ref.paged_attention(**{name: widened(value) for name, value in arguments.items()})
    got = sw.paged_attention(**arguments)
    assert_close(got, want, 0.5, 32 * 8)
    for threads in (1, 3):
        sw.set_num_threads(threads)
        assert_same_bits(sw.paged_attention(**arguments), got)


def test_the_workspace_does_not_follow_the_width_of_the_tables():
    def workspace_bytes(columns):
        arguments = decoding((5, 9)) | {"block_tables": np.zeros((2, columns), np.int32)}
        return sw.plan("paged_attention", **arguments).workspace_bytes

    assert workspace_bytes(2**14) == workspace_bytes(2**18)


def test_batch_invariant_prefill_decoding_and_dense_attention_agree(ops):
    sw.set_batch_invariant(True)
    arguments = paged((3, 40), (9, 150), page=7)
    prefill = ops.paged_attention_prefill(**arguments)
    table, q = arguments["block_tables"][1], arguments["q"][3:]
    caches = arguments["k_cache"], arguments["v_cache"]
    lengths = np.arange(111, 151, dtype=np.int32)
    assert_same_bits(ops.paged_attention(q, *caches, np.tile(table, (40, 1)), lengths), prefill[3:])
    keys, values = (np.concatenate(cache[table[:22]], 1)[:, :150] for cache in caches)
    dense = ops.scaled_dot_product_attention(
        q.swapaxes(0, 1), keys, values, is_causal="bottom_right", enable_gqa=True
    )
    assert_same_bits(dense.swapaxes(0, 1), prefill[3:])


def test_a_cache_with_the_heads_inside_the_tokens_is_written_and_read_as_a_view(ops):
    """[pages, key or value, page_size, heads, d], with both caches in one allocation."""
    memory = np.full((4, 2, 16, 2, 16), np.nan, F32)
    caches = memory[:, 0].swapaxes(1, 2), memory[:, 1].swapaxes(1, 2)
    q, k, v = normal(20, 4, 16), *normal(2, 20, 2, 16)
    table, tokens = np.array([[3, 1]], np.int32), np.arange(20)
    ops.paged_caching(*caches, k, v, table[0, tokens // 16] * 16 + tokens % 16)
    got = ops.paged_attention_prefill(q, *caches, table, np.int32([20]), np.int32([0, 20]))
    dense = (widened(tensor).swapaxes(0, 1) for tensor in (q, k, v))
    want = ref.attention(*dense, is_causal=True, enable_gqa=True)
    assert_close(got, want.swapaxes(0, 1), 0.5, 32 * 4)


@pytest.mark.parametrize(
    ("operator", "shape", "name", "indices"),
    [
        ("kv_caching", (2, 2, 3, 8), "past_lens", [0, 6]),
        ("kv_caching", (2, 2, 3, 8), "past_lens", [0, -1]),
        ("paged_caching", (3, 2, 8), "slot_mapping", [0, -1, 16]),
    ],
)
def test_a_bad_place_leaves_both_caches_as_they_were(ops, operator, shape, name, indices):
    caches = np.zeros((2, 2, 2, 8, 8), F32)

    def call():
        getattr(ops, operator)(*caches, *normal(2, *shape), np.array(indices))
        sw.synchronize(ops.device)

    with pytest.raises(IndexError, match=f"{name}: expected .*, got {indices[-1]}"):
        call()
    assert not caches.any()


def cached_arguments():
    tensors = {"q": normal(4, 3, 8), "k": normal(2, 3, 8), "v": normal(2, 3, 8, seed=1)}
    return tensors | {"k_cache": normal(2, 9, 8), "v_cache": normal(2, 9, 8, seed=1), "pos": 5}


@pytest.mark.parametrize("mask", ["causal", "none", None])
def test_cann_attention_kv_cached_is_torchs_attention_on_the_caches(mask, torch):
    q, k, v, *caches = (torch.from_numpy(t) for t in [*cached_arguments().values()][:5])
    keys, values = (torch.cat([c[:, :5], new], 1) for c, new in zip(caches, (k, v), strict=True))
    visible = torch.ones(3, 8, dtype=torch.bool).tril(5 if mask == "causal" else 8)
    want = torch.nn.functional.scaled_dot_product_attention(
        q, keys, values, visible, enable_gqa=True
    )
    out = torch.empty(3, 4, 8).transpose(0, 1)  # tokens first
    assert cann.attention_kv_cached(q, k, v, *caches, 5, mask, out=out) is out
    torch.testing.assert_close(out, want)
    torch.testing.assert_close([cache[:, :8] for cache in caches], [keys, values], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"pos": 7}, IndexError, "pos: expected room for 3 rows in caches of 9, got 7"),
        ({"pos": -1}, IndexError, "pos: expected room"),
        ({"q": normal(3, 3, 8)}, ValueError, "k_cache: expected a number of heads that divides"),
        ({"v": normal(2, 2, 8)}, ValueError, "v: expected shape [2, 3, 8]"),
        ({"k": normal(2, 3, 8, dtype=F16)}, TypeError, "k: expected dtype float32"),
        ({"v_cache": normal(2, 8, 8)}, ValueError, "v_cache: expected shape [2, 9, 8]"),
        ({"window": 2}, ValueError, "mask: expected 'causal'"),
        ({"window": 0, "mask": "causal"}, ValueError, "window: expected 1 or more"),
        ({"out": normal(3, 4, 8)}, ValueError, "out: expected shape [4, 3, 8]"),
    ],
)
def test_refused_cached_attention_writes_nothing(change, error, message):
    arguments = cached_arguments() | change
    before = {name: arguments[name].copy() for name in ("k_cache", "v_cache")}
    with pytest.raises(error, match=re.escape(message)):
        sw.attention_kv_cached(**arguments)
    for name, cache in before.items():
        assert_array_equal(arguments[name], cache)


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("q", lambda t: t[0], ValueError),
        ("k_cache", lambda t: t[..., :8], ValueError),
        ("v_cache", lambda t: t[1:], ValueError),
        ("v_cache", lambda t: t.astype(F16), TypeError),
        ("block_tables", lambda t: t.astype(F32), TypeError),
        ("seq_lens", lambda t: t[1:], ValueError),
        ("cum_seq_lens_q", lambda t: t[1:], ValueError),
        ("alibi_slopes", lambda t: t[1:], ValueError),
        ("alibi_slopes", lambda t: t.astype(np.int32), TypeError),
    ],
)
def test_bad_paged_shapes_and_dtypes(name, change, error):
    arguments = paged((2, 1), (20, 5)) | {"alibi_slopes": normal(4)}
    with pytest.raises(error, match=f"paged_attention_prefill: {name}: expected"):
        sw.paged_attention_prefill(**arguments | {name: change(arguments[name])})


def test_a_new_position_needs_no_new_kernel(device):
    q, k, *caches = (sw.empty((2, rows, 16), "float32", device=device) for rows in (1, 1, 700, 700))
    plans = [sw.plan("attention_kv_cached", q, k, k, *caches, pos, "causal") for pos in (0, 5, 699)]
    assert plans[0].sources() == plans[1].sources() == plans[2].sources()
