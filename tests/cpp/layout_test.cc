// Layouts and overlap, mostly against a list of every element's offset.

#include "core/layout.h"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

#include "core/error.h"
#include "core/overlap.h"

namespace stridewise {
namespace {

using enum DType;

// In row-major order.
std::vector<int64_t> offsets_of(const Layout& layout) {
  std::vector<int64_t> offsets(layout.count());
  for (int64_t i = 0; i < layout.count(); ++i) {
    int64_t rest = i;
    for (int axis = layout.rank() - 1; axis >= 0; rest /= layout.shape[axis--]) {
      offsets[i] += rest % layout.shape[axis] * layout.strides_bytes[axis];
    }
  }
  return offsets;
}

std::set<int64_t> bytes_of(const Layout& layout, int64_t start = 0) {
  std::set<int64_t> bytes;
  for (const int64_t offset : offsets_of(layout)) {
    for (int64_t i = 0; i < size_of(layout.dtype); ++i) bytes.insert(start + offset + i);
  }
  return bytes;
}

class RandomLayouts : public testing::Test {
 protected:
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }
  Layout draw() {
    Layout layout{std::array{U8, F16, F32, F64}[between(0, 3)], {}, {}};
    const int64_t unit = between(0, 1) == 0 ? 1 : size_of(layout.dtype);
    for (int64_t rank = between(0, 3); rank > 0; --rank) {
      const int64_t extent = between(0, 30) == 0 ? 0 : between(1, 4);
      layout.insert_axis(0, extent, between(-12, 12) * unit);
    }
    return layout;
  }

  std::mt19937 random_{1};
};

TEST(Layout, DenseIsRowMajor) {
  EXPECT_EQ(dense_layout(F32, {2, 3, 4}).strides_bytes, (Dims{48, 16, 4}));
  EXPECT_EQ(dense_layout(F16, {2, 0, 4}).strides_bytes, (Dims{8, 8, 2}));
  EXPECT_EQ(dense_layout(F64, {}).count(), 1);
}

TEST(Layout, DenseLikeKeepsTheMemoryOrder) {
  const auto like = [](const Layout& model) { return dense_layout_like(U8, model).strides_bytes; };
  EXPECT_EQ(like({F32, {2, 3, 4}, {1000, 8, 100}}), (Dims{12, 1, 3}));
  EXPECT_EQ(like({F32, {2, 3}, {-4, -80}}), (Dims{1, 2}));
  EXPECT_EQ(like({F32, {2, 3}, {0, 4}}), (Dims{3, 1}));
  EXPECT_EQ(like({F32, {2, 5, 3}, {4, 0, 8}}), (Dims{1, 2, 10}));
}

TEST(Layout, EqualityIgnoresStridesThatAreNeverTaken) {
  EXPECT_EQ((Layout{F32, {1, 3}, {99, 4}}), dense_layout(F32, {1, 3}));
  EXPECT_EQ((Layout{F32, {0, 3}, {4, 40}}), dense_layout(F32, {0, 3}));
  EXPECT_NE((Layout{F32, {2, 3}, {16, 4}}), dense_layout(F32, {2, 3}));
  EXPECT_NE(dense_layout(I32, {3}), dense_layout(F32, {3}));
}

TEST(Layout, Broadcasts) {
  Dims shape{3, 1};
  ASSERT_TRUE(broadcast_into(shape, {2, 1, 0}));
  EXPECT_EQ(shape, (Dims{2, 3, 0}));
  EXPECT_FALSE(broadcast_into(shape, {5, 2, 4, 1}));
  EXPECT_EQ(shape, (Dims{2, 3, 0}));
  EXPECT_TRUE(broadcasts_to({}, {2, 3}));
  EXPECT_FALSE(broadcasts_to({2, 3}, {1, 3}));
  EXPECT_FALSE(broadcasts_to({1, 3}, {3}));

  Layout column = dense_layout(F32, {3, 1});
  column.expand({2, 3, 4});
  EXPECT_EQ(column, (Layout{F32, {2, 3, 4}, {0, 4, 0}}));
}

TEST(Layout, RefusesWhatCouldOverflow) {
  constexpr int64_t kHuge = int64_t{1} << 32;
  for (const Layout& layout : std::vector<Layout>{{F32, {-1}, {4}},
                                                  {U8, {kHuge, kHuge}, {0, 0}},
                                                  {U8, {0, kHuge, kHuge}, {0, 0, 0}},
                                                  {U8, {kHuge}, {kHuge}},
                                                  {U8, {2}, {int64_t{1} << 60}},
                                                  {U8, {1}, {INT64_MIN}}}) {
    EXPECT_THROW(check_layout(layout), Error) << layout;
  }
  EXPECT_NO_THROW(check_layout(dense_layout(F64, {kHuge, 3})));
  EXPECT_THROW(dense_layout(F32, {kHuge, kHuge}), Error);
  EXPECT_NO_THROW(check_rank(kMaxRank));
  EXPECT_THROW(check_rank(kMaxRank + 1), Error);
  EXPECT_THROW(check_rank(-1), Error);
}

TEST_F(RandomLayouts, ReshapeSucceedsExactlyWhenStridesExist) {
  const std::vector<Dims> shapes = {{24},      {4, 6},    {6, 4},       {2, 12},
                                    {2, 3, 4}, {3, 1, 8}, {2, 2, 3, 2}, {1, 12, 2, 1}};
  int successes = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    Layout layout = dense_layout(F32, shapes[between(0, 7)]);
    for (int64_t& stride : layout.strides_bytes) stride *= between(0, 2) == 0 ? between(-1, 2) : 1;
    const std::vector<int64_t> offsets = offsets_of(layout);
    // The only candidate: each stride is the offset of the first step along its axis.
    Layout candidate = dense_layout(F32, shapes[between(0, 7)]);
    for (int64_t& stride : candidate.strides_bytes) stride = offsets[stride / 4 % 24];
    const bool possible = offsets_of(candidate) == offsets;

    Layout result = layout;
    ASSERT_EQ(result.reshape(candidate.shape), possible) << layout << " to " << candidate.shape;
    ASSERT_EQ(result, possible ? candidate : layout);
    successes += possible;
  }
  EXPECT_GT(successes, 200);
  EXPECT_LT(successes, 1800);
}

