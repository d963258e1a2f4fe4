"""The `stridewise` command."""

import argparse
import ast
import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.bench import report

TENSOR = re.compile(r"(\w+)\[([\d, ]*)\](?::\[([-\d, ]*)\])?")
REFUSALS = (ValueError, TypeError, IndexError, OverflowError, MemoryError, RuntimeError, re.error)


def show_devices(arguments: argparse.Namespace) -> None:
    for name in sw.devices():
        others = f" (available: {', '.join(sw.instruction_sets())})" if name == "cpu" else ""
        print(f"{name:10}{sw.describe_device(name)}{others}")


def show_operators(arguments: argparse.Namespace) -> None:
    for name in sw.operators(arguments.device):
        print(f"{name}{inspect.signature(getattr(sw, name))}")


def unwritten(dtype: np.dtype[Any], shape: list[int], strides_bytes: list[int], device: str) -> Any:
    """A tensor to plan for. Planning reads no element."""
    if device == "cpu":  # one element is memory enough
        one = np.zeros(1, f"u{dtype.itemsize}")
        return np.lib.stride_tricks.as_strided(one, shape, strides_bytes).view(dtype)
    reaches = [max(n - 1, 0) * stride for n, stride in zip(shape, strides_bytes, strict=True)]
    memory = sw.empty(sum(map(abs, reaches)) + dtype.itemsize, "uint8", device)
    return memory.view_bytes(dtype, shape, strides_bytes, -sum(r for r in reaches if r < 0))


def parse_value(text: str, device: str) -> Any:
    """A tensor such as float32[3,4]:[1,3], a Python literal, or else the text itself."""
    if match := TENSOR.fullmatch(text):
        dtype = sw.empty(0, match[1]).dtype
        shape, strides = ([int(n) for n in re.findall(r"-?\d+", match[i] or "")] for i in (2, 3))
        if match[3] is None:
            strides = [int(np.prod(shape[axis + 1 :], dtype=object)) for axis in range(len(shape))]
        if len(strides) != len(shape):
            raise ValueError(f"{text}: expected one stride for each axis")
        return unwritten(dtype, shape, [stride * dtype.itemsize for stride in strides], device)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def explain(arguments: argparse.Namespace) -> None:
    positional, keywords = [], {}
    for text in arguments.arguments:
        name, equals, value = text.partition("=")
        if equals:
            keywords[name] = parse_value(value, arguments.device)
        else:
            positional.append(parse_value(text, arguments.device))
    print(sw.plan(arguments.operator, *positional, **keywords).explain(), end="")


def bench(arguments: argparse.Namespace) -> None:
    if arguments.threads is not None:
        sw.set_num_threads(arguments.threads)
    dtypes = arguments.dtype or ("float32", "bfloat16")
    report.run(arguments.k, dtypes, arguments.device, arguments.scale)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("stridewise", description=sw.__doc__)
    parser.add_argument("--version", action="version", version=sw.__version__)
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("devices", help="describe the devices").set_defaults(run=show_devices)

    command = commands.add_parser("ops", help="list the operators")
    command.add_argument("--device", help="only those that run on this device")
    command.set_defaults(run=show_operators)

    command = commands.add_parser(
        "explain",
        help="show an operator's plan",
        epilog="example: stridewise explain sum 'float32[64,4096]:[1,64]' dim=1",
    )
    command.add_argument("operator")
    command.add_argument(
        "arguments",
        nargs="*",
        metavar="[NAME=]VALUE",
        help="a Python literal, or a tensor as DTYPE[SHAPE] or DTYPE[SHAPE]:[STRIDES]",
    )
    command.add_argument("--device", default="cpu")
    command.set_defaults(run=explain)

    command = commands.add_parser("bench", help="time the operators")
    command.add_argument("-k", default="", metavar="REGEX", help="only the cases that match")
    command.add_argument("--device", default="cpu")
    command.add_argument(
        "--scale",
        type=int,
        metavar="N",
        help=f"multiplies the large cases; 1 on the CPU and {report.ACCELERATOR_SCALE} elsewhere",
    )
    command.add_argument("--threads", type=int, metavar="N")
    command.add_argument(
        "--dtype",
        action="append",
        choices=("float32", "bfloat16", "float16"),
        help="may be repeated; float32 and bfloat16 by default",
    )
    command.set_defaults(run=bench)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except REFUSALS as error:
        print(f"stridewise: {error}", file=sys.stderr)
        return 1
    return 0
