// Plans on CUDA devices as a user sees them: through the C interface and the shared library.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "stand_in.h"
#include "stridewise/stridewise.h"

namespace {

thread_local bool is_watching_heap = false;
thread_local int heap_allocations = 0;

// The stand-in allocates for all the work that it puts off, which is not the library's doing.
void count_allocation(const void* caller) {
  if (!is_watching_heap) return;
  Dl_info of_caller{};
  dladdr(caller, &of_caller);
  if (std::strstr(of_caller.dli_fname, "cuda_stand_in") == nullptr) ++heap_allocations;
}

}  // namespace

[[gnu::noinline]] void* operator new(size_t size) {
  count_allocation(__builtin_return_address(0));
  if (void* memory = std::malloc(size == 0 ? 1 : size)) return memory;
  throw std::bad_alloc();
}
// A sanitizer's own version of this form would not match the deletes below.
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  count_allocation(__builtin_return_address(0));
  return std::malloc(size == 0 ? 1 : size);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*size*/) noexcept {
  std::free(memory);
}

namespace {

using Floats = std::vector<float>;
using Shape = std::vector<int64_t>;

constexpr DLDevice kCpu{kDLCPU, 0};

void check(sw_status status) {
  if (status != SW_OK) throw std::runtime_error(sw_last_error());
}

DLDevice cuda(int index) {
  static const bool chosen = setenv("STRIDEWISE_CUDA_LIBRARY_PATH", STAND_IN_FOLDER, 1) == 0 &&
                             setenv("STRIDEWISE_CACHE_DIR", STAND_IN_FOLDER "/kernels", 1) == 0;
  EXPECT_TRUE(chosen);
  return {kDLCUDA, index};
}

struct Operand {
  const char* name;
  Shape shape;
  bool transposed = false;    // in its last two axes
  int64_t indices_below = 0;  // if not 0, it holds int32 indices and not floats
};

// The output comes last.
struct Problem {
  const char* op;
  std::vector<Operand> operands;
  std::vector<sw_argument> attributes{};
};

class Tensor {
 public:
  Tensor(DLDevice device, const Operand& operand, size_t misalignment_bytes)
      : operand_(operand), strides_(operand.shape.size()) {
    std::exclusive_scan(operand.shape.rbegin(), operand.shape.rend(), strides_.rbegin(), int64_t{1},
                        std::multiplies());
    count_ = strides_[0] * operand.shape[0];
    if (operand.transposed) {
      strides_.rbegin()[0] = operand.shape.rbegin()[1];
      strides_.rbegin()[1] = 1;
    }
    check(sw_allocate(device, count_ * 4 + misalignment_bytes, &memory_));
    const uint8_t code = operand.indices_below != 0 ? kDLInt : kDLFloat;
    tensor_ = {static_cast<char*>(memory_) + misalignment_bytes,
               device,
               static_cast<int32_t>(strides_.size()),
               {code, 32, 1},
               operand_.shape.data(),
               strides_.data(),
               0};
  }
  Tensor(const Tensor&) = delete;
  ~Tensor() { sw_free(tensor_.device, memory_); }

  const DLTensor* get() const { return &tensor_; }

  // Floats are eighths, so that products and their sums are exact in any order.
  void fill(std::mt19937& random, void* stream) const {
    Floats values(count_);
    for (float& value : values) {
      const auto bits = static_cast<int32_t>(random() >> 1);
      value = operand_.indices_below != 0
                  ? std::bit_cast<float>(static_cast<int32_t>(bits % operand_.indices_below))
                  : static_cast<float>(bits % 33 - 16) / 8;
    }
    check(sw_copy_to_device(tensor_.device, tensor_.data, values.data(), count_ * 4, stream));
  }
  Floats read(void* stream) const {
    Floats values(count_);
    check(sw_copy_to_host(tensor_.device, values.data(), tensor_.data, count_ * 4, stream));
    return values;
  }

