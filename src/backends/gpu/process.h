// Tells a forked child from the process that started a driver.
#pragma once

#include <pthread.h>

#include <string>

#include "core/error.h"

namespace stridewise::gpu {

// The process in which it was constructed. A child inherits a driver's handles and locks but not
// its threads, so any call there could wait for ever.
class Process {
 public:
  bool is_current() const { return depth_ == fork_depth(); }
  void require_current(const std::string& device) const {
    if (is_current()) return;
    fail(ErrorKind::Device, device,
         ": the driver was started before this process was forked, and cannot be used in it; "
         "start the process with spawn or exec, or fork before looking for devices");
  }

 private:
  // Counted, because getpid is a system call and this is asked at every launch.
  static int fork_depth() {
    static int depth = 0;
    [[maybe_unused]] static const int handler = pthread_atfork(nullptr, nullptr, [] { ++depth; });
    return depth;
  }

  int depth_ = fork_depth();
};

}  // namespace stridewise::gpu
