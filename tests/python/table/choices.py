"""Operators that choose each element among their operands, or set it to one value."""

import numpy as np

from numerics import ALL, BOOL, NUMBERS
from table.model import PAIRS, SHAPES, Op, elementwise, unary


def choice(label, arguments, reference, in_place=("input",), **options):
    """Which of two zeros is the greater is left open, as in PyTorch."""
    return Op(label, PAIRS, arguments, reference, ALL, in_place=in_place, **options)


def pair(t, a, b):
    return {"input": t(*a), "other": t(*b)}


def bounded(**keywords):
    return lambda t, a, b: {"input": t(*a), "min": t(*b), "max": t(*a), **keywords}


def clamp(input, min=None, max=None, min_wins=False):
    steps = [(np.maximum, min), (np.minimum, max)]
    for function, bound in reversed(steps) if min_wins else steps:
        input = input if bound is None else function(input, bound)
    return input


def filling(name, held, **keywords):
    return Op(
        name,
        SHAPES,
        unary(**keywords),
        lambda input, **_: np.full_like(input, held),
        ALL,
        in_place=("input",),
    )


ROWS = (
    choice("minimum", pair, lambda input, other: np.minimum(input, other), ("input", "other")),
    choice("maximum", pair, lambda input, other: np.maximum(input, other), ("input", "other")),
    choice("clamp", bounded(), clamp, ("input", "max")),
    choice("clamp.min_wins", bounded(min_wins=True), clamp, like_torch=False),
    elementwise("clamp.numbers", unary(min=1, max=3), clamp, dtypes=NUMBERS),
    elementwise("relu", unary(), lambda input: np.where(input < 0, 0, input), dtypes=NUMBERS),
    choice(
        "where",
        lambda t, a, b: {"condition": t(*b, dtype=BOOL), "input": t(*a), "other": t(*a)},
        lambda condition, input, other: np.where(condition, input, other),
        ("input", "other", "condition"),
    ),
    filling("fill", 3, value=3),
    filling("zeros_like", 0),
    filling("ones_like", 1),
)
