"""Comparisons and logic."""

import numpy as np

from numerics import ALL, BOOL, FLOATS
from table.model import binary, elementwise

RELATIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
}


def coarse(t, *shape):
    """Values that are often equal, and often 0."""
    x = t(*shape)
    return t.repeated(np.asarray(np.trunc(x))) if t.dtype in FLOATS else x


ROWS = (
    *(
        binary(
            name,
            lambda input, other, relation=relation: relation(input, other),
            first=coarse,
            second=coarse,
            result=lambda _: BOOL,
            probes_engine=name == "lt",
        )
        for name, relation in RELATIONS.items()
    ),
    elementwise(
        "logical_not",
        lambda t, *shape: {"input": coarse(t, *shape)},
        lambda input: input == 0,
        dtypes=ALL,
        result=lambda _: BOOL,
    ),
)
