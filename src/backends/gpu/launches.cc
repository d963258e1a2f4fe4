#include "backends/gpu/launches.h"

#include <algorithm>
#include <span>

#include "backends/gpu/printer.h"

namespace stridewise::gpu {

void Launches::run(const Frame& frame) const {
  // A library would not heed a verdict, which matters only to the caller's memory.
  if (library && (!frame.checked || library_writes_temporary) && library->run(frame)) return;
  for (const Choice& choice : sequence) {
    const auto fits = [&](const Launch& launch) { return launch.form_for(frame) == Form::Packs; };
    std::find_if(choice.begin(), choice.end() - 1, fits)->run(frame);
  }
}

int64_t Launches::scratch_bytes() const {
  return std::max(kernel_scratch_bytes, library ? library->scratch_bytes() : 0);
}

std::string Launches::explain() const {
  std::string result = summary;
  if (library) append(result, "\n  ", library->explain(), "; for other addresses:");
  for (const Choice& choice : sequence) append(result, "\n  ", choice.front().explain());
  return result;
}

void Launches::for_each_kernel(bool all,
                               const std::function<void(const Kernel&, Form)>& visit) const {
  const auto visit_choice = [&](std::span<const Launch> choice) {
    for (const Launch& launch : choice.first(all ? choice.size() : 1)) {
      const bool takes_the_rest = all && &launch == &choice.back();
      for (const Form form : launch.possible_forms()) {
        if (form == launch.planned_form() || takes_the_rest) visit(launch.kernel(), form);
      }
    }
  };
  for (const Choice& choice : sequence) visit_choice(choice);
}

void Launches::load() const {
  for_each_kernel(true, [](const Kernel& kernel, Form form) { kernel.function(form); });
}

std::vector<std::string> Launches::sources(bool all) const {
  std::vector<std::string> result;
  for_each_kernel(all,
                  [&](const Kernel& kernel, Form form) { result.push_back(kernel.source(form)); });
  return result;
}

}  // namespace stridewise::gpu
