// The op_names of InfiniCore's test files, as calls of Stridewise's operators.

#include <algorithm>

#include "check/case.h"

namespace stridewise::check {
namespace {

struct Input {
  const char* name;
  const char* parameter;
};

struct Output {
  const char* name;
  const char* parameter = "out";
  const char* answer = "ans";
};

struct Translation {
  std::string_view op_name;
  const char* op;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  // Adds the attributes. The tensors are the inputs and then the outputs.
  void (*finish)(Fields&, Case&) = nullptr;
};

// The files' gelu is older than InfiniCore's change to the erf form.
void tanh_form(Fields& /*fields*/, Case& test) {
  test.attributes = {{"approximate", std::string("tanh")}};
}

void all_equal(Fields& /*fields*/, Case& test) {
  Tensor& result = test.tensors.back();
  if (result.answer->size() == 1) result.shape = result.strides = {};
}

void clip(Fields& /*fields*/, Case& test) { test.attributes = {{"min_wins", true}}; }

void relu_backward(Fields& /*fields*/, Case& test) { test.attributes = {{"zero_at_nan", true}}; }

void rms_norm(Fields& fields, Case& test) {
  test.attributes = {{"normalized_shape", test.tensors[1].shape},
                     {"eps", fields.real("epsilon")},
                     {"mixed_halves", true}};
}

void rope(Fields& fields, Case& test) {
  const int64_t algo = fields.has_key("algo") ? fields.integer("algo") : 0;
  if (algo != 0 && algo != 1) fail("algo: expected 0 or 1, got ", algo);
  test.attributes = {{"interleaved", algo == 0}};
}

void gemm(Fields& fields, Case& test) {
  test.tensors.back().values = fields.input("c", "out").values;
  test.attributes = {{"alpha", fields.real("alpha")}, {"beta", fields.real("beta")}};
}

void rearrange(Fields& /*fields*/, Case& test) {
  Tensor& result = test.tensors.back();
  if (result.answer->type != result.type) {
    fail("ans: expected ", result.type->name, " (as dst), got ", result.answer->type->name);
  }
  result.bit_exact = true;
}

void random_sample(Fields& fields, Case& test) {
  test.attributes = {{"seed", fields.real("random_val")},
                     {"top_p", fields.real("topp")},
                     {"top_k", fields.integer("topk")},
                     {"temperature", fields.real("temperature")},
                     {"dtype", std::string(test.tensors.back().type->name)}};
}

void topksoftmax(Fields& fields, Case& test) {
  const bool is_flag = std::holds_alternative<bool>(fields.value("norm"));
  test.attributes = {{"topk", fields.integer("topk")},
                     {"norm", is_flag ? fields.value("norm") : fields.integer("norm") != 0}};
}

void topkrouter(Fields& fields, Case& test) {
  test.attributes = {{"routed_scaling_factor", fields.real("routed_scaling_factor")},
                     {"topk", fields.integer("topk")}};
}

std::vector<Translation> translations() {
  const std::vector<Input> pair = {{"a", "input"}, {"b", "other"}};
  const std::vector<Input> gradient = {{"input", "x"}, {"grad_output", "grad"}};
  const std::vector<Output> routes = {{"values", "values", "lable_values"},  // so spelt
                                      {"indices", "indices", "lable_indices"}};
  const std::vector<Output> c = {Output{"c"}};
  const std::vector<Output> y = {Output{"y"}};
  return {
      {"add", "add", pair, c},
      {"sub", "sub", pair, c},
      {"mul", "mul", pair, c},
      {"div", "div", pair, c},
      {"equal", "eq", pair, c},
      {"all_equal", "equal", pair, c, all_equal},
      {"logical_and", "logical_and", pair, c},
      {"logical_or", "logical_or", pair, c},
      {"swiglu", "swiglu", {{"a", "up"}, {"b", "gate"}}, c},
      {"sigmoid", "sigmoid", {{"x", "input"}}, y},
      {"ones", "ones_like", {{"x", "input"}}, y},
      {"zeros", "zeros_like", {{"x", "input"}}, y},
      {"causal_softmax", "causal_softmax", {{"x", "x"}}, y},
      {"silu", "silu", {{"input", "input"}}, {{"output"}}},
      {"gelu", "gelu", {{"input", "input"}}, {{"output"}}, tanh_form},
      {"relu_backward", "relu_backward", gradient, {{"grad_input"}}, relu_backward},
      {"gelu_backward", "gelu_backward", gradient, {{"grad_input"}}, tanh_form},
      {"cross_entropy_loss_backward",
       "cross_entropy_loss_backward",
       {{"probs", "probs"}, {"target", "target"}},
       {{"grad_logits"}}},
      {"clip", "clamp", {{"x", "input"}, {"min_val", "min"}, {"max_val", "max"}}, y, clip},
      {"rms_norm", "rms_norm", {{"x", "input"}, {"w", "weight"}}, y, rms_norm},
      {"rope",
       "rope",
       {{"x", "x"}, {"pos_ids", "positions"}, {"sin_table", "sin"}, {"cos_table", "cos"}},
       y,
       rope},
      {"gemm", "gemm", {{"a", "a"}, {"b", "b"}}, c, gemm},
      {"rearrange", "rearrange", {{"src", "src"}}, {{"dst"}}, rearrange},
      {"random_sample", "random_sample", {{"data", "logits"}}, {{"result"}}, random_sample},
      {"topksoftmax", "topk_softmax", {{"x", "x"}}, routes, topksoftmax},
      {"topkrouter", "topk_router", {{"x", "x"}, {"correction_bias", "bias"}}, routes, topkrouter},
  };
}

}  // namespace

Case read_infiniop_case(Fields& fields, const std::string& op_name) {
  static const std::vector<Translation> table = translations();
  const auto row = std::ranges::find(table, op_name, &Translation::op_name);
  if (row == table.end()) fail("unknown operator '", op_name, "'");
  Case test{row->op, {}, {}};
  for (const Input& input : row->inputs) {
    test.tensors.push_back(fields.input(input.name, input.parameter));
  }
  for (const Output& output : row->outputs) {
    Tensor& tensor = test.tensors.emplace_back(fields.layout(output.name, output.parameter));
    tensor.answer = fields.for_each_element(output.answer, tensor);
  }
  if (row->finish != nullptr) row->finish(fields, test);
  return test;
}

}  // namespace stridewise::check
