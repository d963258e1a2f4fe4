"""Presents arrays with awkward strides, between guard bytes."""

import numpy as np

import stridewise as sw

LAYOUTS = ("dense", "transposed", "fortran", "padded", "stepped", "reversed", "unaligned", "record")
GUARD_BYTES = 128


def byte_strides(layout, shape, itemsize):
    order = list(range(len(shape)))
    if layout == "transposed":
        order[-2:] = order[-2:][::-1]
    if layout == "fortran":
        order.reverse()
    stride = {"stepped": 2 * itemsize, "record": itemsize + 1}.get(layout, itemsize)
    strides = [0] * len(shape)
    for place, axis in enumerate(reversed(order)):
        strides[axis] = -stride if layout == "reversed" and place % 3 != 1 else stride
        stride *= max(shape[axis], 1) + (3 if layout == "padded" and place < 2 else 0)
    return strides


class Guarded:
    """`array` holds `values` in a layout. All other bytes are 0xFF, which reads as NaN or -1.

    `tensor` is the same on the device, guard bytes included.
    """

    def __init__(self, values, layout, device="cpu"):
        # Axes that are broadcast stay so.
        repeats = [s == 0 and n > 1 for n, s in zip(values.shape, values.strides, strict=True)]
        stored = [1 if repeat else n for n, repeat in zip(values.shape, repeats, strict=True)]
        strides = byte_strides(layout, stored, values.itemsize)
        reaches = [max(n - 1, 0) * stride for n, stride in zip(stored, strides, strict=True)]
        self.buffer = np.full(2 * GUARD_BYTES + sum(map(abs, reaches)), 0xFF, np.uint8)
        start = GUARD_BYTES + (layout == "unaligned") - sum(r for r in reaches if r < 0)
        strides = [0 if repeat else s for s, repeat in zip(strides, repeats, strict=True)]
        self.array = np.ndarray(values.shape, values.dtype, self.buffer, start, strides)
        self.array[...] = values
        self.before = self.buffer.copy()
        self.tensor, self.memory = self.array, None
        if device != "cpu":
            self.memory = sw.asarray(self.buffer, device=device)
            self.tensor = self.memory.view_bytes(values.dtype, values.shape, strides, start)

    def _fetch(self):
        if self.memory is not None:
            self.buffer[...] = self.memory.numpy()

    def assert_untouched(self):
        self._fetch()
        assert np.array_equal(self.buffer, self.before), "memory that is only read was written"

    def take(self):
        """The elements, after checking that nothing around them was written."""
        self._fetch()
        bits = self.array.view(f"u{self.array.itemsize}")
        values = bits.copy()
        start = self.array.ctypes.data - self.buffer.ctypes.data if self.array.size else 0
        bits[...] = np.ndarray(bits.shape, bits.dtype, self.before, start, bits.strides)
        assert np.array_equal(self.buffer, self.before), "memory around the output was written"
        return values.view(self.array.dtype)
