// gpu::Device on the driver API: contexts, streams, errors, and the search for libraries.

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "devices.h"
#include "engines/gemm.h"
#include "scratch_folder.h"

namespace stridewise::cuda {
namespace {

using Integers = std::vector<int>;

constexpr const char* kAddNumber = "p.data[blockIdx.x * 2 + t] += p.number;";

void* current_context() {
  void* context = nullptr;
  EXPECT_EQ(cuCtxGetCurrent(&context), 0);
  return context;
}

GemmProblem square_product() {
  const auto matrix = [](int slot) {
    return View{dense_layout(DType::F32, {8, 8}), {Place::Kind::Tensor, slot}};
  };
  return {DType::F32, matrix(0), matrix(1), matrix(2), {}};
}

TEST(CudaDevice, ReportsWhatTheDriverSays) {
  EXPECT_EQ(device(1).name(), "cuda:1");
  EXPECT_EQ(device(1).id(), (DeviceId{2, 1}));
  EXPECT_EQ(device(1).description(), "Stand-in with 64 lanes");
  const gpu::Limits& first = device(0).limits();
  EXPECT_EQ(first.warp_lanes, 32);
  EXPECT_EQ(first.block_threads, 1024);
  EXPECT_EQ(first.shared_bytes, 48 << 10);
  EXPECT_EQ(first.grid_blocks, 0x7fffffff);
  EXPECT_EQ(first.units, 4);
  EXPECT_TRUE(first.tensor_cores);
  const gpu::Limits& second = device(1).limits();
  EXPECT_EQ(second.warp_lanes, 64);
  EXPECT_EQ(second.grid_blocks, 7);
  EXPECT_FALSE(second.tensor_cores);
  EXPECT_TRUE(device(0).compiler_identity().ends_with("sm_90"));
  EXPECT_TRUE(device(1).compiler_identity().ends_with("sm_70"));
}

TEST(CudaDevice, LoadsWhatItCompiled) {
  std::string binary;
  compile(device(0), kAddNumber, 2, &binary);
  const int64_t compiles = stand_in_compiles();
  const auto function = device(0).load(binary, {"kernel", 2, 1});
  const Buffer<int> buffer(device(0), {1, 2, 3, 4});
  launch(*function, 2, buffer.address(), 10);
  EXPECT_EQ(buffer.read(), (Integers{11, 12, 13, 14}));
  EXPECT_EQ(stand_in_compiles(), compiles);

  EXPECT_TRUE(fails_with({"cuda:0: cuModuleLoadData: CUDA_ERROR_INVALID_IMAGE"}, [] {
    device(0).load("rubbish", {"kernel", 2, 1});
  }));
  EXPECT_TRUE(fails_with({"of absent", "CUDA_ERROR_NOT_FOUND"}, [&] {
    device(0).load(binary, {"absent", 2, 1});
  }));
  EXPECT_TRUE(fails_with({"CUDA_ERROR_NO_BINARY_FOR_GPU"}, [&] {
    device(1).load(binary, {"kernel", 2, 1});
  }));
}

TEST(CudaDevice, LeavesTheCurrentContextAsItWas) {
  for (void* context : {device(0).native_context(), device(1).native_context(), (void*)nullptr}) {
    ASSERT_EQ(cuCtxSetCurrent(context), 0);
    const Buffer<int> buffer(device(0), {1, 2});
    launch(*compile(device(0), kAddNumber, 2), 1, buffer.address(), 1);
    EXPECT_EQ(buffer.read(), (Integers{2, 3}));
    EXPECT_EQ(current_context(), context);
    EXPECT_TRUE(
        fails_with({"CUDA_ERROR_INVALID_HANDLE"}, [&] { device(0).synchronize(&context); }));
    EXPECT_EQ(current_context(), context);
  }
}

TEST(CudaDevice, ServesTwoDevicesFromSeveralThreads) {
  const gpu::FunctionPointer functions[] = {compile(device(0), kAddNumber, 2),
                                            compile(device(1), kAddNumber, 2)};
  const auto work = [&](int number) {
    for (int round = 0; round < 50; ++round) {
      const int index = (number + round) % 2;
      void* stream = device(index).create_stream();
      const Buffer<int> buffer(device(index), {round, 0});
      launch(*functions[index], 1, buffer.address(), number, stream);
      EXPECT_EQ(buffer.read(stream), (Integers{round + number, number}));
      device(index).destroy_stream(stream);
    }
    EXPECT_EQ(current_context(), nullptr);
  };
  std::vector<std::jthread> threads(4);
  for (int number = 0; number < 4; ++number) threads[number] = std::jthread(work, number);
}

TEST(CudaDevice, OrdersStreamsOnlyThroughEvents) {
  const gpu::Device& gpu = device(0);
  const auto function = compile(gpu, kAddNumber, 2);
  const Buffer<int> buffer(gpu, {0, 0});
  void* stream = gpu.create_stream();
  void* start = gpu.create_event();
  void* end = gpu.create_event();
  EXPECT_TRUE(gpu.is_done(end));

  gpu.record(start, stream);
  launch(*function, 1, buffer.address(), 5, stream);
  EXPECT_EQ(stand_in_last_stream(), stream);
  gpu.record(end, stream);
  EXPECT_EQ(buffer.read(), (Integers{0, 0}));  // so the stream is not ordered with the default one
  EXPECT_FALSE(gpu.is_done(end));
  gpu.wait(nullptr, end);
  EXPECT_EQ(buffer.read(), (Integers{5, 5}));
  EXPECT_TRUE(gpu.is_done(end));
  EXPECT_GT(gpu.seconds_between(start, end), 0);

  launch(*function, 1, buffer.address(), 1, stream);
  gpu.destroy_stream(stream);
  gpu.synchronize_all();
  EXPECT_EQ(buffer.read(), (Integers{6, 6}));
  gpu.destroy_event(start);
  gpu.destroy_event(end);
}

TEST(CudaDevice, LetsTheHostReuseWhatItUploaded) {
  const Buffer<int> buffer(device(0), {0});
  int value = 7;
  device(0).upload(buffer.address(), reinterpret_cast<std::byte*>(&value), sizeof(value), nullptr);
  *static_cast<volatile int*>(&value) = 8;
  EXPECT_EQ(buffer.read(), Integers{7});
}

TEST(CudaDevice, ReleasesMemoryThatPendingWorkUses) {
  const auto function = compile(device(0), kAddNumber, 2);
  const int64_t releases = stand_in_releases();
  launch(*function, 1, Buffer<int>(device(0), {0, 0}).address(), 1);
  EXPECT_EQ(stand_in_releases(), releases + 1);
  EXPECT_NO_THROW(device(0).synchronize_all());
}

TEST(CudaDevice, DoesNotFreeImportedMemory) {
  const Buffer<int> buffer(device(0), {3});
  device(0).release(device(0).import_memory(buffer.address()));
  EXPECT_EQ(buffer.read(), Integers{3});
}

TEST(CudaDevice, NamesItsErrorsAndGoesOn) {
  const gpu::Device& gpu = device(1);
  EXPECT_EQ(gpu.allocate(gpu.limits().memory_bytes + 1), nullptr);
  EXPECT_TRUE(fails_with({"cuda:1: could not compile", "NVRTC_ERROR_COMPILATION", "unheard_of"},
                         [&] { compile(gpu, "unheard_of();", 2); }));
  const auto function = compile(gpu, kAddNumber, 2);
  const Buffer<int> buffer(gpu, Integers(14));
  EXPECT_TRUE(fails_with({"at most 7 blocks", "got 8"},
                         [&] { launch(*function, 8, buffer.address(), 1); }));
  void* foreign = device(0).create_stream();
  EXPECT_TRUE(fails_with({"cuda:1: cuLaunchKernel: CUDA_ERROR_INVALID_HANDLE"},
                         [&] { launch(*function, 7, buffer.address(), 1, foreign); }));
  device(0).destroy_stream(foreign);
  launch(*function, 7, buffer.address(), 1);
  EXPECT_EQ(buffer.read(), Integers(14, 1));
}

TEST(CudaDevice, SparesACaptureThatIsUnderWay) {
  const gpu::Device& gpu = device(0);
  const Buffer<int> buffer(gpu, {0, 0});
  void* stream = gpu.create_stream();
  ASSERT_EQ(cuCtxSetCurrent(gpu.native_context()), 0);
  ASSERT_EQ(cuStreamBeginCapture_v2(stream, 0), 0);
  EXPECT_TRUE(gpu.is_capturing(stream));
  EXPECT_FALSE(gpu.is_capturing(nullptr));

  launch(*compile(gpu, kAddNumber, 2), 1, buffer.address(), 3, stream);
  EXPECT_EQ(Buffer<int>(gpu, {9}).read(), Integers{9});
  EXPECT_EQ(Buffer<int>(device(1), {9}).read(), Integers{9});
  std::string reason;
  EXPECT_NE(gpu.library_call(square_product(), reason), nullptr) << reason;
  EXPECT_TRUE(fails_with({"capturing a graph"}, [&] { gpu.synchronize(stream); }));
  EXPECT_TRUE(fails_with({"capturing a graph"}, [&] { buffer.read(stream); }));

  void* graph = nullptr;
  void* executable = nullptr;
  ASSERT_EQ(cuStreamEndCapture(stream, &graph), 0);
  ASSERT_EQ(cuGraphInstantiateWithFlags(&executable, graph, 0), 0);
  EXPECT_EQ(buffer.read(stream), (Integers{0, 0}));
  for (int i = 0; i < 2; ++i) ASSERT_EQ(cuGraphLaunch(executable, stream), 0);
  EXPECT_EQ(buffer.read(stream), (Integers{6, 6}));

  // The thread's capture mode is back to strict, or this would succeed.
  unsigned long long address = 0;
  ASSERT_EQ(cuStreamBeginCapture_v2(stream, 0), 0);
  EXPECT_NE(cuMemAlloc_v2(&address, 1), 0);
  EXPECT_NE(cuStreamEndCapture(stream, &graph), 0);
  cuCtxSetCurrent(nullptr);
}

TEST(CudaDevice, RefusesToWorkInAForkedChild) {
  const Buffer<int> buffer(device(0), {1});
  const pid_t child = fork();
  if (child == 0) {
    device(0).release(buffer.address());
    const bool refused = fails_with({"cuda:0", "forked"}, [&] { buffer.read(); }) &&
                         fails_with({"forked"}, [] { compile(device(1), "", 1); }) &&
                         discover().absence.find("forked") != std::string::npos;
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(buffer.read(), Integers{1});
}

// A process opens each library once, so each of these tests runs its body in a new one.
class CudaSearch : public testing::Test {
 protected:
  using Variables = std::vector<std::pair<const char*, const char*>>;

  template <class Body>
  static void in_new_process(const Variables& variables, const Body& body) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const auto run = [&] {
      setenv("STRIDEWISE_CUDA_LIBRARY_PATH", "/nowhere::" STAND_IN_FOLDER "/driver_only", 1);
      for (const auto& [name, value] : variables) setenv(name, value, 1);
      body();
      // Failures are not printed in such a process, but its standard error is.
      const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
      for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
      _exit(HasFailure() ? 1 : 0);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
  }

  // The path of a library that the loader finds by itself; empty if there is none.
  static std::string installed(const char* name, const char* function) {
    void* library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    if (library == nullptr) return "";
    Dl_info place{};
    dladdr(dlsym(library, function), &place);
    return place.dli_fname;
  }
};

TEST_F(CudaSearch, MakesNoContextUntilADeviceIsUsed) {
  in_new_process({}, [] {
    const gpu::Discovery found = discover();
    EXPECT_EQ(found.devices.size(), 2);
    EXPECT_EQ(stand_in_contexts(), 0);
    found.devices.at(1)->synchronize(nullptr);
    EXPECT_EQ(stand_in_contexts(), 1);
  });
}

TEST_F(CudaSearch, ExplainsAMissingDriver) {
  if (!installed("libcuda.so.1", "cuInit").empty()) GTEST_SKIP() << "a driver is installed";
  in_new_process({{"STRIDEWISE_CUDA_LIBRARY_PATH", "/nowhere"}}, [] {
    const gpu::Discovery found = discover();
    EXPECT_TRUE(found.devices.empty());
    EXPECT_TRUE(found.absence.starts_with("could not open NVIDIA's driver (/nowhere/libcuda.so.1"));
  });
}

TEST_F(CudaSearch, ExplainsAnOldDriver) {
  in_new_process({{"STAND_IN_DRIVER_VERSION", "11080"}}, [] {
    EXPECT_EQ(discover().absence, "expected a driver for CUDA 12 or later, got one for 11.8");
  });
}

TEST_F(CudaSearch, TakesNoLibraryThatIsNewerThanTheDriver) {
  if (!installed("libnvrtc.so.12", "nvrtcVersion").empty() ||
      std::filesystem::exists("/usr/local/cuda/lib64/libnvrtc.so.12")) {
    GTEST_SKIP() << "CUDA 12 is installed";
  }
  const Variables variables = {{"STRIDEWISE_CUDA_LIBRARY_PATH", STAND_IN_FOLDER},
                               {"STAND_IN_DRIVER_VERSION", "12080"},
                               {"CUDA_HOME", "/nowhere"},
                               {"CUDA_PATH", ""}};
  in_new_process(variables, [] {
    const gpu::Discovery found = discover();
    const gpu::Device& gpu = *found.devices.at(0);
    EXPECT_TRUE(fails_with({"cuda:0: could not open NVRTC", "/nowhere/lib64/libnvrtc.so.12"},
                           [&] { compile(gpu, "", 1); }));
    std::string reason;
    EXPECT_EQ(gpu.library_call(square_product(), reason), nullptr);
    EXPECT_TRUE(reason.starts_with("could not open cuBLASLt")) << reason;
  });
}

TEST_F(CudaSearch, FindsPipPackages) {
  const std::vector<std::pair<const char*, std::vector<const char*>>> releases = {
      {"13000", {"cu13/lib/libnvrtc.so.13", "cu13/lib/libcublasLt.so.13"}},
      {"12080", {"cuda_nvrtc/lib/libnvrtc.so.12", "cublas/lib/libcublasLt.so.12"}}};
  for (const auto& release : releases) {
    in_new_process({{"STAND_IN_DRIVER_VERSION", release.first}}, [&] {
      const stand_in::ScratchFolder packages;
      for (const char* library : release.second) {
        const std::filesystem::path path = packages.path_of("nvidia/") + library;
        std::filesystem::create_directories(path.parent_path());
        std::filesystem::create_symlink(STAND_IN_FOLDER "/libcuda.so.1", path);
      }
      add_package_folder(packages.path_of(""));
      const gpu::Discovery found = discover();
      compile(*found.devices.at(0), "", 1);
      EXPECT_EQ(stand_in_compiles(), 1);
      std::string reason;
      EXPECT_NE(found.devices[0]->library_call(square_product(), reason), nullptr) << reason;
      EXPECT_EQ(stand_in_library_handles(), 1);
    });
  }
}

TEST_F(CudaSearch, FitsTheRealCompilerToTheDevice) {
  if (installed("libnvrtc.so.13", "nvrtcVersion").empty()) GTEST_SKIP() << "NVRTC 13 is missing";
  for (const std::string capability : {"8.0", "99.0"}) {
    in_new_process({{"STAND_IN_CAPABILITY", capability.c_str()}}, [&] {
      const gpu::Discovery found = discover();
      const gpu::Device& gpu = *found.devices.at(0);
      const char* body = "float* x = (float*)p.data; x[0] = sqrtf(x[1] * x[2] + x[3]) / x[4];";
      std::string binary;
      compile(gpu, body, 1, &binary);
      EXPECT_EQ(stand_in_compiles(), 0);
      const auto has = [&](const char* part) { return binary.find(part) != std::string::npos; };
      if (capability == "8.0") {
        EXPECT_TRUE(binary.starts_with("\177ELF") && has("sm_80"));
      } else {
        // With ".rn", the driver may not contract them either.
        EXPECT_TRUE(has("mul.rn.f32") && has("add.rn.f32") && has("sqrt.rn.f32") &&
                    has("div.rn.f32"))
            << binary;
      }
      EXPECT_TRUE(
          fails_with({"kernel.cu(4)", "unheard_of"}, [&] { compile(gpu, "unheard_of();", 1); }));
      EXPECT_TRUE(fails_with({"cuda:1", "no longer compiles for capability 7.0"},
                             [&] { compile(*found.devices.at(1), "", 1); }));
    });
  }
}

}  // namespace
}  // namespace stridewise::cuda
