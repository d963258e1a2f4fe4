#include "core/overlap.h"

#include <array>
#include <cstdlib>
#include <numeric>

namespace stridewise {
namespace {

// Can the sum of step * x over some terms, each x in [0, most], land in an interval?
class Equation {
 public:
  // Adds stride * x for x in [first, last].
  void add(int64_t stride, int64_t first, int64_t last) {
    constant_ += std::min(stride * first, stride * last);
    if (stride == 0 || first == last) return;
    const Term term{std::abs(stride), last - first, 0, 0};
    int place = 0;
    while (place < count_ && terms_[place].step > term.step) ++place;
    if (place < count_ && terms_[place].step == term.step) {
      terms_[place].most += term.most;
      return;
    }
    for (int i = count_++; i > place; --i) terms_[i] = terms_[i - 1];
    terms_[place] = term;
  }

  bool may_reach(int64_t low, int64_t high) {
    terms_[count_] = {};
    for (int i = count_ - 1; i >= 0; --i) {
      terms_[i].reach = terms_[i + 1].reach + terms_[i].step * terms_[i].most;
      terms_[i].divisor = std::gcd(terms_[i + 1].divisor, terms_[i].step);
    }
    return search(0, low - constant_, high - constant_);
  }

 private:
  struct Term {
    int64_t step;
    int64_t most;
    int64_t reach;    // of this term and the smaller ones together
    int64_t divisor;  // common to this term and the smaller ones
  };

  bool search(int index, int64_t low, int64_t high) {
    const Term& term = terms_[index];
    low = std::max<int64_t>(low, 0);
    high = std::min(high, term.reach);
    if (low > high) return false;
    if (index == count_) return true;
    if (high - high % term.divisor < low) return false;
    const int64_t first = divide_up(std::max<int64_t>(low - terms_[index + 1].reach, 0), term.step);
    const int64_t last = std::min(high / term.step, term.most);
    for (int64_t x = first; x <= last; ++x) {
      if (--budget_ < 0 || search(index + 1, low - x * term.step, high - x * term.step)) {
        return true;
      }
    }
    return false;
  }

  std::array<Term, 2 * Dims::kCapacity + 1> terms_;
  int count_ = 0;
  int64_t constant_ = 0;
  int64_t budget_ = 1 << 20;
};

}  // namespace

bool may_overlap(const Layout& a, const Layout& b, int64_t distance_bytes) {
  if (a.count() == 0 || b.count() == 0) return false;
  Equation offset_difference;
  for (int i = 0; i < a.rank(); ++i) offset_difference.add(a.strides_bytes[i], 0, a.shape[i] - 1);
  for (int i = 0; i < b.rank(); ++i) offset_difference.add(-b.strides_bytes[i], 0, b.shape[i] - 1);
  return offset_difference.may_reach(distance_bytes - size_of(a.dtype) + 1,
                                     distance_bytes + size_of(b.dtype) - 1);
}

bool may_overlap_itself(const Layout& layout) {
  if (layout.count() == 0) return false;
  // Two different elements have a first axis on which their indices differ.
  for (int first = 0; first < layout.rank(); ++first) {
    if (layout.shape[first] == 1) continue;
    Equation offset_difference;
    for (int i = first; i < layout.rank(); ++i) {
      const int64_t last = layout.shape[i] - 1;
      offset_difference.add(layout.strides_bytes[i], i == first ? 1 : -last, last);
    }
    const int64_t slack = size_of(layout.dtype) - 1;
    if (offset_difference.may_reach(-slack, slack)) return true;
  }
  return false;
}

}  // namespace stridewise
