#include "backends/gpu/launches.h"

#include "backends/gpu/launch_builder.h"

namespace stridewise::gpu {
namespace {

// Up to this many values, one block is done before a second launch would start.
constexpr int64_t kOneBlockValues = 16 * kThreads;

// In the order of Fault. A uint64 over 2^63 is negative as an int64.
constexpr const char* kGoodValues[] = {"(x >= 0 && x < p.limit)", "(x != 0)", "(x >= 0 && x < 1)"};

}  // namespace

Check::Check(Target& target, const Settings& settings, Fault fault, const char* name,
             const View& view, int64_t limit)
    : site_{fault, name, view.dtype}, place_(view.place) {
  if (is_number(view.place)) return;
  Nest nest = nest_of({&view}, view.rank());
  std::erase_if(nest.axes, [](const Axis& axis) { return axis.strides_bytes[0] == 0; });
  nest.simplify();
  const int site =
      target.faults.enrol({fault, text(settings.operator_name, ": ", name), view.dtype});
  const auto add = [&](int64_t items, int64_t blocks) {
    LaunchBuilder builder(target, "check",
                          is_float(view.dtype) ? compute_type(view.dtype) : DType::I64);
    builder.define("IS_GOOD", kGoodValues[static_cast<int>(fault)]);
    builder.input("checked", operand_of(view), {.stride_bits = stride_bits(nest, 0)});
    builder.buffer("record", {Operand::Base::Fixed, DType::U8, {}, 0, target.faults.record()});
    builder.nest("nest", nest);
    builder.number("items", items);
    builder.number("threads", blocks * kThreads);
    builder.number("limit", limit);
    builder.number("site", site);
    launches_.push_back(builder.finish(blocks));
  };
  const int64_t items = nest.count();
  const int64_t blocks =
      std::min<int64_t>(divide_up(items, kOneBlockValues), 8 * target.device.limits().units);
  if (blocks > 1) add(0, 1);
  add(items, blocks);
}

void Check::run(const Frame& frame) const {
  for (const Launch& launch : launches_) {
    launch.run(frame);
    frame.checked = true;
  }
  if (!launches_.empty()) return;
  const Number& number = frame.bindings.numbers[place_.slot];
  if (site_.fault == Fault::ZeroDivisor ? number.integer != 0 : number.real >= 0 && number.real < 1)
    return;
  throw error_of(site_, std::bit_cast<uint64_t>(number.real), 0);
}

void Launches::run(const Frame& frame) const {
  if (check) check->run(frame);
  // A library would not heed a verdict.
  if (library && !frame.checked && library->run(frame)) return;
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
  if (checks_on_device()) append(result, "\n  ", check->launches().back().explain());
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
  if (checks_on_device()) visit_choice({&check->launches().back(), 1});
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
