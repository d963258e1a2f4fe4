// What keys the cache of compiled kernels, what bounds it, and what it survives.

#include "backends/gpu/disk_cache.h"

#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "checks.h"
#include "fake_device.h"

namespace stridewise::gpu {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

std::string contents(const fs::path& path) { return text(std::ifstream(path).rdbuf()); }

class KernelCache : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "stridewise-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    root = pattern;
    settings = {root / "caches" / "kernels", 1 << 20};
  }
  void TearDown() override { fs::remove_all(root); }

  void expect_right(DiskCache& cache, const std::string& source) {
    const FunctionPointer function = cache.compile(device, source, {"kernel", 64, 1});
    EXPECT_EQ(static_cast<const FakeFunction&>(*function).binary, device.identity + ":" + source);
  }
  // Whether a new process would have to compile.
  bool misses(const std::string& source) {
    DiskCache cache(settings);
    const int before = device.compiles;
    expect_right(cache, source);
    return device.compiles > before;
  }
  std::set<fs::path> files() const {
    std::error_code absent;
    return {fs::directory_iterator(settings.folder, absent), fs::directory_iterator()};
  }
  void age_files(std::chrono::minutes by) const {
    for (const fs::path& file : files()) fs::last_write_time(file, fs::last_write_time(file) - by);
  }

  FakeDevice device;
  fs::path root;
  CacheSettings settings;
};

TEST_F(KernelCache, IsKeyedBySourceAndCompiler) {
  EXPECT_TRUE(misses("one"));
  EXPECT_TRUE(misses("two"));
  EXPECT_FALSE(misses("one"));
  device.identity = "compiler 2";
  EXPECT_TRUE(misses("one"));
  EXPECT_EQ(files().size(), 3U);
}

