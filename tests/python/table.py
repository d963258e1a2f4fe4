"""The operator table. test_table.py crosses each row with dtypes, layouts, values and settings.

Sizes lie on both sides of the kernels' block sizes: vectors of 4 to 16 lanes, blocks of four
vectors, 48 and 60 rows, runs of 256, and chunks of 4096 to 32768.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import references as ref
from numerics import ALL, BOOL, F32, FLOATS, HALVES, INTEGERS, NUMBERS, rounded

NAN, INF = math.nan, math.inf
NONFINITE = (NAN, INF, -INF, 0.0, -0.0)
EXTREMES = (*NONFINITE, "max", "-max", "smallest_subnormal", "smallest_normal", 50, -50, -100)


class Draw:
    """Makes a case's tensors. `values` is "plain", "special" or "broadcast"."""

    def __init__(self, dtype, values, specials, seed):
        self.dtype, self.values, self.specials = dtype, values, specials
        self.rng = np.random.default_rng(seed)

    def __call__(self, *shape, dtype=None, spread=2.0):
        dtype = dtype or self.dtype
        if dtype in FLOATS:
            array = np.asarray(spread * self.rng.standard_normal(shape)).astype(dtype)
            if self.values == "special" and array.size:
                self._sprinkle(array)
        elif dtype == BOOL:
            array = np.asarray(self.rng.random(shape) < 0.5)
        else:
            info = np.iinfo(dtype)
            low, high = (info.min, info.max) if self.values == "special" else (max(info.min, -9), 9)
            array = np.asarray(self.rng.integers(low, high, shape, dtype, endpoint=True))
        return self.repeated(array)

    def repeated(self, array):
        if self.values != "broadcast" or array.ndim == 0 or array.size == 0:
            return array
        axis = int(self.rng.integers(array.ndim))
        return np.broadcast_to(array.take([0], axis), array.shape)

    def _sprinkle(self, array):
        info = ml_dtypes.finfo(array.dtype)
        # Rare where one value spoils a whole row.
        count = array.size // 3 + 1 if self.specials is EXTREMES else 3
        for place in self.rng.integers(array.size, size=min(count, 300)):
            value = self.specials[self.rng.integers(len(self.specials))]
            if isinstance(value, str):
                value = -info.max if value == "-max" else getattr(info, value)
            array.flat[place] = value

    def indices(self, limit, *shape):
        dtype = INTEGERS[self.rng.integers(len(INTEGERS))]
        return self.repeated(np.asarray(self.rng.integers(limit, size=shape)).astype(dtype))

    def divisors(self, *shape):
        array = self(*shape)
        return array if self.dtype in FLOATS else np.where(array == 0, array.dtype.type(3), array)

    def small_integers(self, *shape):
        """Whole numbers other than 0, whose quotients are far from a rounding error."""
        signs = self.rng.choice([-1, 1], shape)
        return self.repeated(np.asarray(signs * self.rng.integers(1, 99, shape)).astype(self.dtype))

    def beside_halves(self):
        return F32 if self.dtype in HALVES else self.dtype


@dataclass(frozen=True)
class Op:
    label: str  # the operator's name, and after a dot the variant
    sizes: tuple
    arguments: Callable  # (draw, *size) -> keyword arguments
    reference: Callable
    dtypes: tuple = FLOATS
    ulps: float = 0.5
    # The arguments' absolute values -> the absolute bound, in roundings; see assert_close.
    roundings: Callable | None = None
    # The length of a sum that scales the whole result: each level adds a relative rounding.
    summed: Callable | None = None
    in_place: tuple = ()
    specials: tuple = NONFINITE
    result: Callable = lambda dtype: dtype
    like_torch: bool = True  # PyTorch has it, with these keywords

    @property
    def name(self):
        return self.label.split(".")[0]


SHAPES = (
    *((), (0, 3), (1,), (31,), (32,), (33,), (3, 65), (130, 3), (2, 67, 131), (8193,), (70, 600)),
    (2, 1, 2, 1, 2, 1, 2, 3, 1, 2, 1, 2, 1, 2, 1, 2),
)
PAIRS = (
    *((shape, shape) for shape in SHAPES),
    ((5, 33), (33,)),
    ((65, 1), (2, 1, 40)),
    ((9,), ()),
    ((200, 17), (200, 1)),
    ((3, 300, 9), (9,)),
)


def elementwise(label, arguments, reference, sizes=SHAPES, in_place=("input",), **options):
    return Op(label, sizes, arguments, reference, in_place=in_place, specials=EXTREMES, **options)


