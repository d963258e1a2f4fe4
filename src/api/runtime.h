// Devices and process-wide settings.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend.h"

namespace stridewise {

// The CPU comes first.
std::span<const Backend* const> devices();
const Backend& device_named(std::string_view name);
const Backend& device_with_id(DeviceId id);

// What new plans are made with.
Settings current_settings();

void set_num_threads(int64_t count);
void set_batch_invariant(bool on);

// Those that this build can run on this CPU, best first.
std::vector<std::string> instruction_sets();
std::string current_instruction_set();
void set_instruction_set(std::string_view name);

}  // namespace stridewise
