#include "engines/elements.h"

#include <cstdlib>

namespace stridewise {

ElementLoop plan_loop(Nest nest) {
  ElementLoop loop;
  loop.outer = std::move(nest);
  loop.outer.simplify();
  loop.columns = loop.outer.take_last();
  for (int s = 1; s < loop.outer.streams; ++s) {
    int fastest = -1;
    int64_t least = std::abs(loop.columns.strides_bytes[s]);
    for (int i = 0; i < std::ssize(loop.outer.axes); ++i) {
      const int64_t stride = std::abs(loop.outer.axes[i].strides_bytes[s]);
      if (stride == 0 || stride >= least) continue;
      least = stride;
      fastest = i;
    }
    if (fastest < 0) continue;
    loop.rows = loop.outer.take(fastest);
    loop.transposes = true;
    return loop;
  }
  loop.rows = loop.outer.take_last();
  return loop;
}

Nest nest_of(const MapProblem& problem) {
  std::vector<const Layout*> streams;
  streams.reserve(kMaxStreams);
  for (const View& view : problem.outputs) streams.push_back(&view);
  for (const View& view : problem.inputs) streams.push_back(&view);
  const Layout positions = dense_layout(DType::U8, streams[0]->shape);
  if (problem.rounding_key) streams.push_back(&positions);
  return nest_of(streams, streams[0]->rank());
}

ElementLoop plan_loop(const MapProblem& problem) { return plan_loop(nest_of(problem)); }

ElementLoop plan_loop(const CopyProblem& problem) {
  return plan_loop(nest_of({&problem.destination, &problem.source}, problem.source.rank()));
}

std::ostream& operator<<(std::ostream& stream, const ElementLoop& loop) {
  Nest all = loop.outer;
  if (loop.rows.extent > 1) all.axes.push_back(loop.rows);
  all.axes.push_back(loop.columns);
  return stream << "merged axes " << all << (loop.transposes ? ", transposing the last two" : "");
}

}  // namespace stridewise
