// Runs the cases of a test file on a device. `infiniop-test` and `stridewise check` only print what
// it finds. It uses nothing but the library's public interface.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "check/gguf.h"

namespace stridewise::check {

struct Options {
  DLDevice device = sw::kCpu;
  int64_t warmups = 0;
  int64_t runs = 0;
  // If either is given, the two take the place of a case's own bounds.
  std::optional<double> atol;
  std::optional<double> rtol;
};

enum class Status : uint8_t { Pass, WrongAnswer, CreationFailed, ExecutionFailed, InvalidTest };

const char* name_of(Status status);

// Its text is printable ASCII, on one line.
struct Outcome {
  Status status = Status::InvalidTest;
  std::string description;
  std::string error;
  // Absolute. Infinite where a NaN or an infinity is on one side only.
  std::optional<double> worst_error;
  // The mean of the timed runs, or without any the time of one call after the checked one.
  std::optional<double> microseconds;
};

class CaseFile {
 public:
  // Throws std::runtime_error for a file that is unreadable, damaged or without cases.
  explicit CaseFile(const std::string& path);

  int64_t size() const { return size_; }
  // Whatever is wrong with the case is in the outcome.
  Outcome run(int64_t index, const Options& options) const;

 private:
  Gguf file_;
  int64_t size_ = 0;
};

}  // namespace stridewise::check
