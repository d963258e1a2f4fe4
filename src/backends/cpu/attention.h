// What the CPU's two attention strategies share. attention.cc chooses between them.
#pragma once

#include <array>
#include <string>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/steps.h"
#include "backends/cpu/tile.h"
#include "engines/attention.h"

namespace stridewise::cpu {

class AttentionStep : public Step, protected AttentionStreams {
 protected:
  AttentionStep(const AttentionProblem& problem, AttentionLoop loop, const Settings& settings);

  // One stream's matrix for a head, counted from the one at `cursor`.
  Tile matrix(const Frame& frame, const Cursor& cursor, int stream, int64_t head = 0) const;
  // The keys that the band shows to some query in [first, last] lie in [begin, end).
  std::array<int64_t, 2> visible_keys(int64_t first, int64_t last) const;
  std::string describe(const std::string& strategy, int64_t tasks, int threads) const;

  const AttentionLoop loop_;
  const InstructionSet set_;
  const DType compute_;
  const MaskKind mask_kind_;
  const Place scale_;
  const int64_t first_diagonal_;
  const int64_t last_diagonal_;
  const GemmKernels& products_;
  const MoveKernels& mover_;
  std::array<DType, kStreams> dtypes_;

 private:
  std::array<Place, kStreams> places_;
};

// For many queries: tiles of them against blocks of keys, with an online softmax.
StepPointer make_tiled_attention(const AttentionProblem& problem, const AttentionLoop& loop,
                                 const Settings& settings);
// For few queries: keys and values are read once, in place, in chunks that threads share out.
StepPointer make_split_attention(const AttentionProblem& problem, const AttentionLoop& loop,
                                 const Settings& settings);

}  // namespace stridewise::cpu
