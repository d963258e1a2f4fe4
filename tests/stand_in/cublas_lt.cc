// cuBLASLt: D = alpha op(A) op(B) + beta C + bias, on column-major matrices and in double. Its
// algorithm needs all the alignment that the preferences offer, and a workspace for a deep product.

#include <cstring>
#include <vector>

#include "driver.h"
#include "halves.h"

namespace stand_in {
namespace {

using Lt = stridewise::cuda::CublasLt;

enum Status { kNotStarted = 1, kBadValue = 7, kExecutionFailed = 13 };

constexpr uint32_t kNoEpilogue = 1;
constexpr size_t kWorkspaceAlignment = 256;
constexpr int64_t kDeepProduct = 64;
constexpr size_t kDeepWorkspaceBytes = 4096;

size_t size_of(int type) { return type == Lt::kF64 ? 8 : type == Lt::kF32 ? 4 : 2; }

double load(int type, const void* data, int64_t index) {
  if (type == Lt::kF64) return static_cast<const double*>(data)[index];
  if (type == Lt::kF32) return static_cast<const float*>(data)[index];
  return widen_half(static_cast<const uint16_t*>(data)[index], type == Lt::kBF16);
}

void store(int type, void* data, int64_t index, double value) {
  if (type == Lt::kF64) {
    static_cast<double*>(data)[index] = value;
  } else if (type == Lt::kF32) {
    static_cast<float*>(data)[index] = static_cast<float>(value);
  } else {
    static_cast<uint16_t*>(data)[index] = narrow_to_half(value, type == Lt::kBF16);
  }
}

struct Layout {
  int type;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int32_t batch = 1;
  int64_t batch_stride = 0;

  bool operator==(const Layout&) const = default;
  int64_t index(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * batch_stride + column * leading + row;
  }
  size_t bytes() const { return (index(batch - 1, rows - 1, columns - 1) + 1) * size_of(type); }
};

struct Operation {
  int compute;
  int scale;
  int32_t form_a = Lt::kAsStored;
  int32_t form_b = Lt::kAsStored;
  uint32_t epilogue = kNoEpilogue;
  const void* bias = nullptr;
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = 7;
  uint64_t implementations = ~uint64_t{0};
  uint32_t alignments[4] = {256, 256, 256, 256};
};

// What the words of an algorithm hold.
struct Needs {
  uint64_t alignments[4];  // of A, B, C and D
  uint64_t bias_alignment;
  uint64_t workspace_bytes;
  uint64_t unused[2];
};

struct Handle {
  Device* device;
};

template <class Object>
Object& as(void* handle) {
  return *static_cast<Object*>(handle);
}

struct Product {
  Operation operation;
  Layout a, b, c, d;

  int64_t depth() const { return operation.form_a == Lt::kAsStored ? a.columns : a.rows; }

  int validate(const Device& device) const {
    const bool plain_a = operation.form_a == Lt::kAsStored;
    const bool plain_b = operation.form_b == Lt::kAsStored;
    if ((!plain_a && operation.form_a != Lt::kTransposed) ||
        (!plain_b && operation.form_b != Lt::kTransposed) ||
        (plain_a ? a.rows : a.columns) != d.rows || (plain_b ? b.columns : b.rows) != d.columns ||
        (plain_b ? b.rows : b.columns) != depth() || c.rows != d.rows || c.columns != d.columns) {
      return kBadValue;
    }
    for (const Layout& layout : {a, b, c, d}) {
      if (layout.rows < 1 || layout.columns < 1 || layout.leading < layout.rows ||
          layout.batch < 1 || layout.batch != d.batch || layout.batch_stride < 0) {
        return kBadValue;
      }
    }
    const bool wide = a.type == Lt::kF64;
    const int scale = wide ? Lt::kF64 : Lt::kF32;
    const bool supported = a.type == b.type && c.type == d.type && operation.scale == scale &&
                           operation.compute == (wide ? Lt::kComputeF64 : Lt::kComputeF32) &&
                           (d.type == a.type || d.type == scale) &&
                           (a.type != Lt::kBF16 || device.capability >= 80) &&
                           (operation.epilogue == kNoEpilogue || has_bias());
    return supported ? 0 : Lt::kNotSupported;
  }

