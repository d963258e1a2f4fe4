// The parts of DLPack 1.x's binary interface that go beyond DLTensor. Distributions still ship
// headers without them.
#pragma once

#include <cstdint>

#include "stridewise/dltensor.h"

namespace stridewise::python {

// The `stream` of a consumer who orders the work itself.
inline constexpr intptr_t kNoOrdering = -1;

struct DLPackVersion {
  uint32_t major;
  uint32_t minor;
};

struct LegacyManagedTensor {
  static constexpr const char* kCapsule = "dltensor";

  DLTensor tensor;
  void* context;
  void (*deleter)(LegacyManagedTensor*);
};

struct ManagedTensor {
  static constexpr const char* kCapsule = "dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1;
  static constexpr uint64_t kCopied = 2;

  DLPackVersion version;
  void* context;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  DLTensor tensor;
};

// A producer's table of C functions. Each returns 0, or sets a Python exception.
struct ExchangeTable {
  static constexpr const char* kCapsule = "dlpack_exchange_api";

  DLPackVersion version;
  void* older_table;
  void* allocate;
  void* export_managed;
  int (*import_managed)(ManagedTensor* tensor, void** object);
  int (*describe)(void* object, DLTensor* tensor);
  int (*current_stream)(DLDeviceType type, int32_t index, void** stream);
};

}  // namespace stridewise::python
