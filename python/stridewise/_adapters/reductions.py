"""Reductions whose Python form is not their schema."""

from collections.abc import Sequence
from typing import Any

from stridewise import _operators
from stridewise._adapters.docstrings import with_operator_doc
from stridewise._core import Tensor
from stridewise._types import TensorLike


@with_operator_doc
def equal(
    input: TensorLike, other: TensorLike, *, out: TensorLike | None = None, **keywords: Any
) -> Any:
    answer = _operators.equal(input, other, out=out, **keywords)
    if out is not None:
        return answer
    return bool(answer.numpy() if isinstance(answer, Tensor) else answer)


def _spread(
    operator: Any,
    input: TensorLike,
    dim: Any,
    unbiased: bool | None,
    keepdim: bool,
    keywords: dict[str, Any],
) -> Any:
    """PyTorch also has the form var(input, unbiased)."""
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    # A default must not be passed beside its other name.
    if dim is not None:
        keywords["dim"] = dim
    if keepdim is not False:
        keywords["keepdim"] = keepdim
    return operator(input, unbiased=unbiased, **keywords)


@with_operator_doc
def var(
    input: TensorLike,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    **keywords: Any,
) -> Any:
    return _spread(_operators.var, input, dim, unbiased, keepdim, keywords)


@with_operator_doc
def std(
    input: TensorLike,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    **keywords: Any,
) -> Any:
    return _spread(_operators.std, input, dim, unbiased, keepdim, keywords)


@with_operator_doc
def var_mean(
    input: TensorLike,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    **keywords: Any,
) -> Any:
    return _spread(_operators.var_mean, input, dim, unbiased, keepdim, keywords)


@with_operator_doc
def std_mean(
    input: TensorLike,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    **keywords: Any,
) -> Any:
    return _spread(_operators.std_mean, input, dim, unbiased, keepdim, keywords)
