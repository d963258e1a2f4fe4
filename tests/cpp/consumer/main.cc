#include <stridewise/stridewise.hpp>

int main() {
  float x[] = {1, 2};
  const sw::TensorView view(x, {2});
  sw::add(view, view, 1, {.alpha = 2});
  return x[0] == 3 && x[1] == 4 ? 0 : 1;
}
