// Tensor views, arguments and plans. Programs include stridewise/stridewise.hpp.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "stridewise/stridewise.h"

namespace sw {

class Error : public std::runtime_error {
 public:
  Error(sw_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  sw_status status() const { return status_; }

 private:
  sw_status status_;
};

inline void check(sw_status status) {
  if (status != SW_OK) throw Error(status, sw_last_error());
}

inline constexpr DLDevice kCpu{kDLCPU, 0};
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};

template <class T>
requires std::is_arithmetic_v<T>
inline constexpr DLDataType kDTypeOf{static_cast<uint8_t>(std::is_same_v<T, bool> ? 6  // kDLBool
                                                          : std::is_floating_point_v<T> ? kDLFloat
                                                          : std::is_signed_v<T>         ? kDLInt
                                                                                        : kDLUInt),
                                     8 * sizeof(T), 1};

using Integers = std::vector<int64_t>;

// Describes the caller's memory. Strides count elements; without them the tensor is row-major. A
// view of const elements is refused as an output.
class TensorView {
  // A plain DLDataType could be made from a braced shape, and the constructors would be ambiguous.
  struct DType : DLDataType {
    DType(const std::same_as<DLDataType> auto& dtype) : DLDataType(dtype) {}
    DType(DLDataTypeCode kind, uint8_t width_bits, uint16_t lane_count)
        : DLDataType{static_cast<uint8_t>(kind), width_bits, lane_count} {}
  };

 public:
  // No tensor: stands for a result that a call does not have.
  TensorView() : data_(nullptr), dtype_{}, device_{}, writable_(false), absent_(true) {}
  template <class T>
  TensorView(T* data, DType dtype, Integers shape, Integers strides = {}, DLDevice device = kCpu)
      : data_(const_cast<std::remove_const_t<T>*>(data)),
        dtype_(dtype),
        shape_(std::move(shape)),
        strides_(std::move(strides)),
        device_(device),
        writable_(!std::is_const_v<T>) {
    if (!strides_.empty() && strides_.size() != shape_.size()) {
      throw Error(SW_ERROR_VALUE, "TensorView: expected one stride for each axis");
    }
  }
  template <class T>
  requires std::is_arithmetic_v<T> TensorView(T* data, Integers shape, Integers strides = {},
                                              DLDevice device = kCpu)
      : TensorView(data, kDTypeOf<std::remove_const_t<T>>, std::move(shape), std::move(strides),
                   device) {}
  TensorView(const DLTensor& tensor)
      : TensorView(tensor.data, tensor.dtype, {}, {}, tensor.device) {
    if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
      throw Error(SW_ERROR_VALUE, "TensorView: expected 0 or more axes, and an extent for each");
    }
    if (device_.device_type == kDLOpenCL) {
      byte_offset_ = tensor.byte_offset;  // `data` may be a cl_mem, to which nothing can be added
    } else if (data_ != nullptr) {
      data_ = static_cast<char*>(data_) + tensor.byte_offset;
    }
    shape_.assign(tensor.shape, tensor.shape + tensor.ndim);
    if (tensor.strides != nullptr) strides_.assign(tensor.strides, tensor.strides + tensor.ndim);
  }

  void* data() const { return data_; }
  DLDataType dtype() const { return dtype_; }
  const Integers& shape() const { return shape_; }
  const Integers& strides() const { return strides_; }
  DLDevice device() const { return device_; }
  bool absent() const { return absent_; }
  bool writable() const { return writable_; }

  // It points into this view.
  DLTensor dltensor() const {
    return {data_,
            device_,
            static_cast<int32_t>(shape_.size()),
            dtype_,
            const_cast<int64_t*>(shape_.data()),
            strides_.empty() ? nullptr : const_cast<int64_t*>(strides_.data()),
            byte_offset_};
  }

 private:
  void* data_;
  DLDataType dtype_;
  Integers shape_;
  Integers strides_;
  DLDevice device_;
  bool writable_;
  bool absent_ = false;
  uint64_t byte_offset_ = 0;
};

// A number that remembers whether it is a bool, an integer or real.
class Number {
 public:
  // No constructor takes a plain bool, to which every pointer would convert.
  template <std::integral T>
  Number(T value)
      : argument_(std::is_same_v<T, bool> ? sw_bool(nullptr, static_cast<int>(value))
                                          : sw_integer(nullptr, static_cast<int64_t>(value))) {}
  Number(std::floating_point auto value) : argument_(sw_real(nullptr, value)) {}

