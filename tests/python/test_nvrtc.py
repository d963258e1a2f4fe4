"""The real NVRTC compiles every kernel for NVIDIA's GPUs. Nothing here runs one."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import nvrtc
import stridewise as sw
from devices import require, stand_in_folder
from samples import ATTENTION, SAMPLES, Sample

# The widest heads and rows need the most registers, but would be slow under a checker.
DEMANDING = [
    Sample("softmax.last", "float32", (2, 8192)),
    Sample("rms_norm.single_weight", "bfloat16", (2, 16384)),
    Sample(f"{ATTENTION}.cached", "bfloat16", (8, 1, 1, 3000, 128, 128)),
    Sample(f"{ATTENTION}.causal", "float16", (1, 1, 130, 130, 128, 128)),
]
# Arithmetic limits these kernels, so they may trade registers for it. Memory limits all others.
COMPUTE_BOUND = ("gemm_tiled", "attention_tiled", "attention_tensor_cores")

# Sources are shared among samples.
compile_for = functools.cache(nvrtc.compile_for)


@pytest.fixture
def cuda():
    require(nvrtc.library(), "NVRTC: the CUDA toolkit, or pip install --group nvrtc")
    require("cuda:0" in sw.devices(), "a CUDA device or the stand-in, which make test builds")
    return "cuda:0"


@pytest.mark.parametrize(
    "sample", [*(sample for each in SAMPLES.values() for sample in each), *DEMANDING], ids=str
)
def test_kernels_compile_without_spills(sample, cuda):
    sources = sample.plan(cuda).sources()
    assert sources
    for source in sources:
        for architecture in ("sm_80", "sm_90"):
            used = compile_for(architecture, source)
            if not used.kernel.startswith(COMPUTE_BOUND):
                assert (used.stack_bytes, used.spilled_bytes) == (0, 0), (architecture, used)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_prefill_attention_compiles_for_tensor_cores(dtype, cuda):
    plan = Sample(f"{ATTENTION}.causal", dtype, (1, 1, 130, 130, 128, 128)).plan(cuda)
    assert "tensor cores" in plan.explain()
    kernels = {compile_for("sm_80", source).kernel for source in plan.sources()}
    assert "attention_tensor_cores" in kernels


PLANNING = """
import stridewise as sw
sw.plan("softmax", sw.empty((3, 100), "bfloat16", device="cuda:0"), -1)
"""


def test_the_librarys_own_way_to_nvrtc(cuda, tmp_path):
    """With the stand-in's driver alone, the library finds the real compiler and caches a cubin."""
    driver = require(stand_in_folder(), "the stand-in for the CUDA driver") / "driver_only"
    done = subprocess.run(
        [sys.executable, "-c", PLANNING],
        env=os.environ
        | {"STRIDEWISE_CUDA_LIBRARY_PATH": str(driver), "STRIDEWISE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    entries = [path.read_bytes() for path in filter(Path.is_file, tmp_path.rglob("*"))]
    assert any(b".nv.info" in entry for entry in entries)
