"""Mathematical functions of elements."""

import numpy as np

import references as ref
from numerics import INTEGERS
from table.model import PAIRS, elementwise, unary

# Each one's reference and bound.
FUNCTIONS = {
    "exp": (np.exp, 1.1),
    "log": (np.log, 2),
    "sqrt": (np.sqrt, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1.5),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "erf": (ref.erf, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (ref.sigmoid, 2),
}


def power(input, exponent):
    if input.dtype.kind == "f":
        return np.power(input, exponent)
    # Below 0, only the parity matters.
    whole = np.power(input, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (input != 1) & (input != -1), 0, whole)


def powers(t, a, b):
    return {"input": t(*a), "exponent": t(*b)}


ROWS = (
    *(
        elementwise(name, unary(), lambda input, function=function: function(input), ulps=ulps)
        for name, (function, ulps) in FUNCTIONS.items()
    ),
    elementwise("pow", powers, power, PAIRS, ("input", "exponent"), ulps=2),
    elementwise("pow.integers", powers, power, PAIRS, dtypes=INTEGERS),
)
