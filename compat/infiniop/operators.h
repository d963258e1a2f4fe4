// What Stridewise runs for each of InfiniOP's operators. Tensors are in the order of the C call,
// which signatures.cmake has.
#pragma once

#include "descriptors.h"

namespace infini {

// --- Adapters, which operators.cc explains

inline void as_given(Request& /*request*/) {}
void elementwise(Request& request);
void predicate(Request& request);
void clip(Request& request);
void softplus(Request& request, float beta, float threshold);
void tanh_form(Request& request);
void relu_backward(Request& request);
void rms_norm(Request& request, float eps);
void add_rms_norm(Request& request, float eps);
void layer_norm(Request& request, float eps);
void along_axis(Request& request, int axis);
void causal_softmax(Request& request);
void cross_entropy(Request& request);
void gemm(Request& request);
void dot(Request& request);
void conv(Request& request, const void* pads, const void* strides, const void* dilations, size_t n);
void rearrange(Request& request);
void embedding(Request& request);
void rope(Request& request, infiniopRoPEAlgo_t algo);
void reduction(Request& request, const size_t* axes, size_t count, bool keepdim);
void all(Request& request, const size_t* axes, size_t count, bool keepdim);
void variance(Request& request, const size_t* axes, size_t count, bool unbiased, bool keepdim);
void all_equal(Request& request);
void attention(Request& request, size_t pos);
void scaled(Request& request, float scale);
void random_sample(Request& request);
void random_sample_batch(Request& request);
void topk_softmax(Request& request);
void topk_router(Request& request);

void run_gemm(const Descriptor& descriptor, const Launch& launch, float alpha, float beta);
void run_random_sample(const Descriptor& descriptor, const Launch& launch, float uniform,
                       float top_p, int top_k, float temperature);
void run_random_sample_batch(const Descriptor& descriptor, const Launch& launch,
                             const float* uniform, const float* top_p, const int* top_k,
                             const float* temperature, int rows);
void run_topk_softmax(const Descriptor& descriptor, const Launch& launch, size_t topk, int norm);
void run_topk_router(const Descriptor& descriptor, const Launch& launch, float factor, size_t topk);

// --- The table

constexpr Role optional(const char* name) { return {name, INFINI_STATUS_SUCCESS}; }

inline constexpr bool kVariants = true;
inline constexpr Roles kUnary{"out", "input"};
inline constexpr Roles kBinary{"out", "input", "other"};
inline constexpr Roles kGradient{"out", "x", "grad"};

inline constexpr Mapping kAdd{"add", kBinary, elementwise};
inline constexpr Mapping kSub{"sub", kBinary, elementwise};
inline constexpr Mapping kMul{"mul", kBinary, elementwise};
inline constexpr Mapping kDiv{"div", kBinary, elementwise};
inline constexpr Mapping kClip{"clamp", {"out", "input", "min", "max"}, clip};
inline constexpr Mapping kRelu{"relu", kUnary, elementwise};
inline constexpr Mapping kSigmoid{"sigmoid", kUnary, elementwise};
inline constexpr Mapping kTanh{"tanh", kUnary, elementwise};
inline constexpr Mapping kSoftplus{"softplus", kUnary, softplus};
inline constexpr Mapping kGelu{"gelu", kUnary, elementwise};
inline constexpr Mapping kGeluTanh{"gelu", kUnary, tanh_form};
inline constexpr Mapping kSilu{"silu", kUnary, elementwise};
inline constexpr Mapping kSwiGLU{"swiglu", {"out", "up", "gate"}, elementwise};
inline constexpr Mapping kOnes{"ones_like", kUnary, elementwise};
inline constexpr Mapping kZeros{"zeros_like", kUnary, elementwise};
inline constexpr Mapping kEqual{"eq", kBinary, predicate};
inline constexpr Mapping kLogicalAnd{"logical_and", kBinary, predicate};
inline constexpr Mapping kLogicalOr{"logical_or", kBinary, predicate};
inline constexpr Mapping kReluBackward{"relu_backward", kGradient, relu_backward};
inline constexpr Mapping kGeluBackward{"gelu_backward", kGradient, tanh_form};
inline constexpr Mapping kCrossEntropyLossBackward{
    "cross_entropy_loss_backward", {"out", "probs", "target"}, elementwise};
inline constexpr Mapping kSiluAndMul{"silu_and_mul", {"out", "x"}, as_given};

inline constexpr Mapping kRMSNorm{"rms_norm", {"out", "input", "weight"}, rms_norm};
inline constexpr Mapping kAddRMSNorm{
    "add_rms_norm",
    {"normalized", Role{"sum", INFINI_STATUS_BAD_PARAM}, "x", "residual", "weight"},
    add_rms_norm};
inline constexpr Mapping kLayerNorm{
    "layer_norm", {"output", "normalized", "std", "input", "weight", optional("bias")}, layer_norm};
inline constexpr Mapping kSoftmax{"softmax", kUnary, along_axis};
inline constexpr Mapping kLogSoftmax{"log_softmax", kUnary, along_axis};
inline constexpr Mapping kCausalSoftmax{"causal_softmax", {"out", "x"}, causal_softmax};
inline constexpr Mapping kCrossEntropy{"cross_entropy", {"out", "input", "target"}, cross_entropy};

inline constexpr Mapping kGemm{"gemm", {"out", "a", "b"}, gemm, run_gemm};
inline constexpr Mapping kDot{"dot", {"out", "input", "tensor"}, dot};
inline constexpr Mapping kConv{"conv1d", {"out", "input", "weight", optional("bias")}, conv};

inline constexpr Mapping kRearrange{"rearrange", {"out", "src"}, rearrange};
inline constexpr Mapping kEmbedding{"embedding", {"out", "input", "weight"}, embedding};
inline constexpr Mapping kRoPE{"rope", {"out", "x", "positions", "sin", "cos"}, rope};

inline constexpr Mapping kSum{"sum", kUnary, reduction};
inline constexpr Mapping kAll{"all", kUnary, all};
inline constexpr Mapping kVar{"var", kUnary, variance};
inline constexpr Mapping kVarMean{"var_mean", {"var", "mean", "input"}, variance};
inline constexpr Mapping kAllEqual{"equal", kBinary, all_equal};

inline constexpr Mapping kAttention{
    "attention_kv_cached", {"out", "q", "k", "v", "k_cache", "v_cache"}, attention};
inline constexpr Mapping kKVCaching{
    "kv_caching", {"k_cache", "v_cache", "k", "v", "past_lens"}, as_given};
inline constexpr Mapping kPagedCaching{
    "paged_caching", {"k_cache", "v_cache", "k", "v", "slot_mapping"}, as_given};
inline constexpr Mapping kPagedAttention{
    "paged_attention",
    {"out", "q", "k_cache", "v_cache", "block_tables", "seq_lens", optional("alibi_slopes")},
    scaled};
inline constexpr Mapping kPagedAttentionPrefill{
    "paged_attention_prefill",
    {"out", "q", "k_cache", "v_cache", "block_tables", "seq_lens", "cum_seq_lens_q",
     optional("alibi_slopes")},
    scaled};

inline constexpr Mapping kRandomSample{
    "random_sample", {"out", "logits"}, random_sample, run_random_sample};
inline constexpr Mapping kRandomSampleBatch{
    "random_sample", {"out", "logits"}, random_sample_batch, run_random_sample_batch, kVariants};
inline constexpr Mapping kTopksoftmax{
    "topk_softmax", {"values", "indices", "x"}, topk_softmax, run_topk_softmax, kVariants};
inline constexpr Mapping kTopkrouter{
    "topk_router", {"values", "indices", "x", "bias"}, topk_router, run_topk_router, kVariants};

inline constexpr Mapping kDequantizeAWQ{nullptr, {}, as_given};
inline constexpr Mapping kDequantizeGPTQ{nullptr, {}, as_given};

}  // namespace infini
