// The step that all engines end in: kernels one after another.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backends/gpu/launch.h"
#include "backends/gpu/steps.h"

namespace stridewise::gpu {

// Refuses a run for a value of `view`: at once if it is a number, and otherwise on the device.
class Check {
 public:
  // `limit` is the rows of the table, for indices.
  Check(Target& target, const Settings& settings, Fault fault, const char* name, const View& view,
        int64_t limit = 0);

  void run(const Frame& frame) const;
  // None for a number; else one block that looks at everything, or one that clears and then many.
  const std::vector<Launch>& launches() const { return launches_; }

 private:
  FaultSite site_;
  Place place_;
  std::vector<Launch> launches_;
};

// Kernels that do the same. A run takes the first whose alignment it has, or else the last.
using Choice = std::vector<Launch>;

struct Launches final : Step {
  void run(const Frame& frame) const override;
  int64_t scratch_bytes() const override;
  std::string explain() const override;
  void load() const override;
  std::vector<std::string> sources(bool all) const override;
  bool checks_on_device() const override { return check && !check->launches().empty(); }

  std::string summary;
  std::optional<Check> check;
  // Tried before the kernels, which it replaces.
  std::unique_ptr<const LibraryCall> library;
  std::vector<Choice> sequence;
  int64_t kernel_scratch_bytes = 0;

 private:
  void for_each_kernel(bool all, const std::function<void(const Kernel&, Form)>& visit) const;
};

}  // namespace stridewise::gpu
