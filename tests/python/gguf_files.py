"""Writes the GGUF test files that docs/checking.md describes."""

import struct

import numpy as np

TENSOR_TYPES = {"float32": 0, "float16": 1, "float64": 28, "bfloat16": 30, "bool": 15}
TENSOR_TYPES |= {"int8": 24, "int16": 25, "int32": 26, "int64": 27}
ALIGNMENT_BYTES = 32


def string(text):
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def typed(value):
    """A key's type and value. Bytes are taken to be that already."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", 8) + string(value)
    if isinstance(value, tuple | list):
        return struct.pack(f"<IIQ{len(value)}q", 9, 11, len(value), *value)
    if isinstance(value, bool | np.bool_):
        return struct.pack("<I?", 7, value)
    if isinstance(value, int | np.integer):
        return struct.pack("<Iq", 11, value)
    return struct.pack("<Id", 12, value)


def padded(data):
    return data + bytes(-len(data) % ALIGNMENT_BYTES)


def container(entries):
    """The bytes of a file in which the arrays of `entries` are tensors, and the rest keys."""
    keys, records, data, offset = [], [], [], 0
    for name, value in entries.items():
        if not isinstance(value, np.ndarray):
            keys.append(string(name) + typed(value))
            continue
        if value.dtype.kind == "u":
            keys.append(string(f"{name}.dtype") + typed(value.dtype.name))
        code = TENSOR_TYPES[value.dtype.name.removeprefix("u")]
        record = struct.pack(f"<I{value.ndim}QIQ", value.ndim, *value.shape[::-1], code, offset)
        records.append(string(name) + record)
        data.append(padded(value.tobytes()))
        offset += len(data[-1])
    start = struct.pack("<4sIQQ", b"GGUF", 3, len(records), len(keys))
    return padded(b"".join([start, *keys, *records])) + b"".join(data)


def file_of(cases):
    """Each case has its entries by the names that follow "test.<index>."."""
    entries = {"general.architecture": "infiniop-test"}
    entries["test_count"] = struct.pack("<IQ", 10, len(cases))
    for index, case in enumerate(cases):
        entries |= {f"test.{index}.{name}": value for name, value in case.items()}
    return container(entries)


def tensor(name, values, strides=None):
    """The entries of a tensor with values. `strides` count elements, outermost first."""
    if strides is None:
        return {name: values}
    stored = values[(*(slice(1 if stride == 0 else None) for stride in strides), ...)]
    return {name: stored, f"{name}.shape": values.shape, f"{name}.strides": strides[::-1]}


def pure_output(name, dtype, shape, strides=None):
    entries = {name: np.zeros((0,) * len(shape), dtype), f"{name}.shape": shape}
    return entries if strides is None else entries | {f"{name}.strides": strides[::-1]}
