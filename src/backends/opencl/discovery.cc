#include "backends/opencl/discovery.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "backends/opencl/device.h"

namespace stridewise::opencl {
namespace {

std::vector<std::string> library_paths() {
  const char* chosen = std::getenv("STRIDEWISE_OPENCL_LIBRARY");
  if (chosen != nullptr && *chosen != '\0') return {chosen};
#ifdef __APPLE__
  return {"/System/Library/Frameworks/OpenCL.framework/OpenCL"};
#else
  return {"libOpenCL.so.1", "libOpenCL.so"};
#endif
}

// One for each library, kept for good like the library itself, so that a forked child finds its
// parent's.
const Driver& open_driver() {
  static std::mutex& mutex = *new std::mutex;
  static auto& drivers = *new std::map<std::string, Driver>;
  const gpu::SharedLibrary library("the OpenCL loader", library_paths());
  const std::lock_guard lock(mutex);
  return drivers.try_emplace(library.path(), Driver{Api(library), {}}).first->second;
}

// A platform that fails has no devices, and does not hide those of the others.
template <class List>
std::vector<Handle> handles(const List& list) {
  uint32_t count = 0;
  if (list(0, nullptr, &count) != kSuccess) return {};
  std::vector<Handle> found(count);
  if (count == 0 || list(count, found.data(), nullptr) != kSuccess) return {};
  return found;
}

// Versions read "OpenCL 1.2 ..." and "OpenCL C 1.2 ...".
bool is_recent(const std::string& version) {
  std::istringstream stream(
      version.substr(std::min(version.find_first_of("0123456789"), version.size())));
  std::pair<int, int> number{};
  char point = 0;
  stream >> number.first >> point >> number.second;
  return number >= std::pair{1, 2};
}

// Null if the generated kernels can run on the device.
const char* shortcoming(const Api& cl, Handle device) {
  const auto words = [&](Property name) {
    return property<std::string>(cl.clGetDeviceInfo, device, name);
  };
  const auto holds = [&](Property name) {
    return property<uint32_t>(cl.clGetDeviceInfo, device, name) != 0;
  };
  if (!holds(kDeviceAvailable)) return "is not available";
  if (!holds(kDeviceCompilerAvailable)) return "has no compiler";
  if (!is_recent(words(kDeviceVersion)) || !is_recent(words(kDeviceLanguageVersion))) {
    return "is older than OpenCL 1.2";
  }
  if (!holds(kDeviceLittleEndian)) return "is big-endian";
  if (words(kDeviceProfile) != "FULL_PROFILE" &&
      words(kDeviceExtensions).find("cles_khr_int64") == std::string::npos) {
    return "has no 64-bit integers";
  }
  return nullptr;
}

gpu::Discovery discover(const Driver& driver) {
  driver.process.require_current("opencl");
  const Api& cl = driver.api;
  const std::vector<Handle> platforms = handles(cl.clGetPlatformIDs);
  if (platforms.empty()) return {{}, "the OpenCL loader found no platform: no driver is installed"};

  struct Found {
    Handle platform;
    Handle device;
  };
  std::vector<Found> usable;
  std::string skipped;
  for (Handle platform : platforms) {
    const auto list = [&](uint32_t room, Handle* devices, uint32_t* count) {
      return cl.clGetDeviceIDs(platform, kAnyDevice, room, devices, count);
    };
    for (Handle device : handles(list)) {
      if (const char* reason = shortcoming(cl, device)) {
        skipped +=
            text("; ", property<std::string>(cl.clGetDeviceInfo, device, kDeviceName), " ", reason);
      } else {
        usable.push_back({platform, device});
      }
    }
  }
  if (usable.empty()) return {{}, "no OpenCL platform has a usable device" + skipped};

  std::stable_partition(usable.begin(), usable.end(), [&](const Found& found) {
    return (property<Flags>(cl.clGetDeviceInfo, found.device, kDeviceType) & kGpuDevice) != 0;
  });
  gpu::Discovery discovery;
  for (const Found& found : usable) {
    discovery.devices.push_back(
        make_device(driver, found.platform, found.device, discovery.devices.size()));
  }
  return discovery;
}

}  // namespace

gpu::Discovery discover() {
  try {
    return discover(open_driver());
  } catch (const Error& error) {
    return {{}, error.what()};
  }
}

}  // namespace stridewise::opencl
