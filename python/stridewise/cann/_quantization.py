"""Quantisation. The operators' own names and arguments are CANN's."""

from stridewise._adapters.quantization import ascend_quant, quantize

__all__ = ["ascend_quant", "quantize"]
