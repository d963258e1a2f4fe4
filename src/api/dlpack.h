// Between DLPack's description of a tensor and ours.
#pragma once

#include "api/call.h"
#include "stridewise/dltensor.h"

namespace stridewise {

DType from_dlpack(DLDataType dtype);
const Backend& from_dlpack(DLDevice device);
TensorRef from_dlpack(const DLTensor& tensor);

DLDevice to_dlpack(const Backend& device);
// The result points into `layout` and `strides`, which come from element_strides.
DLTensor to_dlpack(const Layout& layout, const Dims& strides, const Backend& device, void* data);

// Strides in elements. Byte strides that are no multiple of the element size are an error.
Dims element_strides(const Layout& layout);

}  // namespace stridewise
