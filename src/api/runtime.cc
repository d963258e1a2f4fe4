#include "api/runtime.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "backends/cpu/backend.h"
#include "backends/cpu/machine.h"
#include "backends/cpu/parallel.h"
#include "backends/cuda/discovery.h"
#include "backends/gpu/backend.h"
#include "backends/opencl/discovery.h"
#include "core/error.h"
#include "stridewise/dltensor.h"

namespace stridewise {
namespace {

constexpr int kMaxThreads = 1024;
constexpr const char* kInstructionSetVariable = "STRIDEWISE_INSTRUCTION_SET";

template <class Items, class Name>
std::string listed(const Items& items, const Name& name) {
  std::string list;
  for (const auto& item : items) list += text(list.empty() ? "" : ", ", name(item));
  return list;
}

// The devices of one driver.
class Roster {
 public:
  explicit Roster(gpu::Discovery found)
      : used_(found.devices.size()), absence_(std::move(found.absence)) {
    for (auto& device : found.devices) backends_.push_back(gpu::make_backend(std::move(device)));
  }

  size_t size() const { return backends_.size(); }
  const Backend& operator[](size_t index) const { return *backends_[index]; }
  bool is_used(size_t index) const { return used_[index]; }

  template <class Predicate>
  const Backend* find(const Predicate& matches, bool use) {
    for (size_t index = 0; index < size(); ++index) {
      if (!matches(*backends_[index])) continue;
      if (use && !used_[index]) used_[index] = true;
      return backends_[index].get();
    }
    return nullptr;
  }

  [[noreturn]] void refuse(const char* expected, const std::string& got) const {
    if (backends_.empty()) fail(ErrorKind::Device, expected, ", got ", got, ": ", absence_);
    fail(ErrorKind::Device, expected, " (",
         listed(backends_, [](const auto& device) { return device->name(); }), "), got ", got);
  }

 private:
  std::vector<std::unique_ptr<const Backend>> backends_;
  std::vector<std::atomic<bool>> used_;
  std::string absence_;
};

struct Driver {
  // The roster is never destroyed: tensors may outlive static objects, and at exit a driver may
  // already have shut down.
  Roster& open() {
    if (roster == nullptr) {
      const std::lock_guard lock(opening);
      if (roster == nullptr) roster = new Roster(discover());
    }
    return *roster;
  }

  std::string_view name;
  int32_t type;
  gpu::Discovery (*discover)();
  std::mutex opening = {};
  std::atomic<Roster*> roster = nullptr;
};

constinit std::array<Driver, 2> drivers = {
    {{"opencl", kDLOpenCL, opencl::discover}, {"cuda", kDLCUDA, cuda::discover}}};

const Backend& find_device(std::string_view name, bool use) {
  constexpr const char* kExpected = "expected an available device";
  if (name == host().name()) return host();
  for (Driver& driver : drivers) {
    if (name.substr(0, name.find(':')) != driver.name) continue;
    const std::string full = std::string(name) + (name == driver.name ? ":0" : "");
    Roster& roster = driver.open();
    const Backend* found =
        roster.find([&](const Backend& device) { return device.name() == full; }, use);
    if (found == nullptr) roster.refuse(kExpected, text("'", name, "'"));
    return *found;
  }
  fail(ErrorKind::Device, kExpected, " (cpu, opencl:N or cuda:N), got '", name, "'");
}

int instruction_set_named(std::string_view name) {
  const std::vector<cpu::InstructionSet> supported = cpu::supported_instruction_sets();
  for (const cpu::InstructionSet set : supported) {
    if (name == name_of(set)) return static_cast<int>(set);
  }
  fail(ErrorKind::Value, "expected an instruction set of this machine (",
       listed(supported, [](cpu::InstructionSet set) { return name_of(set); }), "), got '", name,
       "'");
}

int initial_instruction_set() {
  const char* name = std::getenv(kInstructionSetVariable);
  if (name == nullptr || *name == '\0') {
    return static_cast<int>(cpu::supported_instruction_sets().front());
  }
  return naming_errors(kInstructionSetVariable, [&] { return instruction_set_named(name); });
}

struct SharedSettings {
  std::atomic<int> threads = std::min(cpu::default_threads(), kMaxThreads);
  std::atomic<int> instruction_set = initial_instruction_set();
  std::atomic<bool> batch_invariant = false;
};

SharedSettings& shared() {
  static SharedSettings settings;
  return settings;
}

}  // namespace

const Backend& host() { return cpu::backend(); }

const Backend& device_named(std::string_view name) { return find_device(name, /*use=*/true); }

const Backend& inspect_device(std::string_view name) { return find_device(name, /*use=*/false); }

const Backend& device_with_id(DeviceId id) {
  constexpr const char* kExpected = "expected memory on an available device";
  constexpr int32_t kCudaManagedMemory = 13;
  if (id.type == kDLCPU || id.type == kDLCUDAHost) return host();
  const auto given = [id] { return text("DLPack device type ", id.type, ", index ", id.index); };
  if (id.type == kCudaManagedMemory) id.type = kDLCUDA;
  for (Driver& driver : drivers) {
    if (id.type != driver.type) continue;
    Roster& roster = driver.open();
    const Backend* found =
        roster.find([&](const Backend& device) { return device.id() == id; }, /*use=*/true);
    if (found == nullptr) roster.refuse(kExpected, given());
    return *found;
  }
  fail(ErrorKind::Device, kExpected, " (of the CPU, OpenCL or CUDA), got ", given());
}

const Backend* device_at(size_t index) {
  if (index-- == 0) return &host();
  for (Driver& driver : drivers) {
    const Roster& roster = driver.open();
    if (index < roster.size()) return &roster[index];
    index -= roster.size();
  }
  return nullptr;
}

std::vector<const Backend*> devices() {
  std::vector<const Backend*> all;
  while (const Backend* device = device_at(all.size())) all.push_back(device);
  return all;
}

std::vector<const Backend*> used_accelerators() {
  std::vector<const Backend*> used;
  for (const Driver& driver : drivers) {
    const Roster* roster = driver.roster;
    for (size_t index = 0; roster != nullptr && index < roster->size(); ++index) {
      if (roster->is_used(index)) used.push_back(&(*roster)[index]);
    }
  }
  return used;
}

std::string describe_device(const Backend& device) {
  if (const Accelerator* accelerator = device.accelerator()) return accelerator->description();
  const int threads = current_settings().threads;
  return text(current_instruction_set(), ", ", threads, threads == 1 ? " thread" : " threads");
}

Settings current_settings() {
  const SharedSettings& settings = shared();
  return {settings.threads, settings.instruction_set, settings.batch_invariant};
}

void set_num_threads(int64_t count) {
  if (count < 1 || count > kMaxThreads) {
    fail(ErrorKind::Value, "set_num_threads: expected 1 to ", kMaxThreads, ", got ", count);
  }
  shared().threads = static_cast<int>(count);
}

void set_batch_invariant(bool on) { shared().batch_invariant = on; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::InstructionSet set : cpu::supported_instruction_sets()) {
    names.emplace_back(name_of(set));
  }
  return names;
}

std::string current_instruction_set() {
  return name_of(static_cast<cpu::InstructionSet>(current_settings().instruction_set));
}

void set_instruction_set(std::string_view name) {
  shared().instruction_set =
      naming_errors("set_instruction_set", [&] { return instruction_set_named(name); });
}

}  // namespace stridewise
