// Declares what kernels/attention_block.kernel uses, for attention and for its gradient.
#pragma once

#include "backends/gpu/launch_builder.h"
#include "engines/attention.h"

namespace stridewise::gpu {

class AttentionBuilder : public LaunchBuilder, public AttentionStreams {
 public:
  // Where a block's partial results lie, and its first row and column, and its split of the keys.
  enum BlockStream { kPartial = kStreams, kRow, kColumn, kSplit };
  enum class Use { Read, Written };

  // Declares the mask, the slopes, the band, the sizes and the exponential.
  AttentionBuilder(Target& target, const char* name, const AttentionProblem& problem,
                   const AttentionLoop& loop, int threads);

  // The axis along which a block stream counts to `extent`. It has at least one step.
  static Axis counting(int stream, int64_t extent, int64_t step);
  // Gives kPartial `bytes` for each place in the batch. Returns the bytes of all.
  static int64_t lay_out_partials(Nest& batch, int64_t bytes);

  // Tensors with a row for each query, or for each key. A kernel takes them in packs of `width`.
  void by_rows(const std::string& name, int stream, Use use, int width = 1);
  void by_keys(const std::string& name, int stream, Use use, int width = 1);
  // Makes at[name] that stream's offset. Only such streams take room in the arguments.
  void follow(const std::string& name, int stream);

  // A block for each step of these axes, slowest first.
  Launch finish_over(const std::vector<Axis>& axes);

 private:
  void declare(const std::string& name, int stream, Use use, int width, int64_t row_bits);

  const AttentionProblem& problem_;
  const AttentionLoop& loop_;
  std::vector<int> followed_;
};

}  // namespace stridewise::gpu
