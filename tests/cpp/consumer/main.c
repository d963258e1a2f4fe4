#include <stridewise/stridewise.h>

int main(void) {
  float x = 3;
  const DLTensor tensor = {&x, {kDLCPU, 0}, 0, {kDLFloat, 32, 1}, NULL, NULL, 0};
  const sw_argument arguments[] = {sw_input("input", &tensor), sw_real("other", 2),
                                   sw_output("out", &tensor)};
  return sw_call("mul", arguments, 3, NULL) == SW_OK && x == 6 ? 0 : 1;
}
