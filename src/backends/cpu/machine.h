// What the processor offers.
#pragma once

#include <cstdint>
#include <vector>

namespace stridewise::cpu {

// Portable is the 128-bit code: SSE4 on x86, NEON on Arm, and emulated vectors elsewhere.
// Avx512Bf16 is Avx512 with the bf16 dot instruction in matrix products.
enum class InstructionSet { Portable, Avx2, Avx512, Avx512Bf16 };

const char* name_of(InstructionSet set);

// Best first.
std::vector<InstructionSet> supported_instruction_sets();

int64_t level2_cache_bytes();

}  // namespace stridewise::cpu
