"""Dtypes, sample values, and the one tolerance policy."""

import ml_dtypes
import numpy as np

BOOL = np.dtype(bool)
F16, BF16, F32, F64 = (np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, float))
HALVES = (F16, BF16)
FLOATS = (F32, *HALVES, F64)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS + INTEGERS
ALL = (*NUMBERS, BOOL)


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def widened(value):
    """Floats in the precision of references: float64, and beyond it for float64 itself."""
    if not isinstance(value, np.ndarray) or value.dtype not in FLOATS:
        return value
    with np.errstate(invalid="ignore"):
        return value.astype(np.longdouble if value.dtype == F64 else F64)


def unit_in_last_place(values, dtype):
    info = ml_dtypes.finfo(dtype)
    size = np.clip(np.abs(values), float(info.smallest_normal), float(info.max))
    return np.ldexp(np.ones_like(size), np.frexp(size)[1] - 1 - info.nmant)


def rounded(values, dtype):
    """To nearest even in one rounding, which ml_dtypes does not do from float64."""
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype not in HALVES:
            return values.astype(dtype)
        unit = unit_in_last_place(values, dtype)
        return (np.rint(values / unit) * unit).astype(F32).astype(dtype)


def errors_in_ulps(got, want, slack=0):
    """How far `got` is from the exact `want`, beyond `slack`. NaN and infinity must agree."""
    exact, limit = np.asarray(want), float(ml_dtypes.finfo(got.dtype).max)
    with np.errstate(all="ignore"):
        wide, unit = widened(got), unit_in_last_place(exact, got.dtype)
        # An infinity stands for everything beyond the largest number.
        beyond = limit - np.sign(wide) * exact + unit
        distance = np.where(np.isinf(wide), beyond, np.abs(wide - exact))
        error = np.maximum(distance - np.nan_to_num(slack, nan=0), 0) / unit
    agree = (wide == exact) | (np.isnan(wide) & np.isnan(exact))
    return np.where(agree, 0, np.where(np.isfinite(exact) & ~np.isnan(error), error, np.inf))


def assert_close(got, want, ulps=1.0, roundings=0):
    """`ulps` is the bound in float32 and float64; the 16-bit floats get at most 1.

    `roundings` is an absolute bound on top of that, in units of the compute type's rounding error
    (2^-24 or 2^-53), for results that cancel.
    """
    got = np.asarray(got)
    assert got.shape == np.shape(want)
    if got.dtype not in FLOATS:
        np.testing.assert_array_equal(got, np.asarray(want).astype(got.dtype))
        return
    slack = roundings * (2.0**-53 if got.dtype == F64 else 2.0**-24)
    errors = errors_in_ulps(got, want, slack)
    bound = min(ulps, 1) if got.dtype in HALVES else ulps
    # A reference is itself rounded to at least 11 more bits.
    if errors.size and errors.max() > bound + 2.0**-10:
        worst = np.unravel_index(errors.argmax(), errors.shape)
        raise AssertionError(
            f"{errors.max():.3g} ulp (bound {bound}) at {tuple(map(int, worst))}: "
            f"got {got[worst]}, want {np.asarray(want)[worst]}"
        )


def assert_same_bits(got, want):
    """All NaNs count as the same."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    bits = f"u{got.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        differ = (got.view(bits) != want.view(bits)) & ((got == got) | (want == want))
    assert not differ.any(), f"{differ.sum()} differ; first {got[differ][0]} != {want[differ][0]}"
