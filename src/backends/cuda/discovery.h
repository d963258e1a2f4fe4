// Finds the CUDA devices.
#pragma once

#include <string>

#include "backends/gpu/device.h"

namespace stridewise::cuda {

// Opens the driver. A missing one is no error.
gpu::Discovery discover();

// A folder of Python packages, in which to look for NVIDIA's NVRTC and cuBLASLt.
void add_package_folder(const std::string& folder);

}  // namespace stridewise::cuda
