#include "check/comparison.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iomanip>

namespace stridewise::check {
namespace {

// InfiniCore's, whatever the dtype.
constexpr double kDefaultAtol = 0.0015;
constexpr double kDefaultRtol = 0.001;

constexpr int64_t kGuardBytes = 256;  // keeps the allocation's alignment
constexpr std::byte kGuard{0xff};     // NaN or -1
constexpr int kOtherFill = 0x7b;      // large and finite in every float

// Calls visit(index, offset in bytes) in row-major order.
template <class Visit>
void for_each_offset(const Tensor& tensor, const sw::Integers& shape, const Visit& visit) {
  if (std::ranges::count(tensor.shape, 0) > 0) return;
  sw::Integers position(shape.size());
  int64_t offset = 0;
  for (int64_t index = 0;; ++index) {
    visit(index, offset * tensor.type->size_bytes());
    int64_t axis = std::ssize(shape) - 1;
    for (; axis >= 0 && ++position[axis] == shape[axis]; --axis) {
      offset -= (shape[axis] - 1) * tensor.strides[axis];
      position[axis] = 0;
    }
    if (axis < 0) return;
    offset += tensor.strides[axis];
  }
}

sw::Integers position_of(int64_t index, sw::Integers shape) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t extent = std::exchange(shape[axis], index % shape[axis]);
    index /= extent;
  }
  return shape;
}

struct Deviation {
  long double error = 0;
  long double allowed = 0;
  bool right = true;
};

Deviation deviation(const Tensor& tensor, int64_t index, const std::byte* element,
                    const Options& options) {
  const ElementType& type = *tensor.type;
  const long double got = type.load(element);
  const long double want = (*tensor.answer)[index];
  const bool agree = got == want || (std::isnan(got) && std::isnan(want));
  const long double error = agree ? 0 : std::isnan(got - want) ? INFINITY : std::abs(got - want);
  // Bytes also tell 64-bit integers apart where long double is only a double.
  if (tensor.bit_exact || (!type.is_float() && &type == tensor.answer->type)) {
    return {error, 0, std::memcmp(element, tensor.answer->element(index), type.size_bytes()) == 0};
  }
  if (agree || !type.is_float() || std::isnan(got) || !std::isfinite(want)) {
    return {error, 0, agree};
  }
  // Beside a bound the answer is exact, and an infinity stands for all that its dtype cannot hold.
  long double distance = error;
  if (std::isinf(got)) {
    if (!tensor.bounds) return {error, 0, false};
    distance = std::max(std::ldexp(1.0L, type.overflow_exponent) - (got > 0 ? want : -want), 0.0L);
  }
  const long double size = std::max(std::isinf(got) ? 0 : std::abs(got), std::abs(want));
  const long double allowed =
      tensor.bounds && !options.atol && !options.rtol
          ? (*tensor.bounds)[index]
          : std::max<long double>(options.atol.value_or(kDefaultAtol),
                                  options.rtol.value_or(kDefaultRtol) * size);
  return {distance, allowed, distance <= allowed};
}

}  // namespace

Image lay_out(const Tensor& tensor, const Options& options) {
  const int64_t size = tensor.type->size_bytes();
  Image image{{}, kGuardBytes};
  int64_t span = size;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const int64_t reach =
        std::max<int64_t>(tensor.shape[axis] - 1, 0) * tensor.strides[axis] * size;
    span += std::abs(reach);
    image.origin_bytes -= std::min<int64_t>(reach, 0);
  }
  image.bytes.assign(span + 2 * kGuardBytes, kGuard);
  std::byte* origin = &image.bytes[image.origin_bytes];
  if (tensor.values) {
    for_each_offset(tensor, tensor.values->shape, [&](int64_t index, int64_t offset) {
      std::memcpy(origin + offset, tensor.values->element(index), size);
    });
  } else {
    for_each_offset(tensor, tensor.shape, [&](int64_t index, int64_t offset) {
      if (deviation(tensor, index, origin + offset, options).right) {
        std::memset(origin + offset, kOtherFill, size);
      }
    });
  }
  return image;
}

void compare_answer(const Tensor& tensor, const Image& before, Image& after, const Options& options,
                    Findings& findings) {
  int64_t wrong_count = 0;
  long double worst_wrong = -1;
  std::string worst;
  for_each_offset(tensor, tensor.shape, [&](int64_t index, int64_t offset) {
    std::byte* element = &after.bytes[after.origin_bytes + offset];
    const auto [error, allowed, right] = deviation(tensor, index, element, options);
    findings.worst_error = std::max(findings.worst_error, static_cast<double>(error));
    wrong_count += right ? 0 : 1;
    if (!right && error > worst_wrong) {
      worst_wrong = error;
      // Enough digits to tell any two elements apart.
      const int digits = tensor.type->is_float() ? (tensor.type->size_bytes() == 8 ? 17 : 9) : 20;
      worst = text(position_of(index, tensor.shape), ": got ", std::setprecision(digits),
                   tensor.type->load(element), ", expected ", (*tensor.answer)[index],
                   allowed > 0 ? text(" within ", std::setprecision(3), allowed) : " exactly");
    }
    std::memcpy(element, &before.bytes[before.origin_bytes + offset], tensor.type->size_bytes());
  });
  if (wrong_count > 0 && findings.complaint.empty()) {
    findings.complaint = text(tensor.name, ": ", wrong_count, " of ", tensor.answer->size(),
                              " elements are wrong; the worst is at ", worst);
  }
}

void compare_rest(const Tensor& tensor, const Image& before, const Image& after,
                  Findings& findings) {
  const auto changed = std::ranges::mismatch(before.bytes, after.bytes).in1;
  if (changed == before.bytes.end() || !findings.complaint.empty()) return;
  findings.complaint =
      text(tensor.name, ": memory that holds no result was written, at byte ",
           changed - before.bytes.begin() - before.origin_bytes, " from the first element");
}

}  // namespace stridewise::check
