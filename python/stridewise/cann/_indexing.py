"""Indexing, copying and sampling."""

from typing import Any

from stridewise._adapters.selection import coordinates
from stridewise._operators import add_rows, gather_v2, rearrange
from stridewise._operators import random_sample as _random_sample
from stridewise._types import DTypeLike, TensorLike

__all__ = ["add_rows", "gather_v2", "non_zero", "random_sample", "rearrange"]


def non_zero(
    x: TensorLike,
    transpose: bool = False,
    dtype: DTypeLike = "int64",
    *,
    out: TensorLike | None = None,
) -> Any:
    """The coordinates of the k elements that are not zero: [k, rank], or [rank, k] transposed."""
    return coordinates(x, out, transpose=transpose, dtype=dtype)


def random_sample(
    logits: TensorLike,
    temperature: float,
    top_p: float,
    top_k: int,
    seed: TensorLike | float,
    *,
    out: TensorLike | None = None,
) -> Any:
    """`sw.random_sample`, with top_p above 0 and top_k of 1 or more. `seed` is in [0, 1)."""
    if not top_p > 0:
        raise ValueError(f"random_sample: top_p: expected a number above 0, got {top_p}")
    if top_k < 1:
        raise ValueError(f"random_sample: top_k: expected 1 or more, got {top_k}")
    return _random_sample(logits, temperature, top_p, top_k, seed, out=out)
