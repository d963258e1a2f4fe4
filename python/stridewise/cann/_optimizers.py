"""Optimizer steps. Their own names and arguments are CANN's."""

from stridewise._operators import (
    adam_apply_one,
    adam_apply_one_assign,
    adam_apply_one_with_decay,
    adam_apply_one_with_decay_assign,
    apply_adam_w,
    apply_gradient_descent,
    apply_momentum,
)

__all__ = [
    "adam_apply_one",
    "adam_apply_one_assign",
    "adam_apply_one_with_decay",
    "adam_apply_one_with_decay_assign",
    "apply_adam_w",
    "apply_gradient_descent",
    "apply_momentum",
]
