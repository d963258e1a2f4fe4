// The step that all engines end in: kernels one after another.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backends/gpu/launch.h"
#include "backends/gpu/steps.h"

namespace stridewise::gpu {

// Kernels that do the same. A run takes the first whose alignment it has, or else the last.
using Choice = std::vector<Launch>;

struct Launches : Step {
  void run(const Frame& frame) const override;
  int64_t scratch_bytes() const override;
  std::string explain() const override;
  void load() const override;
  std::vector<std::string> sources(bool all) const override;

  std::string summary;
  // Tried before the kernels, which it replaces.
  std::unique_ptr<const LibraryCall> library;
  bool library_writes_temporary = false;
  std::vector<Choice> sequence;
  int64_t kernel_scratch_bytes = 0;

 private:
  void for_each_kernel(bool all, const std::function<void(const Kernel&, Form)>& visit) const;
};

}  // namespace stridewise::gpu
