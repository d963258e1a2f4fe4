"""Calls with the fake PyTorch beside this file, which must be a process's only one.

The stand-in for the driver puts work off for as long as it may, so a missing wait gives old values.
"""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import stridewise as sw

driver = ctypes.CDLL(str(Path(os.environ["STRIDEWISE_CUDA_LIBRARY_PATH"]) / "libcuda.so.1"))
driver.stand_in_last_stream.restype = ctypes.c_void_p

DEVICE = "cuda:0"
COUNT = 1 << 18


def zeros(device=DEVICE):
    tensor = sw.asarray(np.zeros(COUNT, np.float32), device=device)
    sw.synchronize(device)
    return tensor


def pending_ones(tensor):
    return sw.add(tensor, 1, out=tensor)


def a_call_runs_on_the_current_stream_of_its_device():
    first, second = sw.Stream("cuda:0"), sw.Stream("cuda:1")
    with torch.cuda.stream(first), torch.cuda.stream(second), sw.Stream("cuda:0"):
        for stream in (first, second):
            x = pending_ones(torch.Tensor(zeros(stream.device)))
            assert driver.stand_in_last_stream() == stream.handle
            assert x.version == 1
            assert (x.numpy() == 1).all()


def results_and_workspaces_are_pytorchs():
    x = pending_ones(torch.Tensor(zeros()))
    plan = sw.plan("sum", x)
    assert plan.workspace_bytes > 0
    for call in (sw.sum, plan):
        before, earlier = sw.memory_use(DEVICE), len(torch.allocations)
        result = call(x)
        assert isinstance(result, torch.Tensor)
        assert result.numpy() == COUNT
        assert torch.allocations[earlier:] == [4, plan.workspace_bytes]
        assert sw.memory_use(DEVICE) == before
    assert sw.add(torch.Tensor(x.inner.reshape(-1, 4).permute(1, 0)), 1).inner.strides == (1, 4)
    assert sw.add(torch.Tensor(x.inner[:0]), 1).inner.shape == (0,)


def our_operands_are_ordered_before_and_after():
    x, ours = torch.Tensor(zeros()), zeros()
    with torch.cuda.stream(sw.Stream(DEVICE)), sw.Stream(DEVICE):
        sw.add(x, pending_ones(ours), out=x)
        assert (x.numpy() == 1).all()
        sw.add(x, ours, out=ours)
        assert (ours.numpy() == 2).all()


def asarray_waits_for_pytorch_and_pytorch_for_its_release():
    x = torch.Tensor(zeros())
    with torch.cuda.stream(sw.Stream(DEVICE)), sw.Stream(DEVICE):
        borrowed = sw.asarray(pending_ones(x))
        assert (borrowed.numpy() == 1).all()
        pending_ones(borrowed)
        del borrowed
        assert (x.numpy() == 2).all()


def from_dlpack_waits_and_the_memory_is_not_reused_early():
    for theirs in (sw.current_stream(DEVICE), sw.Stream(DEVICE)):
        unrelated = torch.Tensor(zeros())
        with torch.cuda.stream(theirs), sw.Stream(DEVICE) as ours:
            exported = torch.from_dlpack(pending_ones(zeros()))
            assert (exported.numpy() == 1).all()
            # Stands for PyTorch's own work on the export, which the library never sees.
            pending_ones(unrelated)
            finished = theirs.record_event()
            del exported
            ours.synchronize()
            assert finished.query()


def calls_are_captured_in_a_graph():
    x, ours = torch.Tensor(zeros()), pending_ones(zeros())
    sw.sum(sw.add(x, ours))
    sw.synchronize()
    context, graph, executable = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    with torch.cuda.stream(sw.Stream(DEVICE)) as stream:
        handle = ctypes.c_void_p(stream.handle)
        assert driver.cuStreamBeginCapture_v2(handle, 0) == 0
        torch.cuda.is_current_stream_capturing = lambda: True
        with pytest.raises(RuntimeError, match="from_handle"):
            sw.asarray(x)
        with sw.Stream.from_handle(DEVICE, stream.handle):
            borrowed = sw.asarray(x)
        result = sw.sum(sw.add(borrowed, ours, out=x))
        torch.cuda.is_current_stream_capturing = lambda: False
        assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
        flags = ctypes.c_uint64(0)
        assert driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, flags) == 0
        for replays in (1, 2):
            assert driver.cuGraphLaunch(executable, handle) == 0
            assert result.numpy() == replays * COUNT


a_call_runs_on_the_current_stream_of_its_device()
results_and_workspaces_are_pytorchs()
our_operands_are_ordered_before_and_after()
asarray_waits_for_pytorch_and_pytorch_for_its_release()
from_dlpack_waits_and_the_memory_is_not_reused_early()
calls_are_captured_in_a_graph()
