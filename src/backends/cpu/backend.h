// The CPU back end.
#pragma once

#include "core/backend.h"

namespace stridewise::cpu {

const Backend& backend();

// The most f32 operations a second that these threads and this instruction set reach. Takes about a
// tenth of a second.
double measure_peak_flops(const Settings& settings);

}  // namespace stridewise::cpu
