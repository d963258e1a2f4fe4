#include "core/layout.h"

#include <cstdlib>

#include "core/error.h"

namespace stridewise {
namespace {

// Far beyond any memory, and far enough below 2^63 that sums of a few sizes cannot overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 56;

void check_shape(DType dtype, const Dims& shape) {
  int64_t bytes = size_of(dtype);
  for (const int64_t extent : shape) {
    if (extent < 0) fail(ErrorKind::Value, "expected extents of 0 or more, got shape ", shape);
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes) || bytes > kMaxBytes) {
      fail(ErrorKind::Value, "expected at most 2^56 bytes, got ", dtype, shape);
    }
  }
}

// `order` lists the axes from slowest to fastest.
Layout packed(DType dtype, const Dims& shape, const Dims& order) {
  check_shape(dtype, shape);
  Layout layout{dtype, shape, shape};
  int64_t stride = size_of(dtype);
  for (int i = order.size() - 1; i >= 0; --i) {
    const int axis = static_cast<int>(order[i]);
    layout.strides_bytes[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return layout;
}

Dims natural_order(int rank) {
  Dims order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  return order;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int i = 0; i < dims.size(); ++i) stream << (i > 0 ? ", " : "") << dims[i];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  return stream << layout.dtype << layout.shape << " with byte strides " << layout.strides_bytes;
}

bool operator==(const Layout& a, const Layout& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides_bytes[axis] != b.strides_bytes[axis]) return a.count() == 0;
  }
  return true;
}

void Layout::insert_axis(int axis, int64_t extent, int64_t stride_bytes) {
  shape.insert(axis, extent);
  strides_bytes.insert(axis, stride_bytes);
}

void Layout::erase_axis(int axis) {
  shape.erase(axis);
  strides_bytes.erase(axis);
}

void Layout::swap_axes(int a, int b) {
  std::swap(shape[a], shape[b]);
  std::swap(strides_bytes[a], strides_bytes[b]);
}

void Layout::split_axis(int axis, int64_t outer, int64_t inner) {
  shape[axis] = inner;
  insert_axis(axis, outer, strides_bytes[axis] * inner);
}

void Layout::expand(const Dims& target) {
  while (rank() < target.size()) insert_axis(0);
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] != target[axis]) strides_bytes[axis] = 0;
  }
  shape = target;
}

bool Layout::reshape(const Dims& target) {
  Layout result = dense_layout(dtype, target);
  if (count() > 1) {
    // Deal out evenly spaced runs of the old axes to the new ones, from the fastest end.
    int axis = rank() - 1;
    int64_t left = 1;
    int64_t stride = 0;
    for (int i = target.size() - 1; i >= 0; --i) {
      while (left % target[i] != 0) {
        while (shape[axis] == 1) --axis;
        if (left == 1) stride = strides_bytes[axis];
        if (strides_bytes[axis] != stride * left) return false;
        left *= shape[axis--];
      }
      result.strides_bytes[i] = stride;
      stride *= target[i];
      left /= target[i];
    }
  }
  *this = result;
  return true;
}

void check_rank(int64_t rank) {
  if (rank < 0 || rank > kMaxRank) {
    fail(ErrorKind::Value, "expected 0 to ", kMaxRank, " axes, got ", rank);
  }
}

void check_layout(const Layout& layout) {
  check_shape(layout.dtype, layout.shape);
  for (int axis = 0; axis < layout.rank(); ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(layout.strides_bytes[axis], layout.shape[axis], &reach) ||
        reach > kMaxBytes || reach < -kMaxBytes) {
      fail(ErrorKind::Value, "expected offsets within 2^56 bytes, got ", layout);
    }
  }
}

Layout dense_layout(DType dtype, const Dims& shape) {
  return packed(dtype, shape, natural_order(shape.size()));
}

Layout dense_layout_like(DType dtype, const Layout& model) {
  // Axes that have no place in the model's order stay where they are.
  Dims order = natural_order(model.rank());
  const auto pace = [&](int i) {
    const int axis = static_cast<int>(order[i]);
    return model.shape[axis] > 1 ? std::abs(model.strides_bytes[axis]) : 0;
  };
  for (int i = 0; i < order.size(); ++i) {
    for (int j = i + 1; j < order.size(); ++j) {
      if (pace(i) != 0 && pace(i) < pace(j)) std::swap(order[i], order[j]);
    }
  }
  return packed(dtype, model.shape, order);
}

ByteRange byte_range(const Layout& layout) {
  if (layout.count() == 0) return {};
  ByteRange range{0, size_of(layout.dtype)};
  for (int axis = 0; axis < layout.rank(); ++axis) {
    const int64_t reach = (layout.shape[axis] - 1) * layout.strides_bytes[axis];
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

bool broadcast_into(Dims& shape, const Dims& other) {
  Dims result = shape;
  while (result.size() < other.size()) result.insert(0, 1);
  for (int axis = -other.size(); axis < 0; ++axis) {
    if (result[axis] == 1) result[axis] = other[axis];
    if (other[axis] != 1 && other[axis] != result[axis]) return false;
  }
  shape = result;
  return true;
}

bool broadcasts_to(const Dims& shape, const Dims& target) {
  Dims widened = target;
  return broadcast_into(widened, shape) && widened == target;
}

}  // namespace stridewise
