"""A decoding loop meets a new size on every token, and must compile nothing for it."""

import os
import subprocess
import sys

# An emptied disk cache gets an entry for each kernel that is compiled, even for a second time.
DECODING = """
import os, sys
from pathlib import Path
import numpy as np
import stridewise as sw

def entries():
    return [path for path in Path(os.environ["STRIDEWISE_CACHE_DIR"]).rglob("*") if path.is_file()]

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
print(len([path.unlink() for path in entries()]))
for length in (*range(1101, 1110), 1279, 1280, 1281, 1536, 2000):
    step(length)
sw.synchronize(sys.argv[1])
print(len(entries()))
"""


def test_a_new_size_compiles_nothing(device, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", DECODING, device],
        env=os.environ | {"STRIDEWISE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    at_first, later = map(int, done.stdout.split())
    assert at_first >= 3
    assert later == 0
