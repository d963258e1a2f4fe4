"""Arithmetic."""

import references as ref
from numerics import F32, FLOATS, INTEGERS, NUMBERS
from table.model import (
    Draw,
    binary,
    elementwise,
    unary,
)

ROWS = (
    elementwise("neg", unary(), lambda input: -input, dtypes=NUMBERS),
    elementwise("abs", unary(), lambda input: abs(input), dtypes=NUMBERS),
    binary("add", ref.add, probes_engine=True),
    binary("add.alpha", ref.add, NUMBERS, keywords={"alpha": 3}, ulps=0.501),
    elementwise("add.number", unary(other=2), ref.add, dtypes=NUMBERS),
    binary("sub", lambda input, other: input - other, NUMBERS),
    binary("mul", lambda input, other: input * other),
    binary(
        "div",
        ref.divide,
        NUMBERS,
        Draw.divisors,
        result=lambda dtype: dtype if dtype in FLOATS else F32,
    ),
    *(
        binary(f"div.{mode}{suffix}", ref.divide, *kinds, keywords={"rounding_mode": mode})
        for mode in ("trunc", "floor")
        for suffix, *kinds in (
            ("", INTEGERS, Draw.divisors),
            ("_floats", FLOATS, Draw.small_integers, Draw.small_integers),
        )
    ),
)
