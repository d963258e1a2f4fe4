#include "check/gguf.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

#include "check/messages.h"

namespace stridewise::check {
namespace {

// Together these bound the memory that a header can take, at about 200 MiB.
constexpr uint64_t kMaxHeaderBytes = 32 << 20;
constexpr uint64_t kMaxEntries = 1 << 18;
constexpr uint64_t kMaxStringBytes = 256;
constexpr uint64_t kMaxRank = 16;

constexpr uint64_t kAlignmentBytes = 32;
constexpr uint64_t kLeastKeyBytes = 13;
constexpr uint64_t kLeastRecordBytes = 24;

enum ValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};
// For a string or an array, the least.
constexpr uint64_t kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

uint64_t aligned(uint64_t offset) {
  return (offset + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
}

// Reads a header from start to end.
class Cursor {
 public:
  explicit Cursor(const std::string& path) {
    std::error_code error;
    // Opening a pipe could block, and a device has no end.
    const bool regular = std::filesystem::is_regular_file(path, error);
    if (regular) size_ = std::filesystem::file_size(path, error);
    if (error) fail("cannot be read: ", error.message());
    if (!regular) fail("cannot be read: it is not a regular file");
    stream_.open(path, std::ios::binary);
    if (!stream_) fail("cannot be read: ", std::generic_category().message(errno));
    if (size_ == 0) fail("the file is empty");
  }

  uint64_t size() const { return size_; }
  uint64_t position() const { return position_; }
  // Names what is read from now on, for errors.
  void enter(std::string place) { place_ = std::move(place); }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail("damaged: ", place_, ": ", parts...);
  }

  void require(uint64_t count, uint64_t each_bytes, const char* things) const {
    if (count > (size_ - position_) / each_bytes) {
      fail("truncated or damaged: ", place_, ": ", count, " ", things, " at byte ", position_,
           " do not fit in a file of ", size_, " bytes");
    }
    if (count > (kMaxHeaderBytes - position_) / each_bytes) {
      fail("too large: ", place_, ": ", count, " ", things, " take the header past its limit of ",
           kMaxHeaderBytes >> 20, " MiB");
    }
  }

  void skip(uint64_t count, uint64_t each_bytes, const char* things) {
    require(count, each_bytes, things);
    stream_.ignore(static_cast<std::streamsize>(count * each_bytes));
    position_ += count * each_bytes;
  }

  template <class T>
  T number() {
    T value{};
    read(&value, sizeof value);
    return value;
  }

  std::string characters(uint64_t count) {
    std::string bytes(count, '\0');
    read(bytes.data(), count);
    return printable(bytes);
  }

 private:
  void read(void* to, uint64_t count) {
    require(count, 1, "more bytes");
    if (!stream_.read(static_cast<char*>(to), static_cast<std::streamsize>(count))) {
      fail("cannot be read at byte ", position_);
    }
    position_ += count;
  }

  std::ifstream stream_;
  uint64_t size_ = 0;
  uint64_t position_ = 0;
  std::string place_ = "the header";
};

std::string read_name(Cursor& cursor) {
  const auto length = cursor.number<uint64_t>();
  if (length > kMaxStringBytes) {
    cursor.refuse("expected a name of at most ", kMaxStringBytes, " bytes, got ", length);
  }
  return cursor.characters(length);
}

ValueType read_value_type(Cursor& cursor) {
  const auto type = cursor.number<uint32_t>();
  if (type > kF64) cursor.refuse("expected a value type from 0 to 12, got ", type);
  return static_cast<ValueType>(type);
}

Value read_scalar(Cursor& cursor, ValueType type) {
  switch (type) {
    case kU8:
      return int64_t{cursor.number<uint8_t>()};
    case kI8:
      return int64_t{cursor.number<int8_t>()};
    case kU16:
      return int64_t{cursor.number<uint16_t>()};
    case kI16:
      return int64_t{cursor.number<int16_t>()};
    case kU32:
      return int64_t{cursor.number<uint32_t>()};
    case kI32:
      return int64_t{cursor.number<int32_t>()};
    case kI64:
      return cursor.number<int64_t>();
    case kU64: {
      const auto value = cursor.number<uint64_t>();
      if (value > INT64_MAX) return static_cast<double>(value);
      return static_cast<int64_t>(value);
    }
    case kF32:
      return double{cursor.number<float>()};
    case kF64:
      return cursor.number<double>();
    case kBool:
      return cursor.number<uint8_t>() != 0;
    case kString: {
      const auto length = cursor.number<uint64_t>();
      if (length <= kMaxStringBytes) return cursor.characters(length);
      cursor.skip(length, 1, "characters");
      return {};
    }
    case kArray:
      break;
  }
  cursor.refuse("expected an array of numbers or strings, got one of arrays");
}

Value read_value(Cursor& cursor) {
  const ValueType outer = read_value_type(cursor);
  if (outer != kArray) return read_scalar(cursor, outer);
  const ValueType type = read_value_type(cursor);
  const auto count = cursor.number<uint64_t>();
  if (count > kMaxRank && type != kString && type != kArray) {
    cursor.skip(count, kValueBytes[type], "elements");
    return {};
  }
  cursor.require(count, kValueBytes[type], "elements");
  sw::Integers list;
  for (uint64_t i = 0; i < count; ++i) {
    const Value element = read_scalar(cursor, type);
    if (const auto* integer = std::get_if<int64_t>(&element)) list.push_back(*integer);
  }
  if (list.size() < count) return {};
  return list;
}

Record read_record(Cursor& cursor) {
  const auto rank = cursor.number<uint32_t>();
  if (rank > kMaxRank) cursor.refuse("expected at most ", kMaxRank, " axes, got ", rank);
  Record record;
  uint64_t count = 1;
  double reach = 1;  // the count without the empty axes, which cannot overflow unseen
  for (uint32_t axis = 0; axis < rank; ++axis) {
    const auto extent = cursor.number<uint64_t>();
    count *= extent;
    reach *= static_cast<double>(std::max<uint64_t>(extent, 1));
    if (reach > 0x1p56) cursor.refuse("an extent of ", extent, " makes over 2^56 elements");
    record.shape.insert(record.shape.begin(), static_cast<int64_t>(extent));
  }
  const auto code = cursor.number<uint32_t>();
  record.type = type_with_code(code);
  if (record.type == nullptr) cursor.refuse("unknown tensor type ", code);
  record.size_bytes = count * record.type->size_bytes();
  record.offset_bytes = cursor.number<uint64_t>();
  if (record.offset_bytes % kAlignmentBytes != 0) {
    cursor.refuse("expected an offset that is a multiple of 32, got ", record.offset_bytes);
  }
  return record;
}

void require_within(const std::string& name, const Record& record, uint64_t data_bytes) {
  // An empty tensor may follow the last padding, which writers need not write.
  const uint64_t end = record.size_bytes == 0 ? aligned(data_bytes) : data_bytes;
  if (record.offset_bytes > end || record.size_bytes > end - record.offset_bytes) {
    fail("truncated or damaged: tensor '", name, "': ", record.size_bytes, " bytes at offset ",
         record.offset_bytes, " do not fit in ", data_bytes, " bytes of data");
  }
}

}  // namespace

