// What the InfiniOP layer costs on the CPU: a run beyond sw_plan_run, and a descriptor for a size
// that was never planned before.

#include <infiniop.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "stridewise/stridewise.hpp"

namespace {

constexpr int kSamples = 31;

void check(infiniStatus_t status) {
  if (status == INFINI_STATUS_SUCCESS) return;
  std::fprintf(stderr, "status %d: %s\n", status, sw_last_error());
  std::exit(1);
}

class Tensor {
 public:
  Tensor(std::initializer_list<size_t> shape, std::initializer_list<size_t> strides = {},
         infiniDtype_t dtype = INFINI_DTYPE_F16) {
    std::array<ptrdiff_t, 4> signed_strides{};
    std::ranges::copy(strides, signed_strides.begin());
    check(infiniopCreateTensorDescriptor(&handle_, shape.size(), shape.begin(),
                                         std::empty(strides) ? nullptr : signed_strides.data(),
                                         dtype));
  }
  Tensor(const Tensor&) = delete;
  ~Tensor() { infiniopDestroyTensorDescriptor(handle_); }

  operator infiniopTensorDescriptor_t() const { return handle_; }

 private:
  infiniopTensorDescriptor_t handle_ = nullptr;
};

template <class Body>
double nanoseconds_each(int calls, const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) body();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
             .count() /
         calls;
}

template <class Sample>
void report(const char* name, double limit, const Sample& sample) {
  std::array<double, kSamples> times;
  std::ranges::generate(times, sample);
  std::ranges::sort(times);
  const double median = times[kSamples / 2];
  std::printf("  %-26s %7.0f ns  (quartiles %.0f, %.0f)%s\n", name, median, times[kSamples / 4],
              times[3 * kSamples / 4], median < limit ? "" : "  OVER");
}

// Each sample times the two one after the other, so that a change of clock speed hits both.
template <class Layered>
void compare_runs(const char* op, std::vector<sw_argument> arguments,
                  const std::vector<sw_argument>& numbers, const Layered& layered) {
  std::vector<void*> data;
  for (const sw_argument& argument : arguments) {
    if (argument.kind <= SW_OUTPUT) data.push_back(argument.value.tensor->data);
  }
  arguments.insert(arguments.end(), numbers.begin(), numbers.end());
  sw_plan* plan = nullptr;
  sw::check(sw_plan_create(op, arguments.data(), arguments.size(), &plan));
  std::vector<std::byte> workspace(sw_plan_workspace_size(plan));
  const auto native = [&] {
    sw::check(sw_plan_run(plan, data.data(), data.size(), numbers.data(), numbers.size(),
                          workspace.data(), workspace.size(), nullptr));
  };
  report(op, 100, [&] {
    return nanoseconds_each(2000, [&] { check(layered(workspace.data(), workspace.size())); }) -
           nanoseconds_each(2000, native);
  });
  sw_plan_destroy(plan);
}

void time_runs(infiniopHandle_t handle) {
  std::puts("A run, less that of sw_plan_run; the aim is under 100 ns");
  std::array<float, 16> a{}, b{}, c{};
  int64_t shape[] = {4, 4};
  int64_t token = 0;
  const auto view = [&](std::array<float, 16>& values, int rank) {
    return DLTensor{values.data(), sw::kCpu, rank, sw::kDTypeOf<float>, shape, nullptr, 0};
  };
  const DLTensor x = view(a, 2), y = view(b, 2), out = view(c, 2), row = view(b, 1);
  const DLTensor index{&token, sw::kCpu, 0, sw::kDTypeOf<int64_t>, nullptr, nullptr, 0};
  const Tensor matrix({4, 4}, {}, INFINI_DTYPE_F32), vector({4}, {}, INFINI_DTYPE_F32);

  InfiniopDescriptor* op = nullptr;
  check(infiniopCreateAddDescriptor(handle, &op, matrix, matrix, matrix));
  compare_runs("add", {sw_output("out", &out), sw_input("input", &x), sw_input("other", &y)}, {},
               [&](void* workspace, size_t size) {
                 return infiniopAdd(op, workspace, size, c.data(), a.data(), b.data(), nullptr);
               });
  check(infiniopDestroyAddDescriptor(op));

  check(infiniopCreateGemmDescriptor(handle, &op, matrix, matrix, matrix));
  compare_runs("gemm", {sw_output("out", &out), sw_input("a", &x), sw_input("b", &y)},
               {sw_real("alpha", 1), sw_real("beta", 0)}, [&](void* workspace, size_t size) {
                 return infiniopGemm(op, workspace, size, c.data(), a.data(), b.data(), 1, 0,
                                     nullptr);
               });
  check(infiniopDestroyGemmDescriptor(op));

  check(
      infiniopCreateRandomSampleDescriptor(handle, &op, Tensor({}, {}, INFINI_DTYPE_I64), vector));
  compare_runs("random_sample", {sw_output("out", &index), sw_input("logits", &row)},
               {sw_real("seed", 0.5), sw_real("top_p", 1), sw_integer("top_k", 2),
                sw_real("temperature", 1)},
               [&](void* workspace, size_t size) {
                 return infiniopRandomSample(op, workspace, size, &token, b.data(), 0.5F, 1, 2, 1,
                                             nullptr);
               });
  check(infiniopDestroyRandomSampleDescriptor(op));
}

