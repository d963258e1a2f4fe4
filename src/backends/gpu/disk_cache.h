// Compiled kernels on disk, shared by processes.
#pragma once

#include <string>

#include "backends/gpu/device.h"

namespace stridewise::gpu {

// Loads the kernel from the cache, or else compiles and stores it.
FunctionPointer cached_compile(const Device& device, const std::string& source, const Entry& entry);

}  // namespace stridewise::gpu
