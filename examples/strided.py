"""Times a few operators on strided arrays, beside NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.bench.timing import measure


def numpy_softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def main() -> None:
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, 2048, 2048), np.float32)
    gate, up = x[:, :1024], x[:, 1024:]
    images = x.reshape(16, 64, 64, 64).transpose(0, 2, 3, 1)
    cases: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "add(x, y.T)": (lambda: sw.add(x, y.T), lambda: x + y.T),
        "swiglu of x's halves": (
            lambda: sw.swiglu(gate, up),
            lambda: gate / (1 + np.exp(-gate)) * up,
        ),
        "softmax(x[::-2])": (lambda: sw.softmax(x[::-2], -1), lambda: numpy_softmax(x[::-2])),
        "argmax(x, axis=0)": (lambda: sw.argmax(x, axis=0), lambda: x.argmax(0)),
        "NCHW to NHWC": (lambda: sw.rearrange(images), lambda: np.ascontiguousarray(images)),
    }
    print(f"{'float32, 2048 x 2048':24}{'Stridewise':>12}{'NumPy':>12}")
    for name, (ours, theirs) in cases.items():
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-5, atol=1e-7)
        a, b = (timing.median * 1e3 for timing in measure(ours, theirs, rounds=5))
        print(f"{name:24}{a:9.2f} ms{b:9.2f} ms{b / a:7.1f}x")
    print(f"({sw.get_instruction_set()}, {sw.get_num_threads()} threads; NumPy uses one)\n")


if __name__ == "__main__":
    main()