// The shapes are those of a Llama with 32 query heads and 8 key heads, where n counts the cached
// tokens or the new ones. The time includes the tensors' descriptors, and destroying everything.
void time_creation(infiniopHandle_t handle) {
  std::puts("A descriptor for a new size; the aim is under 5000 ns");
  constexpr size_t kWidth = 4096, kHead = 128, kQkv = 6144, kHidden = 14336;
  InfiniopDescriptor* op = nullptr;
  const auto time = [&](const char* name, auto destroy, const auto& create) {
    size_t n = 0;
    report(name, 5000, [&] {
      return nanoseconds_each(200, [&] {
        check(create(++n));
        check(destroy(op));
      });
    });
  };
  time("Gemm, queries by keys", infiniopDestroyGemmDescriptor, [&](size_t n) {
    return infiniopCreateGemmDescriptor(handle, &op, Tensor({8, 4, n}), Tensor({8, 4, kHead}),
                                        Tensor({8, kHead, n}, {kHead, 1, 8 * kHead}));
  });
  time("CausalSoftmax", infiniopDestroyCausalSoftmaxDescriptor, [&](size_t n) {
    const Tensor scores({32, 1, n});
    return infiniopCreateCausalSoftmaxDescriptor(handle, &op, scores, scores);
  });
  time("Gemm, weights by values", infiniopDestroyGemmDescriptor, [&](size_t n) {
    return infiniopCreateGemmDescriptor(handle, &op, Tensor({8, 4, kHead}), Tensor({8, 4, n}),
                                        Tensor({8, n, kHead}, {kHead, 8 * kHead, 1}));
  });
  time("Gemm, a projection", infiniopDestroyGemmDescriptor, [&](size_t n) {
    return infiniopCreateGemmDescriptor(handle, &op, Tensor({n, kQkv}), Tensor({n, kWidth}),
                                        Tensor({kWidth, kQkv}, {1, kWidth}));
  });
  time("Rearrange", infiniopDestroyRearrangeDescriptor, [&](size_t n) {
    return infiniopCreateRearrangeDescriptor(handle, &op, Tensor({8, 4, n, kHead}),
                                             Tensor({8, 4, n, kHead}, {4 * kHead, kHead, kQkv, 1}));
  });
  time("RMSNorm", infiniopDestroyRMSNormDescriptor, [&](size_t n) {
    const Tensor x({n, kWidth});
    return infiniopCreateRMSNormDescriptor(handle, &op, x, x, Tensor({kWidth}), 1e-5F);
  });
  time("RoPE", infiniopDestroyRoPEDescriptor, [&](size_t n) {
    const Tensor q({n, 32, kHead}, {kQkv, kHead, 1}), table({8192, kHead / 2});
    return infiniopCreateRoPEDescriptor(handle, &op, q, q, Tensor({n}, {}, INFINI_DTYPE_U32), table,
                                        table, INFINIOP_ROPE_ALGO_GPT_J);
  });
  time("SwiGLU", infiniopDestroySwiGLUDescriptor, [&](size_t n) {
    const Tensor half({n, kHidden}, {2 * kHidden, 1});
    return infiniopCreateSwiGLUDescriptor(handle, &op, half, half, half);
  });
  time("Add", infiniopDestroyAddDescriptor, [&](size_t n) {
    const Tensor x({n, kWidth});
    return infiniopCreateAddDescriptor(handle, &op, x, x, x);
  });
  time("RandomSample", infiniopDestroyRandomSampleDescriptor, [&](size_t n) {
    return infiniopCreateRandomSampleDescriptor(handle, &op, Tensor({}, {}, INFINI_DTYPE_I64),
                                                Tensor({128000 + n}));
  });
}

}  // namespace

int main() try {
  infiniopHandle_t handle = nullptr;
  check(infiniopCreateHandle(&handle));
  time_runs(handle);
  time_creation(handle);
  check(infiniopDestroyHandle(handle));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
