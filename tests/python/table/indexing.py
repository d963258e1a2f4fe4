"""Operators that take or make indices."""

import numpy as np

import references as ref
from numerics import ALL, F32
from table.model import (
    Op,
)


def sample(variant, **keywords):
    def arguments(t, *shape):
        uniform = np.asarray(t.rng.random(shape[:-1]), F32)
        return {"logits": t(*shape), "uniform": t.repeated(uniform), **keywords}

    return Op(
        f"sample.{variant}",
        ((1,), (0, 5), (3, 63), (2, 3, 65), (2, 1000), (5000,)),
        arguments,
        ref.sample,
        result=lambda _: np.dtype(np.int64),
        like_torch=False,
        probes_engine=variant == "both",
    )


ROWS = (
    Op(
        "embedding",
        (((), 5), ((0,), 4), ((3,), 0), ((7,), 1), ((2, 3, 5), 65), ((300,), 600)),
        lambda t, shape, width: {"input": t.indices(100, *shape), "weight": t(100, width)},
        lambda input, weight: weight[input],
        ALL,
        ulps=0,
        probes_engine=True,
        like_torch=False,
    ),
    sample("all"),
    sample("greedy", temperature=0),
    sample("top_k", top_k=7, temperature=1.5),
    sample("top_p", top_p=0.83171, temperature=0.7),
    sample("both", top_k=50, top_p=0.61371),
)
