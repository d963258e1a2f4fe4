"""Softmaxes."""

import references as ref
from table.model import (
    ROW_SHAPES,
    Op,
    unary,
)

ROWS = (
    *(
        Op(
            f"softmax.{variant}",
            ROW_SHAPES,
            unary(dim=dim),
            ref.softmax,
            ulps=3,
            summed=lambda input, dim: input.shape[dim],
            probes_engine=dim == -1,
            in_place=("input",),
        )
        for variant, dim in (("last", -1), ("first", 0))
    ),
    Op(
        "causal_softmax",
        (*ROW_SHAPES[1:], (1, 1), (2, 65, 65), (3, 2, 17, 300)),
        lambda t, *shape: {"x": t(*shape)},
        ref.causal_softmax,
        ulps=3,
        summed=lambda x: x.shape[-1],
        in_place=("x",),
        like_torch=False,
    ),
)
