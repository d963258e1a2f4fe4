"""Reductions."""

import math

import numpy as np

import references as ref
from numerics import ALL, NUMBERS
from table.model import (
    SHAPES,
    Op,
    whole_as_int64,
)

ONE_AXIS = (
    *(((), 0), ((1,), 0), ((0, 5), 1), ((3, 31), 1), ((3, 129), -1), ((33, 65), 0), ((70, 3), 1)),
    *(
        ((203, 20), 0),
        ((40, 50, 17), -1),
        ((8193, 5), 0),
        ((32769,), 0),
        ((2, 8193), 1),
        ((3, 300, 17), 1),
        ((9, 1100), 0),
        ((5, 67, 33), None),
    ),
)
MANY_AXES = (
    *ONE_AXIS,
    *(((20, 7, 33), (0, 2)), ((5, 4, 3, 6, 2), (-1, 0, 2)), ((3, 5000, 2), (0, 1))),
    (SHAPES[-1], (0, 4, 7, 15)),
)


def reduction(t, shape, dim):
    return {"input": t(*shape), "dim": dim, "keepdim": len(shape) % 2 == 0}


def numpy_axis(input, dim):
    return dim if input.ndim else None


def sum_roundings(input, dim, keepdim):
    """One for each level of a pairwise sum."""
    result = ref.total(input, numpy_axis(input, dim), keepdim)
    return result * (math.log2(1 + input.size / max(result.size, 1)) + 1)


ROWS = (
    Op(
        "sum",
        (*MANY_AXES, ((0, 5), 0)),
        reduction,
        lambda input, dim, keepdim: ref.total(input, numpy_axis(input, dim), keepdim),
        ALL,
        roundings=sum_roundings,
        result=whole_as_int64,
        probes_engine=True,
    ),
    Op(
        "amax",
        MANY_AXES,
        reduction,
        lambda input, dim, keepdim: input.max(numpy_axis(input, dim), keepdims=keepdim),
        ALL,
        ulps=0,
    ),
    Op(
        "argmax",
        ONE_AXIS,
        reduction,
        lambda input, dim, keepdim: input.argmax(numpy_axis(input, dim), keepdims=keepdim),
        NUMBERS,
        result=lambda _: np.dtype(np.int64),
    ),
)
