"""Norms."""

from typing import Any

from stridewise import _operators
from stridewise._types import TensorLike

__all__ = ["layer_norm"]


def layer_norm(
    x: Any,
    scale: TensorLike,
    bias: TensorLike,
    epsilon: float = 1e-5,
    *,
    out: TensorLike | None = None,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias along the last axis of x [n, d]."""
    return _operators.layer_norm(x, tuple(x.shape[-1:]), scale, bias, epsilon, out=out)
