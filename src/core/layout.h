// Shapes and strides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "core/dtype.h"

namespace stridewise {

inline constexpr int kMaxRank = 16;

constexpr int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

// One number for each axis, held inline so that a call allocates nothing.
class Dims {
 public:
  // Lowerings split a few axes of a tensor of the highest rank.
  static constexpr int kCapacity = kMaxRank + 3;

  // Not defaulted: value initialisation would then clear the whole capacity on every call.
  Dims() {}  // NOLINT(modernize-use-equals-default)
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const int64_t* first, const int64_t* last) { assign(first, last); }
  Dims(const Dims& other) { assign(other.begin(), other.end()); }
  Dims& operator=(const Dims& other) {
    if (this != &other) assign(other.begin(), other.end());
    return *this;
  }
  static Dims filled(int size, int64_t value) {
    Dims dims;
    while (dims.size() < size) dims.push_back(value);
    return dims;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t* begin() { return values_; }
  int64_t* end() { return values_ + size_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }
  // A negative index counts from the end.
  int64_t& operator[](int index) { return values_[index < 0 ? index + size_ : index]; }
  int64_t operator[](int index) const { return values_[index < 0 ? index + size_ : index]; }

  void push_back(int64_t value) { values_[size_++] = value; }
  void insert(int index, int64_t value) {
    push_back(value);
    std::rotate(begin() + index, end() - 1, end());
  }
  void erase(int index) {
    std::copy(begin() + index + 1, end(), begin() + index);
    --size_;
  }
  Dims first(int count) const { return {begin(), begin() + count}; }
  Dims last(int count) const { return {end() - count, end()}; }
  int64_t product() const {
    int64_t result = 1;
    for (const int64_t value : *this) result *= value;
    return result;
  }

  friend Dims operator+(Dims a, const Dims& b) {
    for (const int64_t value : b) a.push_back(value);
    return a;
  }
  friend bool operator==(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  void assign(const int64_t* first, const int64_t* last) {
    for (size_ = 0; first != last; ++first) push_back(*first);
  }

  int size_ = 0;
  int64_t values_[kCapacity];
};

std::ostream& operator<<(std::ostream& stream, const Dims& dims);

// Strides count bytes, so that any NumPy view can be described, and may be zero or negative.
struct Layout {
  DType dtype = DType::F32;
  Dims shape;
  Dims strides_bytes;

  int rank() const { return shape.size(); }
  int64_t count() const { return shape.product(); }

  void insert_axis(int axis, int64_t extent = 1, int64_t stride_bytes = 0);
  void erase_axis(int axis);
  void swap_axes(int a, int b);
  // Replaces an axis by two; the second has extent `inner`.
  void split_axis(int axis, int64_t outer, int64_t inner);
  // Repeats the tensor to `target`, which it must broadcast to.
  void expand(const Dims& target);
  // Gives the same elements, in row-major order, a new shape. False if no strides can do that.
  bool reshape(const Dims& target);
};

// The same elements at the same places: strides of axes of extent 1 do not matter.
bool operator==(const Layout& a, const Layout& b);
// As "float32[2, 3] with byte strides [12, 4]".
std::ostream& operator<<(std::ostream& stream, const Layout& layout);

// Refuses negative extents, and sizes or offsets that could overflow 64 bits.
void check_layout(const Layout& layout);
void check_rank(int64_t rank);

Layout dense_layout(DType dtype, const Dims& shape);
// Dense, with the axes in the memory order of `model`.
Layout dense_layout_like(DType dtype, const Layout& model);

// The bytes that a tensor touches lie in [begin, end) from its first element.
struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;
};
ByteRange byte_range(const Layout& layout);

// Widens `shape` by NumPy's rule. False if the two do not broadcast.
bool broadcast_into(Dims& shape, const Dims& other);
bool broadcasts_to(const Dims& shape, const Dims& target);

}  // namespace stridewise
