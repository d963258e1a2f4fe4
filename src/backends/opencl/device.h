// An OpenCL device, as the generator sees it.
#pragma once

#include <memory>

#include "backends/gpu/device.h"
#include "backends/opencl/context.h"

namespace stridewise::opencl {

// The device is named "opencl:index". The driver must outlive it.
std::unique_ptr<const gpu::Device> make_device(const Driver& driver, Handle platform, Handle device,
                                               int index);

}  // namespace stridewise::opencl
