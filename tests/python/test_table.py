"""Runs every row of the operator table, on every device."""

import functools
import itertools
import math
import zlib

import numpy as np
import pytest

import stridewise as sw
from cases import cases_of, dtypes_of
from devices import require, stand_in_folder
from layouts import LAYOUTS, Guarded
from numerics import BF16, F64, FLOATS, assert_close, widened
from table import EXTREMES, TABLE, Draw


def pytest_generate_tests(metafunc):
    if metafunc.function is test_row:
        rows = [
            pytest.param(op, dtype, device, id=f"{op.label}-{dtype}-{device}")
            for device in sw.devices()
            for op in TABLE
            for dtype in dtypes_of(op, device, metafunc.config.option)
        ]
        metafunc.parametrize(("op", "dtype", "on"), rows)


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
    if device == "cpu":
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


def test_row(op, dtype, on, request):
    for case in cases_of(op, dtype, on, request.config.option):
        try:
            run_case(op, dtype, on, case)
        except Exception as error:
            raise AssertionError(
                f"{error}\nsize {op.sizes[case.size]}; repeat with: "
                f"pytest '{request.node.nodeid}' --case {case}"
            ) from error


def test_the_accelerators_of_a_machine_without_a_gpu_are_there():
    require("opencl:0" in sw.devices(), "an OpenCL device (Debian: pocl-opencl-icd)")
    require(stand_in_folder(), "the stand-in for the CUDA driver, which make test builds")
    assert {"cuda:0", "cuda:1"} <= set(sw.devices())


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
