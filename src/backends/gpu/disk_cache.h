// Compiled kernels on disk, shared by processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "backends/gpu/device.h"

namespace stridewise::gpu {

// Loads the kernel from the cache that the environment names, or else compiles and stores it.
FunctionPointer cached_compile(const Device& device, const std::string& source, const Entry& entry);

struct CacheSettings {
  std::filesystem::path folder;  // empty if there is to be no cache
  int64_t most_bytes = 0;
};

CacheSettings cache_settings_from_environment();

// A file for each key. Trouble with the disk is never an error: there is then no cache.
class DiskCache {
 public:
  explicit DiskCache(CacheSettings settings) : settings_(std::move(settings)) {}

  FunctionPointer compile(const Device& device, const std::string& source, const Entry& entry);

 private:
  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& binary);
  // Returns the bytes that remain.
  int64_t trim() const;

  CacheSettings settings_;
  std::mutex mutex_;
  int64_t allowance_bytes_ = 0;  // that may be written before the folder is measured again
};

}  // namespace stridewise::gpu
