#include "api/streams.h"

#include <chrono>
#include <cstring>

#include "core/error.h"
#include "stridewise/dltensor.h"

namespace stridewise {
namespace {

// An event is the time of its latest record.
class HostQueues final : public Queues {
 public:
  void* create_stream() const override { return nullptr; }
  void destroy_stream(void* /*stream*/) const noexcept override {}
  void synchronize(void* /*stream*/) const override {}
  void synchronize_all() const override {}

  void* create_event() const override { return new Moment; }
  void destroy_event(void* event) const noexcept override { delete &moment(event); }
  void record(void* event, void* /*stream*/) const override { moment(event) = Clock::now(); }
  void wait(void* /*stream*/, void* /*event*/) const override {}
  bool is_done(void* /*event*/) const override { return true; }
  void synchronize_event(void* /*event*/) const override {}
  double seconds_between(void* start, void* end) const override {
    return std::chrono::duration<double>(moment(end).load() - moment(start).load()).count();
  }

  void upload(std::byte* to, const std::byte* from, int64_t bytes,
              void* /*stream*/) const override {
    std::memmove(to, from, bytes);
  }
  void download(std::byte* to, const std::byte* from, int64_t bytes, void* stream) const override {
    upload(to, from, bytes, stream);
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Moment = std::atomic<Clock::time_point>;

  static Moment& moment(void* event) { return *static_cast<Moment*>(event); }
};

}  // namespace

const Queues& queues_of(const Backend& device) {
  if (const Accelerator* accelerator = device.accelerator()) return *accelerator;
  // Never destroyed: a caller's static events may outlive it otherwise.
  static const auto* const host = new HostQueues;
  return *host;
}

Memory allocate_on(const Backend& device, int64_t bytes, void* stream) {
  const Accelerator* accelerator = device.accelerator();
  if (accelerator == nullptr) return allocate(device, bytes);
  if (reinterpret_cast<intptr_t>(stream) != kPerThreadDefaultStream ||
      device.id().type != kDLCUDA) {
    return {accelerator->allocate_on(bytes, stream), Release{&device}};
  }
  // That handle is another stream in each thread, so reuse goes through the legacy stream, which
  // all of them wait for.
  Memory memory = allocate(device, bytes);
  accelerator->note_use(memory.get(), stream);
  return memory;
}

void wait_for_stream(const Backend& device, void* waiting, void* awaited) {
  if (waiting == awaited) return;
  Event event(device);
  event.record(awaited);
  event.hold_back(waiting);
}

void Event::record(void* stream) {
  queues_.record(handle_, stream);
  recorded_ = true;
}

double Event::seconds_until(const Event& end) const {
  if (&end.device_ != &device_) {
    fail(ErrorKind::Value, "expected events of one device, got ", device_.name(), " and ",
         end.device_.name());
  }
  if (!recorded_ || !end.recorded_) {
    fail(ErrorKind::Value, "expected two recorded events, got one that was never recorded");
  }
  if (!is_done() || !end.is_done()) {
    fail(ErrorKind::Device, "expected two events that are done, got one that is pending; ",
         "synchronise it first");
  }
  return queues_.seconds_between(handle_, end.handle_);
}

}  // namespace stridewise
