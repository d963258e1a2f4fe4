"""Sharing CUDA memory and streams: DLPack's protocol, and PyTorch."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import stridewise as sw
from devices import accelerators, is_stand_in, require

COUNT = 1 << 18

on_cuda = pytest.mark.parametrize("device", [name for name in accelerators() if "cuda" in name])


class Producer:
    """Another library's tensor, with work pending on that library's stream."""

    def __init__(self, device, legacy=False):
        self.stream, self.legacy, self.asked = sw.Stream(device), legacy, []
        with self.stream:
            self.tensor = sw.add(sw.asarray(np.zeros(COUNT, np.float32), device=device), 1)

    def __dlpack__(self, stream=None, **newer):
        if self.legacy and newer:
            raise TypeError("unexpected keyword")
        self.asked.append(stream)
        with self.stream:
            return self.tensor.__dlpack__(stream=stream, **newer)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


@on_cuda
@pytest.mark.parametrize("legacy", [False, True], ids=["DLPack 1", "DLPack 0"])
def test_a_producer_is_given_the_current_stream(device, legacy):
    for stream in (sw.current_stream(device), sw.Stream(device)):
        producer = Producer(device, legacy)
        with stream:
            assert (sw.add(producer, 1).numpy() == 2).all()
        assert producer.asked == [stream.handle or None]


@on_cuda
@pytest.mark.parametrize("number", [None, 1, 2])
def test_a_consumer_may_name_a_default_stream(device, number):
    producer = Producer(device)
    producer.__dlpack__(stream=number)
    with sw.Stream.from_handle(device, number or 0):
        assert (sw.add(producer.tensor, 1).numpy() == 2).all()


@on_cuda
def test_a_consumer_may_order_the_work_itself(device):
    producer = Producer(device)
    done = producer.stream.record_event()
    producer.__dlpack__(stream=-1)
    sw.current_stream(device).synchronize()
    assert not (is_stand_in(device) and done.query())
    done.wait()
    assert (producer.tensor.numpy() == 1).all()


@on_cuda
def test_managed_memory_is_its_devices(device):
    capsule = sw.asarray([1, 2], device=device).__dlpack__()
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    dltensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(dltensor + ctypes.sizeof(ctypes.c_void_p)).value = 13
    tensor = sw.asarray(SimpleNamespace(__dlpack__=lambda **_: capsule))
    assert (tensor.device, tensor.numpy().tolist()) == (device, [1, 2])


@pytest.mark.parametrize("table", ["1", "0"], ids=["exchange table", "no table"])
def test_with_a_fake_pytorch(table):
    require(is_stand_in("cuda:0"), "the stand-in for the CUDA driver")
    command = [sys.executable, Path(__file__).parent / "fake_torch" / "scenarios.py"]
    subprocess.run(command, env=os.environ | {"FAKE_TORCH_TABLE": table}, check=True, timeout=300)


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    # Compiling and loading a kernel take longer than the delay below, and may wait for the device.
    sw.add(torch.zeros(COUNT, device="cuda").fill_(1), 1)
    torch.cuda.synchronize()
    return torch.cuda


def ones_after_a_delay(torch):
    """On the current stream. Work that does not wait for that stream sees zeros."""
    tensor = torch.zeros(COUNT, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)  # cycles
    return tensor.fill_(1)


@pytest.mark.gpu
def test_a_call_runs_on_the_current_stream(torch, cuda):
    with cuda.stream(cuda.Stream()):
        result = sw.add(ones_after_a_delay(torch), 1)
        assert isinstance(result, torch.Tensor)
        assert (result == 2).all()


@pytest.mark.gpu
def test_a_call_runs_on_the_device_of_its_tensors(torch, cuda, device):
    x = torch.arange(6.0, device=device).reshape(2, 3).T
    result = sw.add(x, 1)
    assert (result.device, result.stride()) == (x.device, x.stride())
    assert torch.equal(result, x + 1)
    assert cuda.current_device() == 0


@pytest.mark.gpu
def test_results_and_workspaces_are_pytorchs(torch, cuda):
    x = torch.ones(COUNT, device="cuda")
    assert sw.plan("sum", x).workspace_bytes > 0
    ours, theirs = sw.memory_use("cuda"), cuda.memory_allocated()
    result = sw.sum(x)
    assert result.item() == COUNT
    assert cuda.memory_allocated() > theirs
    assert sw.memory_use("cuda") == ours


@pytest.mark.gpu
def test_calls_are_captured_in_a_graph(torch, cuda):
    x, weight = torch.randn(8, 256, device="cuda"), torch.randn(COUNT // 256, 256, device="cuda")
    bias = sw.asarray(np.ones(COUNT // 256, np.float32), device="cuda")

    def model():
        return sw.sum(sw.softmax(sw.add(sw.linear(x, weight), bias), -1), 0)

    model()
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        result = model()
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(result, model())


@pytest.mark.gpu
def test_asarray_waits_for_pytorchs_stream(torch, cuda):
    with cuda.stream(cuda.Stream()), sw.Stream("cuda"):
        assert (sw.add(sw.asarray(ones_after_a_delay(torch)), 1).numpy() == 2).all()


@pytest.mark.gpu
@pytest.mark.parametrize("default", [True, False], ids=["default stream", "side stream"])
def test_from_dlpack_waits_for_our_stream(torch, cuda, default):
    ours = sw.Stream("cuda")
    with cuda.stream(cuda.Stream()), ours:
        result = sw.add(sw.asarray(ones_after_a_delay(torch)), 1)
        with cuda.stream(cuda.default_stream() if default else cuda.Stream()):
            assert (torch.from_dlpack(result) == 2).all()
