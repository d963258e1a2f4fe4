// Watches operator new in the whole process, the shared library included.
#pragma once

#include <cstdint>

namespace allocations {

int64_t count();

// Calls `fail`, which throws, in place of the allocation that follows the next `skipped` ones.
void fail_after(int64_t skipped, void (*fail)());

}  // namespace allocations
