// The driver's streams, events and graphs. Work runs as late as the rules allow.

#include <array>
#include <chrono>
#include <deque>
#include <memory>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "driver.h"

namespace stand_in {
namespace {

using Clock = std::chrono::steady_clock;

// A real queue is finite too, and a launch waits when it is full.
constexpr size_t kQueueLength = 1024;
constexpr unsigned kNonBlocking = 1;
constexpr unsigned kUntimed = 2;
enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };

// Work in the order of its issue, which respects every dependency.
struct Graph {
  Device* device = nullptr;
  std::vector<Work> work;
};

struct Stream;

struct Capture {
  Graph graph;
  Stream* origin = nullptr;
  int mode = kGlobal;
  std::thread::id thread;
  bool invalidated = false;
};

struct Stream {
  Device* device = nullptr;
  bool blocking = false;  // whether it is ordered with the legacy stream
  bool destroyed = false;
  std::deque<Work> pending;
  uint64_t issued = 0;
  uint64_t done = 0;
  std::shared_ptr<Capture> capture;
};

// A point in a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;

  bool is_reached() const { return stream == nullptr || stream->done >= position; }
};

struct Event {
  Device* device = nullptr;
  bool timed = true;
  bool polled = false;
  Mark mark;
  std::shared_ptr<Clock::time_point> time;
  std::weak_ptr<Capture> capture;
};

template <class Object>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  void* add(const std::shared_ptr<Object>& object) {
    objects_[object.get()] = object;
    return object.get();
  }
  const std::shared_ptr<Object>& find(void* handle) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) refuse(kInvalidHandle, handle, " is no ", kind_);
    return found->second;
  }
  const std::shared_ptr<Object>& find(void* handle, const Device& device) const {
    const std::shared_ptr<Object>& object = find(handle);
    if (object->device == &device) return object;
    refuse(kInvalidHandle, "the ", kind_, " belongs to device ", object->device->index,
           ", but the current context to device ", device.index);
  }
  void remove(void* handle) {
    find(handle);
    objects_.erase(handle);
  }

 private:
  const char* kind_;
  std::unordered_map<void*, std::shared_ptr<Object>> objects_;
};

struct State {
  Handles<Stream> streams{"stream"};
  Handles<Event> events{"event"};
  Handles<Graph> graphs{"graph"};
  Handles<Graph> executables{"executable graph"};
  std::array<std::shared_ptr<Stream>, 2> legacy;
  std::vector<std::shared_ptr<Stream>> all;  // with the destroyed ones that still have work
  std::vector<std::shared_ptr<Capture>> captures;
};

State& state = *new State;
thread_local int capture_mode = kGlobal;

std::shared_ptr<Stream> make_stream(Device& device, bool blocking) {
  auto stream = std::make_shared<Stream>();
  stream->device = &device;
  stream->blocking = blocking;
  std::erase_if(state.all, [](const auto& old) { return old->destroyed && old->pending.empty(); });
  state.all.push_back(stream);
  return stream;
}

// Handle 1 names the legacy stream too. So, here, does 2, which is a stream for each thread.
std::shared_ptr<Stream> stream_named(Device& device, void* handle) {
  if (reinterpret_cast<uintptr_t>(handle) > 2) return state.streams.find(handle, device);
  std::shared_ptr<Stream>& legacy = state.legacy[device.index];
  if (legacy == nullptr) legacy = make_stream(device, true);
  return legacy;
}

Mark end_of(const std::shared_ptr<Stream>& stream) { return {stream, stream->issued}; }

void reach(const Mark& mark) {
  while (!mark.is_reached()) {
    Stream& stream = *mark.stream;
    const Work work = std::move(stream.pending.front());
    stream.pending.pop_front();
    try {
      expose_memory(*stream.device);
      work();
    } catch (const Refusal& refusal) {
      if (!stream.device->fault) stream.device->fault = refusal;
    }
    ++stream.done;
  }
}

void append(Stream& stream, Work work) {
  stream.pending.push_back(std::move(work));
  ++stream.issued;
}

void append_wait(Stream& stream, const Mark& mark) {
  if (!mark.is_reached()) append(stream, [mark] { reach(mark); });
}

void order_with_legacy(const std::shared_ptr<Stream>& stream) {
  if (!stream->blocking) return;
  const std::shared_ptr<Stream> legacy = stream_named(*stream->device, nullptr);
  if (stream != legacy) return append_wait(*stream, end_of(legacy));
  for (const std::shared_ptr<Stream>& other : state.all) {
    if (other != legacy && other->blocking && other->device == legacy->device) {
      append_wait(*legacy, end_of(other));
    }
  }
}

