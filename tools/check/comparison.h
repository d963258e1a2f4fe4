// A tensor's memory before and after a run, and whether it is right.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "check/case.h"
#include "check/runner.h"

namespace stridewise::check {

// The elements at their strides, with guard bytes around and between them.
struct Image {
  std::vector<std::byte> bytes;
  int64_t origin_bytes = 0;  // of element (0, ..., 0)
};

// A tensor without values starts with wrong answers, so that an element left unwritten fails.
Image lay_out(const Tensor& tensor, const Options& options);

struct Findings {
  double worst_error = 0;
  std::string complaint;  // the first; empty if all is well
};

// Compares the elements with the answer, and then puts back those of `before`.
void compare_answer(const Tensor& tensor, const Image& before, Image& after, const Options& options,
                    Findings& findings);
// After compare_answer, any difference is a stray write.
void compare_rest(const Tensor& tensor, const Image& before, const Image& after,
                  Findings& findings);

}  // namespace stridewise::check
