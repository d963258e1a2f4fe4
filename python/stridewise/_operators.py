"""The operators, one for each entry of the registry. The build generates their stubs."""

from stridewise import _core

globals().update({name: getattr(_core, name) for name in _core.operators()})
# The package takes the others from _adapters.
__all__ = [name for name in _core.operators() if name not in _core.adapted_operators]
