// Streams, events and stream-ordered memory on any device. On the CPU the only stream is null, and
// its work is always done.
#pragma once

#include <atomic>

#include "core/accelerator.h"
#include "core/backend.h"

namespace stridewise {

// CUDA's handles of its two default streams, which DLPack uses too. Null is the legacy one.
inline constexpr intptr_t kLegacyDefaultStream = 1;
inline constexpr intptr_t kPerThreadDefaultStream = 2;

const Queues& queues_of(const Backend& device);

// For work on `stream`. It may be released as soon as that work is queued.
Memory allocate_on(const Backend& device, int64_t bytes, void* stream);

// Later work on `waiting` runs after all that is now on `awaited`. The host does not wait.
void wait_for_stream(const Backend& device, void* waiting, void* awaited);

class Event {
 public:
  explicit Event(const Backend& device)
      : device_(device), queues_(queues_of(device)), handle_(queues_.create_event()) {}
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { queues_.destroy_event(handle_); }

  const Backend& device() const { return device_; }
  void record(void* stream);
  void hold_back(void* stream) const { queues_.wait(stream, handle_); }
  bool is_done() const { return queues_.is_done(handle_); }
  void synchronize() const { queues_.synchronize_event(handle_); }
  // Refuses events that are of two devices, unrecorded or not yet done.
  double seconds_until(const Event& end) const;

 private:
  const Backend& device_;
  const Queues& queues_;
  void* handle_;
  std::atomic<bool> recorded_ = false;
};

}  // namespace stridewise
