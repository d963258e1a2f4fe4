"""Runs one case of a row of the operator table, and checks its result and its guard bytes."""

import functools
import math
import zlib

import numpy as np

import stridewise as sw
from layouts import LAYOUTS, Guarded
from numerics import FLOATS, assert_close, widened
from table import EXTREMES, Draw


@functools.lru_cache(maxsize=4)
def problem(op, dtype, size, values):
    """The arguments, the exact result, and the absolute part of the bound."""
    draw = Draw(dtype, values, op.specials, zlib.crc32(f"{op.label}{dtype}{size}".encode()))
    arguments = op.arguments(draw, *op.sizes[size])
    wide = {name: widened(value) for name, value in arguments.items()}
    with np.errstate(all="ignore"):
        want = np.asarray(op.reference(**wide))
        if op.summed is not None:
            return arguments, want, np.abs(want) * math.log2(op.summed(**wide) + 1)
        if op.roundings is None or dtype not in FLOATS:
            return arguments, want, 0
        absolute = {k: np.abs(v) if isinstance(v, np.ndarray) else v for k, v in wide.items()}
        return arguments, want, op.roundings(**absolute)


def run_case(op, dtype, device, case):
    size, values, layout, output, threads, instruction_set = case
    if threads is not None:
        sw.set_num_threads(threads)
        sw.set_instruction_set(instruction_set)
    arguments, want, roundings = problem(op, dtype, size, values)
    result_dtype = op.result(dtype)

    tensors = {name: v for name, v in arguments.items() if isinstance(v, np.ndarray)}
    written = tensors.pop("out", None)
    if output in op.in_place and tensors[output].shape == want.shape and dtype == result_dtype:
        tensors[output] = tensors[output].copy()  # no longer broadcast
    elif output not in LAYOUTS:
        output = "fresh" if written is None else "dense"
    operands = {
        name: Guarded(
            v, LAYOUTS[(size + 3 * i) % len(LAYOUTS)] if layout == "mixed" else layout, device
        )
        for i, (name, v) in enumerate(tensors.items())
    }
    keywords = arguments | {name: operand.tensor for name, operand in operands.items()}
    if output == "fresh":
        got = getattr(sw, op.name)(**keywords)
        if device != "cpu":
            assert got.device == device
            got = got.numpy()
    else:
        if written is None:
            written = np.full(want.shape, math.nan if result_dtype in FLOATS else 1, result_dtype)
        out = operands.pop(output) if output in operands else Guarded(written, output, device)
        assert getattr(sw, op.name)(**keywords | {"out": out.tensor}) is out.tensor
        got = out.take()

    for operand in operands.values():
        operand.assert_untouched()
    assert got.dtype == result_dtype
    if result_dtype in FLOATS and want.dtype.kind != "f":
        want = want.astype(np.longdouble)
    assert_close(got, want, op.ulps, roundings)
    if op.specials is EXTREMES and result_dtype in FLOATS:
        zeros = want == 0
        assert np.array_equal(np.signbit(widened(got)[zeros]), np.signbit(want[zeros]))
