"""Caches of keys and values."""

import numpy as np

import references as ref
from numerics import F32
from table.attention import bounded_by
from table.model import NAN, Op

# Heads, key heads, the widths of keys and values, the page size, and each sequence's queries and
# length. Sequences lie on both sides of the CPU's choice of strategy.
PAGED = (
    (1, 1, 1, 1, 1, (1,), (1,)),
    (2, 1, 8, 8, 4, (), ()),
    (8, 2, 64, 64, 16, (1, 3, 4, 0, 21), (257, 16, 4, 9, 130)),
    (3, 3, 33, 17, 7, (70, 1, 12, 13), (71, 600, 12, 61)),
    (6, 1, 16, 32, 1, (2, 0, 9), (35, 0, 9)),
    (40, 1, 24, 16, 128, (1, 5), (129, 128)),
    (2, 1, 576, 512, 3, (1, 7), (20, 8)),
)


def paged_arguments(t, heads, key_heads, width, value_width, page, queries, lengths, window=None):
    """Shuffled pages. Whatever a query must not see is NaN, or is no page at all."""
    columns = max(lengths, default=0) // page + 2
    count = sum(length // page + 1 for length in lengths) + 1
    caches = [t(count, key_heads, page, width, spread=1), t(count, key_heads, page, value_width)]
    dtype = ("uint32", "int32", "int64")[page % 3]
    tables = t.rng.choice([-1, count, 2**31 - 1], (len(lengths), columns))
    free, unseen = list(t.rng.permutation(count)), np.ones((count, page), bool)
    for table, own, length in zip(tables, queries, lengths, strict=True):
        tokens = np.arange(max(length - own - window + 1, 0) if window else 0, length if own else 0)
        for entry in np.unique(tokens // page):
            table[entry] = free.pop()
        unseen[table[tokens // page], tokens % page] = False
    for cache in caches:
        if cache.flags.writeable:
            cache.swapaxes(1, 2)[unseen] = NAN
    return {
        "q": t(sum(queries), heads, width, spread=1),
        "k_cache": caches[0],
        "v_cache": caches[1],
        "block_tables": tables.astype(dtype),
        "seq_lens": np.array(lengths, dtype),
        "cum_seq_lens_q": np.cumsum((0, *queries)).astype(dtype),
    }


def paged(label, **keywords):
    packed = "prefill" in label

    def arguments(t, *size):
        *shape, queries, lengths = size
        queries = queries if packed else (1,) * len(lengths)
        result = paged_arguments(t, *shape, queries, lengths, keywords.get("window"))
        if not packed:
            del result["cum_seq_lens_q"]
        if label.endswith("alibi"):
            result["alibi_slopes"] = (0.5 ** np.linspace(1, 8, size[0])).astype(F32)
        return result | keywords

    return Op(
        label,
        PAGED,
        arguments,
        ref.paged_attention,
        like_torch=False,
        **bounded_by("v_cache", "return_lse" in keywords),
    )


# Heads, key heads, new tokens, their position, the capacity, and the widths of keys and values.
CACHED = (
    *((1, 1, 1, 0, 1, 1, 1), (2, 1, 0, 3, 3, 8, 8), (8, 2, 1, 257, 300, 32, 32)),
    *((6, 3, 23, 50, 73, 16, 24), (2, 2, 65, 0, 70, 7, 5)),
)


def cached(variant, **keywords):
    def arguments(t, heads, key_heads, tokens, pos, capacity, width, value_width):
        return keywords | {
            "q": t(heads, tokens, width, spread=1),
            "k": t(key_heads, tokens, width, spread=1),
            "v": t(key_heads, tokens, value_width),
            "k_cache": t(key_heads, capacity, width, spread=1),
            "v_cache": t(key_heads, capacity, value_width),
            "pos": pos,
        }

    def reference(q, k, v, k_cache, v_cache, pos, mask, window=None):
        end = pos + q.shape[1]
        k_cache[:, pos:end], v_cache[:, pos:end] = k, v
        options = {"is_causal": mask == "causal" and "bottom_right", "window": window}
        output = ref.attention(q, k_cache[:, :end], v_cache[:, :end], enable_gqa=True, **options)
        return output, k_cache, v_cache

    def roundings(v, v_cache, **_):
        return 32 * max(np.nanmax(t, initial=0) for t in (v, v_cache)), 0, 0

    return Op(
        f"attention_kv_cached.{variant}",
        CACHED,
        arguments,
        reference,
        ulps=(0.5, 0, 0),
        roundings=roundings,
        specials=(NAN, 0.0),
        like_torch=False,
        updates=("k_cache", "v_cache"),
    )


def kv_caching_arguments(t, batch, heads, tokens, capacity, width, value_width):
    return {
        "k_cache": t(batch, heads, capacity, width),
        "v_cache": t(batch, heads, capacity, value_width),
        "k": t(batch, heads, tokens, width),
        "v": t(batch, heads, tokens, value_width),
        "past_lens": t.indices(capacity - tokens + 1, batch),
    }


def kv_caching(k_cache, v_cache, k, v, past_lens):
    for b, past in enumerate(past_lens.tolist()):
        rows = slice(past, past + k.shape[2])
        k_cache[b, :, rows], v_cache[b, :, rows] = k[b], v[b]
    return k_cache, v_cache


def paged_caching_arguments(t, pages, heads, page, tokens, width, value_width):
    slots = t.rng.permutation(pages * page)[:tokens]
    return {
        "k_cache": t(pages, heads, page, width),
        "v_cache": t(pages, heads, page, value_width),
        "k": t(tokens, heads, width),
        "v": t(tokens, heads, value_width),
        "slot_mapping": np.where(np.arange(tokens) % 5 == 3, -1 - slots, slots),
    }


def paged_caching(k_cache, v_cache, k, v, slot_mapping):
    kept = slot_mapping >= 0
    pages, rows = np.divmod(slot_mapping[kept], k_cache.shape[2])
    k_cache[pages, :, rows], v_cache[pages, :, rows] = k[kept], v[kept]
    return k_cache, v_cache


def writing(name, sizes, arguments, reference):
    updates = ("k_cache", "v_cache")
    return Op(name, sizes, arguments, reference, ulps=0, like_torch=False, updates=updates)


ROWS = (
    paged("paged_attention.plain"),
    paged("paged_attention.alibi", window=300, return_lse=True),
    paged("paged_attention_prefill.plain", scale=0.125),
    paged("paged_attention_prefill.alibi", window=20, return_lse=True),
    cached("window", mask="causal", window=20),
    cached("unmasked", mask="none"),
    writing(
        "kv_caching",
        ((1, 1, 1, 1, 1, 1), (2, 2, 0, 3, 8, 8), (3, 2, 1, 40, 64, 64), (5, 3, 7, 9, 33, 17)),
        kv_caching_arguments,
        kv_caching,
    ),
    writing(
        "paged_caching",
        ((1, 1, 1, 1, 1, 1), (2, 2, 4, 0, 8, 8), (5, 2, 16, 37, 64, 32), (9, 3, 7, 63, 33, 17)),
        paged_caching_arguments,
        paged_caching,
    ),
)
