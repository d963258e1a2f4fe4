// The last steps of a language model: a projection to logits, their sum over all ranks, and a draw.
// It runs on the CPU, or with the argument "nvidia" on the first such device.

#include <infiniccl.h>
#include <infiniop.h>
#include <infinirt.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

namespace {

void check(infiniStatus_t status) {
  if (status == INFINI_STATUS_SUCCESS) return;
  std::fprintf(stderr, "status %d\n", static_cast<int>(status));
  std::exit(1);
}

struct Memory {
  explicit Memory(size_t bytes) : size(bytes) { check(infinirtMalloc(&data, size)); }
  explicit Memory(const std::vector<float>& values) : Memory(values.size() * sizeof(float)) {
    check(infinirtMemcpy(data, values.data(), size, INFINIRT_MEMCPY_H2D));
  }
  Memory(const Memory&) = delete;
  ~Memory() { infinirtFree(data); }

  size_t size;
  void* data = nullptr;
};

struct Layout {
  Layout(const std::vector<size_t>& shape, const std::vector<ptrdiff_t>& strides,
         infiniDtype_t dtype = INFINI_DTYPE_F32) {
    check(
        infiniopCreateTensorDescriptor(&handle, shape.size(), shape.data(), strides.data(), dtype));
  }
  Layout(const Layout&) = delete;
  ~Layout() { infiniopDestroyTensorDescriptor(handle); }

  infiniopTensorDescriptor_t handle = nullptr;
};

}  // namespace

int main(int count, char** arguments) {
  const bool nvidia = count > 1 && std::string_view(arguments[1]) == "nvidia";
  const infiniDevice_t device = nvidia ? INFINI_DEVICE_NVIDIA : INFINI_DEVICE_CPU;
  const int id = 0;
  infiniopHandle_t handle = nullptr;
  infinirtStream_t stream = nullptr;
  infinicclComm_t comm = nullptr;
  check(infinirtSetDevice(device, id));
  check(infiniopCreateHandle(&handle));
  check(infinirtStreamCreate(&stream));
  check(infinicclCommInitAll(device, &comm, 1, &id));

  // The embeddings have a row for each token. Their strides transpose them.
  const Memory hidden(std::vector<float>{1, 2});
  const Memory embeddings(std::vector<float>{1, 0, 0, 1, 1, 1, -1, 1});
  const Memory logits(4 * sizeof(float));
  const Memory token(sizeof(int64_t));
  infiniopGemmDescriptor_t project = nullptr;
  infiniopRandomSampleDescriptor_t sample = nullptr;
  check(infiniopCreateGemmDescriptor(handle, &project, Layout({1, 4}, {4, 1}).handle,
                                     Layout({1, 2}, {2, 1}).handle, Layout({2, 4}, {1, 2}).handle));
  check(infiniopCreateRandomSampleDescriptor(
      handle, &sample, Layout({}, {}, INFINI_DTYPE_I64).handle, Layout({4}, {1}).handle));
  size_t sizes[2] = {};
  check(infiniopGetGemmWorkspaceSize(project, &sizes[0]));
  check(infiniopGetRandomSampleWorkspaceSize(sample, &sizes[1]));
  const Memory workspace(std::max(sizes[0], sizes[1]));

  check(infiniopGemm(project, workspace.data, workspace.size, logits.data, hidden.data,
                     embeddings.data, /*alpha=*/1, /*beta=*/0, stream));
  check(infinicclAllReduce(logits.data, logits.data, 4, INFINI_DTYPE_F32, INFINICCL_SUM, comm,
                           stream));
  check(infiniopRandomSample(sample, workspace.data, workspace.size, token.data, logits.data,
                             /*random_val=*/0.3F, /*topp=*/0.9F, /*topk=*/3, /*temperature=*/1,
                             stream));
  int64_t drawn = -1;
  check(infinirtMemcpyAsync(&drawn, token.data, token.size, INFINIRT_MEMCPY_D2H, stream));
  check(infinirtStreamSynchronize(stream));
  std::printf("token %d\n", static_cast<int>(drawn));

  check(infiniopDestroyRandomSampleDescriptor(sample));
  check(infiniopDestroyGemmDescriptor(project));
  check(infinicclCommDestroy(comm));
  check(infinirtStreamDestroy(stream));
  check(infiniopDestroyHandle(handle));
  return drawn == 2 ? 0 : 1;
}