 private:
  Operand operand_;
  Shape strides_;
  size_t count_ = 0;
  void* memory_ = nullptr;
  DLTensor tensor_{};
};

// A plan with all that it needs to run.
class Planned {
 public:
  Planned(DLDevice device, const Problem& problem, size_t misalignment_bytes = 0)
      : device_(device) {
    std::vector<sw_argument> arguments;
    for (const Operand& operand : problem.operands) {
      const DLTensor* tensor = tensors_.emplace_back(device, operand, misalignment_bytes).get();
      const bool is_output = &operand == &problem.operands.back();
      arguments.push_back((is_output ? sw_output : sw_input)(operand.name, tensor));
      data_.push_back(tensor->data);
    }
    arguments.insert(arguments.end(), problem.attributes.begin(), problem.attributes.end());
    check(sw_plan_create(problem.op, arguments.data(), arguments.size(), &plan_));
    check(sw_allocate(device, sw_plan_workspace_size(plan_) + 1, &workspace_));
  }
  Planned(const Planned&) = delete;
  ~Planned() {
    sw_free(device_, workspace_);
    sw_plan_destroy(plan_);
  }

  const sw_plan* get() const { return plan_; }
  void fill(unsigned seed, void* stream = nullptr) const {
    std::mt19937 random(seed);
    for (const Tensor& tensor : tensors_) tensor.fill(random, stream);
  }
  void run(void* stream = nullptr, const std::vector<sw_argument>& numbers = {}) const {
    check(sw_plan_run(plan_, data_.data(), data_.size(), numbers.data(), numbers.size(), workspace_,
                      sw_plan_workspace_size(plan_), stream));
  }
  Floats result(void* stream = nullptr) const { return tensors_.back().read(stream); }
  Floats result_for(unsigned seed, const std::vector<sw_argument>& numbers = {}) const {
    fill(seed);
    run(nullptr, numbers);
    return result();
  }
  std::string explain() const {
    const char* text = nullptr;
    check(sw_plan_explain(plan_, &text));
    return text;
  }

