#include "backends/gpu/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <iomanip>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace stridewise::gpu {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultMegabytes = 512;
constexpr int64_t kMostMegabytes = int64_t{1} << 40;

// An entry is named by 16 hexadecimal digits and the suffix, a temporary by that, a point and six
// more characters. Nothing else in the folder is ever touched.
constexpr size_t kDigits = 16;
constexpr std::string_view kSuffix = ".swkernel";
constexpr std::string_view kTemporarySuffix = ".XXXXXX";
// A temporary this old belongs to a process that died.
constexpr std::chrono::hours kAbandonedAge{1};

// The key and the binary follow it.
struct Header {
  char format[8] = {'s', 'w', 'k', 'e', 'r', 'n', '0', '1'};
  uint64_t key_bytes = 0;
  uint64_t binary_bytes = 0;
  uint64_t checksum = 0;  // of the binary
};

// FNV-1a. Keys are compared whole, so a collision of names only costs a compile.
uint64_t hash(std::string_view bytes) {
  uint64_t value = 0xCBF29CE484222325;
  for (const char byte : bytes) value = (value ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return value;
}

std::string file_name(const std::string& key) {
  return text(std::hex, std::setfill('0'), std::setw(kDigits), hash(key), kSuffix);
}

std::string contents_of(const std::string& key, std::string_view binary) {
  const Header header{
      .key_bytes = key.size(), .binary_bytes = binary.size(), .checksum = hash(binary)};
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header))
      .append(key)
      .append(binary);
}

enum class FileKind { Entry, Temporary, Foreign };

FileKind kind_of(std::string_view name) {
  if (name.find_first_not_of("0123456789abcdef") != kDigits ||
      !name.substr(kDigits).starts_with(kSuffix)) {
    return FileKind::Foreign;
  }
  name.remove_prefix(kDigits + kSuffix.size());
  if (name.empty()) return FileKind::Entry;
  return name.size() == kTemporarySuffix.size() && name[0] == '.' ? FileKind::Temporary
                                                                  : FileKind::Foreign;
}

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int descriptor() const { return descriptor_; }
  // Repeats `read` or `write` until all the bytes have moved.
  template <class Call, class Byte>
  bool transfer(const Call& call, Byte* data, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
      const ssize_t moved = call(descriptor_, data + done, bytes - done);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) return false;
      done += moved;
    }
    return true;
  }

 private:
  int descriptor_;
};

// Entries are code that this process will run, so no other user may write where they lie.
void create_private_folders(const fs::path& folder) {
  fs::path partial;
  for (const fs::path& part : folder) mkdir((partial /= part).c_str(), S_IRWXU);
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

CacheSettings cache_settings_from_environment() {
  int64_t megabytes = kDefaultMegabytes;
  if (const std::string_view size = variable("STRIDEWISE_CACHE_MB"); !size.empty()) {
    const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), megabytes);
    if (error != std::errc() || end != size.data() + size.size() || megabytes < 0) {
      fail(ErrorKind::Value,
           "STRIDEWISE_CACHE_MB: expected a whole number of megabytes, or 0 for no cache, got '",
           size, "'");
    }
  }
  if (megabytes == 0) return {};
  const fs::path chosen = variable("STRIDEWISE_CACHE_DIR");
  const fs::path caches = variable("XDG_CACHE_HOME");
  const fs::path home = variable("HOME");
  fs::path folder;
  if (!chosen.empty()) {
    std::error_code ignored;  // absolute, because the process may change its directory
    folder = fs::absolute(chosen, ignored);
  } else if (caches.is_absolute()) {
    folder = caches / "stridewise";
  } else if (home.is_absolute()) {
    folder = home / ".cache" / "stridewise";
  }
  return {folder, std::min(megabytes, kMostMegabytes) << 20};
}

FunctionPointer cached_compile(const Device& device, const std::string& source,
                               const Entry& entry) {
  // Never destroyed: another thread may compile while the process exits.
  static DiskCache& cache = *new DiskCache(cache_settings_from_environment());
  return cache.compile(device, source, entry);
}

