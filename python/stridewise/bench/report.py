"""Runs the cases and prints their table."""

import ctypes
import importlib
import importlib.util
import re
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import stridewise as sw
from stridewise import _core
from stridewise.bench.cases import Case, Cases
from stridewise.bench.timing import describe_machine, measure


def as_torch(torch: Any, value: Any) -> Any:
    return torch.from_dlpack(sw.asarray(value)) if isinstance(value, np.ndarray) else value


def torch_call(torch: Any, case: Case, name: str, arguments: Sequence[Any]) -> Callable[[], Any]:
    if case.in_torch:
        function = partial(case.in_torch, torch)
    else:
        function = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    return partial(function, *(as_torch(torch, value) for value in arguments), **case.keywords)


def plain_copy(moved_bytes: int) -> Callable[[], Any]:
    """A contiguous copy that reads and writes as many bytes, and so meets the same caches."""
    source, target = np.ones((2, moved_bytes // 2), np.uint8)
    return partial(sw.rearrange, source, target)


def run_case(case: Case, dtype: str, torch: Any, peak_flops: float) -> float | None:
    """Prints the case's line, and returns its speed-up over PyTorch."""
    name, arguments = case.name.split(".")[0], case.arguments()
    ours = partial(getattr(sw, name), *arguments, **case.keywords)
    result = ours()
    moved = sum(value.nbytes for value in (*arguments, result) if isinstance(value, np.ndarray))
    moved = case.moved_bytes(result) if case.moved_bytes else moved
    peers = [torch_call(torch, case, name, arguments)] if torch else []
    mine, copy, *theirs = measure(ours, plain_copy(moved), *peers)
    if case.flops:
        rate = case.flops / mine.median
        limit = f"{rate / 1e9:7.1f} GFLOP/s{rate / peak_flops:6.0%} of peak"
    else:
        limit = f"{moved / mine.median / 1e9:7.1f} GB/s   {copy.median / mine.median:6.0%} of copy"
    speedup = theirs[0].median / mine.median if theirs else None
    beside = f"{theirs[0].median * 1e6:11.1f}{speedup:9.2f}x" if theirs else ""
    line = f"{case.name:38}{dtype:9}{mine.median * 1e6:10.1f}{mine.spread:7.0%} {limit}{beside}"
    print(line, flush=True)
    return speedup


def keep_heap_pages() -> None:
    """Keeps glibc from unmapping freed results, so that page faults are not what is timed."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        trim_threshold, mmap_max = -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def run(pattern: str, dtypes: Sequence[str]) -> None:
    chosen = [
        (case, dtype)
        for dtype in dtypes
        for case in Cases(dtype)
        if re.search(pattern, f"{case.name} {dtype}")
    ]
    if not chosen:
        raise ValueError(f"no case matches {pattern!r}; cases are named like 'sum.outer float32'")
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch:
        torch.set_num_threads(sw.get_num_threads())
    keep_heap_pages()
    peak_flops, copied = _core.measure_peak_flops(), 256 << 20
    bandwidth = copied / measure(plain_copy(copied), rounds=5)[0].median
    print(describe_machine())
    print(
        f"float32 FMA peak {peak_flops / 1e9:.0f} GFLOP/s, copy {bandwidth / 1e9:.1f} GB/s; "
        + (f"PyTorch {torch.__version__}" if torch else "PyTorch is not installed")
    )
    header = f"{'case':47}{'median us':>10}{'spread':>7}{'rate':>8}{'':22}"
    print(header + f"{'torch us':>11}{'speed-up':>10}" if torch else header.rstrip())
    speedups = [s for case, dtype in chosen if (s := run_case(case, dtype, torch, peak_flops))]
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"{len(speedups)} cases; geometric mean {mean:.2f}x, lowest {min(speedups):.2f}x")
