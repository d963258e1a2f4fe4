"""The operators, one for each entry of the registry. The build generates their stubs."""

from stridewise import _core

__all__ = _core.operators()
globals().update({name: getattr(_core, name) for name in __all__})
