// The stand-in itself: it must run right kernels right, and show what is wrong with wrong ones.

#include <algorithm>
#include <cmath>

#include "devices.h"
#include "halves.h"

namespace stridewise::cuda {
namespace {

using Integers = std::vector<int>;

Integers run(int index, const std::string& body, int blocks, int threads, const Integers& data,
             int64_t number = 0) {
  const Buffer<int> buffer(device(index), data);
  launch(*compile(device(index), body, threads), blocks, buffer.address(), number);
  return buffer.read();
}

TEST(StandIn, ReducesThroughWarpsAndSharedMemory) {
  for (const int index : {0, 1}) {
    const std::string body = R"(
      const int lanes = p.number;
      __shared__ double sums[32];
      double sum = t + 1000 * blockIdx.x;
      for (int step = 1; step < lanes; step *= 2) {
        sum += __shfl_xor_sync(~0ULL >> (64 - lanes), sum, step);
      }
      if (t % lanes == 0) sums[t / lanes] = sum;
      const int any = __syncthreads_or(t == 77), none = __syncthreads_or(0);
      if (t < 1024 / lanes && any && !none) atomicAdd((unsigned*)p.data + blockIdx.x, sums[t]);)";
    const int sum = 1023 * 1024 / 2;
    EXPECT_EQ(run(index, body, 3, 1024, Integers(3), device(index).limits().warp_lanes),
              (Integers{sum, sum + 1024000, sum + 2048000}));
  }
}

TEST(StandIn, ShowsAMissingBarrierInEitherDirection) {
  const char* body = R"(
    __shared__ int word[1];
    if (t == p.number) word[0] = 5;
    if (t == 63 - p.number) p.data[blockIdx.x] = word[0];)";
  for (const int writer : {0, 63}) {
    EXPECT_EQ(std::ranges::count(run(0, body, 2, 64, Integers(2), writer), 5), 1);
  }
}

TEST(StandIn, TurnsFaultsIntoErrors) {
  struct Case {
    int device;
    const char* body;
    std::vector<std::string> parts;
  };
  const Case cases[] = {
      {0, "p.data[64 + t] = 1;", {"ILLEGAL_ADDRESS", "outside the device's memory"}},
      {0, "__shared__ int s[8]; s[t] = 1; p.data[0] = s[0];", {"line 4", "outside its array"}},
      {0, "*(int*)((char*)p.data + 2) = 1;", {"MISALIGNED_ADDRESS", "line 4"}},
      {0,
       "struct __align__(16) Four { int x[4]; }; *(Four*)p.data = *(Four*)(p.data + 6);",
       {"misaligned"}},
      {0, "if (t != 3) __syncthreads();", {"LAUNCH_FAILED", "diverge"}},
      {0, "if (t < 32) __syncthreads();\nelse __syncthreads();", {"deadlock"}},
      {0, "if (t < 16) p.data[t] = __shfl_xor_sync(0xffffffffu, t, 1);", {"diverge"}},
      {1, "p.data[t] = __shfl_xor_sync(0xffffffffu, t, 1);", {"mask"}},
      {1, "__shared__ __align__(16) int s[4]; copy_async(s, p.data, true);", {"capability 8.0"}},
      {0, "unsigned four[4]; load_matrices(four, p.data);", {"in shared memory"}},
      {0, "__shared__ __align__(16) int s[8]; copy_async(s + 1, p.data, true);", {"16 bytes"}},
  };
  for (const Case& wrong : cases) {
    EXPECT_TRUE(fails_with(wrong.parts, [&] {
      run(wrong.device, wrong.body, 1, 64, Integers(64));
    })) << wrong.body;
  }
  EXPECT_EQ(run(0, "p.data[t] = t;", 1, 2, Integers(2)), (Integers{0, 1}));
}

TEST(StandIn, KeepsTheDevicesApart) {
  const Buffer<int> foreign(device(1), {1});
  launch(*compile(device(0), "p.data[0] = 2;", 1), 1, foreign.address(), 0);
  EXPECT_TRUE(fails_with({"ILLEGAL_ADDRESS"}, [] { device(0).synchronize(nullptr); }));
  std::byte byte{};
  EXPECT_TRUE(fails_with({"not within an allocation of device 0"},
                         [&] { device(0).download(&byte, foreign.address(), 1, nullptr); }));
  EXPECT_EQ(foreign.read(), Integers{1});
}

TEST(StandIn, LandsAnAsynchronousCopyAtTheWait) {
  const char* body = R"(
    __shared__ __align__(16) int tile[8];
    copy_async(tile, p.data, true);
    copy_async(tile + 4, nullptr, false);
    const int early = tile[1];
    wait_for_copies();
    p.data[0] = early, p.data[2] = tile[1], p.data[3] = tile[7];)";
  EXPECT_EQ(run(0, body, 1, 1, {1, 2, 3, 4}), (Integers{-1, 2, 2, 0}));
}

// A 16 x 16 matrix times a 16 x 16 one, both row-major, in the way that kernels usually do it.
TEST(StandIn, MultipliesOnTensorCores) {
  const char* body = R"(
    __shared__ __align__(16) unsigned short tile[2][16][16];
    for (int i = t; i < 512; i += 32) tile[i / 256][i / 16 % 16][i % 16] = p.data[i];
    __syncthreads();
    unsigned a[4], b[4];
    load_matrices(a, &tile[0][t % 16][t / 16 * 8]);
    load_matrices_transposed(b, &tile[1][t % 16][t / 16 * 8]);
    for (int half = 0; half < 2; ++half) {
      float c[4] = {1, 1, 1, 1};
      if (p.number) mma_bfloat16(c, a, b[2 * half], b[2 * half + 1]);
      else mma_float16(c, a, b[2 * half], b[2 * half + 1]);
      for (int i = 0; i < 4; ++i) {
        p.data[(t / 4 + i / 2 * 8) * 16 + half * 8 + t % 4 * 2 + i % 2] = c[i];
      }
    })";
  const auto value = [](int i) { return i * i % 37 - 18; };
  Integers expected(256, 1);
  for (int i = 0; i < 256; ++i) {
    for (int k = 0; k < 16; ++k)
      expected[i] += value(i / 16 * 16 + k) * value(256 + k * 16 + i % 16);
  }
  for (const bool bfloat16 : {false, true}) {
    Integers bits(512);
    for (int i = 0; i < 512; ++i) bits[i] = stand_in::narrow_to_half(value(i), bfloat16);
    Integers result = run(0, body, 1, 32, bits, bfloat16 ? 1 : 0);
    result.resize(256);
    EXPECT_EQ(result, expected);
  }
}

TEST(StandIn, ConvertsEveryHalfBothWays) {
  EXPECT_EQ(stand_in::widen_half(0x0001, false), 0x1p-24F);
  EXPECT_EQ(stand_in::widen_half(0xfbff, false), -65504.0F);
  EXPECT_EQ(stand_in::narrow_to_half(65520, false), 0x7c00);
  EXPECT_EQ(stand_in::narrow_to_half(1 + 0x1p-8, true), 0x3f80);
  for (const bool bfloat16 : {false, true}) {
    for (int bits = 0; bits < 0x10000; ++bits) {
      const float value = stand_in::widen_half(bits, bfloat16);
      if (std::isnan(value)) continue;
      ASSERT_EQ(stand_in::narrow_to_half(value, bfloat16), bits);
    }
  }
}

}  // namespace
}  // namespace stridewise::cuda
