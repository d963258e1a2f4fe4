"""Convolution."""

from collections.abc import Sequence
from typing import Any

from stridewise._operators import conv2d
from stridewise._types import TensorLike

__all__ = ["conv"]


def conv(
    x: TensorLike,
    w: TensorLike,
    bias: TensorLike | None = None,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    *,
    out: TensorLike | None = None,
) -> Any:
    """conv2d of x [N, C, H, W] with w [M, C, KH, KW]. pads are top, bottom, left and right."""
    if len(pads) != 4:
        raise ValueError(f"conv: pads: expected top, bottom, left and right, got {list(pads)}")
    return conv2d(x, w, bias, strides, pads, dilations, out=out)
