#include "backends/cuda/compiler.h"

#include <sys/stat.h>

#include <array>
#include <vector>

#include "backends/cuda/libraries.h"

namespace stridewise::cuda {
namespace {

// The same arithmetic as on the CPU: no contraction, subnormals kept, and correct rounding.
constexpr std::array kOptions = {"--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true",
                                 "--prec-sqrt=true"};

ErrorKind kind_of(int result) {
  return result == Nvrtc::kOutOfMemory ? ErrorKind::Memory : ErrorKind::Device;
}

template <class Function, class... Arguments>
void call(const Function& function, Arguments... arguments) {
  const int result = function(arguments...);
  if (result == kSuccess) return;
  fail(kind_of(result), function.name(), ": ", open_nvrtc().error_name(result));
}

std::string release_of(const Nvrtc& nvrtc) {
  int major = 0;
  int minor = 0;
  call(nvrtc.version, &major, &minor);
  return text("NVRTC ", major, ".", minor);
}

struct Architecture {
  bool native = false;
  std::string option;
};

Architecture architecture_for(const Nvrtc& nvrtc, int capability) {
  int count = 0;
  call(nvrtc.architecture_count, &count);
  std::vector<int> supported(count);
  call(nvrtc.architectures, supported.data());
  int newest = 0;
  for (const int candidate : supported) {
    if (candidate <= capability) newest = std::max(newest, candidate);
  }
  if (newest == 0) {
    fail(ErrorKind::Device, release_of(nvrtc), " no longer compiles for capability ",
         capability / 10, ".", capability % 10,
         "; name the folder of an older one in STRIDEWISE_CUDA_LIBRARY_PATH");
  }
  const bool native = newest == capability;
  return {native, text("--gpu-architecture=", native ? "sm_" : "compute_", newest)};
}

class Program {
 public:
  Program(const Nvrtc& nvrtc, const std::string& source, const std::string& name) : nvrtc_(nvrtc) {
    call(nvrtc.create_program, &handle_, source.c_str(), name.c_str(), 0, nullptr, nullptr);
  }
  Program(const Program&) = delete;
  ~Program() { nvrtc_.destroy_program(&handle_); }

  void* handle() const { return handle_; }

  template <class Measure, class Copy>
  std::string fetch(const Measure& measure, const Copy& copy) const {
    size_t size = 0;
    call(measure, handle_, &size);
    std::string bytes(size, '\0');
    call(copy, handle_, bytes.data());
    return bytes;
  }

 private:
  const Nvrtc& nvrtc_;
  void* handle_ = nullptr;
};

}  // namespace

std::string identify_compiler(int capability) {
  const Nvrtc& nvrtc = open_nvrtc();
  std::string identity = release_of(nvrtc);
  // NVRTC does not report its patch level, but the size of its file tells them apart.
  struct stat file {};
  if (stat(file_holding(nvrtc.version.address()).c_str(), &file) == 0) {
    identity += text(" of ", file.st_size, " bytes");
  }
  for (const char* option : kOptions) identity += text(" ", option);
  return text(identity, " ", architecture_for(nvrtc, capability).option);
}

std::string compile_image(const std::string& source, const std::string& name, int capability) {
  const Nvrtc& nvrtc = open_nvrtc();
  const Architecture architecture = architecture_for(nvrtc, capability);
  std::vector<const char*> options(kOptions.begin(), kOptions.end());
  options.push_back(architecture.option.c_str());

  const Program program(nvrtc, source, name + ".cu");
  const int result =
      nvrtc.compile(program.handle(), static_cast<int>(options.size()), options.data());
  if (result != kSuccess) {
    const std::string log = program.fetch(nvrtc.log_size, nvrtc.log);
    fail(kind_of(result), "could not compile the kernel ", name, ": ", nvrtc.error_name(result),
         "\n", log.substr(0, log.find('\0')));
  }
  return architecture.native ? program.fetch(nvrtc.cubin_size, nvrtc.cubin)
                             : program.fetch(nvrtc.ptx_size, nvrtc.ptx);
}

}  // namespace stridewise::cuda
