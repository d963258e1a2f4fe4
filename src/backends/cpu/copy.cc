// The copy engine on the CPU.

#include "backends/cpu/steps.h"
#include "backends/cpu/sweep.h"
#include "backends/cpu/tile.h"

namespace stridewise::cpu {
namespace {

constexpr int64_t kTileBytes = 64 << 10;

class CopyStep final : public Step {
 public:
  CopyStep(const CopyProblem& problem, const Settings& settings)
      : destination_(problem.destination.place),
        source_(problem.source.place),
        dtype_(problem.source.dtype),
        kernels_(move_kernels(instruction_set_of(settings))),
        sweep_(with_long_rows(plan_loop(problem)), kTileBytes / size_of(dtype_),
               0.1 * static_cast<double>(size_of(dtype_)), settings) {}

  void run(const Frame& frame) const override {
    const Tile to = origin(frame.write(destination_), 0);
    const ConstTile from = origin(frame.read(source_), 1);
    sweep_.for_each_tile([&](const Cursor& cursor, int64_t rows, int64_t columns, int /*thread*/) {
      move_tile(kernels_, to.shifted(cursor.offset_bytes(0)), from.shifted(cursor.offset_bytes(1)),
                rows, columns);
    });
  }

  std::string explain() const override {
    return text("copy of ", size_of(dtype_), "-byte elements", sweep_.explain());
  }

 private:
  template <class Byte>
  BasicTile<Byte> origin(Byte* data, int stream) const {
    return {data, dtype_, sweep_.rows().strides_bytes[stream],
            sweep_.columns().strides_bytes[stream],
            sweep_.prefetch_bytes(stream).value_or(kUnknownDistance)};
  }

  Place destination_;
  Place source_;
  DType dtype_;
  const MoveKernels& kernels_;
  Sweep sweep_;
};

}  // namespace

StepPointer make_step(const CopyProblem& problem, const Settings& settings) {
  return std::make_unique<CopyStep>(problem, settings);
}

}  // namespace stridewise::cpu
