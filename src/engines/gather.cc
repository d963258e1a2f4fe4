#include "engines/gather.h"

namespace stridewise {

GatherProblem gathering(const View& destination, const View& table, int axis, const View& indices) {
  const Dims& shape = destination.shape;
  return {.destination = destination,
          .source = table.at(axis, 0).expanded(shape),
          .indices = indices.expanded(shape),
          .rows = table.shape[axis],
          .row_stride_bytes = table.strides_bytes[axis]};
}

GatherProblem scattering(const View& table, int axis, const View& source, const View& indices) {
  GatherProblem problem = gathering(source, table, axis, indices);
  std::swap(problem.destination, problem.source);
  problem.scatters = true;
  return problem;
}

GatherProblem gathering_rows(const View& destination, const View& matrix, View indices) {
  indices.insert_axis(indices.rank());
  return gathering(destination, matrix, 0, indices);
}

GatherProblem gathering_elements(const View& destination, View rows, const View& indices) {
  rows.insert_axis(rows.rank() - 1);
  return gathering(destination, rows, rows.rank() - 1, indices);
}

Nest plan_loop(const GatherProblem& problem) {
  Nest nest =
      nest_of({&problem.plain(), &problem.table(), &problem.indices}, problem.indices.rank());
  nest.simplify();
  return nest;
}

std::ostream& operator<<(std::ostream& stream, const GatherProblem& problem) {
  stream << (problem.scatters ? "gather into " : "gather from ") << problem.rows << " rows";
  if (problem.block_rows > 0) stream << " in blocks of " << problem.block_rows;
  return stream << "\n  merged axes " << plan_loop(problem);
}

}  // namespace stridewise
