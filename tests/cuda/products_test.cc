// Which products cuBLASLt is given, and whether their description means the same to it.

#include <cstring>
#include <thread>

#include "devices.h"
#include "engines/gemm.h"
#include "halves.h"

namespace stridewise::cuda {
namespace {

using Bytes = std::vector<std::byte>;

enum Slot { kOutput, kLeft, kRight, kBias, kAlpha, kBeta };

constexpr int64_t kBufferBytes = 8192;

// Strides count elements.
View view(Slot slot, DType dtype, const Dims& shape, Dims strides) {
  for (int64_t& stride : strides) stride *= size_of(dtype);
  return {{dtype, shape, strides}, {Place::Kind::Tensor, slot}};
}

enum class Order { Rows, Columns, PaddedRows, Shared };

View matrices(Slot slot, DType dtype, Order order, int64_t batch, int64_t rows, int64_t columns) {
  const Dims strides[] = {{rows * columns, columns, 1},
                          {rows * columns + 1, 1, rows},
                          {rows * (columns + 3), columns + 3, 1},
                          {0, columns, 1}};
  return view(slot, dtype, {batch, rows, columns}, strides[static_cast<int>(order)]);
}

GemmProblem plain(DType input, DType output, int64_t m = 4, int64_t n = 8, int64_t k = 16) {
  return {compute_type(input),
          matrices(kOutput, output, Order::Rows, 1, m, n),
          matrices(kLeft, input, Order::Rows, 1, m, k),
          matrices(kRight, input, Order::Columns, 1, k, n),
          {}};
}

GemmProblem with_bias(GemmProblem problem) {
  problem.addend = view(kBias, problem.output.dtype, problem.output.shape, {0, 0, 1});
  return problem;
}

GemmProblem accumulating(GemmProblem problem) {
  problem.addend = problem.output;
  problem.alpha = {Place::Kind::Real, kAlpha};
  problem.beta = {Place::Kind::Real, kBeta};
  return problem;
}

void put(DType dtype, double value, std::byte* to) {
  const auto single = static_cast<float>(value);
  const uint16_t half = stand_in::narrow_to_half(value, dtype == DType::BF16);
  const void* from = dtype == DType::F64 ? static_cast<const void*>(&value) : &single;
  std::memcpy(to, is_half(dtype) ? &half : from, size_of(dtype));
}

// Small integers, so that every sum is exact.
double value_at(int slot, int64_t index) {
  return static_cast<double>((index * 7 + slot) % 11 - 5);
}

Bytes filled(int slot, DType dtype) {
  Bytes bytes(kBufferBytes);
  for (int64_t i = 0; i < kBufferBytes / size_of(dtype); ++i) {
    put(dtype, value_at(slot, i), &bytes[i * size_of(dtype)]);
  }
  return bytes;
}

// The operands of a problem of rank 3, on device 0.
struct Operands {
  explicit Operands(const GemmProblem& of, double alpha = 1, double beta = 1)
      : problem(of),
        output(device(0), filled(kOutput, of.output.dtype)),
        left(device(0), filled(kLeft, of.left.dtype)),
        right(device(0), filled(kRight, of.right.dtype)),
        bias(device(0), filled(kBias, of.output.dtype)) {
    bindings.data = {output.address(), left.address(), right.address(), bias.address()};
    bindings.numbers[kAlpha] = Number::of_real(alpha);
    bindings.numbers[kBeta] = Number::of_real(beta);
  }

  bool run(const gpu::LibraryCall& call, void* stream = nullptr) const {
    // As badly aligned as scratch may be, and no longer than was asked for.
    const Buffer<std::byte> scratch(device(0), Bytes(kWorkspaceAlignment + call.scratch_bytes()));
    return call.run({bindings, nullptr, scratch.address() + kWorkspaceAlignment, stream});
  }

