"""Derives the coefficients in src/engines/math.inc. Needs mpmath."""

from collections.abc import Callable
from typing import Any

import mpmath as mp

Real = Any  # mpmath.mpf, which has no type stubs
Function = Callable[[Real], Real]


def fit(
    target: Function, weight: Function, span: tuple[Real, Real], top: int, bottom: int
) -> tuple[list[Real], list[Real], Real]:
    """A near-minimax quotient of polynomials of degrees `top` and `bottom`, and its error.

    Linearised least squares on Chebyshev nodes, reweighted by Lawson's rule.
    """
    low, high = span
    count = 120
    nodes = [
        low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * count)) ** 2 for i in range(count)
    ]
    values, weights = [target(x) for x in nodes], [weight(x) for x in nodes]
    emphasis, denominator = [mp.mpf(1)] * count, [mp.mpf(1)]
    for iteration in range(30):
        rows, right = [], []
        for x, y, w, e in zip(nodes, values, weights, emphasis, strict=True):
            scale = w * mp.sqrt(e) / mp.polyval(denominator[::-1], x)
            rows.append(
                [scale * x**k for k in range(top + 1)]
                + [-scale * y * x**k for k in range(1, bottom + 1)]
            )
            right.append(scale * y)
        solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(right))[0])
        numerator, denominator = solution[: top + 1], [mp.mpf(1), *solution[top + 1 :]]
        errors = [
            abs(mp.polyval(numerator[::-1], x) / mp.polyval(denominator[::-1], x) - y) * w
            for x, y, w in zip(nodes, values, weights, strict=True)
        ]
        if iteration >= 5:
            emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    return numerator, denominator, max(errors)


def normal_tail(a: Real) -> Real:
    """Phi(-a) exp(a^2 / 2)."""
    return mp.ncdf(-a) * mp.exp(a * a / 2)


def main() -> None:
    mp.mp.dps = 80
    half = mp.log(2) / 2 * 1.001
    for name, bits, exp_degree, tail_degree, reach in (
        ("f32", 24, 4, 5, 15),
        ("f64", 53, 10, 11, 39),
    ):
        with mp.workprec(bits):
            slope = mp.sqrt(2 * mp.pi)  # as stored, so that the fit absorbs its rounding
        fits = {
            "exp": fit(
                lambda r: (mp.expm1(r) - r) / r**2,
                lambda r: r**2 / mp.exp(r),
                (-half, half),
                exp_degree,
                0,
            ),
            "normal tail": fit(
                lambda a, slope=slope: 1 / normal_tail(a) - slope * a,  # type: ignore[misc]
                normal_tail,
                (mp.mpf(0), mp.mpf(reach)),
                tail_degree - 1,
                tail_degree,
            ),
        }
        for what, (numerator, denominator, error) in fits.items():
            if what == "normal tail":  # p / 2q is written as 1 + a s / q
                pairs = zip([*numerator[1:], 0], denominator[1:], strict=True)
                numerator = [p / 2 - q for p, q in pairs]
            print(f"{name} {what}: relative error {mp.nstr(error, 3)}")
            for coefficients in (numerator, denominator):
                print("   ", ", ".join(mp.nstr(c, 9 if bits == 24 else 17) for c in coefficients))


if __name__ == "__main__":
    main()
