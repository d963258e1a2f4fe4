"""Runs every row of the operator table, on every device."""

import itertools

import numpy as np
import pytest

import stridewise as sw
from cases import cases_of, dtypes_of
from checking import as_tuple, drawn, run_case
from devices import require, stand_in_folder
from numerics import BF16, F64
from table import TABLE


def pytest_generate_tests(metafunc):
    if metafunc.function is test_row:
        rows = [
            pytest.param(op, dtype, device, id=f"{op.label}-{dtype}-{device}")
            for device in sw.devices()
            for op in TABLE
            for dtype in dtypes_of(op, device, metafunc.config.option)
        ]
        metafunc.parametrize(("op", "dtype", "on"), rows)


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
            for name, v in drawn(op, dtype, size, values).items()
            if v is not None or (name == "dim" and op.name in ("sum", "mean"))
        }
        torch.testing.assert_close(
            as_tuple(getattr(sw, op.name)(**keywords)),
            as_tuple(theirs(**keywords)),
            rtol=1e-4,
            atol=1e-3,
            equal_nan=True,
        )