def binary(label, reference, dtypes=ALL, second=Draw.__call__, first=None, **options):
    keywords = options.pop("keywords", {})
    return elementwise(
        label,
        lambda t, a, b: (
            {"input": (first or Draw.__call__)(t, *a), "other": second(t, *b)} | keywords
        ),
        reference,
        PAIRS,
        ("input", "other"),
        dtypes=dtypes,
        **options,
    )


def unary(**keywords):
    return lambda t, *shape: {"input": t(*shape, spread=4), **keywords}


def cast_to(dtype):
    def reference(x, dtype):
        return rounded(x, dtype) if dtype in FLOATS and x.dtype.kind == "f" else x.astype(dtype)

    def arguments(t, *shape):
        x = t(*shape)
        if x.dtype in FLOATS and dtype in INTEGERS:  # out of range, NumPy's result is undefined
            x = np.asarray(np.clip(np.nan_to_num(x.astype(float)), 0, 100)).astype(x.dtype)
        return {"x": x, "dtype": dtype}

    return Op(
        f"cast.{dtype}",
        ((), (33,), (67, 131), (3, 2000)),
        arguments,
        lambda x, dtype: x if dtype in FLOATS else reference(x, dtype),
        ALL,
        specials=EXTREMES,
        result=lambda _: dtype,
        like_torch=False,
    )


ONE_AXIS = (
    *(((), 0), ((1,), 0), ((0, 5), 1), ((3, 31), 1), ((3, 129), -1), ((33, 65), 0), ((70, 3), 1)),
    *(
        ((203, 20), 0),
        ((40, 50, 17), -1),
        ((8193, 5), 0),
        ((32769,), 0),
        ((2, 8193), 1),
        ((3, 300, 17), 1),
        ((9, 1100), 0),
        ((5, 67, 33), None),
    ),
)
MANY_AXES = (
    *ONE_AXIS,
    *(((20, 7, 33), (0, 2)), ((5, 4, 3, 6, 2), (-1, 0, 2)), ((3, 5000, 2), (0, 1))),
    (SHAPES[-1], (0, 4, 7, 15)),
)


def reduction(t, shape, dim):
    return {"input": t(*shape), "dim": dim, "keepdim": len(shape) % 2 == 0}


def numpy_axis(input, dim):
    return dim if input.ndim else None


def sum_roundings(input, dim, keepdim):
    """One for each level of a pairwise sum."""
    result = ref.total(input, numpy_axis(input, dim), keepdim)
    return result * (math.log2(1 + input.size / max(result.size, 1)) + 1)


ROWS = (
    (1,),
    (0, 4),
    (4, 0),
    (3, 31),
    (2, 32),
    (5, 33),
    (2, 3, 65),
    (130, 3),
    (2, 4097),
    (70, 513),
    (3, 100, 48),
    (256, 67),
)

PRODUCTS = (
    *(((3,), (3,)), ((40,), (40, 33)), ((33, 40), (40,)), ((2, 5, 0), (2, 0, 7)), ((0, 4), (4, 3))),
    *(((1, 257), (257, 70)), ((8, 31), (31, 129)), ((9, 33), (33, 17)), ((49, 513), (513, 65))),
    *(((3, 7, 20), (20, 47)), ((2, 1, 13, 16), (3, 16, 64)), ((3, 4100), (4100, 5))),
    *(((2, 2, 16500), (16500, 3)), ((16384,), (16384,))),
    *(((100, 65), (65, 2)), ((20, 1100), (1100, 530)), ((1100, 9), (9, 32))),
)
LAYERS = ((1, 64, 33), (4, 257, 70), (8, 15, 129), (9, 100, 64), (50, 300, 100), (2, 0, 3))


def product_roundings(left):
    """Equal terms round alike and near the published worst case; random ones stay far inside."""
    depth = left.shape[-1]
    if (left == left[..., :1]).all():
        return min(depth, 256) + depth / 256 + 2
    return 4 + math.log2(depth + 1)


def layer(weights=None, **keywords):
    def arguments(t, rows, depth, width):
        stored = weights or t.dtype
        weight, bias = t(width, depth, dtype=stored), t(width, dtype=stored)
        return {"input": t(2, rows, depth), "weight": weight, "bias": bias, **keywords}

    return arguments


def linear(label, arguments, dtypes, **options):
    def roundings(input, **others):
        return ref.linear(input, **others) * product_roundings(input)

    return Op(label, LAYERS, arguments, ref.linear, dtypes, roundings=roundings, **options)


def gemm(label, alpha, beta):
    def arguments(t, rows, depth, width):
        operands = {"a": t(2, rows, depth), "b": t(2, depth, width), "alpha": alpha, "beta": beta}
        return operands | {"out": t(2, rows, width).copy()}

    def roundings(a, b, alpha, beta, out):
        return ref.gemm(a, b, abs(alpha), abs(beta), out) * product_roundings(a)

    return Op(label, LAYERS, arguments, ref.gemm, roundings=roundings, like_torch=False)