FunctionPointer DiskCache::compile(const Device& device, const std::string& source,
                                   const Entry& entry) {
  if (settings_.folder.empty()) return device.compile(source, entry, nullptr);
  const std::string key = device.compiler_identity() + '\0' + entry.name + '\0' + source;
  if (const std::optional<std::string> binary = read(key)) {
    try {
      return device.load(*binary, entry);
    } catch (const Error&) {
      // A driver can change without changing its version. Any other cause shows again below.
    }
  }
  std::string binary;
  FunctionPointer function = device.compile(source, entry, &binary);
  if (!binary.empty()) write(key, binary);
  return function;
}

std::optional<std::string> DiskCache::read(const std::string& key) const {
  const fs::path path = settings_.folder / file_name(key);
  const File file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const size_t start = sizeof(Header) + key.size();
  struct stat status {};
  if (fstat(file.descriptor(), &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_size <= static_cast<int64_t>(start) || status.st_size > settings_.most_bytes) {
    return std::nullopt;
  }
  // In a shared folder, another user's entry could hold any code.
  if (status.st_uid != geteuid() && status.st_uid != 0) return std::nullopt;
  std::string contents(status.st_size, '\0');
  if (!file.transfer(::read, contents.data(), contents.size())) return std::nullopt;
  std::string binary = contents.substr(start);
  if (contents != contents_of(key, binary)) return std::nullopt;
  futimens(file.descriptor(), nullptr);  // the time of modification is that of the last use
  return binary;
}

void DiskCache::write(const std::string& key, const std::string& binary) {
  const std::string contents = contents_of(key, binary);
  if (std::ssize(contents) > settings_.most_bytes) return;
  create_private_folders(settings_.folder);
  const fs::path path = settings_.folder / file_name(key);
  std::string temporary = path.string().append(kTemporarySuffix);
  bool written = false;
  {
    const File file(mkostemp(temporary.data(), O_CLOEXEC));
    if (file.descriptor() < 0) return;
    // No fsync: the checksum finds an entry that a crash has cut short.
    written = file.transfer(::write, contents.data(), contents.size());
  }
  if (!written || rename(temporary.c_str(), path.c_str()) != 0) {
    unlink(temporary.c_str());
    return;
  }

  // Listing the folder after every write would take quadratic time. Other processes write too, so
  // none relies on its own count for more than a sixteenth of the bound.
  const std::lock_guard lock(mutex_);
  allowance_bytes_ -= std::ssize(contents);
  if (allowance_bytes_ >= 0) return;
  allowance_bytes_ = std::min(settings_.most_bytes - trim(), settings_.most_bytes / 16);
}

int64_t DiskCache::trim() const {
  struct Found {
    fs::file_time_type used;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Found> entries;
  int64_t total_bytes = 0;
  std::error_code listing;
  for (fs::directory_iterator file(settings_.folder, listing), end; !listing && file != end;
       file.increment(listing)) {
    const FileKind kind = kind_of(file->path().filename().native());
    std::error_code error;  // another process may remove any file at any time
    if (kind == FileKind::Foreign || !fs::is_regular_file(file->symlink_status(error))) continue;
    const fs::file_time_type used = file->last_write_time(error);
    if (error) continue;
    if (kind == FileKind::Temporary) {
      if (used < fs::file_time_type::clock::now() - kAbandonedAge) unlink(file->path().c_str());
    } else if (const auto bytes = static_cast<int64_t>(file->file_size(error)); !error) {
      entries.push_back({used, bytes, file->path()});
      total_bytes += bytes;
    }
  }
  if (total_bytes <= settings_.most_bytes) return total_bytes;

  // Somewhat below the bound, so that the next writes fit.
  const int64_t wanted_bytes = settings_.most_bytes - settings_.most_bytes / 16;
  std::sort(entries.begin(), entries.end(),
            [](const Found& left, const Found& right) { return left.used < right.used; });
  for (size_t index = 0; index + 1 < entries.size() && total_bytes > wanted_bytes; ++index) {
    unlink(entries[index].path.c_str());
    total_bytes -= entries[index].bytes;
  }
  return total_bytes;
}

}  // namespace stridewise::gpu
