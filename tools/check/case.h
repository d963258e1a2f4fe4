// One case of a test file, as a call of a Stridewise operator. docs/checking.md has the formats.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "check/gguf.h"
#include "check/messages.h"

namespace stridewise::check {

// Of the tensors of one case, and of its workspace.
inline constexpr int64_t kMaxCaseBytes = int64_t{1} << 30;

struct Tensor {
  std::string name;       // in the file
  std::string parameter;  // of the operator
  const ElementType* type = nullptr;
  sw::Integers shape;
  sw::Integers strides;  // outermost first, in elements
  // What it holds before the run. An axis of stride 0 may have extent 1 here.
  std::optional<Array> values;
  // What it must hold afterwards. A tensor without an answer must stay as it was.
  std::optional<Array> answer;
  std::optional<Array> bounds;       // of each element's absolute error
  bool bit_exact = false;            // the answer is a copy
  std::optional<size_t> overwrites;  // the tensor whose memory it shares
};

struct Case {
  std::string op;
  std::vector<Tensor> tensors;
  std::vector<std::pair<std::string, Value>> attributes;
};

// The keys and tensors whose names start with "test.<index>.".
class Fields {
 public:
  Fields(const Gguf& file, int64_t index) : file_(file), prefix_(text("test.", index, ".")) {}

  // Those without a further dot.
  std::vector<std::string> key_names() const;
  std::vector<std::string> tensor_names() const;

  bool has_key(const std::string& name) const { return file_.keys().contains(prefix_ + name); }
  bool has_tensor(const std::string& name) const {
    return file_.records().contains(prefix_ + name);
  }
  const Value& value(const std::string& name) const;
  std::string string(const std::string& name) const { return as<std::string>(name, "a string"); }
  int64_t integer(const std::string& name) const { return as<int64_t>(name, "an integer"); }
  double real(const std::string& name) const;

  Tensor layout(const std::string& name, const std::string& parameter) const;
  // The layout and the values.
  Tensor input(const std::string& name, const std::string& parameter);
  // The tensor `name`, which has one element for each of `tensor`'s.
  Array for_each_element(const std::string& name, const Tensor& tensor);

  // Refuses shapes and strides that are out of proportion to the data that has been read.
  void require_modest(const Case& test) const;

 private:
  template <class T>
  const T& as(const std::string& name, const char* expected) const {
    if (const T* found = std::get_if<T>(&value(name))) return *found;
    fail(name, ": expected ", expected, ", got ", describe(value(name)));
  }
  const Record& record(const std::string& name) const;
  const ElementType* type(const std::string& name) const;
  Array read(const std::string& name);

  const Gguf& file_;
  std::string prefix_;
  int64_t read_bytes_ = 0;
};

Case read_case(Fields& fields, const std::string& op_name);
// For the op_names that InfiniCore's runner knows.
Case read_infiniop_case(Fields& fields, const std::string& op_name);

}  // namespace stridewise::check
