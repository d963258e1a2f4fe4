// The extension module stridewise._core.

#include "bindings/module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/runtime.h"
#include "backends/cpu/backend.h"
#include "bindings/arrays.h"

namespace stridewise::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  for (const Backend* device : devices()) names.push_back(device->name());
  return names;
}

// Every back end has every engine, and so every operator.
std::vector<std::string> operator_names(const std::optional<std::string>& device) {
  if (device) device_named(*device);
  std::vector<std::string> names;
  for (const Operator& op : operators()) names.push_back(op.name);
  return names;
}

void bind_settings(nb::module_& module) {
  module.def("devices", device_names, "The names of the available devices.");
  module.def("operators", operator_names, "device"_a = nb::none(),
             "The operators' names; with a device, those that run on it.");
  module.def("set_num_threads", set_num_threads, "n"_a, "The most threads that later plans use.");
  module.def(
      "get_num_threads", [] { return current_settings().threads; },
      "The most threads that a new plan uses.");
  module.def("set_batch_invariant", set_batch_invariant, "on"_a,
             "Whether, in later plans, a row of a matrix product or of attention has the same bits "
             "whatever else is in the batch.");
  module.def(
      "get_batch_invariant", [] { return current_settings().batch_invariant; },
      "Whether new plans are batch invariant by default.");
  module.def("instruction_sets", instruction_sets,
             "The instruction sets that this build can run on this CPU, best first.");
  module.def("set_instruction_set", set_instruction_set, "name"_a,
             "The instruction set that later plans use on the CPU.");
  module.def("get_instruction_set", current_instruction_set,
             "The instruction set that a new plan uses on the CPU.");
  module.def(
      "measure_peak_flops", [] { return cpu::measure_peak_flops(current_settings()); },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void set_python_error(const Error& error) {
  // In the order of ErrorKind.
  PyObject* const types[] = {PyExc_ValueError, PyExc_TypeError, PyExc_IndexError, PyExc_MemoryError,
                             PyExc_RuntimeError};
  PyErr_SetString(types[static_cast<int>(error.kind())], error.what());
}

}  // namespace stridewise::python

NB_MODULE(_core, module) {
  namespace python = stridewise::python;
  // Tensors that are alive at exit are no fault, and the library prints nothing.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator([](const std::exception_ptr& exception, void* /*data*/) {
    try {
      std::rethrow_exception(exception);
    } catch (const stridewise::Error& error) {
      python::set_python_error(error);
    }
  });
  module.attr("__version__") = STRIDEWISE_VERSION;
  python::initialise_numpy();
  python::bind_settings(module);
  python::bind_tensor(module);
  python::bind_plan(module);
  python::bind_operators(module);
}
