"""Lets an adapter share the registry's line of documentation."""

from collections.abc import Callable
from typing import Any, TypeVar

from stridewise import _operators

Function = TypeVar("Function", bound=Callable[..., Any])


def with_operator_doc(function: Function) -> Function:
    function.__doc__ = getattr(_operators, function.__name__).__doc__
    return function
