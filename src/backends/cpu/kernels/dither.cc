#include "backends/cpu/kernels/dither.h"

#include <bit>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/dither.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

using u32 = uint32_t;
using u64 = uint64_t;

// The source that the GPU's kernels include, so that every device draws the same noise.
#define DEVICE HWY_INLINE
#define BITS_OF_F32 std::bit_cast<u32>
#define F32_OF_BITS std::bit_cast<float>
#include "engines/dither.kernel"

// The compiler vectorises this for each target.
void dither(float* values, int64_t count, uint64_t key, int output, uint32_t first, uint32_t step) {
  const u64 mixed = mixed_key(key, output);
  for (int64_t i = 0; i < count; ++i, first += step) values[i] = dithered(values[i], mixed, first);
}

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

DitherKernel dither_kernel(InstructionSet set) { return SW_FOR_INSTRUCTION_SET(set, dither); }

}  // namespace stridewise::cpu
#endif
