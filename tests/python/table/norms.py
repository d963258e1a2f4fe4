"""Norms."""

import references as ref
from table.model import (
    ROW_SHAPES,
    Draw,
    Op,
)

ROWS = (
    *(
        Op(
            f"rms_norm.{variant}",
            tuple(shape for shape in ROW_SHAPES if len(shape) >= axes),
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
)
