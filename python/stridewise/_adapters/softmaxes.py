"""The softmaxes, whose third argument is torch.softmax's dtype or F.softmax's _stacklevel."""

import warnings
from typing import Any

from stridewise import _core, _operators
from stridewise._types import DTypeLike, TensorLike


def _dim_and_dtype(
    name: str, input: TensorLike, dim: int | None, axis: int | None, third: Any, dtype: DTypeLike
) -> tuple[int, DTypeLike]:
    if not isinstance(third, int):
        if dtype is not None:
            raise TypeError(f"{name}: dtype: expected one value, got two")
        third, dtype = 3, third
    if dim is not None and axis is not None:
        raise TypeError(f"{name}: axis: expected one value, got two")
    dim = axis if dim is None else dim
    if dim is None:
        warnings.warn(f"{name}: an implicit axis is deprecated; pass dim", stacklevel=third)
        dim = 0 if len(_core.asarray(input).shape) in (0, 1, 3) else 1
    return dim, dtype


def softmax(
    input: TensorLike,
    dim: int | None = None,
    _stacklevel: int | DTypeLike = 3,
    dtype: DTypeLike | None = None,
    *,
    axis: int | None = None,
    out: TensorLike | None = None,
    batch_invariant: bool | None = None,
) -> Any:
    """exp(input) over its sum along dim, after converting to dtype if given."""
    dim, dtype = _dim_and_dtype("softmax", input, dim, axis, _stacklevel, dtype)
    return _operators.softmax(input, dim, dtype, out=out, batch_invariant=batch_invariant)


def log_softmax(
    input: TensorLike,
    dim: int | None = None,
    _stacklevel: int | DTypeLike = 3,
    dtype: DTypeLike | None = None,
    *,
    axis: int | None = None,
    out: TensorLike | None = None,
    batch_invariant: bool | None = None,
) -> Any:
    """input - log(sum(exp(input))) along dim, after converting to dtype if given."""
    dim, dtype = _dim_and_dtype("log_softmax", input, dim, axis, _stacklevel, dtype)
    return _operators.log_softmax(input, dim, dtype, out=out, batch_invariant=batch_invariant)
