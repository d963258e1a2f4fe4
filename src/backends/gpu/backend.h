// A back end made of a driver's device and the generated kernels.
#pragma once

#include <memory>

#include "backends/gpu/device.h"

namespace stridewise::gpu {

// Touches the device only when it is first used.
std::unique_ptr<const Backend> make_backend(std::unique_ptr<const Device> device);

}  // namespace stridewise::gpu
