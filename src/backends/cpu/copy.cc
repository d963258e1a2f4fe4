// The copy engine on the CPU.

#include "backends/cpu/steps.h"
#include "backends/cpu/sweep.h"
#include "backends/cpu/tile.h"

namespace stridewise::cpu {
namespace {

constexpr int64_t kTileBytes = 64 << 10;

// Short runs that are dense on both sides are still best moved whole.
ElementLoop loop_for(const CopyProblem& problem) {
  const ElementLoop loop = plan_loop(problem);
  const Offsets& strides = loop.columns.strides_bytes;
  const bool dense = strides[0] == size_of(problem.source.dtype) && strides[1] == strides[0];
  return dense && loop.columns.extent > 2 ? loop : with_long_rows(loop);
}

class CopyStep final : public Step {
 public:
  CopyStep(const CopyProblem& problem, const Settings& settings)
      : destination_(problem.destination.place),
        source_(problem.source.place),
        dtypes_{problem.destination.dtype, problem.source.dtype},
        kernels_(move_kernels(instruction_set_of(settings))),
        sweep_(loop_for(problem), kTileBytes / size_of(dtypes_[0]),
               0.05 * static_cast<double>(size_of(dtypes_[0]) + size_of(dtypes_[1])), settings) {}

  void run(const Frame& frame) const override {
    const Tile to = origin(frame.write(destination_), 0);
    const ConstTile from = origin(frame.read(source_), 1);
    sweep_.for_each_tile([&](const Cursor& cursor, int64_t rows, int64_t columns, int /*thread*/) {
      move_tile(kernels_, to.shifted(cursor.offset_bytes(0)), from.shifted(cursor.offset_bytes(1)),
                rows, columns);
    });
  }

  std::string explain() const override {
    return text("copy from ", dtypes_[1], " to ", dtypes_[0], sweep_.explain());
  }

 private:
  // Worked out once for all tiles, where their rows are moved as they lie.
  int64_t prefetch_bytes(int stream) const {
    const int64_t size = size_of(dtypes_[stream]);
    if (sweep_.columns().strides_bytes[stream] != size) return kUnknownDistance;
    return sweep_.prefetch_bytes(stream).value_or(
        prefetch_distance(sweep_.tile_columns() * size, sweep_.rows().strides_bytes[stream]));
  }

  template <class Byte>
  BasicTile<Byte> origin(Byte* data, int stream) const {
    return {data, dtypes_[stream], sweep_.rows().strides_bytes[stream],
            sweep_.columns().strides_bytes[stream], prefetch_bytes(stream)};
  }

  Place destination_;
  Place source_;
  std::array<DType, 2> dtypes_;
  const MoveKernels& kernels_;
  Sweep sweep_;
};

}  // namespace

StepPointer make_step(const CopyProblem& problem, const Settings& settings) {
  return std::make_unique<CopyStep>(problem, settings);
}

}  // namespace stridewise::cpu
