"""Operators whose Python form is not their schema. Each calls its namesake in `_operators`."""

__all__: list[str] = []
