#include "engines/windowed_gemm.h"

namespace stridewise {

WindowLoop plan_loop(const WindowedGemmProblem& problem) {
  const View& output = problem.output;
  const View& input = problem.input;
  const View& weight = problem.weight;
  WindowLoop loop{weight.shape[0], weight.shape[1], weight.shape[2], 1, output.shape[0], {}};
  loop.slides[0] = {
      {}, output.shape[0], input.shape[0], 1, output.strides_bytes[0], input.strides_bytes[0], 0};
  for (int i = 0; i < kWindowAxes; ++i) {
    const int axis = i - kWindowAxes;
    Slide& slide = loop.slides[i + 1];
    slide = {problem.windows[i],        output.shape[axis],         input.shape[axis],
             weight.shape[axis],        output.strides_bytes[axis], input.strides_bytes[axis],
             weight.strides_bytes[axis]};
    // A step that is never taken can be of any size, and must not reach a product.
    if (slide.positions == 1) slide.stride = 1;
    if (slide.taps == 1) slide.dilation = 1;
    loop.taps *= slide.taps;
    loop.positions *= slide.positions;
  }
  return loop;
}

std::ostream& operator<<(std::ostream& stream, const WindowLoop& loop) {
  return stream << loop.groups << (loop.groups == 1 ? " group of " : " groups of ") << loop.rows
                << " x " << loop.positions << ", depth " << loop.channels << " x " << loop.taps;
}

}  // namespace stridewise