def rope(label, interleaved, tables=lambda t: t.dtype):
    def arguments(t, shape, positions):
        sin, cos = (t(100, shape[-1] // 2, dtype=tables(t)) for _ in range(2))
        return {
            "x": t(*shape),
            "positions": t.indices(100, *positions),
            "sin": sin,
            "cos": cos,
            "interleaved": interleaved,
        }

    sizes = (
        *(((1, 1, 2), (1,)), ((5, 3, 64), (5,)), ((2, 7, 2, 66), (2, 7)), ((2, 7, 4, 30), (7,))),
        *(((0, 2, 8), (0,)), ((70, 9, 128), (70,)), ((40, 2, 6), (40,))),
    )
    return Op(
        label,
        sizes,
        arguments,
        ref.rope,
        roundings=lambda **absolute: 2 * ref.rope(**absolute, sign=1),
        in_place=("x",),
        like_torch=False,
    )


# Heads, key heads, queries, keys, and the widths of keys and values.
HEADS = (
    *((1, 1, 1, 1, 1, 1), (2, 2, 3, 0, 8, 8), (9, 3, 1, 257, 64, 64), (4, 1, 2, 600, 33, 17)),
    *((2, 2, 65, 61, 16, 24), (6, 2, 23, 121, 64, 64), (1, 1, 130, 130, 7, 80)),
    *((40, 1, 1, 59, 16, 16), (2, 1, 9, 3, 32, 32), (10, 1, 13, 60, 8, 5)),
)


def attention(variant, mask=None, like_torch=True, **keywords):
    def arguments(t, heads, key_heads, queries, keys, width, value_width):
        result = {
            "query": t(2, heads, queries, width, spread=1),
            "key": t(2, key_heads, keys, width, spread=1),
            "value": t(2, key_heads, keys, value_width),
            "enable_gqa": heads != key_heads,
        }
        if mask == "bool":
            # Whole blocks of keys are hidden too.
            result["attn_mask"] = t(heads, queries, keys, dtype=BOOL) & (np.arange(keys) % 300 < 50)
        if mask == "additive":
            bias = t(2, 1, queries, keys, spread=1)
            hidden = t(queries, keys, dtype=BOOL)
            result["attn_mask"] = np.where(hidden, bias.dtype.type(-INF), bias)
        return result | keywords

    def roundings(value, **_):
        return 32 * np.nanmax(value, initial=0)

    return Op(
        f"scaled_dot_product_attention.{variant}",
        HEADS,
        arguments,
        ref.attention,
        roundings=roundings,
        specials=(NAN, 0.0),
        like_torch=like_torch,
    )


def sample(variant, **keywords):
    def arguments(t, *shape):
        uniform = np.asarray(t.rng.random(shape[:-1]), F32)
        return {"logits": t(*shape), "uniform": t.repeated(uniform), **keywords}

    return Op(
        f"sample.{variant}",
        ((1,), (0, 5), (3, 63), (2, 3, 65), (2, 1000), (5000,)),
        arguments,
        ref.sample,
        result=lambda _: np.dtype(np.int64),
        like_torch=False,
    )


def whole_as_int64(dtype):
    return dtype if dtype in FLOATS else np.dtype(np.int64)


TABLE = (
    binary("add", ref.add),
    binary("add.alpha", ref.add, NUMBERS, keywords={"alpha": 3}, ulps=0.501),
    elementwise("add.number", unary(other=2), ref.add, dtypes=NUMBERS),
    binary("sub", lambda input, other: input - other, NUMBERS),
    binary("mul", lambda input, other: input * other),
    binary(
        "div",
        ref.divide,
        NUMBERS,
        Draw.divisors,
        result=lambda dtype: dtype if dtype in FLOATS else F32,
    ),
    *(
        binary(f"div.{mode}{suffix}", ref.divide, *kinds, keywords={"rounding_mode": mode})
        for mode in ("trunc", "floor")
        for suffix, *kinds in (
            ("", INTEGERS, Draw.divisors),
            ("_floats", FLOATS, Draw.small_integers, Draw.small_integers),
        )
    ),
    elementwise("silu", unary(), ref.silu, ulps=2),
    # In float64 the reference has the error of the C library's erfc; test_accuracy.py does without.
    elementwise("gelu", unary(), ref.gelu, ulps=4, dtypes=(F32, *HALVES)),
    elementwise("gelu.tanh", unary(approximate="tanh"), ref.gelu, ulps=4),
    elementwise(
        "swiglu",
        lambda t, *shape: {"gate": t(*shape), "up": t.small_integers(*shape)},
        lambda gate, up: ref.silu(gate) * up,
        in_place=("gate", "up"),
        ulps=4,
        like_torch=False,
    ),
    *(cast_to(dtype) for dtype in ALL),
    elementwise(
        "rearrange",
        lambda t, *shape: {"src": t(*shape)},
        lambda src: src,
        (*SHAPES, (300, 200), (40, 9, 16)),
        ("src",),
        dtypes=ALL,
        ulps=0,
        like_torch=False,
    ),
    Op(
        "sum",
        (*MANY_AXES, ((0, 5), 0)),
        reduction,
        lambda input, dim, keepdim: ref.total(input, numpy_axis(input, dim), keepdim),
        ALL,
        roundings=sum_roundings,
        result=whole_as_int64,
    ),
    Op(
        "amax",
        MANY_AXES,
        reduction,
        lambda input, dim, keepdim: input.max(numpy_axis(input, dim), keepdims=keepdim),
        ALL,
        ulps=0,
    ),
    Op(
        "argmax",
        ONE_AXIS,
        reduction,
        lambda input, dim, keepdim: input.argmax(numpy_axis(input, dim), keepdims=keepdim),
        NUMBERS,
        result=lambda _: np.dtype(np.int64),
    ),
    *(
        Op(
            f"softmax.{variant}",
            ROWS,
            unary(dim=dim),
            ref.softmax,
            ulps=3,
            summed=lambda input, dim: input.shape[dim],
            in_place=("input",),
        )
        for variant, dim in (("last", -1), ("first", 0))
    ),
    Op(
        "causal_softmax",
        (*ROWS[1:], (1, 1), (2, 65, 65), (3, 2, 17, 300)),
        lambda t, *shape: {"x": t(*shape)},
        ref.causal_softmax,
        ulps=3,
        summed=lambda x: x.shape[-1],
        in_place=("x",),
        like_torch=False,
    ),
    *(
        Op(
            f"rms_norm.{variant}",
            tuple(shape for shape in ROWS if len(shape) >= axes),
            lambda t, *shape, axes=axes, weight=weight: {
                "input": t(*shape),
                "normalized_shape": shape[-axes:],
                "eps": 2.0**-17,
                **({"weight": t(*shape[-axes:], dtype=weight(t))} if weight else {}),
            },
            ref.rms_norm,
            ulps=4,
            in_place=("input",),
            like_torch=variant != "single_weight",
        )
        for variant, axes, weight in (
            ("weight", 1, lambda t: t.dtype),
            ("single_weight", 1, Draw.beside_halves),
            ("bare", 1, None),
            ("two_axes", 2, lambda t: t.dtype),
        )
    ),
    rope("rope.halves", False),
    rope("rope.interleaved", True),
    rope("rope.single_tables", False, Draw.beside_halves),
    Op(
        "matmul",
        PRODUCTS,
        lambda t, a, b: {"input": t(*a), "other": t(*b)},
        lambda input, other: input @ other,
        NUMBERS,
        roundings=lambda input, other: input @ other * product_roundings(input),
    ),
    linear("linear", layer(), (*FLOATS, INTEGERS[2], INTEGERS[3])),
    linear(
        "linear.to_single", layer(out_dtype=F32), HALVES, result=lambda _: F32, like_torch=False
    ),
    *(linear(f"linear.{half}_weights", layer(half), (F32,), like_torch=False) for half in HALVES),
    gemm("gemm.adds", 0.5, -2.0),
    gemm("gemm.overwrites", -3.0, 0.0),
    Op(
        "embedding",
        (((), 5), ((0,), 4), ((3,), 0), ((7,), 1), ((2, 3, 5), 65), ((300,), 600)),
        lambda t, shape, width: {"input": t.indices(100, *shape), "weight": t(100, width)},
        lambda input, weight: weight[input],
        ALL,
        ulps=0,
        like_torch=False,
    ),
    attention("plain"),
    attention("causal", is_causal=True, scale=0.125),
    attention("cached", is_causal="bottom_right", like_torch=False),
    attention("window", is_causal="bottom_right", window=20, like_torch=False),
    attention("bool_mask", "bool"),
    attention("additive_mask", "additive"),
    attention("mask_and_causal", "bool", is_causal="bottom_right", like_torch=False),
    sample("all"),
    sample("greedy", temperature=0),
    sample("top_k", top_k=7, temperature=1.5),
    sample("top_p", top_p=0.83171, temperature=0.7),
    sample("both", top_k=50, top_p=0.61371),
)
