#include "check/runner.h"

#include <chrono>
#include <exception>
#include <vector>

#include "check/case.h"
#include "check/comparison.h"
#include "stridewise/device.hpp"

namespace stridewise::check {
namespace {

std::string describe(const Case& test) {
  std::string list;
  for (const Tensor& tensor : test.tensors) {
    list += text(" ", tensor.name, "=", tensor.type->name, tensor.shape);
    if (!tensor.shape.empty()) list += text(":", tensor.strides);
  }
  for (const auto& [name, value] : test.attributes) {
    list += text(" ", name, "=", check::describe(value));
  }
  // Lists without spaces, as `stridewise explain` takes them.
  for (size_t at = 0; (at = list.find(", ", at)) != std::string::npos;) list.erase(++at, 1);
  return list;
}

sw::Argument::Value attribute(const Value& value) {
  return std::visit([](const auto& held) { return sw::Argument::Value(held); }, value);
}

// `addresses` has one for each tensor.
std::vector<sw::Argument> arguments_of(const Case& test, DLDevice device,
                                       const std::vector<void*>& addresses) {
  std::vector<sw::Argument> arguments;
  arguments.reserve(test.tensors.size() + test.attributes.size());
  for (size_t i = 0; i < test.tensors.size(); ++i) {
    const Tensor& tensor = test.tensors[i];
    const auto view = [&](auto* data) {
      return sw::TensorView(data, tensor.type->dtype, tensor.shape, tensor.strides, device);
    };
    const void* const read_only = addresses[i];
    arguments.emplace_back(tensor.parameter.c_str(),
                           tensor.answer ? view(addresses[i]) : view(read_only));
  }
  for (const auto& [name, value] : test.attributes) {
    arguments.emplace_back(name.c_str(), attribute(value));
  }
  return arguments;
}

// Every device refuses the same arguments, and only the CPU plans without compiling.
void require_accepted(const Case& test) {
  const std::vector<void*> nowhere(test.tensors.size());
  const sw::Plan plan(test.op.c_str(), arguments_of(test, sw::kCpu, nowhere));
  if (plan.workspace_size() > kMaxCaseBytes) {
    fail("too large: a workspace of ", plan.workspace_size(), " bytes");
  }
}

// A case with its tensors on the device. Times are in microseconds.
class Trial {
 public:
  Trial(const Case& test, const Options& options)
      : test_(test),
        options_(options),
        images_(test.tensors.size()),
        memories_(test.tensors.size()) {
    for (size_t i = 0; i < test.tensors.size(); ++i) {
      if (test.tensors[i].overwrites) continue;
      images_[i] = lay_out(test.tensors[i], options);
      memories_[i].emplace(options.device, images_[i].bytes.size()).upload(images_[i].bytes);
    }
    for (size_t i = 0; i < test.tensors.size(); ++i) {
      addresses_.push_back(memories_[owner(i)]->data() + images_[owner(i)].origin_bytes);
    }
    arguments_ = arguments_of(test, options.device, addresses_);
  }

  // Compiles only the kernels for these addresses, where a plan compiles those for any alignment.
  double call() const {
    return time(1, [&] { sw::call(test_.op.c_str(), arguments_); });
  }

  double time_plan() const {
    const sw::Plan plan(test_.op.c_str(), arguments_);
    const sw::Memory workspace(options_.device, plan.workspace_size());
    const auto run = [&] {
      sw::check(sw_plan_run(plan.get(), addresses_.data(), addresses_.size(), nullptr, 0,
                            workspace.data(), workspace.size(), nullptr));
    };
    time(options_.warmups, run);
    return time(options_.runs, run) / static_cast<double>(options_.runs);
  }

  Findings inspect() const {
    Findings findings;
    for (size_t i = 0; i < test_.tensors.size(); ++i) {
      if (owner(i) != i) continue;
      Image after = images_[i];
      memories_[i]->download(after.bytes);
      for (size_t j = 0; j < test_.tensors.size(); ++j) {
        if (owner(j) != i || !test_.tensors[j].answer) continue;
        compare_answer(test_.tensors[j], images_[i], after, options_, findings);
      }
      compare_rest(test_.tensors[i], images_[i], after, findings);
    }
    return findings;
  }

 private:
  size_t owner(size_t tensor) const { return test_.tensors[tensor].overwrites.value_or(tensor); }

  template <class Run>
  double time(int64_t count, const Run& run) const {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < count; ++i) run();
    sw::synchronize(options_.device);
    const auto elapsed = std::chrono::steady_clock::now() - start;
    return std::chrono::duration<double, std::micro>(elapsed).count();
  }

  const Case& test_;
  const Options& options_;
  std::vector<Image> images_;
  std::vector<std::optional<sw::Memory>> memories_;
  std::vector<void*> addresses_;
  std::vector<sw::Argument> arguments_;
};

// The status is always the one that an exception would mean.
void run_stages(Fields& fields, const Options& options, Outcome& outcome) {
  outcome.status = Status::InvalidTest;
  const std::string op_name = fields.string("op_name");
  outcome.description = op_name;
  if (fields.has_key("case_name")) outcome.description += " (" + fields.string("case_name") + ")";
  const Case test = read_case(fields, op_name);
  outcome.description += describe(test);

  outcome.status = Status::CreationFailed;
  require_accepted(test);

  outcome.status = Status::ExecutionFailed;
  const Trial trial(test, options);
  trial.call();
  const Findings findings = trial.inspect();
  outcome.worst_error = findings.worst_error;
  outcome.error = findings.complaint;
  const bool timed = options.runs > 0 && findings.complaint.empty();
  outcome.microseconds = timed ? trial.time_plan() : trial.call();
  outcome.status = findings.complaint.empty() ? Status::Pass : Status::WrongAnswer;
}

}  // namespace

const char* name_of(Status status) {
  constexpr const char* kNames[] = {"PASS", "WRONG ANSWER", "OP CREATION FAILED",
                                    "EXECUTION FAILED", "INVALID TEST"};
  return kNames[static_cast<int>(status)];
}

CaseFile::CaseFile(const std::string& path) : file_(path) {
  const auto found = file_.keys().find("test_count");
  if (found == file_.keys().end()) fail("not a test file: the key 'test_count' is missing");
  const auto* count = std::get_if<int64_t>(&found->second);
  // Each case has a key of its own.
  if (count == nullptr || *count < 0 || *count >= std::ssize(file_.keys())) {
    fail("damaged: test_count: expected a count below that of the keys, ", file_.keys().size(),
         ", got ", describe(found->second));
  }
  size_ = *count;
  if (size_ == 0) fail("the file has no cases");
  if (Fields(file_, size_).has_key("op_name")) {
    fail("damaged: test_count is ", size_, ", but there are more cases");
  }
}

Outcome CaseFile::run(int64_t index, const Options& options) const {
  Outcome outcome;
  try {
    Fields fields(file_, index);
    run_stages(fields, options, outcome);
  } catch (const std::bad_alloc&) {
    outcome.error = "out of memory";
  } catch (const std::exception& error) {
    outcome.error = printable(error.what());
  }
  return outcome;
}

}  // namespace stridewise::check
