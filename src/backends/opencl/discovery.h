// Finds the OpenCL devices.
#pragma once

#include "backends/gpu/device.h"

namespace stridewise::opencl {

// Opens the ICD loader. A missing one is no error.
gpu::Discovery discover();

}  // namespace stridewise::opencl
