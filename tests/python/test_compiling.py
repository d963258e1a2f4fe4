"""A decoding loop meets a new size on every token, and must compile nothing for it."""

import os
import subprocess
import sys

# Whatever is compiled leaves files: in the library's cache, or in PoCL's. The first is emptied, so
# that loading a kernel again shows too.
DECODING = """
import os, sys
from pathlib import Path
import numpy as np
import stridewise as sw

def files_in(*variables):
    sw.synchronize(sys.argv[1])
    folders = (Path(os.environ[variable]) for variable in variables)
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}

def step(length):
    sw.rearrange(query[:2], out=cache[0, :, length - 1 : length])
    keys, values = cache[0, :, :length], cache[1, :, :length]
    sw.scaled_dot_product_attention(query, keys, values, is_causal="bottom_right", enable_gqa=True)
    sw.silu(cache[0, 0, :length])

query, cache = (
    sw.asarray(np.ones(shape, np.float32), device=sys.argv[1])
    for shape in ((4, 1, 16), (2, 2, 2000, 16))
)
step(1100)
print(len(files_in("STRIDEWISE_CACHE_DIR", "POCL_CACHE_DIR")))
for path in files_in("STRIDEWISE_CACHE_DIR"):
    path.unlink()
before = files_in("POCL_CACHE_DIR")
for length in (*range(1101, 1110), 1279, 1280, 1281, 1536, 2000):
    step(length)
print(len(files_in("STRIDEWISE_CACHE_DIR", "POCL_CACHE_DIR") - before))
"""


def test_a_new_size_compiles_nothing(device, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", DECODING, device],
        env=os.environ
        | {name: str(tmp_path / name) for name in ("STRIDEWISE_CACHE_DIR", "POCL_CACHE_DIR")},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    at_first, later = map(int, done.stdout.split())
    assert at_first >= 3
    assert later == 0