TEST_F(RandomLayouts, ByteRangeAndSelfOverlapMatchBruteForce) {
  int overlapping = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const Layout layout = draw();
    const std::set<int64_t> bytes = bytes_of(layout);
    const bool expected = std::ssize(bytes) < layout.count() * size_of(layout.dtype);
    ASSERT_EQ(may_overlap_itself(layout), expected) << layout;
    ASSERT_EQ(byte_range(layout).begin, bytes.empty() ? 0 : *bytes.begin()) << layout;
    ASSERT_EQ(byte_range(layout).end, bytes.empty() ? 0 : *bytes.rbegin() + 1) << layout;
    overlapping += expected;
  }
  EXPECT_GT(overlapping, 400);
  EXPECT_LT(overlapping, 3600);
}

TEST_F(RandomLayouts, OverlapMatchesBruteForce) {
  int overlapping = 0;
  for (int trial = 0; trial < 8000; ++trial) {
    const Layout a = draw();
    const Layout b = draw();
    const int64_t distance = between(-30, 30);
    const std::set<int64_t> bytes = bytes_of(a);
    const bool expected = std::ranges::any_of(bytes_of(b, distance),
                                              [&](int64_t byte) { return bytes.contains(byte); });
    ASSERT_EQ(may_overlap(a, b, distance), expected) << a << "; " << b << " at " << distance;
    overlapping += expected;
  }
  EXPECT_GT(overlapping, 800);
  EXPECT_LT(overlapping, 7200);
}

TEST(Overlap, DecidesLargeSlicesOfOneBuffer) {
  constexpr int64_t kRows = 1 << 24;
  const Layout half{F32, {kRows, 512}, {4096, 4}};
  EXPECT_FALSE(may_overlap(half, half, 2048));
  EXPECT_TRUE(may_overlap(half, half, 2047));
  const Layout even{F32, {kRows}, {8}};
  EXPECT_FALSE(may_overlap(even, even, 4));
  EXPECT_FALSE(may_overlap_itself({F32, {kRows, 512}, {4, 4 * kRows}}));
}

}  // namespace
}  // namespace stridewise
