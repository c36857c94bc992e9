// The real compiler, and the kernel cache on disk.
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>

#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/files.h"
#include "support/temporary_folder.h"

namespace narrowmm::cuda {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

Binary compile_body(const std::string& body) {
  return compile(
      {"#include <cstdint>\n"
       "__global__ void other(int* p) { __shared__ int s[9]; s[*p] = 1; *p = s[p[1]]; }\n"
       "template <int> __global__ void kernel(std::int32_t* p) {" +
           body + "}",
       "kernel<1>", compile_flags("sm_90a", true)});
}

TEST(Compiler, ReportsTheNamedKernelsResources) {
  const Binary binary = compile_body("__shared__ int s[100]; s[*p] = 1; *p = s[p[1]];");
  EXPECT_THAT(binary.cubin, testing::StartsWith("\177ELF"));
  EXPECT_THAT(binary.cubin, HasSubstr(binary.symbol));
  EXPECT_EQ(static_shared_bytes(binary), 400);
  EXPECT_FALSE(has_slow_code(binary));
}

TEST(Compiler, NoticesLocalMemoryAndAnIgnoredSetmaxnreg) {
  EXPECT_TRUE(has_slow_code(compile_body("int a[99] = {}; a[*p] = 1; *p = a[p[1]];")));
  EXPECT_TRUE(
      has_slow_code(compile_body("asm volatile(\"setmaxnreg.inc.sync.aligned.u32 232;\");")));
}

TEST(Compiler, GivesTheCompilersMessage) {
  EXPECT_THAT(
      [] { compile_body("missing_name();"); },
      testing::ThrowsMessage<std::runtime_error>(HasSubstr("\"missing_name\" is undefined")));
}

TEST(KernelCache, KeyDependsOnEveryPartOfAJob) {
  const std::string key = cache_key({"source", "kernel", {"-DA"}});
  EXPECT_NE(key, cache_key({"other", "kernel", {"-DA"}}));
  EXPECT_NE(key, cache_key({"source", "other", {"-DA"}}));
  EXPECT_NE(key, cache_key({"source", "kernel", {"-DB"}}));
  EXPECT_THAT(key, HasSubstr(compiler_version()));
}

TEST(KernelCache, TheKeyHoldsEveryHeaderThatIsReachedAndNoOther) {
  const std::string key = cache_key({"#include \"cuda/kernels/gemm/gemm.cuh\"", "kernel", {}});
  const auto holds = [&](std::string_view path) {
    const auto sources = embedded_sources();
    const auto header = std::ranges::find(sources, path, &EmbeddedSource::include_path);
    return key.find(short_digest(header->text)) != std::string::npos;
  };
  EXPECT_TRUE(holds("cuda/kernels/gemm/gemm.cuh"));
  EXPECT_TRUE(holds("numerics/formats/nvfp4.h"));
  EXPECT_TRUE(holds("narrowmm/matrix.h"));
  EXPECT_FALSE(holds("cuda/kernels/decode/down.cuh"));
}

const Binary kBinary{"symbol", "log", std::string("cu\0bin", 6) + std::string(200, 'x')};

TEST(KernelCache, AnyDamageIsAMiss) {
  const std::string entry = encode_entry("key", kBinary);
  EXPECT_EQ(decode_entry("key", entry), kBinary);
  EXPECT_FALSE(decode_entry("other key", entry));
  for (size_t size = 0; size < entry.size(); ++size) {
    ASSERT_FALSE(decode_entry("key", entry.substr(0, size)));
  }
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    std::string damaged = entry;
    damaged.replace(random() % entry.size(), random() % 4, random() % 4,
                    static_cast<char>(random()));
    ASSERT_EQ(decode_entry("key", damaged).has_value(), damaged == entry);
  }
}

TEST(KernelCache, AGoodChecksumOverMissingFieldsIsAMiss) {
  using std::string_literals::operator""s;
  for (const std::string& body : {""s, "key"s, "key\0"s, "key\0symbol\0log"s}) {
    EXPECT_FALSE(decode_entry("key", "narrowmm kernel 1\n" + short_digest(body) + body));
  }
}

TEST(KernelCache, IsPrivateAndTrustsNoFileThatOthersCanWrite) {
  const TemporaryFolder folder;
  const std::string cache = folder.path() + "/new/cache";
  store_entry(cache, "key", kBinary);
  const std::string path = entry_path(cache, "key");
  EXPECT_EQ(fs::status(cache).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(load_entry(cache, "key"), kBinary);
  fs::permissions(path, fs::perms::others_write, fs::perm_options::add);
  EXPECT_FALSE(load_entry(cache, "key"));
  store_entry(cache, "key", kBinary);
  EXPECT_EQ(load_entry(cache, "key"), kBinary);
}

TEST(KernelCache, SurvivesAFolderThatCannotBeWrittenAndOddFiles) {
  const TemporaryFolder folder;
  // Unlike a read-only folder, a file in the way also stops root.
  replace_file(folder.path() + "/file", "", Trust::kAnyFile);
  store_entry(folder.path() + "/file", "key", kBinary);
  EXPECT_FALSE(load_entry(folder.path() + "/file", "key"));

  fs::create_directories(entry_path(folder.path(), "folder"));
  ASSERT_EQ(mkfifo(entry_path(folder.path(), "pipe").c_str(), S_IRWXU), 0);
  store_entry(folder.path(), "folder", kBinary);
  EXPECT_FALSE(load_entry(folder.path(), "folder"));
  EXPECT_FALSE(load_entry(folder.path(), "pipe"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path() + "/kernels"), {}), 2);
}

TEST(KernelCache, RacingProcessesAlwaysReadAWholeEntry) {
  const TemporaryFolder folder;
  const std::string cache = folder.path() + "/cache";
  const Binary large{"symbol", "log", std::string(100000, 'x')};
  std::vector<pid_t> children(8);
  for (pid_t& child : children) {
    if ((child = fork()) != 0) continue;
    for (int round = 0; round < 20; ++round) {
      store_entry(cache, "key", large);
      if (load_entry(cache, "key") != large) _exit(1);
    }
    _exit(0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(cache + "/kernels"), {}), 1);
}

}  // namespace
}  // namespace narrowmm::cuda
