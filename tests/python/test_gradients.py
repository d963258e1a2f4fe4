"""Each gradient in the operator table agrees with finite differences of its forward, in float64."""

import numpy as np
import pytest

import stridewise as sw
from checking import as_tuple, drawn
from numerics import F64
from table import TABLE

GRADIENTS = [op for op in TABLE if op.gradient_of]
STEP = 2.0**-20
# In larger tensors, some element would lie within a step of a kink.
MOST_ELEMENTS = 3000


def objective(op, arguments):
    """The number whose gradient the operator gives."""
    if op.objective is not None:
        return float(op.objective(**arguments))
    rest = {name: value for name, value in arguments.items() if name != "grad"}
    forward = getattr(sw, op.name.removesuffix("_backward"))
    return float(np.sum(as_tuple(forward(**rest))[0] * arguments["grad"], dtype=np.longdouble))


@pytest.mark.parametrize("op", GRADIENTS, ids=lambda op: op.label)
def test_gradient_agrees_with_finite_differences(op):
    rng = np.random.default_rng(0)
    largest = 0
    for size in range(len(op.sizes)):
        arguments = drawn(op, F64, size)
        if not all(0 < arguments[name].size <= MOST_ELEMENTS for name in op.gradient_of):
            continue
        if not np.isfinite(objective(op, arguments)):
            continue
        gradients = as_tuple(getattr(sw, op.name)(**arguments))
        for name, gradient in zip(op.gradient_of, gradients, strict=True):
            direction = rng.standard_normal(arguments[name].shape)
            above, below = (
                objective(op, arguments | {name: np.asarray(arguments[name] + step * direction)})
                for step in (STEP, -STEP)
            )
            terms = gradient * direction
            bound = 1e-6 * np.linalg.norm(terms) + 1e-8 * (1 + abs(above))
            assert abs((above - below) / (2 * STEP) - terms.sum()) <= bound, (name, op.sizes[size])
            largest = max(largest, abs(terms.sum()))
    assert largest > 1e-3, "no size gave a gradient to check"


def test_every_gradient_is_checked():
    named = {name for name in sw.operators() if name.endswith(("_backward", "_v2_grad"))}
    assert named - {op.name for op in GRADIENTS} == set()