  bool has_bias() const { return operation.epilogue == Lt::kAddBias; }
};

Product product_of(void* operation, void* a, void* b, void* c, void* d) {
  return {as<Operation>(operation), as<Layout>(a), as<Layout>(b), as<Layout>(c), as<Layout>(d)};
}

struct Operands {
  double alpha;
  double beta;
  const void* a;
  const void* b;
  const void* c;
  void* d;
};

// Each line, which is a row of op(A) or a column of op(B), made dense.
std::vector<double> lines_of(const Layout& layout, const void* data, int64_t matrix,
                             bool lines_are_rows) {
  std::vector<double> lines(layout.rows * layout.columns);
  for (int64_t column = 0; column < layout.columns; ++column) {
    for (int64_t row = 0; row < layout.rows; ++row) {
      lines[lines_are_rows ? row * layout.columns + column : column * layout.rows + row] =
          load(layout.type, data, layout.index(matrix, row, column));
    }
  }
  return lines;
}

void compute(const Product& product, const Operands& operands) {
  const Operation& operation = product.operation;
  const Layout& d = product.d;
  const int64_t depth = product.depth();
  for (int64_t matrix = 0; matrix < d.batch; ++matrix) {
    const auto a = lines_of(product.a, operands.a, matrix, operation.form_a == Lt::kAsStored);
    const auto b = lines_of(product.b, operands.b, matrix, operation.form_b != Lt::kAsStored);
    for (int64_t column = 0; column < d.columns; ++column) {
      for (int64_t row = 0; row < d.rows; ++row) {
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) sum += a[row * depth + k] * b[column * depth + k];
        // As in BLAS, a factor of 0 hides what it multiplies.
        sum = operands.alpha == 0 ? 0 : operands.alpha * sum;
        if (operands.beta != 0) {
          sum += operands.beta * load(d.type, operands.c, product.c.index(matrix, row, column));
        }
        if (product.has_bias()) sum += load(d.type, operation.bias, row);
        store(d.type, operands.d, d.index(matrix, row, column), sum);
      }
    }
  }
}

template <class Value>
int assign(Value& to, const void* from, size_t bytes) {
  if (bytes != sizeof(Value)) return kBadValue;
  std::memcpy(&to, from, bytes);
  return kSuccess;
}

template <class Object>
int create(void** handle, const Object& object) {
  *handle = new Object(object);
  return kSuccess;
}

template <class Object>
int destroy(void* handle) {
  delete static_cast<Object*>(handle);
  return kSuccess;
}

void require_operand(const Device& device, const void* data, size_t bytes, uint64_t alignment) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (address % alignment != 0) refuse(kMisalignedAddress, "a misaligned operand");
  require_allocated(device, address, bytes);
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;  // NOLINT(google-build-using-namespace)

STAND_IN_EXPORT const char* cublasLtGetStatusName(int status) {
  switch (status) {
    case kSuccess:
      return "CUBLAS_STATUS_SUCCESS";
    case kNotStarted:
      return "CUBLAS_STATUS_NOT_INITIALIZED";
    case kBadValue:
      return "CUBLAS_STATUS_INVALID_VALUE";
    case kExecutionFailed:
      return "CUBLAS_STATUS_EXECUTION_FAILED";
    case Lt::kNotSupported:
      return "CUBLAS_STATUS_NOT_SUPPORTED";
    default:
      return "CUBLAS_STATUS_INTERNAL_ERROR";
  }
}

STAND_IN_EXPORT int cublasLtCreate(void** handle) {
  const int result = enter([&](Device& device) {
    forbid_during_capture("cublasLtCreate");
    create(handle, Handle{&device});
    ++counters.library_handles;
  });
  return result == kSuccess ? 0 : kNotStarted;
}

STAND_IN_EXPORT int cublasLtMatrixLayoutCreate(void** handle, int type, uint64_t rows,
                                               uint64_t columns, int64_t leading) {
  if (type != Lt::kF16 && type != Lt::kBF16 && type != Lt::kF32 && type != Lt::kF64) {
    return kBadValue;
  }
  return create(handle,
                Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading});
}

STAND_IN_EXPORT int cublasLtMatrixLayoutSetAttribute(void* handle, int attribute, const void* value,
                                                     size_t bytes) {
  auto& layout = as<Layout>(handle);
  switch (attribute) {
    case Lt::kBatchCount:
      return assign(layout.batch, value, bytes);
    case Lt::kBatchStride:
      return assign(layout.batch_stride, value, bytes);
    default:
      return kBadValue;
  }
}

STAND_IN_EXPORT int cublasLtMatrixLayoutDestroy(void* handle) { return destroy<Layout>(handle); }

STAND_IN_EXPORT int cublasLtMatmulDescCreate(void** handle, int compute, int scale) {
  return create(handle, Operation{compute, scale});
}

STAND_IN_EXPORT int cublasLtMatmulDescSetAttribute(void* handle, int attribute, const void* value,
                                                   size_t bytes) {
  auto& operation = as<Operation>(handle);
  switch (attribute) {
    case Lt::kTransposeA:
      return assign(operation.form_a, value, bytes);
    case Lt::kTransposeB:
      return assign(operation.form_b, value, bytes);
    case Lt::kEpilogue:
      return assign(operation.epilogue, value, bytes);
    case Lt::kBiasPointer:
      return assign(operation.bias, value, bytes);
    default:
      return kBadValue;
  }
}

