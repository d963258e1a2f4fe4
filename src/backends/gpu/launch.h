// A kernel with its sizes and strides, waiting only for a run's addresses and numbers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/gpu/kernel.h"

namespace stridewise::gpu {

// Memory that a kernel reads or writes.
struct Operand {
  enum class Base : uint8_t { None, Planned, Scratch, Verdict, Fixed };

  Base base = Base::None;
  DType dtype = DType::U8;
  Place place;  // of scratch, only the offset
  int64_t span_bytes = 0;
  std::byte* fixed = nullptr;

  std::byte* address(const Frame& frame) const;
};

// Numbers and constants, which stay on the host and reach a kernel as arguments.
inline bool is_number(const Place& place) {
  return place.kind != Place::Kind::Tensor && place.kind != Place::Kind::Workspace;
}
Operand operand_of(const View& view);
// Takes room for `count` elements at the end of a step's scratch.
Operand take_scratch(int64_t& scratch_bytes, DType dtype, int64_t count);

class Launch {
 public:
  // Whether the addresses allow every access that the strides do.
  bool is_aligned(const Frame& frame) const;
  void run(const Frame& frame) const;

  // Whether each form of the kernel can come to run.
  bool may_run(bool bytewise) const { return bytewise ? has_wide_elements_ : !bytewise_; }
  const Kernel& kernel() const { return *kernel_; }
  std::string explain() const;

 private:
  friend class LaunchBuilder;

  struct Tensor {
    Operand operand;
    int64_t pack_alignment = 0;  // 0 if the strides rule out wide accesses
    size_t wide_flag_at = 0;
  };
  struct Scalar {
    Place place;
    DType type;
    double (*transform)(double);
  };

  std::shared_ptr<const Kernel> kernel_;
  const char* name_ = "";
  // A word for each tensor and each scalar, then indices: first_block, guarded, and the rest.
  std::vector<std::byte> arguments_;
  std::vector<Tensor> tensors_;
  std::vector<Scalar> scalars_;
  size_t index_bytes_ = 4;
  int threads_ = 0;
  int64_t blocks_ = 0;
  int64_t blocks_at_once_ = 0;
  bool bytewise_ = false;  // the strides alone require it
  bool has_wide_elements_ = false;
};

inline constexpr size_t kMaxArgumentBytes = 4096;

}  // namespace stridewise::gpu
