"""Reductions whose Python form is not their schema."""

from collections.abc import Callable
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
