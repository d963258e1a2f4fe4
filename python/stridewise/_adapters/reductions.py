"""Reductions whose Python form is not their schema."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from stridewise import _operators
from stridewise._core import Tensor
from stridewise._types import TensorLike

Function = TypeVar("Function", bound=Callable[..., Any])


def _with_operator_doc(function: Function) -> Function:
    function.__doc__ = getattr(_operators, function.__name__).__doc__
    return function


@_with_operator_doc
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


@_with_operator_doc
def var(
    input: TensorLike,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    **keywords: Any,
) -> Any:
    return _spread(_operators.var, input, dim, unbiased, keepdim, keywords)


@_with_operator_doc
def std(
    input: TensorLike,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    **keywords: Any,
) -> Any:
    return _spread(_operators.std, input, dim, unbiased, keepdim, keywords)


@_with_operator_doc
def var_mean(
    input: TensorLike,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    **keywords: Any,
) -> Any:
    return _spread(_operators.var_mean, input, dim, unbiased, keepdim, keywords)


@_with_operator_doc
def std_mean(
    input: TensorLike,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    **keywords: Any,
) -> Any:
    return _spread(_operators.std_mean, input, dim, unbiased, keepdim, keywords)
