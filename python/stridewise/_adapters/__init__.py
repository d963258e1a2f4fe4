"""Operators whose Python form is not their schema. Each calls its namesake in `_operators`."""

from stridewise._adapters.choices import where
from stridewise._adapters.classification import linear_cross_entropy, linear_cross_entropy_backward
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
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "log_softmax",
    "nonzero",
    "quantize",
    "softmax",
    "std",
    "std_mean",
    "topkrouter",
    "topksoftmax",
    "var",
    "var_mean",
    "where",
]
