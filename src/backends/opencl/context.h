// One device's context and command queues.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

#include "backends/gpu/process.h"
#include "backends/opencl/api.h"

namespace stridewise::opencl {

// An opened OpenCL library.
struct Driver {
  Api api;
  gpu::Process process;
};

// Gives up one reference to an OpenCL object, unless the object is the parent process's.
struct Dereference {
  const Driver* driver = nullptr;
  Api::Action* release = nullptr;

  void operator()(Handle object) const {
    if (driver->process.is_current()) release(object);
  }
};
using Owned = std::unique_ptr<void, Dereference>;

// Any thread may call any function. In a forked child they throw, or do nothing if they cannot.
class Context {
 public:
  Context(const Driver& driver, Handle platform, Handle device, std::string name);
  ~Context();

  const std::string& name() const { return name_; }
  bool is_pocl() const;
  Handle device() const { return device_; }
  bool is_inherited() const { return !driver_.process.is_current(); }
  void require_usable() const { driver_.process.require_current(name_); }
  const Api& api() const {
    require_usable();
    return driver_.api;
  }
  // Throws unless the status is success. `action` completes "could not".
  void check(Status status, const char* action) const {
    if (status != kSuccess) refuse(status, action);
  }
  [[noreturn]] void refuse(Status status, const std::string& action) const;
  Owned own(Handle object, Api::Action* release) const { return {object, {&driver_, release}}; }

  // The cl_context, which the first call makes.
  Handle native();
  // The command queue of a stream. A caller's queue is checked when it is first seen, and then
  // retained, so that its handle cannot come to mean another.
  Handle queue(void* stream);
  Handle create_queue();
  void destroy_queue(Handle queue) noexcept;
  // A cl_event that stands for the work that is now on the queue.
  Owned mark(Handle queue) const;
  bool is_reached(Handle marker) const;
  void finish_all();
  // False if work remains at the deadline.
  bool finish_all_by(std::chrono::steady_clock::time_point deadline);

 private:
  Owned make_queue(Handle context) const;
  // References of their own, so that other threads can go on while one waits for them.
  std::vector<Owned> all_queues();

  const Driver& driver_;
  Handle platform_;
  Handle device_;
  std::string name_;

  std::mutex mutex_;
  Owned context_;
  std::atomic<Handle> default_queue_ = nullptr;  // set last, when the context is complete
  std::unordered_set<Handle> queues_;            // a reference to each, the default one included
};

}  // namespace stridewise::opencl
