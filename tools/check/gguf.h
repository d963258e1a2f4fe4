// The container of test files: GGUF with bool tensors, any rank and empty extents.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

#include "check/elements.h"

namespace stridewise::check {

// The first stands for what no case can use, and is not kept: long strings, long arrays, and arrays
// of anything but integers.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string, sw::Integers>;

std::string describe(const Value& value);

struct Record {
  const ElementType* type = nullptr;
  sw::Integers shape;  // outermost first
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

// Nothing in the file is trusted. Only its header is held, with every string made printable, and
// every record is known to lie within the file. Errors are std::runtime_error.
class Gguf {
 public:
  explicit Gguf(std::string path);

  const std::map<std::string, Value>& keys() const { return keys_; }
  const std::map<std::string, Record>& records() const { return records_; }
  Array read(const Record& record) const;

 private:
  std::string path_;
  std::map<std::string, Value> keys_;
  std::map<std::string, Record> records_;
  uint64_t data_start_ = 0;
};

}  // namespace stridewise::check
