// A device's primary context, which is shared with every other user of CUDA in the process.
#pragma once

#include <atomic>
#include <string>
#include <utility>

#include "backends/cuda/libraries.h"

namespace stridewise::cuda {

// While one stream records a graph, the driver refuses calls that allocate or wait, on any stream
// and from any thread, and ruins the recording. This lifts that rule for the calling thread.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver)
      : driver_(driver), exchanged_(driver.exchange_capture_mode(&mode_) == kSuccess) {}
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (exchanged_) driver_.exchange_capture_mode(&mode_);
  }

 private:
  const Driver& driver_;
  int mode_ = Driver::kRelaxedCapture;
  bool exchanged_;
};

class Context {
 public:
  Context(const Driver& driver, int device, std::string name)
      : driver_(driver), device_(device), name_(std::move(name)) {}
  // Of a context that is retained already.
  Context(const Driver& driver, void* handle, std::string name)
      : driver_(driver), device_(-1), name_(std::move(name)), handle_(handle) {}

  const Driver& driver() const { return driver_; }
  const std::string& name() const { return name_; }

  // Retained on first use and never released, since the last release would free the memory of
  // tensors that were handed to other libraries. Threads that race here get the same handle.
  void* handle() const {
    refuse_if_forked();
    void* handle = handle_.load(std::memory_order_acquire);
    if (handle == nullptr) {
      const RelaxedCapture relaxed(driver_);
      call(driver_.retain_context, &handle, device_);
      handle_.store(handle, std::memory_order_release);
    }
    return handle;
  }

  void refuse_if_forked() const {
    if (!is_forked()) return;
    fail(ErrorKind::Device, name_, ": CUDA cannot be used in a forked child of a process that has ",
         "used it; start the child afresh (in Python, with the 'spawn' method)");
  }

  void check(const char* function, int result) const {
    if (result == kSuccess) return;
    fail(result == Driver::kOutOfMemory ? ErrorKind::Memory : ErrorKind::Device, name_, ": ",
         function, ": ", describe_result(driver_, result));
  }
  template <class Function, class... Arguments>
  void call(const Function& function, Arguments... arguments) const {
    check(function.name(), function(arguments...));
  }

 private:
  const Driver& driver_;
  int device_;
  std::string name_;
  mutable std::atomic<void*> handle_ = nullptr;
};

// Makes a context the thread's current one, and puts back what was there.
class Current {
 public:
  explicit Current(const Context& context) : driver_(context.driver()) {
    void* const wanted = context.handle();
    void* found = nullptr;
    context.call(driver_.current_context, &found);
    pushed_ = found != wanted;
    if (pushed_) context.call(driver_.push_context, wanted);
  }
  Current(const Current&) = delete;
  ~Current() {
    void* popped = nullptr;
    if (pushed_) driver_.pop_context(&popped);
  }

 private:
  const Driver& driver_;
  bool pushed_ = false;
};

// For every call but those that only add work to a stream.
class CurrentAndRelaxed {
 public:
  explicit CurrentAndRelaxed(const Context& context)
      : current_(context), relaxed_(context.driver()) {}

 private:
  Current current_;
  RelaxedCapture relaxed_;
};

}  // namespace stridewise::cuda
