// The functions of stridewise.h that only CUDA devices have.

#include <cstdint>

#include "api/c_interface.h"
#include "api/dlpack.h"
#include "backends/cuda/context.h"
#include "core/accelerator.h"

using namespace stridewise;  // NOLINT(google-build-using-namespace): the C names are global
using cuda::Driver;

namespace {

cuda::Context context_of(DLDevice device) {
  const Backend& backend = from_dlpack(device);
  if (backend.id().type != kDLCUDA) {
    fail(ErrorKind::Device, "device: expected a CUDA device, got ", backend.name());
  }
  return {cuda::open_driver(), backend.accelerator()->native_context(), backend.name()};
}

// Calls one of the driver's functions while `Scope` makes the device's context current.
template <class Scope = cuda::CurrentAndRelaxed, class Function, class... Arguments>
void call(const cuda::Context& context, Function Driver::*function, Arguments... arguments) {
  const Scope scope(context);
  context.call(context.driver().*function, arguments...);
}

Driver::Address address_of(const void* memory, const char* name) {
  return reinterpret_cast<uintptr_t>(required(memory, name));
}

}  // namespace

extern "C" {

sw_status sw_cuda_get_free_memory(DLDevice device, size_t* size) {
  return guarded([&] {
    size_t total = 0;
    call(context_of(device), &Driver::free_and_total_memory, required(size, "size"), &total);
  });
}

sw_status sw_cuda_allocate_pinned(DLDevice device, size_t size, void** memory) {
  return guarded([&] {
    *required(memory, "memory") = nullptr;
    call(context_of(device), &Driver::allocate_pinned, memory, std::max<size_t>(size, 1),
         Driver::kPortable);
  });
}

sw_status sw_cuda_free_pinned(DLDevice device, void* memory) {
  return guarded([&] {
    if (memory != nullptr) call(context_of(device), &Driver::release_pinned, memory);
  });
}

sw_status sw_cuda_copy(DLDevice device, void* to, const void* from, size_t size, void* stream) {
  return guarded([&] {
    const cuda::Context context = context_of(device);
    if (size == 0) return;
    call<cuda::Current>(context, &Driver::copy, address_of(to, "to"), address_of(from, "from"),
                        size, stream);
  });
}

sw_status sw_cuda_set_bytes(DLDevice device, void* to, uint8_t value, size_t size, void* stream) {
  return guarded([&] {
    const cuda::Context context = context_of(device);
    if (size == 0) return;
    call<cuda::Current>(context, &Driver::set_bytes, address_of(to, "to"), value, size, stream);
  });
}

sw_status sw_cuda_begin_capture(DLDevice device, void* stream, int mode) {
  return guarded(
      [&] { call<cuda::Current>(context_of(device), &Driver::begin_capture, stream, mode); });
}

sw_status sw_cuda_end_capture(DLDevice device, void* stream, void** graph) {
  return guarded([&] {
    call<cuda::Current>(context_of(device), &Driver::end_capture, stream, required(graph, "graph"));
  });
}

sw_status sw_cuda_instantiate(DLDevice device, void* graph, void** executable) {
  return guarded([&] {
    call(context_of(device), &Driver::instantiate, required(executable, "executable"),
         required(graph, "graph"), 0ULL);
  });
}

sw_status sw_cuda_launch(DLDevice device, void* executable, void* stream) {
  return guarded([&] {
    call<cuda::Current>(context_of(device), &Driver::launch_graph,
                        required(executable, "executable"), stream);
  });
}

sw_status sw_cuda_destroy_graph(DLDevice device, void* graph) {
  return guarded([&] {
    if (graph != nullptr) call(context_of(device), &Driver::destroy_graph, graph);
  });
}

sw_status sw_cuda_destroy_executable(DLDevice device, void* executable) {
  return guarded([&] {
    if (executable != nullptr) call(context_of(device), &Driver::destroy_executable, executable);
  });
}

}  // extern "C"
