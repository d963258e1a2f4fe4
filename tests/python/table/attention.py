"""Attention."""

import numpy as np

import references as ref
from numerics import BOOL
from table.model import (
    INF,
    NAN,
    Op,
)

# Heads, key heads, queries, keys, and the widths of keys and values.
HEADS = (
    *((1, 1, 1, 1, 1, 1), (2, 2, 3, 0, 8, 8), (9, 3, 1, 257, 64, 64), (4, 1, 2, 600, 33, 17)),
    *((2, 2, 65, 61, 16, 24), (6, 2, 23, 121, 64, 64), (1, 1, 130, 130, 7, 80)),
    *((40, 1, 1, 59, 16, 16), (2, 1, 9, 3, 32, 32), (10, 1, 13, 60, 8, 5)),
)


def attention(variant, mask=None, like_torch=True, **keywords):
    def arguments(t, heads, key_heads, queries, keys, width, value_width):
        result = {
            "query": t(2, heads, queries, width, spread=1),
            "key": t(2, key_heads, keys, width, spread=1),
            "value": t(2, key_heads, keys, value_width),
            "enable_gqa": heads != key_heads,
        }
        if mask == "bool":
            # Whole blocks of keys are hidden too.
            result["attn_mask"] = t(heads, queries, keys, dtype=BOOL) & (np.arange(keys) % 300 < 50)
        if mask == "additive":
            bias = t(2, 1, queries, keys, spread=1)
            hidden = t(queries, keys, dtype=BOOL)
            result["attn_mask"] = np.where(hidden, bias.dtype.type(-INF), bias)
        return result | keywords

    def roundings(value, **_):
        return 32 * np.nanmax(value, initial=0)

    return Op(
        f"scaled_dot_product_attention.{variant}",
        HEADS,
        arguments,
        ref.attention,
        roundings=roundings,
        specials=(NAN, 0.0),
        like_torch=like_torch,
        probes_engine=variant == "mask_and_causal",
    )


ROWS = (
    attention("plain"),
    attention("causal", is_causal=True, scale=0.125),
    attention("cached", is_causal="bottom_right", like_torch=False),
    attention("window", is_causal="bottom_right", window=20, like_torch=False),
    attention("bool_mask", "bool"),
    attention("additive_mask", "additive"),
    attention("mask_and_causal", "bool", is_causal="bottom_right", like_torch=False),
)
