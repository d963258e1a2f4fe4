# The C signature of each operator: its header, its stem, its tensors and its further arguments.
# operators.h has a row of the same stem, which says what Stridewise runs for it.

infiniop(add Add OUT c IN a b)
infiniop(sub Sub OUT c IN a b)
infiniop(mul Mul OUT c IN a b)
infiniop(div Div OUT c IN a b)
infiniop(clip Clip OUT y IN x min_val max_val)
infiniop(relu Relu OUT y IN x)
infiniop(sigmoid Sigmoid OUT y IN x)
infiniop(tanh Tanh OUT y IN x)
infiniop(softplus Softplus OUT y IN x CREATE "float beta" "float threshold")
infiniop(gelu Gelu OUT y IN x)
infiniop(gelutanh GeluTanh OUT y IN x)
infiniop(silu Silu OUT y IN x)
infiniop(swiglu SwiGLU OUT c IN a b)
infiniop(ones Ones OUT y IN x)
infiniop(zeros Zeros OUT y IN x)
infiniop(equal Equal OUT c IN a b)
infiniop(logical_and LogicalAnd OUT c IN a b)
infiniop(logical_or LogicalOr OUT c IN a b)
infiniop(relu_backward ReluBackward OUT grad_input IN input grad_output)
infiniop(gelu_backward GeluBackward OUT grad_input IN input grad_output)
infiniop(cross_entropy_loss_backward CrossEntropyLossBackward OUT grad_logits IN probs target)
infiniop(silu_and_mul SiluAndMul OUT y IN x)

infiniop(rms_norm RMSNorm OUT y IN x w CREATE "float eps")
infiniop(add_rms_norm AddRMSNorm OUT y residual_out IN a b w CREATE "float eps")
infiniop(layer_norm LayerNorm OUT y xhat deviation IN x w bias CREATE "float eps")
infiniop(softmax Softmax OUT y IN x CREATE "int axis")
infiniop(log_softmax LogSoftmax OUT y IN x CREATE "int axis")
infiniop(causal_softmax CausalSoftmax OUT y IN x)
infiniop(cross_entropy CrossEntropy OUT y IN x target)

infiniop(gemm Gemm OUT c IN a b RUN "float alpha" "float beta")
infiniop(dot Dot OUT y IN a b)
infiniop(conv Conv OUT y IN x w bias
  CREATE "void* pads" "void* strides" "void* dilations" "size_t n")

infiniop(rearrange Rearrange OUT dst IN src NO_WORKSPACE)
infiniop(embedding Embedding OUT out IN ids weight NO_WORKSPACE)
infiniop(rope RoPE OUT y IN x pos_ids sin_table cos_table CREATE "infiniopRoPEAlgo_t algo"
  TYPES "typedef enum {
  INFINIOP_ROPE_ALGO_GPT_J = 0,
  INFINIOP_ROPE_ALGO_GPT_NEOX = 1,
  INFINIOP_ROPE_ALGO_COUNT = 2
} infiniopRoPEAlgo_t")

set(axes "size_t* dim" "size_t dim_size" "bool keepdim")
set(variance "size_t* dim" "size_t dim_size" "bool unbiased" "bool keepdim")
infiniop(sum Sum OUT out IN x CREATE ${axes} RUN ${axes})
infiniop(all All OUT out IN x CREATE ${axes} RUN ${axes})
infiniop(var Var OUT var IN x CREATE ${variance} RUN ${variance})
infiniop(var_mean VarMean OUT var mean IN x CREATE ${variance} RUN ${variance})
infiniop(all_equal AllEqual OUT c IN a b)

infiniop(attention Attention OUT out IN q k v UPDATED k_cache v_cache CREATE "size_t pos")
infiniop(kv_caching KVCaching OUT k_cache v_cache IN k v past_lens)
infiniop(paged_caching PagedCaching OUT k_cache v_cache IN k v slot_mapping)
infiniop(paged_attention PagedAttention OUT out
  IN q k_cache v_cache block_tables seq_lens alibi_slopes CREATE "float scale")
infiniop(paged_attention_prefill PagedAttentionPrefill OUT out
  IN q k_cache v_cache block_tables seq_lens cum_seq_lens_q alibi_slopes CREATE "float scale")

infiniop(random_sample RandomSample OUT result IN logits
  RUN "float random_val" "float topp" "int topk" "float temperature")
infiniop(random_sample RandomSampleBatch EXTENDS RandomSample OUT result IN logits
  RUN "const float* random_val" "const float* topp" "const int* topk" "const float* temperature"
      "int batch_size")
infiniop(topksoftmax Topksoftmax OUT values indices IN x UNDESCRIBED_OUTPUTS
  RUN "size_t topk" "int norm")
infiniop(topkrouter Topkrouter OUT values indices IN x bias UNDESCRIBED_OUTPUTS
  RUN "float routed_scaling_factor" "size_t topk")

infiniop(dequantize_awq DequantizeAWQ OUT out IN qweight scales zeros)
infiniop(dequantize_gptq DequantizeGPTQ OUT out IN qweight scales zeros g_idx)
