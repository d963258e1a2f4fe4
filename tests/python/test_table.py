"""Runs every row of the operator table."""

import functools
import itertools
import math
import random
import zlib

import numpy as np
import pytest

import stridewise as sw
from layouts import LAYOUTS, Guarded
from numerics import BF16, F64, FLOATS, assert_close, widened
from table import EXTREMES, TABLE, Draw

ROWS = [pytest.param(op, dtype, id=f"{op.label}-{dtype}") for op in TABLE for dtype in op.dtypes]


def factors(op):
    return (
        range(len(op.sizes)),
        ("plain", "special", "broadcast"),
        (*LAYOUTS, "mixed"),
        ("fresh", *LAYOUTS, *op.in_place),
        (1, 2, 3),
        sw.instruction_sets(),
        sw.devices(),
    )


@functools.cache
def pairwise(levels, seed):
    """Cases in which any two factors meet in every pair of their levels."""
    rng = random.Random(seed)

    def pairs_of(case):
        return set(itertools.combinations(enumerate(case), 2))

    missing = {
        ((i, a), (j, b))
        for i, j in itertools.combinations(range(len(levels)), 2)
        for a in range(levels[i])
        for b in range(levels[j])
    }
    cases = []
    for pair in sorted(missing):
        if pair not in missing:
            continue
        fixed = dict(pair)
        tries = [[fixed.get(i, rng.randrange(n)) for i, n in enumerate(levels)] for _ in range(8)]
        cases.append(max(tries, key=lambda case: len(pairs_of(case) & missing)))
        missing -= pairs_of(cases[-1])
    return cases


def cases_of(op, dtype, config):
    values = factors(op)
    if config.option.full or config.option.case:
        return itertools.product(*values)
    levels = (len(op.dtypes), *map(len, values))
    return [
        tuple(factor[i] for factor, i in zip(values, case[1:], strict=True))
        for case in pairwise(levels, op.label)
        if op.dtypes[case[0]] == dtype
    ]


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


def run_case(op, dtype, size, values, layout, output, threads, instruction_set, device):
    assert device == "cpu", "present the operands on this device"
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
        name: Guarded(v, LAYOUTS[(size + 3 * i) % len(LAYOUTS)] if layout == "mixed" else layout)
        for i, (name, v) in enumerate(tensors.items())
    }
    keywords = arguments | {name: operand.array for name, operand in operands.items()}
    if output == "fresh":
        got = getattr(sw, op.name)(**keywords)
    else:
        if written is None:
            written = np.full(want.shape, math.nan if result_dtype in FLOATS else 1, result_dtype)
        out = operands.pop(output) if output in operands else Guarded(written, output)
        assert getattr(sw, op.name)(**keywords | {"out": out.array}) is out.array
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


@pytest.mark.parametrize(("op", "dtype"), ROWS)
def test_row(op, dtype, request):
    for case in cases_of(op, dtype, request.config):
        name = ",".join(map(str, case))
        if request.config.option.case not in (None, name):
            continue
        try:
            run_case(op, dtype, *case)
        except Exception as error:
            raise AssertionError(
                f"{error}\nsize {op.sizes[case[0]]}; repeat with: "
                f"pytest '{request.node.nodeid}' --case {name}"
            ) from error


def test_every_operator_has_a_row():
    assert sorted({op.name for op in TABLE}) == sw.operators()


@pytest.mark.parametrize("op", [op for op in TABLE if op.like_torch], ids=lambda op: op.label)
def test_row_agrees_with_torch(op, torch):
    """The same keywords mean the same there, so the references are right too."""
    theirs = getattr(torch.nn.functional, op.name, None) or getattr(torch, op.name)
    dtype = np.dtype(np.int32) if F64 not in op.dtypes and BF16 not in op.dtypes else op.dtypes[0]
    # PyTorch's gelu of infinity and its attention to hidden NaNs are known departures.
    plain_only = op.name in ("gelu", "scaled_dot_product_attention")
    # Nor does its gelu take 16 axes.
    sizes = [i for i, size in enumerate(op.sizes) if op.name != "gelu" or len(size) < 16]
    for size, values in itertools.product(
        sizes, ("plain",) if plain_only else ("plain", "special")
    ):
        keywords = {
            name: torch.from_numpy(v.copy()) if isinstance(v, np.ndarray) else v
            for name, v in problem(op, dtype, size, values)[0].items()
            if v is not None or op.name == "sum"
        }
        torch.testing.assert_close(
            getattr(sw, op.name)(**keywords),
            theirs(**keywords),
            rtol=1e-4,
            atol=1e-3,
            equal_nan=True,
        )