void report_fault(Device& device) {
  ++counters.synchronizations;
  if (const std::optional<Refusal> fault = std::exchange(device.fault, std::nullopt)) {
    refuse(fault->result, fault->detail);
  }
}

[[noreturn]] void invalidate(Capture& capture, Result result, const char* what) {
  capture.invalidated = true;
  refuse(result, what, " is not allowed during a capture");
}

Event& event_outside_capture(void* handle, const char* call) {
  Event& event = *state.events.find(handle);
  if (const auto capture = event.capture.lock()) invalidate(*capture, kCapturedEvent, call);
  forbid_during_capture(call);
  return event;
}

}  // namespace

void enqueue(Device& device, void* handle, Work work) {
  const std::shared_ptr<Stream> stream = stream_named(device, handle);
  if (stream->capture != nullptr) {
    if (stream->capture->invalidated) refuse(kCaptureInvalidated, "the capture has failed");
    return stream->capture->graph.work.push_back(std::move(work));
  }
  order_with_legacy(stream);
  append(*stream, std::move(work));
  if (stream->pending.size() > kQueueLength) reach({stream, stream->issued - kQueueLength});
}

void finish_work(Device& device) {
  // The youngest stream first: it is the likeliest to lack a wait for an older one.
  for (size_t i = state.all.size(); i-- > 0;) {
    if (state.all[i]->device == &device) reach(end_of(state.all[i]));
  }
}

void forbid_during_capture(const char* call) {
  if (capture_mode == kRelaxed) return;
  for (const std::shared_ptr<Capture>& capture : state.captures) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != kRelaxed
                             : capture->mode == kGlobal && capture_mode == kGlobal;
    if (forbids) invalidate(*capture, kCaptureUnsupported, call);
  }
}

}  // namespace stand_in

using namespace stand_in;  // NOLINT(google-build-using-namespace)

STAND_IN_EXPORT int cuCtxSynchronize() {
  return enter([&](Device& device) {
    for (const std::shared_ptr<Capture>& capture : state.captures) {
      if (capture->graph.device != &device) continue;
      invalidate(*capture, kCaptureUnsupported, "cuCtxSynchronize");
    }
    forbid_during_capture("cuCtxSynchronize");
    finish_work(device);
    report_fault(device);
  });
}

STAND_IN_EXPORT int cuStreamCreate(void** stream, unsigned flags) {
  return enter([&](Device& device) {
    if (flags > kNonBlocking) refuse(kInvalidValue, "flags ", flags);
    *stream = state.streams.add(make_stream(device, flags != kNonBlocking));
  });
}

STAND_IN_EXPORT int cuStreamDestroy_v2(void* stream) {
  return enter([&](Device& device) {
    state.streams.find(stream, device)->destroyed = true;
    state.streams.remove(stream);
  });
}

STAND_IN_EXPORT int cuStreamSynchronize(void* handle) {
  return enter([&](Device& device) {
    const std::shared_ptr<Stream> stream = stream_named(device, handle);
    if (stream->capture) invalidate(*stream->capture, kCaptureUnsupported, "cuStreamSynchronize");
    forbid_during_capture("cuStreamSynchronize");
    reach(end_of(stream));
    report_fault(device);
  });
}

// The event may be another device's.
STAND_IN_EXPORT int cuStreamWaitEvent(void* stream_handle, void* event_handle, unsigned flags) {
  return enter([&](Device& device) {
    if (flags != 0) refuse(kInvalidValue, "flags ", flags);
    Stream& stream = *stream_named(device, stream_handle);
    const Event& event = *state.events.find(event_handle);
    if (const auto capture = event.capture.lock()) {
      if (&stream == state.legacy[device.index].get() ||
          (stream.capture != nullptr && stream.capture != capture)) {
        invalidate(*capture, kCaptureIsolation, "a wait by a stream that cannot join");
      }
      stream.capture = capture;
    } else if (stream.capture == nullptr) {
      append_wait(stream, event.mark);
    } else if (event.mark.stream != nullptr) {
      invalidate(*stream.capture, kCaptureIsolation, "a wait for work outside the graph");
    }
  });
}

STAND_IN_EXPORT int cuEventCreate(void** handle, unsigned flags) {
  return enter([&](Device& device) {
    const auto event = std::make_shared<Event>();
    event->device = &device;
    event->timed = (flags & kUntimed) == 0;
    *handle = state.events.add(event);
  });
}

