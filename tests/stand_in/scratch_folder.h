// A temporary folder, removed with what is in it.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "results.h"

namespace stand_in {

// Empty if the file cannot be read.
inline std::string read_file(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

class ScratchFolder {
 public:
  ScratchFolder() {
    const char* root = std::getenv("TMPDIR");
    path_ = text(root != nullptr && *root != '\0' ? root : "/tmp", "/cuda_stand_in.XXXXXX");
    if (mkdtemp(path_.data()) == nullptr) refuse(kOutOfMemory, "could not make ", path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string path_of(const std::string& name) const { return path_ + "/" + name; }

  // Returns the file's path.
  std::string write(const std::string& name, std::string_view bytes) const {
    std::ofstream file(path_of(name), std::ios::binary);
    if (!(file << bytes).flush()) refuse(kOutOfMemory, "could not write ", path_of(name));
    return path_of(name);
  }

 private:
  std::string path_;
};

}  // namespace stand_in
