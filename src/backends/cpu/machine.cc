#include "backends/cpu/machine.h"

#include <unistd.h>

#include <algorithm>

#include "backends/cpu/kernels/targets.h"
#include "core/error.h"

#include <hwy/targets.h>

namespace stridewise::cpu {

const char* name_of(InstructionSet set) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512", "avx512_bf16"};
  return kNames[static_cast<int>(set)];
}

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
#if HWY_ARCH_X86
  if (!__builtin_cpu_supports("sse4.2")) {
    fail(ErrorKind::Device, "expected an x86 processor with SSE4.2, got an older one");
  }
  const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  if ((targets & HWY_AVX3) != 0) {
    sets.push_back(InstructionSet::Avx512);
    // Only AMD's cores run the dot instruction at the rate of an FMA, and so gain from it.
    if (__builtin_cpu_supports("avx512bf16")) {
      sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(), InstructionSet::Avx512Bf16);
    }
  }
  if ((targets & HWY_AVX2) != 0) sets.push_back(InstructionSet::Avx2);
#endif
  sets.push_back(InstructionSet::Portable);
  return sets;
}

int64_t level2_cache_bytes() {
  static const int64_t kBytes = [] {
    int64_t bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return bytes > 0 ? std::clamp<int64_t>(bytes, 256 << 10, 2 << 20) : 512 << 10;
  }();
  return kBytes;
}

}  // namespace stridewise::cpu
