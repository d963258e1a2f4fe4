// Python's tensors as ours, and ours as Python's: NumPy, PyTorch and any DLPack producer.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "api/call.h"

namespace stridewise::python {

namespace nb = nanobind;

// Of a call's operands, the highest decides what its results are.
enum class Flavour { NumPy, Stridewise, PyTorch };

// sw.Tensor.
struct Tensor {
  TensorRef ref;
  nb::object owner;  // keeps the memory alive
};

Tensor new_tensor(const Layout& layout, const Backend& device);

// Describes `object` without copying it; nothing if it is no tensor. The memory lives as long as
// both the object and whatever is left in `keeper`.
std::optional<Flavour> import_tensor(nb::handle object, TensorRef& ref, nb::object& keeper);
bool is_tensor(nb::handle object);
// A tensor of dense `layout`. `data` receives its address.
nb::object allocate_tensor(Flavour flavour, const Layout& layout, const Backend& device,
                           std::byte*& data);
// From a name, a NumPy dtype or a PyTorch dtype.
std::optional<DType> import_dtype(nb::handle object);

// --- NumPy

void initialise_numpy();
bool is_numpy_array(nb::handle object);
// The Python number that a NumPy scalar stands for; null for other objects.
nb::object numpy_scalar_value(nb::handle object);
void import_numpy(nb::handle array, TensorRef& ref);
std::optional<DType> import_numpy_dtype(nb::handle object);
nb::object numpy_dtype(DType dtype);
nb::object allocate_numpy(const Layout& layout, std::byte*& data);
nb::object numpy_view(const TensorRef& ref, nb::handle owner);

// --- PyTorch, which is never imported here

bool is_torch_tensor(nb::handle object);
void import_torch(nb::handle tensor, TensorRef& ref, nb::object& keeper);
nb::object allocate_torch(const Layout& layout, const Backend& device, std::byte*& data);
void raise_torch_version(nb::handle tensor);

// --- DLPack

// Returns the capsule that keeps the memory alive.
nb::object import_dlpack(nb::handle producer, TensorRef& ref);
nb::object export_dlpack(const Tensor& tensor, bool versioned);

}  // namespace stridewise::python
