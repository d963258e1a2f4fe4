"""The operators under the names and arguments that CANN and operators-rs give them."""

__all__: list[str] = []
