"""What InfiniOP's calls refuse, with which status, and that they then write nothing."""

from ctypes import byref, c_bool, c_float, c_int, c_size_t, c_void_p

import numpy as np
import pytest

from infiniop_client import (
    CODES,
    ON_BOTH,
    Status,
    address,
    call,
    describe,
    descriptor_of,
    made_by,
    op,
    refused,
    sizes,
    workspace_size,
)
from numerics import BOOL, F16, F32

EPS = [c_float(1e-5)]


def t(*shape, dtype=F32):
    return np.full(shape, 3, dtype)


def strided(shape, strides):
    return np.ndarray(shape, F32, t(64), 0, [4 * stride for stride in strides])


def along(*axes):
    return [sizes(axes), c_size_t(len(axes)), c_bool(False)]


def windows(stride, n=1):
    return [None, sizes([stride] * n), None, c_size_t(n)]


ROPE = [t(2, 1, 4), t(2, 1, 4), t(2, dtype="i4"), t(5, 2), t(5, 2)]
ATTENTION = [t(1, 2, 4), t(2, 1, 4), t(1, 1, 4), t(1, 1, 4), t(1, 5, 4), t(1, 5, 4)]
CREATIONS = [
    (Status.SHAPE, "Add", [t(2, 3), t(2, 3), t(3)], []),
    (Status.SHAPE, "Add", [t(*[1] * 17)] * 3, []),
    (Status.DTYPE, "Add", [t(), t(), t(dtype=F16)], []),
    (Status.DTYPE, "Add", [t(2, dtype="c8")] * 3, []),
    (Status.DTYPE, "Silu", [t(2, dtype="i4")] * 2, []),
    (Status.DTYPE, "Div", [t(2, dtype="i4")] * 3, []),
    (Status.DTYPE, "Equal", [t(2), t(2), t(2)], []),
    (Status.SHAPE, "Equal", [t(3, dtype=BOOL), t(2), t(2)], []),
    (Status.SHAPE, "AllEqual", [t(1, dtype=BOOL), t(2), t(3)], []),
    (Status.STRIDES, "Relu", [strided((1, 3), (3, 0)), t(1, 3)], []),
    (Status.STRIDES, "Rearrange", [strided((2, 3), (0, 1)), t(2, 3)], []),
    (Status.DTYPE, "Rearrange", [t(2), t(2, dtype="i4")], []),
    (Status.NULL, "Mul", [t(2), None, t(2)], []),
    (Status.SHAPE, "SiluAndMul", [t(2), t(5)], []),
    (Status.SHAPE, "RMSNorm", [t(2, 3), t(2, 3), t(4)], EPS),
    (Status.SHAPE, "RMSNorm", [t(), t(), t()], EPS),
    (Status.DTYPE, "RMSNorm", [t(2, 3), t(2, 3), t(3, dtype=F16)], EPS),
    (Status.DTYPE, "RMSNorm", [t(2, 3, dtype=F16), t(2, 3), t(3)], EPS),
    (Status.PARAM, "AddRMSNorm", [t(2, 3), None, t(2, 3), t(2, 3), t(3)], EPS),
    (Status.SHAPE, "LayerNorm", [t(2, 3), t(2, 3), t(3), t(2, 3), t(3), None], EPS),
    (Status.PARAM, "Softmax", [t(2, 3), t(2, 3)], [2]),
    (Status.PARAM, "LogSoftmax", [t(2, 3), t(2, 3)], [-3]),
    (Status.SHAPE, "CausalSoftmax", [t(3, 2), t(3, 2)], []),
    (Status.DTYPE, "CrossEntropy", [t(2), t(2, 3), t(2, 3)], []),
    (Status.SHAPE, "Gemm", [t(2, 4), t(2, 3), t(2, 4)], []),
    (Status.SHAPE, "Gemm", [t(2, 2, 4), t(3, 2, 3), t(3, 4)], []),
    (Status.STRIDES, "Gemm", [t(2, 4), strided((2, 3), (6, 2)), t(3, 4)], []),
    (Status.DTYPE, "Gemm", [t(2, 4), t(2, 3), t(3, 4, dtype=F16)], []),
    (Status.SHAPE, "Dot", [t(), t(2), t(3)], []),
    (Status.SHAPE, "Conv", [t(1, 1, 4), t(1, 1, 4), t(1, 1, 2), None], windows(1)),
    (Status.PARAM, "Conv", [t(1, 1, 3), t(1, 1, 4), t(1, 1, 2), None], windows(0)),
    (Status.PARAM, "Conv", [t(1, 1, 3), t(1, 1, 4), t(1, 1, 2), None], windows(1, 4)),
    (Status.DTYPE, "Embedding", [t(2, 3), t(2), t(5, 3)], []),
    (Status.PARAM, "RoPE", ROPE, [2]),
    (Status.SHAPE, "RoPE", [*ROPE[:2], t(1, dtype="i4"), *ROPE[3:]], [0]),
    (Status.PARAM, "Sum", [t(2), t(2, 3)], along(2)),
    (Status.PARAM, "Sum", [t(2), t(2, 3)], along(1, 1)),
    (Status.SHAPE, "Sum", [t(3), t(2, 3)], along(1)),
    (Status.NULL, "Sum", [t(2), t(2, 3)], [None, *along(1)[1:]]),
    (Status.DTYPE, "All", [t(2), t(2, 3, dtype=BOOL)], along(1)),
    (Status.DTYPE, "RandomSample", [t(), t(5)], []),
    (Status.SHAPE, "RandomSample", [t(2, dtype="i8"), t(2, 5)], []),
    (Status.PARAM, "Attention", ATTENTION, [c_size_t(5)]),
    (Status.SHAPE, "KVCaching", [*[t(1, 2, 5, 4)] * 2, *[t(1, 3, 1, 4)] * 2, t(1, dtype="i4")], []),
    (Status.PARAM, "Topkrouter", [None, None, t(2, 128), t(128)], []),
    (Status.NOT_IMPLEMENTED, "DequantizeAWQ", [t(2)] * 4, []),
    (Status.NOT_IMPLEMENTED, "DequantizeGPTQ", [t(2)] * 5, []),
]


