// The gather engine on the CPU, in combinations of its modes that no one operator has.

#include "engines/gather.h"

#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "backends/cpu/backend.h"

namespace stridewise {
namespace {

constexpr int64_t kBatch = 3;
constexpr int64_t kBlocks = 70;
constexpr int64_t kBlockRows = 5;
constexpr int64_t kRows = kBlocks * kBlockRows;

// A tensor of int32 or int64 whose elements are all different.
struct Tensor {
  Tensor(DType dtype, const Dims& shape, int slot, bool turned) {
    view = {dense_layout(dtype, shape), {Place::Kind::Tensor, slot}};
    if (turned) {
      view.swap_axes(-1, -2);
      view.strides_bytes = dense_layout(dtype, view.shape).strides_bytes;
      view.swap_axes(-1, -2);
    }
    bytes.resize(view.count() * size_of(dtype));
    for (int64_t i = 0; i < view.count(); ++i) set(i * size_of(dtype), slot * 1'000'000 + i);
  }

  int64_t offset(const Dims& index) const {
    return std::inner_product(index.begin(), index.end(), view.strides_bytes.begin(), int64_t{0});
  }
  int64_t get(int64_t offset_bytes) const {
    int64_t value = 0;
    std::memcpy(&value, &bytes[offset_bytes], size_of(view.dtype));
    return value;
  }
  void set(int64_t offset_bytes, int64_t value) {
    std::memcpy(&bytes[offset_bytes], &value, size_of(view.dtype));
  }

  View view;
  std::vector<std::byte> bytes;
};

// Whether it scatters, converts and has a turned table; the indices; and the length of a row.
using Shape = std::tuple<bool, bool, bool, int64_t, int64_t>;

class Gather : public testing::TestWithParam<Shape> {};

TEST_P(Gather, FollowsBlocksAndSkipsWhatIsOutside) {
  const auto [scatters, converts, turned, count, width] = GetParam();
  Tensor table(DType::I32, {kBlocks, kBatch, kBlockRows, width}, 0, turned);
  Tensor plain(converts ? DType::I64 : DType::I32, {count, kBatch, width}, 1, false);
  // Distinct rows, of which some count from the end and some lie outside.
  std::vector<int64_t> indices(kRows);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), std::mt19937(count));  // NOLINT(cert-msc51-cpp)
  for (int64_t i = 0; i < count; i += 3) indices[i] -= kRows;
  for (int64_t i = 2; i < count; i += 7) indices[i] = i % 2 == 0 ? kRows : -kRows - 1;
  const View listed{dense_layout(DType::I64, {count, 1, 1}), {Place::Kind::Tensor, 2}};

  const View block = table.view.at(0, 0);
  GatherProblem problem =
      scatters ? scattering(block, 1, plain.view, listed) : gathering(plain.view, block, 1, listed);
  problem.repeat_in_blocks(kBlocks, table.view.strides_bytes[0]);
  problem.counts_from_end = true;
  problem.skipped = indices[1];

  Tensor& written = scatters ? table : plain;
  Tensor want = written;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = indices[i] + (indices[i] < 0 ? kRows : 0);
    if (row < 0 || row >= kRows || row == problem.skipped) continue;
    for (int64_t j = 0; j < kBatch * width; ++j) {
      const int64_t in_table =
          table.offset({row / kBlockRows, j / width, row % kBlockRows, j % width});
      const int64_t in_plain = plain.offset({i, j / width, j % width});
      scatters ? want.set(in_table, plain.get(in_plain)) : want.set(in_plain, table.get(in_table));
    }
  }

  Bindings bindings{};
  bindings.data = {table.bytes.data(), plain.bytes.data(),
                   reinterpret_cast<std::byte*>(indices.data())};
  cpu::backend().prepare(&problem, {.threads = 3})->run({bindings, nullptr, nullptr, nullptr});
  EXPECT_TRUE(written.bytes == want.bytes);
}

INSTANTIATE_TEST_SUITE_P(Modes, Gather,
                         testing::Combine(testing::Bool(), testing::Bool(), testing::Bool(),
                                          testing::Values(4, 300), testing::Values(1, 4, 37)));

}  // namespace
}  // namespace stridewise
