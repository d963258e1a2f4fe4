#include "engines/rows.h"

namespace stridewise {

RowsLoop plan_loop(const RowsProblem& problem) {
  const Dims& shape = problem.output.shape;
  Layout row_index{DType::I64, shape, Dims::filled(shape.size(), 0)};
  if (problem.diagonal) row_index.strides_bytes[-2] = 1;

  std::vector<const Layout*> streams = {&problem.output};
  for (const View& view : problem.inputs) streams.push_back(&view);
  streams.push_back(&row_index);

  RowsLoop loop;
  loop.outer = nest_of(streams, shape.size());
  loop.columns = loop.outer.take_last();
  loop.outer.simplify();
  loop.rows = loop.outer.take_last();
  return loop;
}

}  // namespace stridewise