@pytest.mark.parametrize(
    ("status", "stem", "arrays", "extras"),
    CREATIONS,
    ids=[f"{stem}-{status.name}" for status, stem, *_ in CREATIONS],
)
def test_creation_is_refused_in_silence(status, stem, arrays, extras, capfd):
    with refused(status), descriptor_of(stem, arrays, extras):
        pass
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("code", [0, 20, -1])
def test_unknown_dtypes(code):
    with refused(Status.DTYPE):
        call("Rearrange", t(2), t(2), code=code)


@ON_BOTH
def test_a_position_beyond_the_tables_writes_nothing(device):
    y = np.zeros((2, 1, 4), F32)
    with refused(Status.PARAM):
        call("RoPE", y, ROPE[1], np.array([0, 5], "i4"), *ROPE[3:], create=[0], device=device)
    assert not y.any()


def test_bad_run_extras_write_nothing():
    values, indices = t(2, 9), t(2, 9, dtype="i4")
    with refused(Status.PARAM):
        call("Topksoftmax", values, indices, t(2, 8), run=[c_size_t(9), 0])
    ones, late = (c_float * 2)(1, 1), (c_float * 2)(0.5, 1.5)
    with refused(Status.PARAM):
        call("RandomSampleBatch", indices[0, :2], values, run=[late, ones, (c_int * 2)(), ones, 2])
    assert (values == 3).all()
    assert (indices == 3).all()


def test_workspaces_and_addresses():
    y = np.zeros((2, 1, 4), F32)
    data = [address(array) for array in (y, *ROPE[1:])]
    with descriptor_of("RoPE", ROPE, [0]) as rope:
        size = workspace_size("RoPE", rope)
        memory = t(size + 1, dtype="u1")
        workspace = address(memory[1:]), c_size_t(size)
        for status, arguments in [
            (Status.WORKSPACE, (rope, workspace[0], c_size_t(size - 1), *data)),
            (Status.WORKSPACE, (rope, None, c_size_t(0), *data)),
            (Status.NULL, (rope, None, workspace[1], *data)),
            (Status.NULL, (None, *workspace, *data)),
            *((Status.NULL, (rope, *workspace, *data[:i], None, *data[i + 1 :])) for i in range(5)),
        ]:
            with refused(status):
                op.RoPE(*arguments, None)
        with refused(Status.PARAM):
            op.Add(rope, *workspace, *data[:3], None)
        assert not y.any()
        op.RoPE(rope, workspace[0], c_size_t(-1), *data, None)
        assert y.ravel().tolist() == [0, 18] * 4


def test_null_arguments():
    handle, tensor, place = made_by(op.CreateHandle), describe(t(2)), byref(c_void_p())
    with descriptor_of("Relu", [t(2), t(2)]) as relu:
        for function, *arguments in [
            (op.CreateHandle, None),
            (op.CreateTensorDescriptor, None, c_size_t(0), None, None, CODES[F32]),
            (op.CreateTensorDescriptor, place, c_size_t(1), None, None, CODES[F32]),
            (op.CreateReluDescriptor, None, place, tensor, tensor),
            (op.CreateReluDescriptor, handle, None, tensor, tensor),
            (op.GetReluWorkspaceSize, None, place),
            (op.GetReluWorkspaceSize, relu, None),
            (op.GetDescriptorDeviceType, relu, None),
            (op.GetDescriptorDeviceId, None, place),
        ]:
            with refused(Status.NULL):
                function(*arguments)
    op.DestroyTensorDescriptor(tensor)
    op.DestroyHandle(handle)


def test_one_dense_descriptor_for_all_tensors_and_many_runs():
    handle, add = made_by(op.CreateHandle), c_void_p()
    tensor = made_by(op.CreateTensorDescriptor, c_size_t(2), sizes([2, 3]), None, CODES[F32])
    op.CreateAddDescriptor(handle, byref(add), tensor, tensor, tensor)
    op.DestroyTensorDescriptor(tensor)
    op.DestroyHandle(handle)
    x = np.arange(12, dtype=F32).reshape(2, 6)
    for row in x:
        op.Add(add, None, c_size_t(0), *[address(row)] * 3, None)
    op.DestroyAddDescriptor(add)
    assert x.ravel().tolist() == list(range(0, 24, 2))
