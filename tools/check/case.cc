#include "check/case.h"

#include <algorithm>
#include <cmath>

namespace stridewise::check {
namespace {

constexpr std::string_view kGenericPrefix = "stridewise.";

// Gaps and broadcasts may make a case's tensors this much larger than their stored values.
constexpr double kMaxGrowth = 64;
constexpr double kSpareBytes = 64 << 20;

template <class Entry>
std::vector<std::string> names_under(const std::map<std::string, Entry>& entries,
                                     const std::string& prefix) {
  std::vector<std::string> names;
  for (auto entry = entries.lower_bound(prefix);
       entry != entries.end() && entry->first.starts_with(prefix); ++entry) {
    std::string name = entry->first.substr(prefix.size());
    if (name.find('.') == std::string::npos) names.push_back(std::move(name));
  }
  return names;
}

// An empty axis counts as 1, since strides and loops still meet the others.
double nominal_count(const sw::Integers& shape) {
  double count = 1;
  for (const int64_t extent : shape) count *= static_cast<double>(std::max<int64_t>(extent, 1));
  return count;
}

// The larger of the memory that it spans and the size of its elements, which bounds the work.
double footprint_bytes(const Tensor& tensor) {
  double span = 1;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const auto steps = static_cast<double>(std::max<int64_t>(tensor.shape[axis] - 1, 0));
    span += steps * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  return std::max(span, nominal_count(tensor.shape)) * tensor.type->size_bytes();
}

void require_operator(const std::string& name) {
  for (size_t i = 0; const char* known = sw_operator_name(i); ++i) {
    if (known == name) return;
  }
  fail("unknown operator '", kGenericPrefix, name, "'");
}

Tensor read_generic_tensor(Fields& fields, const std::string& name) {
  const std::string role = fields.has_key(name + ".role") ? fields.string(name + ".role") : "input";
  if (role != "input" && role != "result" && role != "updated") {
    fail(name, ".role: expected 'input', 'result' or 'updated', got '", role, "'");
  }
  Tensor tensor = role == "result" ? fields.layout(name, name) : fields.input(name, name);
  if (role == "input") {
    if (fields.has_tensor(name + ".ans")) fail(name, ".ans: expected none for an input");
    return tensor;
  }
  tensor.answer = fields.for_each_element(name + ".ans", tensor);
  if (fields.has_tensor(name + ".bound")) {
    tensor.bounds = fields.for_each_element(name + ".bound", tensor);
  }
  return tensor;
}

size_t overwritten_input(const Case& test, const Tensor& result, const std::string& name) {
  for (size_t i = 0; i < test.tensors.size(); ++i) {
    const Tensor& input = test.tensors[i];
    if (input.name == name && !input.answer && !result.values && input.type == result.type &&
        input.shape == result.shape && input.strides == result.strides) {
      return i;
    }
  }
  fail(result.name, ".overwrites: expected an input with the layout of this result, got '", name,
       "'");
}

Case read_generic_case(Fields& fields, const std::string& op) {
  require_operator(op);
  Case test{op, {}, {}};
  for (const std::string& name : fields.tensor_names()) {
    test.tensors.push_back(read_generic_tensor(fields, name));
  }
  bool expects = false;
  for (Tensor& tensor : test.tensors) {
    expects = expects || tensor.answer.has_value();
    if (const std::string key = tensor.name + ".overwrites"; fields.has_key(key)) {
      tensor.overwrites = overwritten_input(test, tensor, fields.string(key));
    }
  }
  if (!expects) fail("expected a tensor with the role 'result' or 'updated', got none");
  for (const std::string& name : fields.key_names()) {
    if (name == "op_name" || name == "case_name") continue;
    const Value& value = fields.value(name);
    if (std::holds_alternative<std::monostate>(value)) {
      fail(name, ": expected an attribute, got ", describe(value));
    }
    test.attributes.emplace_back(name, value);
  }
  return test;
}

}  // namespace

std::vector<std::string> Fields::key_names() const { return names_under(file_.keys(), prefix_); }

std::vector<std::string> Fields::tensor_names() const {
  return names_under(file_.records(), prefix_);
}

const Value& Fields::value(const std::string& name) const {
  if (!has_key(name)) fail("the key '", prefix_, name, "' is missing");
  return file_.keys().at(prefix_ + name);
}

double Fields::real(const std::string& name) const {
  if (const auto* whole = std::get_if<int64_t>(&value(name))) return static_cast<double>(*whole);
  return as<double>(name, "a number");
}

const Record& Fields::record(const std::string& name) const {
  if (!has_tensor(name)) fail("the tensor '", prefix_, name, "' is missing");
  return file_.records().at(prefix_ + name);
}

const ElementType* Fields::type(const std::string& name) const {
  const ElementType* stored = record(name).type;
  if (!has_key(name + ".dtype")) return stored;
  const std::string wanted = string(name + ".dtype");
  const ElementType* named = type_named(wanted);
  if (named == nullptr || named->size_bytes() != stored->size_bytes()) {
    fail(name, ".dtype: expected a dtype as wide as ", stored->name, ", got '", wanted, "'");
  }
  return named;
}

Array Fields::read(const std::string& name) {
  const Record& found = record(name);
  read_bytes_ += static_cast<int64_t>(found.size_bytes);
  if (read_bytes_ > kMaxCaseBytes) {
    fail(name, ": too large: its ", found.size_bytes, " bytes take the case past its limit of ",
         kMaxCaseBytes >> 20, " MiB");
  }
  Array array = file_.read(found);
  array.type = type(name);
  return array;
}

Tensor Fields::layout(const std::string& name, const std::string& parameter) const {
  Tensor tensor;
  tensor.name = name;
  tensor.parameter = parameter;
  tensor.type = type(name);
  sw::Integers& shape = tensor.shape;
  shape = has_key(name + ".shape") ? as<sw::Integers>(name + ".shape", "an array of integers")
                                   : record(name).shape;
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 0; })) {
    fail(name, ".shape: expected no negative extent, got ", shape);
  }
  if (nominal_count(shape) > kMaxCaseBytes) fail(name, ": too large: shape ", shape);
  if (has_key(name + ".strides")) {
    tensor.strides = as<sw::Integers>(name + ".strides", "an array of integers");
    if (tensor.strides.size() != shape.size()) {
      fail(name, ".strides: expected one for each axis of ", shape, ", got ", tensor.strides);
    }
    for (const int64_t stride : tensor.strides) {
      if (stride > kMaxCaseBytes || stride < -kMaxCaseBytes) {
        fail(name, ".strides: too large: ", tensor.strides);
      }
    }
  } else {
    int64_t stride = 1;
    for (size_t axis = shape.size(); axis-- > 0; stride *= std::max<int64_t>(shape[axis], 1)) {
      tensor.strides.push_back(stride);
    }
  }
  std::ranges::reverse(tensor.strides);
  return tensor;
}

