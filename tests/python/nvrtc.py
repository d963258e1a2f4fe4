"""NVIDIA's run-time compiler, through ctypes. It needs neither a driver nor a GPU."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

COMPILER_SOURCE = Path(__file__).parents[2] / "src/backends/cuda/compiler.cc"


class Resources(NamedTuple):
    """What ptxas says that a kernel needs."""

    kernel: str
    registers: int
    stack_bytes: int
    spilled_bytes: int


@functools.cache
def library():
    """From a toolkit or NVIDIA's pip package, and never the stand-in's. None if there is none."""
    roots = filter(None, (os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH"), "/usr/local/cuda"))
    folders = [
        *(folder for entry in sys.path for folder in Path(entry).glob("nvidia/cu*/lib")),
        *(Path(root) / name for root in roots for name in ("lib64", "lib")),
    ]
    for path in (path for folder in folders for path in sorted(folder.glob("libnvrtc.so.1?"))):
        # NVRTC opens its other half by name alone, which works once that is loaded.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    for major in (13, 12):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(f"libnvrtc.so.{major}", os.RTLD_LOCAL)
    return None


def product_options():
    """Read from the source, so that the two cannot drift apart."""
    listed = re.search(r"kOptions = \{(.*?)\};", COMPILER_SOURCE.read_text(), re.DOTALL)[1]
    return re.findall(r'"(.*?)"', listed)


def compile_for(architecture, source):
    nvrtc, program, size = library(), ctypes.c_void_p(), ctypes.c_size_t()
    options = [*product_options(), f"--gpu-architecture={architecture}", "--ptxas-options=-v"]
    encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None) == 0
    )
    failed = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = buffer.value.decode()
    assert not failed, log

    def numbers(pattern):
        found = [int(number) for number in re.findall(pattern, log)]
        assert found, f"ptxas said nothing like {pattern!r}:\n{log}"
        return found

    return Resources(
        re.search(r"entry function 'sw_(\w+)'", log)[1],
        max(numbers(r"Used (\d+) registers")),
        max(numbers(r"(\d+) bytes stack frame")),
        sum(numbers(r"(\d+) bytes spill (?:stores|loads)")),
    )
