/* The C interface, from C. */

#include "stridewise/stridewise.h"

/* out = x + alpha * x, for three elements. */
sw_status add_from_c(float* x, double alpha, float* out) {
  int64_t shape[] = {3};
  const DLTensor input = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const DLTensor output = {out, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const sw_argument arguments[] = {sw_input("input", &input), sw_input("other", &input),
                                   sw_real("alpha", alpha), sw_output("out", &output)};
  return sw_call("add", arguments, 4, NULL);
}
