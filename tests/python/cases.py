"""Chooses the cases that a row of the operator table is run in.

The CPU gets a pairwise sample. An accelerator compiles a kernel for each formula, dtype, strategy,
class of rank and kind of alignment, but for no size; so it gets a sample in which many cases share
their kernels.
"""

import functools
import itertools
import random
from typing import NamedTuple

import numpy as np

import stridewise as sw
from devices import is_spare, is_stand_in
from layouts import LAYOUTS
from numerics import ALL, F32, HALVES, INTEGERS
from table import TABLE, Draw

VALUES = ("plain", "special", "broadcast")
# Inputs and output of the cases that walk through the layouts. Those that lie askew of their
# elements' size need kernels of their own, so they go together.
ALIGNED = tuple(layout for layout in LAYOUTS if layout not in ("unaligned", "record"))
ASKEW = (("unaligned", "record"), ("record", "unaligned"), ("mixed", "record"))


class Case(NamedTuple):
    size: int  # an index into the row's sizes
    values: str
    layout: str
    output: str
    threads: int | None = None
    instruction_set: str | None = None

    def __str__(self):
        return ",".join(str(level) for level in self if level is not None)


def factors(op, device):
    shared = (range(len(op.sizes)), VALUES, (*LAYOUTS, "mixed"), ("fresh", *LAYOUTS, *op.in_place))
    return (*shared, (1, 2, 3), sw.instruction_sets()) if device == "cpu" else shared


@functools.cache
def pairwise(levels, seed):
    """Cases in which any two factors meet in every pair of their levels."""
    rng = random.Random(seed)

    def pairs_of(case):
        return set(itertools.combinations(enumerate(case), 2))

    missing = {
        ((i, a), (j, b))
        for i, j in itertools.combinations(range(len(levels)), 2)
        for a in range(levels[i])
        for b in range(levels[j])
    }
    cases = []
    for pair in sorted(missing):
        if pair not in missing:
            continue
        fixed = dict(pair)
        tries = [[fixed.get(i, rng.randrange(n)) for i, n in enumerate(levels)] for _ in range(8)]
        cases.append(max(tries, key=lambda case: len(pairs_of(case) & missing)))
        missing -= pairs_of(cases[-1])
    return cases


def pairwise_cases(op, dtype, device):
    values = factors(op, device)
    # The last factor is the device.
    levels = (len(op.dtypes), *map(len, values), 1)
    return [
        Case(*(factor[i] for factor, i in zip(values, case[1:-1], strict=True)))
        for case in pairwise(levels, op.label)
        if op.dtypes[case[0]] == dtype
    ]


def turn_of(device):
    """0, 1 or 2: devices that run side by side get different cases."""
    return 0 if device.startswith("opencl") else 1 + int(device.split(":")[1]) % 2


def main_dtypes(op, device):
    """Those in which a row meets every size. They change from row to row."""
    turn = TABLE.index(op) + turn_of(device)
    if op.name == "scaled_dot_product_attention" and turn_of(device) == 1:
        return HALVES[turn % 2], HALVES[1 - turn % 2]  # these reach the tensor cores
    usual = [dtype for dtype in sampled_dtypes(op, device) if dtype in (F32, *HALVES)]
    choices = usual or sampled_dtypes(op, device)
    return (choices[turn % len(choices)],)


def sampled_dtypes(op, device):
    if op.name != "cast":
        return op.dtypes
    # Diagonals of the square of sources and targets, so each device gets all of both.
    owners = (0, 1, 0, 1, 2)
    target = ALL.index(op.result(None))
    return [
        source
        for i, source in enumerate(ALL)
        if owners[(i - target) % len(ALL) % len(owners)] == turn_of(device)
    ]


@functools.cache
def telling_sizes(op):
    """Sizes at which layouts differ from each other, and which are quick."""

    def tells(size):
        arguments = op.arguments(Draw(op.dtypes[0], "plain", op.specials, 0), *size)
        tensors = [value for value in arguments.values() if isinstance(value, np.ndarray)]
        largest = max(tensors, key=np.size)
        filled = all(tensor.size for tensor in tensors)
        return filled and 150 <= largest.size <= 40_000 and 2 <= largest.squeeze().ndim <= 4

    return [i for i, size in enumerate(op.sizes) if tells(size)]


def every_size(op, turn):
    outputs = ("fresh", "dense", *op.in_place)
    return [
        Case(size, VALUES[(size + turn) % 2], "dense", outputs[(size + turn) % len(outputs)])
        for size in range(len(op.sizes))
    ]


def every_layout(op, turn):
    sizes = telling_sizes(op)
    cases = []
    for i, layout in enumerate(ALIGNED):
        output = ALIGNED[(i + turn) % len(ALIGNED)]
        cases.append(Case(sizes[(i + turn) % len(sizes)], VALUES[i % 3], layout, output))
    size = sizes[turn % len(sizes)]
    cases += [Case(size, VALUES[i % 2], *pair) for i, pair in enumerate(ASKEW)]
    return cases + [Case(size, "plain", "padded", output) for output in op.in_place]


def once(op, turn):
    """Two kinds of values through one kernel. Every other turn takes the dense path."""
    sizes = telling_sizes(op)
    layout = LAYOUTS[turn // 2 % len(LAYOUTS)] if turn % 2 else "dense"
    return [Case(sizes[turn % len(sizes)], values, layout, layout) for values in VALUES[:2]]


def sampled_cases(op, dtype, device):
    turn = TABLE.index(op) + op.dtypes.index(dtype) + 5 * turn_of(device)
    main = main_dtypes(op, device)
    if dtype not in main:
        return once(op, turn)
    if dtype != main[0]:
        return every_size(op, turn)
    if is_spare(device):
        return every_size(op, turn)[turn % 2 :: 2] + every_layout(op, turn)[turn % 6 :: 6]
    # Layouts are what costs kernels, so an operator's variants share them out.
    variants = [other for other in TABLE if other.name == op.name]
    step = min(len(variants), 3)
    return every_size(op, turn) + every_layout(op, turn)[variants.index(op) % step :: step]


def dtypes_of(op, device, options):
    if device == "cpu" or options.full or options.case or options.thorough:
        return op.dtypes
    if is_spare(device) and op.name != "cast":
        return main_dtypes(op, device)
    dtypes = sampled_dtypes(op, device)
    if not is_stand_in(device) or op.name == "cast":
        return dtypes
    # A signed and an unsigned dtype of one width differ in nothing that a dialect defines.
    skipped = set(INTEGERS[TABLE.index(op) % 2 * 4 :][:4]) - set(main_dtypes(op, device))
    return [dtype for dtype in dtypes if dtype not in skipped]


def cases_of(op, dtype, device, options):
    if options.full or options.case:
        cross = itertools.starmap(Case, itertools.product(*factors(op, device)))
        return (case for case in cross if options.case in (None, str(case)))
    if device == "cpu" or options.thorough:
        return pairwise_cases(op, dtype, device)
    return sampled_cases(op, dtype, device)
