#include "bindings/arrays.h"

#include <nanobind/stl/string_view.h>

#include "api/dlpack.h"
#include "bindings/dlpack_abi.h"

namespace stridewise::python {
namespace {

template <class Managed>
struct Export {
  Managed managed{};
  Tensor tensor;
  Dims strides;
};

// Consumers call this from any thread, and some while the interpreter is gone.
template <class Managed>
void delete_export(Managed* managed) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire gil;
  delete static_cast<Export<Managed>*>(managed->context);
}

template <class Managed>
nb::object make_capsule(const Tensor& tensor, Managed managed) {
  const TensorRef& ref = tensor.ref;
  auto* result = new Export<Managed>{managed, tensor, element_strides(ref.layout)};
  result->managed.tensor =
      to_dlpack(result->tensor.ref.layout, result->strides, *ref.device, ref.data);
  result->managed.context = result;
  result->managed.deleter = delete_export<Managed>;
  PyObject* capsule = PyCapsule_New(&result->managed, Managed::kCapsule, [](PyObject* self) {
    // A consumer renames the capsule when it takes the tensor over.
    if (PyCapsule_IsValid(self, Managed::kCapsule) == 0) return;
    delete_export(static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kCapsule)));
  });
  if (capsule != nullptr) return nb::steal(capsule);
  delete result;
  throw nb::python_error();
}

template <class Managed>
Managed* content_of(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::kCapsule) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kCapsule));
}

}  // namespace

Tensor new_tensor(const Layout& layout, const Backend& device) {
  auto memory = std::make_unique<Memory>(allocate(device, byte_range(layout).end));
  Tensor tensor{
      {layout, memory->get(), &device},
      nb::capsule(memory.get(), [](void* held) noexcept { delete static_cast<Memory*>(held); })};
  static_cast<void>(memory.release());
  return tensor;
}

// The capsule is not consumed, so it still frees the tensor when it goes.
nb::object import_dlpack(nb::handle producer, TensorRef& ref) {
  const nb::object method = producer.attr("__dlpack__");
  nb::object capsule;
  try {
    capsule = method(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    capsule = method();  // a producer from before DLPack 1.0
  }
  if (const auto* legacy = content_of<LegacyManagedTensor>(capsule)) {
    ref = from_dlpack(legacy->tensor);
    return capsule;
  }
  const auto* managed = content_of<ManagedTensor>(capsule);
  if (managed == nullptr || managed->version.major != 1) {
    fail(ErrorKind::Type, "expected __dlpack__ to return a capsule of DLPack 0 or 1");
  }
  ref = from_dlpack(managed->tensor);
  ref.read_only = (managed->flags & ManagedTensor::kReadOnly) != 0;
  return capsule;
}

nb::object export_dlpack(const Tensor& tensor, bool versioned) {
  const uint64_t flags = tensor.ref.read_only ? ManagedTensor::kReadOnly : 0;
  if (versioned) return make_capsule(tensor, ManagedTensor{{1, 0}, nullptr, nullptr, flags, {}});
  if (flags != 0) throw nb::buffer_error("a read-only tensor needs DLPack 1.0 or later");
  return make_capsule(tensor, LegacyManagedTensor{});
}

bool is_tensor(nb::handle object) { return nb::hasattr(object, "__dlpack__"); }

std::optional<Flavour> import_tensor(nb::handle object, TensorRef& ref, nb::object& keeper) {
  if (is_numpy_array(object)) {
    import_numpy(object, ref);
    return Flavour::NumPy;
  }
  if (nb::inst_check(object) && nb::isinstance<Tensor>(object)) {
    ref = nb::cast<const Tensor&>(object).ref;
    return Flavour::Stridewise;
  }
  if (is_torch_tensor(object)) {
    import_torch(object, ref, keeper);
    return Flavour::PyTorch;
  }
  if (!is_tensor(object)) return std::nullopt;
  keeper = import_dlpack(object, ref);
  return Flavour::Stridewise;
}

nb::object allocate_tensor(Flavour flavour, const Layout& layout, const Backend& device,
                           std::byte*& data) {
  if (flavour == Flavour::NumPy) return allocate_numpy(layout, data);
  if (flavour == Flavour::PyTorch) return allocate_torch(layout, device, data);
  Tensor tensor = new_tensor(layout, device);
  data = tensor.ref.data;
  return nb::cast(std::move(tensor));
}

std::optional<DType> import_dtype(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return dtype_named(nb::cast<std::string_view>(object));
  if (std::string_view(Py_TYPE(object.ptr())->tp_name) != "torch.dtype") {
    return import_numpy_dtype(object);
  }
  const nb::str name(object);
  return dtype_named(std::string_view(name.c_str()).substr(std::string_view("torch.").size()));
}

}  // namespace stridewise::python
