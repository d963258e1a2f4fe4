/* Adds a bias to each row of a matrix, in place, on the CPU. */

#include <infiniop.h>
#include <infinirt.h>
#include <stdio.h>
#include <stdlib.h>

static void check(infiniStatus_t status) {
  if (status == INFINI_STATUS_SUCCESS) return;
  fprintf(stderr, "status %d\n", (int)status);
  exit(1);
}

int main(void) {
  float x[2][3] = {{1, 2, 3}, {4, 5, 6}};
  const float bias[3] = {10, 20, 30};
  const size_t shape[] = {2, 3};
  const ptrdiff_t repeated[] = {0, 1}; /* a stride of 0 broadcasts */

  infiniopHandle_t handle;
  infiniopTensorDescriptor_t matrix, rows;
  infiniopAddDescriptor_t add;
  check(infiniopCreateHandle(&handle));
  check(infiniopCreateTensorDescriptor(&matrix, 2, shape, NULL, INFINI_DTYPE_F32));
  check(infiniopCreateTensorDescriptor(&rows, 2, shape, repeated, INFINI_DTYPE_F32));
  check(infiniopCreateAddDescriptor(handle, &add, matrix, matrix, rows));
  check(infiniopDestroyTensorDescriptor(matrix));
  check(infiniopDestroyTensorDescriptor(rows));

  size_t size;
  void* workspace;
  check(infiniopGetAddWorkspaceSize(add, &size));
  check(infinirtMalloc(&workspace, size));
  check(infiniopAdd(add, workspace, size, x, x, bias, NULL));
  check(infinirtFree(workspace));
  check(infiniopDestroyAddDescriptor(add));
  check(infiniopDestroyHandle(handle));

  for (int i = 0; i < 2; ++i) printf("%g %g %g\n", x[i][0], x[i][1], x[i][2]);
  return x[0][0] == 11 && x[1][2] == 36 ? 0 : 1;
}
