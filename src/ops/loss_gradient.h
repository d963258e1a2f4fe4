// The gradient that comes into a loss's backward operator.
#pragma once

#include "ops/rules.h"

namespace stridewise {

// A number or a tensor that broadcasts to the loss's `shape`. One element of any rank has rank 0.
inline View loss_gradient(const Lowering& lowering, const char* name, DType dtype,
                          const Dims& shape) {
  View grad = lowering.operand(name, DType::F64);
  if (grad.place.kind == Place::Kind::Tensor) {
    require_same_or_single(name, grad.dtype, "the loss", dtype);
  }
  if (grad.count() != 1) return expand_to(name, grad, shape, "the loss");
  grad.shape = grad.strides_bytes = {};
  return grad;
}

}  // namespace stridewise
