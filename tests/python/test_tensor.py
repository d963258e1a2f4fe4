"""sw.Tensor, asarray and empty behave like NumPy's."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import stridewise as sw
from numerics import ALL, BF16, F16, F32, assert_same_bits, normal


def assert_same_view(tensor, array):
    assert (tensor.shape, tensor.ndim, tensor.dtype) == (array.shape, array.ndim, array.dtype)
    assert_same_bits(tensor.numpy(), array)
    if array.size:
        assert tensor.numpy().ctypes.data == array.ctypes.data
        for extent, ours, theirs in zip(array.shape, tensor.strides, array.strides, strict=True):
            assert extent == 1 or ours * array.itemsize == theirs


@given(st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6))
def test_indexing_and_permute(data, shape):
    array = np.asarray(normal(*shape))
    tensor = sw.asarray(array)
    for _ in range(2):
        key = data.draw(basic_indices(array.shape, allow_newaxis=True))
        items = key if isinstance(key, tuple) else (key,)
        tensor, array = tensor[key], array[items if ... in items else (*items, ...)]
        assert_same_view(tensor, array)
        order = data.draw(st.permutations(range(array.ndim)))
        assert_same_view(tensor.permute(*order), array.transpose(order))
        tensor, array = tensor.permute(order), array.transpose(order)


@pytest.mark.parametrize("shape", [(-1,), (24, 6), (4, -1), (2, 2, 1, 6, 3, 2), (1, 4, 36, 1)])
@pytest.mark.parametrize("key", [np.s_[:4, :, :6], np.s_[::2, :, 6:], np.s_[:4, ::-1, ::-2]])
def test_reshape_copies_only_when_numpy_does(key, shape):
    for array in (normal(8, 6, 12)[key], normal(8, 6, 12)[key].T, normal(4, 6, 6)):
        got, want = sw.asarray(array).reshape(*shape), array.reshape(shape)
        assert_same_bits(got, want)
        assert np.shares_memory(got.numpy(), array) == np.shares_memory(want, array)


@pytest.mark.parametrize("dtype", ALL, ids=str)
@pytest.mark.parametrize("shape", [(), 5, (0, 3), [2, 3, 4]], ids=str)
def test_empty(shape, dtype):
    tensor, want = sw.empty(shape, dtype.name, device="cpu"), np.ones(shape, dtype)
    assert (tensor.shape, tensor.dtype, tensor.device) == (want.shape, dtype, "cpu")
    assert tensor.numpy().flags.c_contiguous
    tensor.numpy()[...] = 1
    assert_same_bits(tensor, want)


@pytest.mark.parametrize("value", [3, 0.5, True, [], [[1, 2], [3, 4]], np.float16(2)], ids=repr)
def test_asarray_of_python_values(value):
    assert_same_bits(sw.asarray(value), np.asarray(value))


def test_to():
    array = normal(3, 4).T
    tensor = sw.asarray(array)
    for same in (tensor.to(), tensor.to("cpu"), tensor.to(F32), tensor.to("cpu", "float32")):
        assert_same_view(same, array)
    for half in (tensor.to("float16"), tensor.to(dtype=F16), tensor.to("cpu", np.float16)):
        assert_same_bits(half, array.astype(F16))


def test_python_protocols():
    tensor = sw.asarray(np.arange(6).reshape(2, 3))
    assert len(tensor) == 2
    assert [[x.item() for x in row] for row in tensor] == [[0, 1, 2], [3, 4, 5]]
    assert (bool(tensor[0, 0]), bool(tensor[0, 1])) == (False, True)
    assert "int64[2, 3]" in repr(tensor)
    assert np.shares_memory(np.asarray(tensor), tensor.numpy())
    assert not np.shares_memory(np.array(tensor), tensor.numpy())
    assert_same_bits(np.asarray(tensor, F32), np.arange(6, dtype=F32).reshape(2, 3))


def test_dlpack_export():
    array = normal(4, 6)[::-1, 1::2]
    assert_same_view(sw.asarray(array), np.from_dlpack(sw.asarray(array)))
    copied = np.from_dlpack(sw.asarray(array), copy=True)
    assert_same_bits(copied, array)
    assert not np.shares_memory(copied, array)
    array.flags.writeable = False
    view = sw.asarray(array)[1:]
    assert not view.numpy().flags.writeable
    assert not np.from_dlpack(view).flags.writeable
    with pytest.raises(BufferError):
        view.__dlpack__()


def test_bfloat16_reaches_torch(torch):
    array = np.arange(6).astype(BF16).reshape(2, 3).T
    theirs = torch.from_dlpack(sw.asarray(array))
    theirs += 1
    assert (theirs.dtype, array.tolist()) == (torch.bfloat16, [[1, 4], [2, 5], [3, 6]])


@pytest.mark.parametrize("export", [lambda tensor: tensor, np.asarray, np.from_dlpack])
def test_a_view_keeps_its_memory_alive(export):
    array = np.arange(10)
    owner, view = weakref.ref(array), export(sw.asarray(array)[7:].reshape(1, 3))
    del array
    assert owner() is not None
    assert np.asarray(view).tolist() == [[7, 8, 9]]
    del view
    gc.collect()
    assert owner() is None


BAD = {
    IndexError: (
        *(lambda t, key=key: t[key] for key in (2, -3, (0, 3), (0, 0, 0), (..., ...))),
        lambda t: t.permute(0, 2),
    ),
    ValueError: (
        *(lambda t, shape=shape: t.reshape(shape) for shape in (5, (4, -1), (-1, -1), (-2, -3))),
        *(lambda t, order=order: t.permute(order) for order in ((0,), (0, 0), (0, 1, 2))),
        *(lambda t, shape=shape: sw.empty(shape) for shape in (-1, [1] * 17, (2**40, 2**40))),
        lambda t: t[::0],
        lambda t: t[(None,) * 15],
        lambda t: t.item(),
        bool,
    ),
    TypeError: (
        *(lambda t, key=key: t[key] for key in (0.5, [0], True, "a", np.arange(1))),
        lambda t: len(t[0, 0]),
        lambda t: sw.empty(1.5),
        lambda t: sw.empty(1, "float8"),
        lambda t: sw.asarray("text"),
        lambda t: sw.asarray([1j]),
    ),
    RuntimeError: (
        lambda t: t.to("abacus:0"),
        lambda t: sw.empty(1, device="abacus:0"),
        lambda t: sw.asarray(t, device="abacus:0"),
    ),
    MemoryError: (lambda t: sw.empty(2**52),),
}


@pytest.mark.parametrize(("error", "use"), [(e, use) for e, uses in BAD.items() for use in uses])
def test_bad_use(error, use):
    with pytest.raises(error):
        use(sw.asarray(normal(2, 3)))
