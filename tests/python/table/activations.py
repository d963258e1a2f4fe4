"""Activation functions."""

import references as ref
from numerics import F32, HALVES
from table.model import (
    elementwise,
    unary,
)

ROWS = (
    elementwise("silu", unary(), ref.silu, ulps=2),
    # In float64 the reference has the error of the C library's erfc; test_accuracy.py does without.
    elementwise("gelu", unary(), ref.gelu, ulps=4, dtypes=(F32, *HALVES)),
    elementwise("gelu.tanh", unary(approximate="tanh"), ref.gelu, ulps=4),
    elementwise(
        "swiglu",
        lambda t, *shape: {"gate": t(*shape), "up": t.small_integers(*shape)},
        lambda gate, up: ref.silu(gate) * up,
        in_place=("gate", "up"),
        ulps=4,
        like_torch=False,
    ),
)