  // The whole buffer of the output, so that a stray write shows.
  Bytes expected() const {
    const Frame frame{bindings, nullptr, nullptr, nullptr};
    const auto offset = [](const View& of, int64_t batch, int64_t row, int64_t column) {
      return batch * of.strides_bytes[0] + row * of.strides_bytes[1] + column * of.strides_bytes[2];
    };
    const auto element = [&](const View& of, auto... index) {
      return value_at(of.place.slot, offset(of, index...) / size_of(of.dtype));
    };
    const View& out = problem.output;
    Bytes bytes = filled(kOutput, out.dtype);
    for (int64_t i = 0; i < out.count(); ++i) {
      const int64_t column = i % out.shape[2];
      const int64_t row = i / out.shape[2] % out.shape[1];
      const int64_t batch = i / out.shape[2] / out.shape[1];
      double sum = 0;
      for (int64_t k = 0; k < problem.left.shape[2]; ++k) {
        sum += element(problem.left, batch, row, k) * element(problem.right, batch, k, column);
      }
      sum *= frame.real(problem.alpha);
      if (problem.addend && frame.real(problem.beta) != 0) {
        sum += frame.real(problem.beta) * element(*problem.addend, batch, row, column);
      }
      put(out.dtype, sum, &bytes[offset(out, batch, row, column)]);
    }
    return bytes;
  }

