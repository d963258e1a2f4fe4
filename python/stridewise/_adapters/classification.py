"""linear_cross_entropy, in which `weight=` is the layer's unless another argument gives that."""

from typing import Any

from stridewise import _operators
from stridewise._adapters.docstrings import with_operator_doc


def _named(given_by_position: bool, keywords: dict[str, Any]) -> dict[str, Any]:
    if not given_by_position and "linear_weight" not in keywords and "weight" in keywords:
        keywords["linear_weight"] = keywords.pop("weight")
    return keywords


@with_operator_doc
def linear_cross_entropy(*arguments: Any, **keywords: Any) -> Any:
    return _operators.linear_cross_entropy(*arguments, **_named(len(arguments) > 1, keywords))


@with_operator_doc
def linear_cross_entropy_backward(*arguments: Any, **keywords: Any) -> Any:
    keywords = _named(len(arguments) > 2, keywords)
    return _operators.linear_cross_entropy_backward(*arguments, **keywords)
