"""Operators whose Python form is not their schema. Each calls its namesake in `_operators`."""

from stridewise._adapters.choices import where
from stridewise._adapters.ctc import ctc_loss, ctc_loss_backward, ctc_loss_v2, ctc_loss_v2_grad
from stridewise._adapters.quantization import ascend_quant, quantize
from stridewise._adapters.reductions import equal, std, std_mean, var, var_mean
from stridewise._adapters.selection import nonzero, topkrouter, topksoftmax
from stridewise._adapters.softmaxes import log_softmax, softmax

__all__ = [
    "ascend_quant",
    "ctc_loss",
    "ctc_loss_backward",
    "ctc_loss_v2",
    "ctc_loss_v2_grad",
    "equal",
    "log_softmax",
    "quantize",
    "softmax",
    "std",
    "std_mean",
    "var",
    "var_mean",
    "where",
]
__all__ += ["nonzero", "topkrouter", "topksoftmax"]