std::string describe(const Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<int64_t>(&value)) return text(*integer);
  if (const auto* real = std::get_if<double>(&value)) return text(*real);
  if (const auto* string = std::get_if<std::string>(&value)) return text("'", *string, "'");
  if (const auto* list = std::get_if<sw::Integers>(&value)) return text(*list);
  return text("a long string, or an array that is not of at most ", kMaxRank, " integers");
}

Gguf::Gguf(std::string path) : path_(std::move(path)) {
  Cursor cursor(path_);
  if (const std::string magic = cursor.characters(4); magic != "GGUF") {
    fail("not a GGUF file: it starts with '", magic, "'");
  }
  if (const auto version = cursor.number<uint32_t>(); version != 3) {
    fail("expected GGUF version 3, little-endian, got version ", version);
  }
  const auto record_count = cursor.number<uint64_t>();
  const auto key_count = cursor.number<uint64_t>();
  cursor.require(record_count, kLeastRecordBytes, "tensors");
  cursor.require(key_count, kLeastKeyBytes, "keys");
  if (std::max(record_count, key_count) > kMaxEntries) {
    fail("too large: expected at most ", kMaxEntries, " keys and as many tensors, got ", key_count,
         " and ", record_count);
  }

  for (uint64_t i = 0; i < key_count; ++i) {
    cursor.enter(text("key ", i));
    const std::string name = read_name(cursor);
    cursor.enter(text("key '", name, "'"));
    const auto [entry, is_new] = keys_.emplace(name, read_value(cursor));
    if (!is_new) cursor.refuse("it appears twice");
    // Before a model's vocabulary and quantised tensors give a less helpful message.
    if (name == "general.architecture" && entry->second != Value(std::string("infiniop-test"))) {
      fail("not a test file: ", name, ": expected 'infiniop-test', got ", describe(entry->second));
    }
  }
  for (uint64_t i = 0; i < record_count; ++i) {
    cursor.enter(text("tensor ", i));
    const std::string name = read_name(cursor);
    cursor.enter(text("tensor '", name, "'"));
    if (!records_.emplace(name, read_record(cursor)).second) cursor.refuse("it appears twice");
  }
  data_start_ = std::min(aligned(cursor.position()), cursor.size());
  for (const auto& [name, record] : records_) {
    require_within(name, record, cursor.size() - data_start_);
  }
}

Array Gguf::read(const Record& record) const {
  Array array{record.type, record.shape, std::vector<std::byte>(record.size_bytes)};
  std::ifstream stream(path_, std::ios::binary);
  stream.seekg(static_cast<std::streamoff>(data_start_ + record.offset_bytes));
  stream.read(reinterpret_cast<char*>(array.bytes.data()), std::ssize(array.bytes));
  if (!stream) fail("the file cannot be read at byte ", data_start_ + record.offset_bytes);
  return array;
}

}  // namespace stridewise::check
