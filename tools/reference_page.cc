// Dtypes and result shapes come from planning each operator's example, so they cannot go stale.

#include "reference_page.h"

#include <algorithm>
#include <optional>

#include "api/plan.h"
#include "api/signature.h"
#include "wrapping.h"

namespace stridewise {
namespace {

// Takes every problem, and so lets a rule run without a device.
class NoDevice final : public Backend {
 public:
  const std::string& name() const override { return name_; }
  DeviceId id() const override { return {}; }
  std::byte* allocate(int64_t /*bytes*/) const override { return nullptr; }
  void release(std::byte* /*memory*/) const noexcept override {}
  StepPointer prepare(Problem /*problem*/, const Settings& /*settings*/) const override {
    return std::make_unique<Nothing>();
  }

 private:
  struct Nothing final : Step {
    void run(const Frame& /*frame*/) const override {}
    std::string explain() const override { return ""; }
  };

  std::string name_ = "none";
};

std::string joined(const std::vector<std::string>& items, const std::string& between = ", ") {
  std::string result;
  for (const std::string& item : items) result += (result.empty() ? "" : between) + item;
  return result;
}

std::vector<std::string> split(const std::string& list, char separator) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, separator);) items.push_back(item);
  return items;
}

Dims integers_of(const std::vector<std::string>& items) {
  Dims values;
  for (const std::string& item : items) values.push_back(std::stoll(item));
  return values;
}

std::string python_tuple(const std::vector<std::string>& items) {
  return text("(", joined(items), items.size() == 1 ? ",)" : ")");
}

// Sets one argument from its text in an example, and returns it as Python.
std::string set_argument(Call& call, int slot, const std::string& value, DType main) {
  static const NoDevice kDevice;
  const size_t open = value.find_first_of("[{(");
  if (open != std::string::npos) {
    const auto items = split(value.substr(open + 1, value.size() - open - 2), ',');
    if (value[open] == '(') {
      const Dims values = integers_of(items);
      call.set_integers(slot, {values.begin(), values.end()});
      return python_tuple(items);
    }
    const DType dtype = value.substr(0, open) == "T" ? main : dtype_named(value.substr(0, open));
    const bool listed = value[open] == '{';
    call.set_tensor(
        slot, {dense_layout(dtype, listed ? Dims{std::ssize(items)} : integers_of(items)), nullptr,
               &kDevice});
    return listed ? text("np.array([", joined(items), "], \"", dtype, "\")")
                  : text("np.ones(", python_tuple(items), ", \"", dtype, "\")");
  }
  if (value == "True" || value == "False") {
    call.set_number(slot, Number::of_bool(value == "True"));
  } else if (value.find_first_not_of("-0123456789") == std::string::npos) {
    call.set_number(slot, Number::of_integer(std::stoll(value)));
  } else if (value.find_first_not_of("-.e0123456789") == std::string::npos) {
    call.set_number(slot, Number::of_real(std::stod(value)));
  } else {
    const std::string word = value == "T" ? name_of(main) : value;
    call.set_text(slot, word);
    return text('"', word, '"');
  }
  return value;
}

// The example as Python with its results, unless the operator refuses `main`.
std::optional<std::string> example_in(const Operator& op, DType main, std::string& refusal) {
  try {
    Call call(op);
    std::vector<std::string> arguments;
    bool positional = true;
    for (const std::string& argument : split(op.example, ' ')) {
      const std::string name = argument.substr(0, argument.find('='));
      const int slot = op.slot(name);
      const std::string value = set_argument(call, slot, argument.substr(name.size() + 1), main);
      positional = positional && slot == std::ssize(arguments) && op.parameters[slot].required;
      arguments.push_back(positional ? value : text(name, "=", value));
    }
    call.complete();
    const Plan plan(call);
    std::vector<std::string> results;
    for (int slot = 0; slot < call.slots(); ++slot) {
      const Argument& argument = plan.argument(slot);
      if (op.parameters[slot].role != Role::Output || argument.kind == Argument::Kind::Absent)
        continue;
      results.push_back(text(argument.layout.dtype, argument.layout.shape));
    }
    // An adapter may return something else.
    const std::string comment =
        results.empty() || !op.python_signature.empty() ? "" : "  # " + joined(results);
    std::string line = text("sw.", op.name, "(", joined(arguments), ")", comment);
    if (line.size() <= 100) return line;
    return text("sw.", op.name, "(\n    ", joined(arguments, ",\n    "), ",\n)", comment);
  } catch (const Error& error) {
    refusal = error.what();
    return std::nullopt;
  }
}