  sw_argument named(const char* name) const {
    sw_argument argument = argument_;
    argument.name = name;
    return argument;
  }

 private:
  sw_argument argument_;
};

using Operand = std::variant<TensorView, Number>;
using IntegersOrName = std::variant<Integers, std::string>;

// One named argument of an operator. An empty optional stands for an argument left out.
struct Argument {
  using Value = std::variant<std::monostate, TensorView, Number, Integers, std::string>;

  Argument(const char* argument_name, Value given) : name(argument_name), value(std::move(given)) {}
  template <class T>
  requires std::same_as<T, Operand> || std::same_as<T, IntegersOrName> Argument(
      const char* argument_name, const T& either)
      : Argument(argument_name, std::visit([](const auto& item) { return Value(item); }, either)) {}
  template <class T>
  Argument(const char* argument_name, const std::optional<T>& given) : name(argument_name) {
    if (given) *this = Argument(argument_name, *given);
  }

  const char* name;
  Value value;
};

namespace detail {

// Calls `function` with the arguments in their C form.
template <class Function>
void with_c_arguments(std::span<const Argument> arguments, const Function& function) {
  std::vector<DLTensor> tensors;
  std::vector<sw_argument> list;
  tensors.reserve(arguments.size());
  list.reserve(arguments.size());
  for (const auto& [name, value] : arguments) {
    if (const auto* view = std::get_if<TensorView>(&value)) {
      if (view->absent()) continue;
      const DLTensor* tensor = &tensors.emplace_back(view->dltensor());
      list.push_back(view->writable() ? sw_output(name, tensor) : sw_input(name, tensor));
    } else if (const auto* number = std::get_if<Number>(&value)) {
      list.push_back(number->named(name));
    } else if (const auto* integers = std::get_if<Integers>(&value)) {
      list.push_back(sw_integers(name, integers->data(), integers->size()));
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      list.push_back(sw_text(name, text->c_str()));
    }
  }
  check(function(list.data(), list.size()));
}

}  // namespace detail

// Runs an operator by name. The outputs must be among the arguments.
inline void call(const char* op, const std::vector<Argument>& arguments, void* stream = nullptr) {
  detail::with_c_arguments(arguments, [&](const sw_argument* list, size_t count) {
    return sw_call(op, list, count, stream);
  });
}

// See sw_plan in stridewise.h.
class Plan {
 public:
  Plan(const char* op, const std::vector<Argument>& arguments) {
    sw_plan* plan = nullptr;
    detail::with_c_arguments(arguments, [&](const sw_argument* list, size_t count) {
      return sw_plan_create(op, list, count, &plan);
    });
    plan_.reset(plan, sw_plan_destroy);
  }

  size_t workspace_size() const { return sw_plan_workspace_size(plan_.get()); }

  // The layout of a tensor such as "out", without an address.
  TensorView tensor(const char* name) const {
    DLTensor tensor{};
    check(sw_plan_tensor(plan_.get(), name, &tensor));
    return tensor;
  }

  std::string explain() const {
    const char* text = nullptr;
    check(sw_plan_explain(plan_.get(), &text));
    return text;
  }

  // `numbers` are made by sw_real and sw_integer.
  void run(std::initializer_list<const void*> data, std::span<std::byte> workspace = {},
           std::initializer_list<sw_argument> numbers = {}, void* stream = nullptr) const {
    check(sw_plan_run(plan_.get(), const_cast<void* const*>(data.begin()), data.size(),
                      numbers.begin(), numbers.size(), workspace.data(), workspace.size(), stream));
  }

  const sw_plan* get() const { return plan_.get(); }

 private:
  std::shared_ptr<sw_plan> plan_;
};

inline void set_num_threads(int count) { check(sw_set_num_threads(count)); }
inline int get_num_threads() {
  int count = 0;
  check(sw_get_num_threads(&count));
  return count;
}
inline void set_batch_invariant(bool on) { check(sw_set_batch_invariant(on ? 1 : 0)); }
inline void set_instruction_set(const char* name) { check(sw_set_instruction_set(name)); }

}  // namespace sw