TEST_F(KernelCache, IsPrivateToTheUser) {
  misses("one");
  EXPECT_EQ(fs::status(settings.folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(settings.folder.parent_path()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(*files().begin()).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(KernelCache, RebuildsAnEntryThatIsDamagedAnywhere) {
  misses("one");
  const fs::path entry = *files().begin();
  const std::string sound = contents(entry);
  std::vector<std::string> damaged = {sound + "x"};
  for (size_t at = 0; at < sound.size(); ++at) {
    damaged.push_back(sound.substr(0, at));
    damaged.emplace_back(sound)[at] ^= 1;
  }
  for (const std::string& bytes : damaged) {
    std::ofstream(entry) << bytes;
    ASSERT_TRUE(misses("one"));
    ASSERT_EQ(contents(entry), sound);
  }
  EXPECT_EQ(device.loads, 0);
}

TEST_F(KernelCache, DoesNotTrustAnEntrysName) {
  misses("one");
  const std::string other = contents(*files().begin());
  fs::remove_all(settings.folder);
  misses("two");
  std::ofstream(*files().begin()) << other;
  EXPECT_TRUE(misses("two"));
}

TEST_F(KernelCache, RebuildsAnEntryThatTheDriverRefuses) {
  misses("one");
  device.refuses_binaries = true;
  EXPECT_TRUE(misses("one"));
  EXPECT_EQ(device.loads, 1);
}

TEST_F(KernelCache, StoresNeitherFailuresNorEmptyBinaries) {
  EXPECT_TRUE(refuses(ErrorKind::Device, "the log", [&] { misses("bad"); }));
  device.offers_binaries = false;
  EXPECT_TRUE(misses("one"));
  EXPECT_TRUE(files().empty());
}

TEST_F(KernelCache, DropsTheLeastRecentlyUsed) {
  const auto source = [](char letter) { return std::string(1000, letter); };
  settings.most_bytes = 7000;  // three entries, each with its source and its binary
  for (const char letter : {'a', 'b', 'c', 'a'}) {
    misses(source(letter));
    age_files(1min);
  }
  EXPECT_TRUE(misses(source('d')));
  for (const char letter : {'a', 'c', 'd'}) EXPECT_FALSE(misses(source(letter))) << letter;
  EXPECT_TRUE(misses(source('b')));
}

TEST_F(KernelCache, StaysWithinItsBound) {
  settings.most_bytes = 20000;
  DiskCache cache(settings);
  for (int index = 0; index < 200; ++index) {
    expect_right(cache, text(index, std::string(index == 100 ? 20000 : index, 'x')));
    int64_t bytes = 0;
    for (const fs::path& file : files()) bytes += fs::file_size(file);
    ASSERT_LE(bytes, settings.most_bytes);
  }
  EXPECT_GT(files().size(), 30U);
}

TEST_F(KernelCache, DeletesOnlyItsOwnFiles) {
  settings.most_bytes = 100;  // one entry
  fs::create_directories(settings.folder / "0000000000000000.swkernel");
  for (const char* name : {"notes.txt", "0123456789abcdef", "mine.swkernel",
                           "0123456789abcdef.swkernel.bak", "0123456789abcdef0.swkernel"}) {
    std::ofstream(settings.folder / name) << std::string(1000, 'x');
  }
  std::set<fs::path> kept = files();
  const fs::path abandoned = settings.folder / "0123456789abcdef.swkernel.a1B2c3";
  std::ofstream(abandoned) << "x";
  age_files(2h);
  std::ofstream(*kept.insert(settings.folder / "0123456789abcdef.swkernel.d4E5f6").first) << "x";
  misses("one");
  misses("two");
  EXPECT_FALSE(fs::exists(abandoned));
  for (const fs::path& file : kept) EXPECT_TRUE(fs::exists(file)) << file;
  EXPECT_EQ(files().size(), kept.size() + 1);
}

TEST_F(KernelCache, DoesWithoutAFolderThatCannotBeMade) {
  std::ofstream(root / "caches") << "a file";
  EXPECT_TRUE(misses("one"));
  EXPECT_TRUE(misses("one"));
}

TEST_F(KernelCache, LeavesNothingWhenAWriteFails) {
  EXPECT_TRUE(passes_in_child([&] {
    const rlimit limit = {10, 10};
    std::signal(SIGXFSZ, SIG_IGN);
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_TRUE(misses("one"));
  }));
  EXPECT_TRUE(fs::exists(settings.folder));
  EXPECT_TRUE(files().empty());
}

TEST_F(KernelCache, IsSharedByProcessesAndThreads) {
  settings.most_bytes = 30000;  // too little for all, so that entries vanish under readers
  DiskCache cache(settings);
  const auto use = [&](int thread) {
    for (int round = 0; round < 300; ++round) {
      expect_right(cache, std::string(1000, static_cast<char>('a' + (round / 3 + thread) % 20)));
    }
  };
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  on_threads(3, use);
  if (child == 0) _exit(HasFailure() ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_GT(device.loads, 0);
  for (const fs::path& file : files()) EXPECT_EQ(file.extension(), ".swkernel");
}

TEST(KernelCacheSettings, ComeFromTheEnvironment) {
  const Variable size("STRIDEWISE_CACHE_MB", nullptr);
  const Variable chosen("STRIDEWISE_CACHE_DIR", "/chosen");
  const Variable caches("XDG_CACHE_HOME", "/caches");
  const Variable home("HOME", "/home");
  const auto folder = [] { return cache_settings_from_environment().folder; };
  EXPECT_EQ(cache_settings_from_environment().most_bytes, 512 << 20);
  EXPECT_EQ(folder(), "/chosen");
  chosen.set("");
  EXPECT_EQ(folder(), "/caches/stridewise");
  caches.set("relative");
  EXPECT_EQ(folder(), "/home/.cache/stridewise");
  size.set("3");
  EXPECT_EQ(cache_settings_from_environment().most_bytes, 3 << 20);
  for (const char* bad : {"-1", "1.5", "10MB", "many", "99999999999999999999"}) {
    size.set(bad);
    EXPECT_TRUE(refuses(ErrorKind::Value, "STRIDEWISE_CACHE_MB: expected", folder)) << bad;
  }
  size.set("0");
  EXPECT_EQ(folder(), "");
  size.set(nullptr);
  home.set(nullptr);
  EXPECT_EQ(folder(), "");
}

}  // namespace
}  // namespace stridewise::gpu
