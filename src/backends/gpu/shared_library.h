// A driver or a vendor's library, opened at run time and never closed.
#pragma once

#include <dlfcn.h>

#include <string>
#include <vector>

#include "core/error.h"

namespace stridewise::gpu {

class SharedLibrary {
 public:
  // The first of `paths` that opens. If none does, the error says what `what` is and what was
  // tried.
  SharedLibrary(const char* what, const std::vector<std::string>& paths) {
    std::string attempts;
    for (const std::string& path : paths) {
      path_ = path;
      handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (handle_ != nullptr) return;
      attempts += text(attempts.empty() ? "" : "; ", dlerror());
    }
    fail(ErrorKind::Device, "could not open ", what, " (", attempts, ")");
  }

  const std::string& path() const { return path_; }

  // Null if the library lacks it.
  template <class Signature>
  Signature* optional(const char* name) const {
    return reinterpret_cast<Signature*>(dlsym(handle_, name));
  }
  template <class Signature>
  Signature* required(const char* name) const {
    if (Signature* function = optional<Signature>(name)) return function;
    fail(ErrorKind::Device, path_, " lacks the function ", name);
  }

 private:
  void* handle_ = nullptr;
  std::string path_;
};

}  // namespace stridewise::gpu