 private:
  DLDevice device_;
  std::deque<Tensor> tensors_;
  std::vector<void*> data_;
  sw_plan* plan_ = nullptr;
  void* workspace_ = nullptr;
};

testing::AssertionResult is_close(const Floats& got, const Floats& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::abs(got[i] - expected[i]) <= 1e-5F * (1 + std::abs(expected[i]))) continue;
    return testing::AssertionFailure() << "at " << i << ": " << got[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

// All that a run must not do.
std::array<int64_t, 7> forbidden_counts() {
  return {heap_allocations,          stand_in_allocations(),  stand_in_releases(),
          stand_in_compiles(),       stand_in_module_loads(), stand_in_synchronizations(),
          stand_in_library_handles()};
}

const std::vector<Problem>& problems() {
  static const std::vector<Problem> list = {
      {"add", {{"input", {37, 500}}, {"other", {500}}, {"out", {37, 500}}}},
      {"rearrange", {{"src", {70, 90}, true}, {"out", {70, 90}}}},
      {"sum", {{"input", {2, 70000}}, {"out", {2}}}, {sw_integer("dim", 1)}},
      {"softmax", {{"input", {9, 300}}, {"out", {9, 300}}}, {sw_integer("dim", 1)}},
      {"embedding", {{"input", {5}, false, 20}, {"weight", {20, 24}}, {"out", {5, 24}}}},
      {"linear", {{"input", {12, 64}}, {"weight", {20, 64}}, {"bias", {20}}, {"out", {12, 20}}}},
      {"scaled_dot_product_attention",
       {{"query", {1, 2, 1, 16}},
        {"key", {1, 2, 600, 16}},
        {"value", {1, 2, 600, 16}},
        {"out", {1, 2, 1, 16}}}},
  };
  return list;
}

TEST(CudaHeap, IsWatchedInsideTheLibrary) {
  const Planned planned(cuda(0), problems().front());
  const auto before = forbidden_counts();
  const char* text = nullptr;
  is_watching_heap = true;
  sw_plan_explain(planned.get(), &text);
  is_watching_heap = false;
  EXPECT_GT(heap_allocations, before[0]);
}

using CudaPlan = testing::TestWithParam<size_t>;

TEST_P(CudaPlan, OnlyLaunchesAndReplaysFromAGraph) {
  const Problem& problem = problems()[GetParam()];
  const DLDevice device = cuda(static_cast<int>(GetParam() % 2));
  const Planned reference(kCpu, problem);
  void* stream = nullptr;
  void* context = nullptr;
  check(sw_stream_create(device, &stream));
  check(sw_native_context(device, &context));

  // Misaligned addresses take other kernels, which must be ready as well.
  for (const size_t misalignment_bytes : {0, 4}) {
    const Planned planned(device, problem, misalignment_bytes);
    planned.fill(1, stream);
    const auto before = forbidden_counts();
    is_watching_heap = true;
    planned.run(stream);
    is_watching_heap = false;
    EXPECT_EQ(forbidden_counts(), before);
    EXPECT_EQ(stand_in_last_stream(), stream);
    EXPECT_TRUE(is_close(planned.result(stream), reference.result_for(1)));

    void* graph = nullptr;
    void* executable = nullptr;
    ASSERT_EQ(cuCtxSetCurrent(context), 0);
    ASSERT_EQ(cuStreamBeginCapture_v2(stream, 0), 0);
    planned.run(stream);
    ASSERT_EQ(cuStreamEndCapture(stream, &graph), 0);
    ASSERT_EQ(cuGraphInstantiateWithFlags(&executable, graph, 0), 0);
    for (const unsigned seed : {2, 3}) {
      planned.fill(seed, stream);
      ASSERT_EQ(cuGraphLaunch(executable, stream), 0);
      EXPECT_TRUE(is_close(planned.result(stream), reference.result_for(seed)));
    }
    cuGraphExecDestroy(executable);
    cuGraphDestroy(graph);
    cuCtxSetCurrent(nullptr);
  }
  check(sw_stream_destroy(device, stream));
}

INSTANTIATE_TEST_SUITE_P(Engines, CudaPlan, testing::Range(size_t{0}, problems().size()),
                         [](const auto& info) { return problems()[info.param].op; });

// A misaligned run of the same plan is left to the generated kernel.
void expect_library_equals_kernel(const Problem& problem,
                                  const std::vector<sw_argument>& numbers = {}) {
  const Planned aligned(cuda(0), problem);
  SCOPED_TRACE(aligned.explain());
  const int64_t products = stand_in_library_products();
  const int64_t launches = stand_in_launches();
  const Floats by_library = aligned.result_for(1, numbers);
  EXPECT_EQ(stand_in_library_products(), products + 1);
  EXPECT_EQ(stand_in_launches(), launches);

  EXPECT_EQ(Planned(cuda(0), problem, 4).result_for(1, numbers), by_library);
  EXPECT_EQ(stand_in_library_products(), products + 1);
  EXPECT_EQ(Planned(kCpu, problem).result_for(1, numbers), by_library);
}

TEST(CudaLibrary, EqualsTheKernelInEveryOrder) {
  for (const int64_t batch : {1, 3}) {
    for (int orders = 0; orders < 8; ++orders) {
      expect_library_equals_kernel({"matmul",
                                    {{"input", {batch, 12, 68}, (orders & 1) != 0},
                                     {"other", {batch, 68, 20}, (orders & 2) != 0},
                                     {"out", {batch, 12, 20}, (orders & 4) != 0}}});
    }
  }
}

TEST(CudaLibrary, EqualsTheKernelWithABias) {
  expect_library_equals_kernel(
      {"linear",
       {{"input", {2, 12, 68}}, {"weight", {20, 68}}, {"bias", {20}}, {"out", {2, 12, 20}}}});
}

TEST(CudaLibrary, TakesAlphaAndBetaFromTheRun) {
  const Problem problem{"gemm", {{"a", {12, 68}}, {"b", {68, 20}}, {"out", {12, 20}}}};
  for (const double beta : {0.0, 1.0, -0.5}) {
    expect_library_equals_kernel(problem, {sw_real("alpha", 2), sw_real("beta", beta)});
  }
}

TEST(CudaLibrary, PlansAndRunsOnBothDevicesFromManyThreads) {
  const Problem problem{"matmul", {{"input", {12, 68}}, {"other", {68, 20}}, {"out", {12, 20}}}};
  const DLDevice devices[] = {cuda(0), cuda(1)};
  const auto work = [&](unsigned number) {
    const Floats expected = Planned(kCpu, problem).result_for(number);
    for (unsigned round = 0; round < 10; ++round) {
      EXPECT_EQ(Planned(devices[(number + round) % 2], problem).result_for(number), expected);
    }
  };
  const int64_t products = stand_in_library_products();
  {
    std::vector<std::jthread> threads(4);
    for (unsigned number = 0; number < 4; ++number) threads[number] = std::jthread(work, number);
  }
  EXPECT_EQ(stand_in_library_products(), products + 40);
}

}  // namespace