STAND_IN_EXPORT int cuEventDestroy_v2(void* event) {
  return enter([&](Device& /*device*/) { state.events.remove(event); });
}

STAND_IN_EXPORT int cuEventRecord(void* event_handle, void* stream_handle) {
  return enter([&](Device& device) {
    Event& event = *state.events.find(event_handle, device);
    const std::shared_ptr<Stream> stream = stream_named(device, stream_handle);
    event.capture = stream->capture;
    event.polled = false;
    event.mark = {};
    if (stream->capture != nullptr) return;
    event.time = std::make_shared<Clock::time_point>();
    enqueue(device, stream_handle, [time = event.time] { *time = Clock::now(); });
    event.mark = end_of(stream);
  });
}

// Pending work is unfinished at the first query and done at the second, so that polling ends.
STAND_IN_EXPORT int cuEventQuery(void* handle) {
  return enter([&](Device& /*device*/) {
    Event& event = event_outside_capture(handle, "cuEventQuery");
    if (std::exchange(event.polled, true)) reach(event.mark);
    if (!event.mark.is_reached()) refuse(kNotReady, "the event is pending");
  });
}

STAND_IN_EXPORT int cuEventSynchronize(void* handle) {
  return enter([&](Device& /*device*/) {
    const Event& event = event_outside_capture(handle, "cuEventSynchronize");
    reach(event.mark);
    report_fault(*event.device);
  });
}

STAND_IN_EXPORT int cuEventElapsedTime(float* milliseconds, void* start, void* end) {
  return enter([&](Device& device) {
    const auto time_of = [&](void* handle) {
      const Event& event = *state.events.find(handle, device);
      if (event.mark.stream == nullptr || !event.timed) {
        refuse(kInvalidHandle, "the event has no time");
      }
      if (!event.mark.is_reached()) refuse(kNotReady, "the event is pending");
      return *event.time;
    };
    *milliseconds = std::chrono::duration<float, std::milli>(time_of(end) - time_of(start)).count();
  });
}

STAND_IN_EXPORT int cuThreadExchangeStreamCaptureMode(int* mode) {
  return enter([&] {
    if (*mode < kGlobal || *mode > kRelaxed) refuse(kInvalidValue, "mode ", *mode);
    std::swap(*mode, capture_mode);
  });
}

STAND_IN_EXPORT int cuStreamIsCapturing(void* stream, int* status) {
  return enter([&](Device& device) {
    const Capture* capture = stream_named(device, stream)->capture.get();
    *status = capture == nullptr ? 0 : capture->invalidated ? 2 : 1;
  });
}

int cuStreamBeginCapture_v2(void* handle, int mode) {
  return enter([&](Device& device) {
    const std::shared_ptr<Stream> stream = stream_named(device, handle);
    if (stream == state.legacy[device.index]) {
      refuse(kCaptureUnsupported, "the legacy stream cannot be captured");
    }
    if (stream->capture != nullptr) refuse(kIllegalState, "the stream is already capturing");
    stream->capture = std::make_shared<Capture>(
        Capture{{&device, {}}, stream.get(), mode, std::this_thread::get_id()});
    state.captures.push_back(stream->capture);
  });
}

int cuStreamEndCapture(void* handle, void** graph) {
  return enter([&](Device& device) {
    const std::shared_ptr<Stream> origin = stream_named(device, handle);
    const std::shared_ptr<Capture> capture = origin->capture;
    if (capture == nullptr || capture->origin != origin.get()) {
      refuse(kIllegalState, "no capture began on this stream");
    }
    for (const std::shared_ptr<Stream>& stream : state.all) {
      if (stream->capture == capture) stream->capture = nullptr;
    }
    std::erase(state.captures, capture);
    *graph = nullptr;
    if (capture->invalidated) refuse(kCaptureInvalidated, "the capture has failed");
    *graph = state.graphs.add(std::make_shared<Graph>(std::move(capture->graph)));
  });
}

int cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long /*flags*/) {
  return enter([&](Device& device) {
    *executable = state.executables.add(std::make_shared<Graph>(*state.graphs.find(graph, device)));
  });
}

int cuGraphLaunch(void* executable, void* stream) {
  return enter([&](Device& device) {
    for (const Work& work : state.executables.find(executable, device)->work) {
      enqueue(device, stream, work);
    }
  });
}

int cuGraphDestroy(void* graph) {
  return enter([&] { state.graphs.remove(graph); });
}

int cuGraphExecDestroy(void* executable) {
  return enter([&] { state.executables.remove(executable); });
}