STAND_IN_EXPORT int cublasLtMatmulDescDestroy(void* handle) { return destroy<Operation>(handle); }

STAND_IN_EXPORT int cublasLtMatmulPreferenceCreate(void** handle) {
  return create(handle, Preference{});
}

STAND_IN_EXPORT int cublasLtMatmulPreferenceSetAttribute(void* handle, int attribute,
                                                         const void* value, size_t bytes) {
  auto& preference = as<Preference>(handle);
  if (attribute >= Lt::kAlignmentA && attribute <= Lt::kAlignmentD) {
    return assign(preference.alignments[attribute - Lt::kAlignmentA], value, bytes);
  }
  switch (attribute) {
    case Lt::kWorkspaceBytes:
      return assign(preference.workspace_bytes, value, bytes);
    case Lt::kReductionSchemes:
      return assign(preference.reduction_schemes, value, bytes);
    case Lt::kImplementations:
      return assign(preference.implementations, value, bytes);
    default:
      return kBadValue;
  }
}

STAND_IN_EXPORT int cublasLtMatmulPreferenceDestroy(void* handle) {
  return destroy<Preference>(handle);
}

STAND_IN_EXPORT int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b,
                                                   void* c, void* d, void* preferences, int wanted,
                                                   Lt::Heuristic* results, int* found) {
  *found = 0;
  const Device& owner = *as<Handle>(handle).device;
  bool is_current = false;
  enter([&](Device& device) { is_current = &device == &owner; });
  if (!is_current) return kNotStarted;
  const Product product = product_of(operation, a, b, c, d);
  if (const int status = product.validate(owner); status != kSuccess) return status;

  // The real library would go on, with less accuracy than is promised.
  const auto& preference = as<Preference>(preferences);
  if (wanted < 1 || (preference.reduction_schemes & ~Lt::kReduceInComputeType) != 0 ||
      (product.a.type == Lt::kF32 && (preference.implementations & Lt::kTf32Inputs) != 0)) {
    return kBadValue;
  }
  Needs needs{};
  std::ranges::copy(preference.alignments, needs.alignments);
  const auto bias = reinterpret_cast<uintptr_t>(product.operation.bias);
  needs.bias_alignment = uint64_t{1} << std::countr_zero(bias | 256);
  if (product.depth() >= kDeepProduct && preference.workspace_bytes >= kDeepWorkspaceBytes) {
    needs.workspace_bytes = kDeepWorkspaceBytes;
  }
  results[0] = {std::bit_cast<Lt::Algorithm>(needs), needs.workspace_bytes, kSuccess, 1, {}};
  *found = 1;
  return kSuccess;
}

STAND_IN_EXPORT int cublasLtMatmul(void* handle, void* operation, const void* alpha, const void* a,
                                   void* a_layout, const void* b, void* b_layout, const void* beta,
                                   const void* c, void* c_layout, void* d, void* d_layout,
                                   const Lt::Algorithm* algorithm, void* workspace,
                                   size_t workspace_bytes, void* stream) {
  const Device& owner = *as<Handle>(handle).device;
  const Product product = product_of(operation, a_layout, b_layout, c_layout, d_layout);
  if (const int status = product.validate(owner); status != kSuccess) return status;
  if (algorithm == nullptr || (c == d && product.c != product.d)) return kBadValue;
  const auto needs = std::bit_cast<Needs>(*algorithm);
  if (workspace_bytes < needs.workspace_bytes) return kBadValue;
  const int scale = product.operation.scale;
  const Operands operands{load(scale, alpha, 0), load(scale, beta, 0), a, b, c, d};

  const int result = enter([&](Device& device) {
    if (&device != &owner) refuse(kInvalidHandle, "the handle is another device's");
    require_operand(device, a, product.a.bytes(), needs.alignments[0]);
    require_operand(device, b, product.b.bytes(), needs.alignments[1]);
    require_operand(device, c, product.c.bytes(), needs.alignments[2]);
    require_operand(device, d, product.d.bytes(), needs.alignments[3]);
    if (product.has_bias()) {
      require_operand(device, product.operation.bias, product.d.rows * size_of(product.d.type),
                      needs.bias_alignment);
    }
    if (workspace_bytes != 0) {
      require_operand(device, workspace, workspace_bytes, kWorkspaceAlignment);
    }
    enqueue(device, stream, [=] {
      if (workspace_bytes != 0) std::memset(workspace, 0xff, workspace_bytes);
      compute(product, operands);
    });
    ++counters.library_products;
    counters.last_stream = stream;
  });
  return result == kSuccess ? 0 : kExecutionFailed;
}
