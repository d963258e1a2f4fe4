// Bad values that kernels find, kept on the device until the host next waits for it.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "backends/gpu/device.h"
#include "core/error.h"

namespace stridewise::gpu {

// What is wrong with a value.
enum class Fault { IndexOutOfRange, ZeroDivisor, OutsideUnitInterval };

// A check in one operator.
struct FaultSite {
  Fault fault;
  std::string operand;  // as "embedding: input"
  DType dtype;

  bool operator==(const FaultSite&) const = default;
};

// `bits` are those of the value as an int64, a float32 or a float64.
Error error_of(const FaultSite& site, uint64_t bits, int64_t limit);

class Faults {
 public:
  explicit Faults(const Device& device) : device_(device) {}

  // The number by which kernels name the site.
  int enrol(const FaultSite& site);
  // Where kernels leave the first fault. It exists once a site is enrolled.
  std::byte* record() const { return record_; }
  // Throws the fault, if there is one, and forgets it. To be called after waiting for the device.
  void report();

 private:
  const Device& device_;
  std::mutex mutex_;
  std::vector<FaultSite> sites_;
  std::atomic<std::byte*> record_ = nullptr;
  void* stream_ = nullptr;  // of its own, so that reading the record waits for no other work
};

}  // namespace stridewise::gpu