  GemmProblem problem;
  Buffer<std::byte> output, left, right, bias;
  Bindings bindings{};
};

std::unique_ptr<const gpu::LibraryCall> plan(const GemmProblem& problem) {
  std::string reason;
  auto call = device(0).library_call(problem, reason);
  if (call == nullptr) throw std::runtime_error(reason);
  return call;
}

testing::AssertionResult is_right(const GemmProblem& problem, double alpha = 1, double beta = 1) {
  const Operands operands(problem, alpha, beta);
  const auto call = plan(problem);
  if (operands.run(*call) && operands.output.read() == operands.expected()) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << problem.left << " @ " << problem.right << " -> "
                                     << problem.output << " as " << call->explain();
}

TEST(CudaProducts, TakesEveryOrderAndBatch) {
  const DType dtype = DType::F32;
  const std::vector<Order> inputs = {Order::Rows, Order::Columns, Order::PaddedRows, Order::Shared};
  for (const Dims& size : {Dims{1, 3, 5, 7}, Dims{2, 3, 5, 70}, Dims{4, 3, 5, 1}, Dims{3, 1, 5, 7},
                           Dims{3, 5, 1, 7}, Dims{1, 1, 1, 9}}) {
    for (const Order out : {Order::Rows, Order::Columns, Order::PaddedRows}) {
      for (const Order left : inputs) {
        for (const Order right : inputs) {
          // That is one row, repeated by a stride of 0, which no leading dimension describes.
          if (left == Order::Shared && right == Order::Shared && size[1] == 1) continue;
          const GemmProblem problem{dtype,
                                    matrices(kOutput, dtype, out, size[0], size[1], size[2]),
                                    matrices(kLeft, dtype, left, size[0], size[1], size[3]),
                                    matrices(kRight, dtype, right, size[0], size[3], size[2]),
                                    {}};
          ASSERT_TRUE(is_right(problem));
        }
      }
    }
  }
}

TEST(CudaProducts, ScalesAndAddsInEveryDtype) {
  const std::pair<DType, DType> dtypes[] = {{DType::F16, DType::F16}, {DType::BF16, DType::BF16},
                                            {DType::F16, DType::F32}, {DType::BF16, DType::F32},
                                            {DType::F32, DType::F32}, {DType::F64, DType::F64}};
  for (const auto& [input, output] : dtypes) {
    for (const int64_t rows : {1, 4}) {
      const GemmProblem problem = plain(input, output, rows);
      EXPECT_TRUE(is_right(problem));
      EXPECT_TRUE(is_right(with_bias(problem)));
      EXPECT_TRUE(is_right(accumulating(problem), 0.5, -2));
      EXPECT_TRUE(is_right(accumulating(problem), 3, 0));
    }
  }
  EXPECT_EQ(plan(with_bias(plain(DType::F16, DType::F16)))->explain(),
            "cuBLASLt TN, m 8, n 4, k 16, batch 1, bias, workspace 0 bytes");
}

TEST(CudaProducts, SaysWhyItDeclines) {
  const auto reason_for = [](const GemmProblem& problem, int index = 0) {
    std::string reason;
    EXPECT_EQ(device(index).library_call(problem, reason), nullptr);
    return reason;
  };
  const GemmProblem good = plain(DType::F32, DType::F32);
  const auto changed = [&](const auto& change) {
    GemmProblem problem = with_bias(good);
    change(problem);
    return reason_for(problem);
  };
  EXPECT_EQ(reason_for(plain(DType::I32, DType::I32)), "cuBLASLt does not multiply these dtypes");
  EXPECT_EQ(changed([](GemmProblem& p) { p.right.dtype = DType::F16; }),
            "cuBLASLt does not multiply these dtypes");
  EXPECT_EQ(reason_for(plain(DType::F32, DType::F32, 4, 8, 0)),
            "cuBLASLt does not take an empty sum");
  for (const Dims& strides : {Dims{0, 128, 8}, Dims{0, -64, 4}, Dims{0, 66, 4}, Dims{0, 0, 4},
                              Dims{0, 32, 4}, Dims{0, int64_t{4} << 31, 4}}) {
    EXPECT_EQ(changed([&](GemmProblem& p) { p.left.strides_bytes = strides; }),
              "cuBLASLt cannot describe these sizes and strides");
  }
  EXPECT_TRUE(changed([](GemmProblem& p) {
                p.addend = view(kBias, DType::F32, p.output.shape, {0, 1, 0});
              }).starts_with("cuBLASLt adds only"));
  const auto batches = [](Slot slot, int64_t outer) {
    return view(slot, DType::F32, {2, 2, 4, 4}, {outer, 16, 4, 1});
  };
  EXPECT_EQ(
      reason_for({DType::F32, batches(kOutput, 32), batches(kLeft, 48), batches(kRight, 32), {}}),
      "cuBLASLt takes only one batch axis");
  EXPECT_EQ(reason_for(plain(DType::BF16, DType::BF16), 1),
            "cuBLASLt has no algorithm for it: CUBLAS_STATUS_NOT_SUPPORTED");
}

TEST(CudaProducts, LeavesMisalignedRunsToTheCaller) {
  const GemmProblem problem = with_bias(plain(DType::F32, DType::F32));
  const auto call = plan(problem);
  const int64_t products = stand_in_library_products();
  for (const Slot slot : {kOutput, kLeft, kRight, kBias}) {
    Operands operands(problem);
    operands.bindings.data[slot] += 8;
    EXPECT_FALSE(operands.run(*call));
    operands.bindings.data[slot] += 8;
    EXPECT_TRUE(operands.run(*call));
  }
  const GemmProblem scaled = accumulating(plain(DType::F32, DType::F32));
  EXPECT_FALSE(Operands(scaled, 0, 1).run(*plan(scaled)));
  EXPECT_EQ(stand_in_library_products(), products + 4);
}

TEST(CudaProducts, RunsFromManyThreadsWithoutNewHandles) {
  const GemmProblem problem = with_bias(plain(DType::F32, DType::F32, 4, 8, 64));
  const auto call = plan(problem);
  EXPECT_GT(call->scratch_bytes(), 0);
  const int64_t handles = stand_in_library_handles();
  const auto work = [&](int number) {
    void* stream = device(0).create_stream();
    // Each thread has other values for its bias, so a mix-up between runs shows.
    Operands operands(problem);
    operands.bindings.data[kBias] += 16 * number;
    Bytes expected = operands.expected();
    auto* sums = reinterpret_cast<float*>(expected.data());
    for (int i = 0; i < 32; ++i)
      sums[i] += value_at(kBias, i % 8 + 4 * number) - value_at(kBias, i % 8);
    for (int round = 0; round < 100; ++round) {
      ASSERT_TRUE(operands.run(*call, stream));
      ASSERT_EQ(operands.output.read(stream), expected);
    }
    device(0).destroy_stream(stream);
  };
  {
    std::vector<std::jthread> threads(4);
    for (int number = 0; number < 4; ++number) threads[number] = std::jthread(work, number);
  }
  EXPECT_EQ(stand_in_library_handles(), handles);
}

}  // namespace
}  // namespace stridewise::cuda
