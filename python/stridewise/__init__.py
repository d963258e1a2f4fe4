"""Tensor operators that run in place on NumPy arrays, PyTorch tensors and DLPack producers."""

from stridewise import _operators
from stridewise._core import (
    Plan,
    Tensor,
    __version__,
    asarray,
    devices,
    empty,
    get_batch_invariant,
    get_instruction_set,
    get_num_threads,
    instruction_sets,
    operators,
    plan,
    set_batch_invariant,
    set_instruction_set,
    set_num_threads,
)
from stridewise._operators import *  # noqa: F403

__all__ = [
    "Plan",
    "Tensor",
    "__version__",
    "asarray",
    "devices",
    "empty",
    "get_batch_invariant",
    "get_instruction_set",
    "get_num_threads",
    "instruction_sets",
    "operators",
    "plan",
    "set_batch_invariant",
    "set_instruction_set",
    "set_num_threads",
]
__all__ += _operators.__all__