std::string describe_dtypes(std::vector<DType> dtypes) {
  if (dtypes.size() == kDTypeCount) return "all";
  std::vector<std::string> names;
  const auto take = [&](const char* name, bool (*belongs)(DType), int64_t count) {
    if (std::count_if(dtypes.begin(), dtypes.end(), belongs) != count) return;
    std::erase_if(dtypes, belongs);
    names.emplace_back(name);
  };
  take("floats", is_float, 4);
  take("integers", is_integer, 8);
  for (const DType dtype : dtypes) names.emplace_back(name_of(dtype));
  return joined(names);
}

// A sentence that lists some parameters, if there are any.
std::string listing(const Operator& op, const char* label, bool (*chosen)(const Parameter&)) {
  std::vector<std::string> names;
  for (const Parameter& parameter : op.parameters) {
    if (chosen(parameter)) names.push_back("`" + parameter.name + "`");
  }
  return names.empty() ? "" : text(label, " ", joined(names), ". ");
}

std::string describe_operands(const Operator& op) {
  using P = const Parameter&;
  return listing(op, "Tensors:", [](P p) { return p.role == Role::Tensor && !p.written; }) +
         listing(op, "Tensors or numbers:", [](P p) { return p.role == Role::Operand; }) +
         listing(op, "Updated in place:", [](P p) { return p.written; }) +
         listing(op, "Results:", [](P p) { return p.role == Role::Output; }) +
         listing(op, "A result may overwrite", [](P p) { return p.in_place; });
}

void write_entry(std::ostream& stream, const Operator& op) {
  std::vector<DType> dtypes;
  std::string example;
  std::string refusal;
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    const std::optional<std::string> accepted = example_in(op, dtype, refusal);
    if (!accepted) continue;
    dtypes.push_back(dtype);
    if (example.empty() || dtype == DType::F32) example = *accepted;
  }
  if (dtypes.empty()) fail(ErrorKind::Value, op.name, ": its example is refused: ", refusal);
  std::string doc;
  for (const char letter : op.doc) doc += letter == '*' ? "\\*" : std::string(1, letter);
  stream << "\n## " << op.name << "\n\n`" << op.name << "("
         << (op.python_signature.empty() ? python_parameters(op, false) : op.python_signature)
         << ")`\n\n"
         << wrapped(doc, "") << "\n"
         << wrapped(text(describe_operands(op), "Dtypes: ", describe_dtypes(dtypes),
                         ". Devices: CPU, CUDA, OpenCL."),
                    "")
         << "\n```python\n"
         << example << "\n```\n";
}

}  // namespace

void write_reference(std::ostream& stream) {
  std::vector<std::string> links;
  for (const Operator& op : operators()) links.push_back(text("[", op.name, "](#", op.name, ")"));
  stream << "# Operators\n\n"
         << wrapped(
                "Generated from the registry by `make docs`. Signatures are Python's; C and C++ "
                "use the same names. \"Dtypes\" are those that the example's main operands may "
                "have, and \"floats\" are float16, bfloat16, float32 and float64. "
                "[Interfaces](interfaces.md) has the rules that all operators share, and "
                "[Devices](devices.md) says what has run on which hardware. The examples follow",
                "")
         << "\n```python\nimport numpy as np\n\nimport stridewise as sw\n```\n\n"
         << wrapped(joined(links), "");
  for (const Operator& op : operators()) write_entry(stream, op);
}

}  // namespace stridewise
