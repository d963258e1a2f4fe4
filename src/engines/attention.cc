#include "engines/attention.h"

namespace stridewise {

AttentionLoop plan_loop(const AttentionProblem& problem) {
  const Layout& mask = problem.mask ? *problem.mask : problem.output;
  const Dims& output = problem.output.strides_bytes;
  const Dims& query = problem.query.strides_bytes;
  const Dims& key = problem.key.strides_bytes;
  const Dims& value = problem.value.strides_bytes;

  AttentionLoop loop;
  loop.queries = {problem.query.shape[-2], {output[-2], query[-2], 0, 0, mask.strides_bytes[-2]}};
  loop.keys = {problem.key.shape[-2], {0, 0, key[-2], value[-2], mask.strides_bytes[-1]}};
  loop.key_width = {problem.key.shape[-1], {0, query[-1], key[-1], 0, 0}};
  loop.value_width = {problem.value.shape[-1], {output[-1], 0, 0, value[-1], 0}};
  loop.batch = nest_of({&problem.output, &problem.query, &problem.key, &problem.value, &mask},
                       problem.output.rank() - 2);
  loop.batch.simplify();
  for (int i = static_cast<int>(loop.batch.axes.size()) - 1; i >= 0; --i) {
    const Offsets& strides = loop.batch.axes[i].strides_bytes;
    if (strides[AttentionLoop::kKey] == 0 && strides[AttentionLoop::kValue] == 0) {
      loop.heads = loop.batch.take(i);
      break;
    }
  }
  return loop;
}

}  // namespace stridewise