Tensor Fields::input(const std::string& name, const std::string& parameter) {
  Tensor tensor = layout(name, parameter);
  const sw::Integers& stored = record(name).shape;
  bool fits = stored.size() == tensor.shape.size();
  for (size_t axis = 0; fits && axis < stored.size(); ++axis) {
    fits = stored[axis] == tensor.shape[axis] || (stored[axis] == 1 && tensor.strides[axis] == 0);
  }
  if (!fits) fail(name, ": expected values of shape ", tensor.shape, ", got ", stored);
  tensor.values = read(name);
  return tensor;
}

Array Fields::for_each_element(const std::string& name, const Tensor& tensor) {
  // Writers differ on whether a lone value has rank 0 or 1.
  const auto squeezed = [](sw::Integers shape) {
    std::erase(shape, 1);
    return shape;
  };
  if (squeezed(record(name).shape) != squeezed(tensor.shape)) {
    fail(name, ": expected shape ", tensor.shape, " (that of ", tensor.name, "), got ",
         record(name).shape);
  }
  return read(name);
}

void Fields::require_modest(const Case& test) const {
  const double limit = std::min<double>(kMaxCaseBytes, kSpareBytes + kMaxGrowth * read_bytes_);
  double total = 0;
  for (const Tensor& tensor : test.tensors) {
    total += footprint_bytes(tensor);
    if (total > limit) {
      fail(tensor.name, ": too large: shape ", tensor.shape, " with strides ", tensor.strides,
           " takes the case past ", static_cast<int64_t>(limit) >> 20, " MiB, the limit for ",
           read_bytes_, " bytes of data");
    }
  }
}

Case read_case(Fields& fields, const std::string& op_name) {
  Case test = op_name.starts_with(kGenericPrefix)
                  ? read_generic_case(fields, op_name.substr(kGenericPrefix.size()))
                  : read_infiniop_case(fields, op_name);
  fields.require_modest(test);
  return test;
}

}  // namespace stridewise::check
