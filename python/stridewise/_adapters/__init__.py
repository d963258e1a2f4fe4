"""Operators whose Python form is not their schema. Each calls its namesake in `_operators`."""

from stridewise._adapters.reductions import equal

__all__ = ["equal"]
