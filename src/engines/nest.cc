#include "engines/nest.h"

#include <algorithm>
#include <cstdlib>

namespace stridewise {

Axis Axis::in_steps_of(int64_t step) const {
  Axis axis{divide_up(extent, step), strides_bytes};
  for (int64_t& stride : axis.strides_bytes) stride *= std::min(step, extent);
  return axis;
}

int64_t Nest::count() const {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.extent;
  return count;
}

void Nest::simplify() {
  std::erase_if(axes, [](const Axis& axis) { return axis.extent == 1; });
  const auto slower = [](const Axis& a, const Axis& b) {
    return std::abs(a.strides_bytes[0]) > std::abs(b.strides_bytes[0]);
  };
  // A stable insertion sort: std::stable_sort would allocate.
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    std::rotate(std::upper_bound(axes.begin(), axis, *axis, slower), axis, axis + 1);
  }
  for (int i = static_cast<int>(axes.size()) - 1; i > 0; --i) {
    Axis& outer = axes[i - 1];
    const Axis& inner = axes[i];
    bool even = true;
    for (int s = 0; s < streams; ++s) {
      even = even && outer.strides_bytes[s] == inner.strides_bytes[s] * inner.extent;
    }
    if (!even) continue;
    outer = {outer.extent * inner.extent, inner.strides_bytes};
    axes.erase(axes.begin() + i);
  }
}

Axis Nest::take(int index) {
  const Axis axis = axes[index];
  axes.erase(axes.begin() + index);
  return axis;
}

Axis Nest::take_last() { return axes.empty() ? Axis{} : take(static_cast<int>(axes.size()) - 1); }

Nest nest_of(const std::vector<const Layout*>& layouts, int rank) {
  Nest nest{static_cast<int>(layouts.size()), {}};
  nest.axes.reserve(rank + 2);  // back ends append their tile loops
  for (int i = 0; i < rank; ++i) {
    Axis& axis = nest.axes.emplace_back(Axis{layouts[0]->shape[i], {}});
    for (int s = 0; s < nest.streams; ++s) axis.strides_bytes[s] = layouts[s]->strides_bytes[i];
  }
  return nest;
}

std::ostream& operator<<(std::ostream& stream, const Nest& nest) {
  Dims extents;
  for (const Axis& axis : nest.axes) extents.push_back(axis.extent);
  return stream << extents;
}

}  // namespace stridewise
