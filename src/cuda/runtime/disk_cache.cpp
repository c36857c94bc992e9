// An entry is
//
//   "narrowmm kernel 1\n" | digest of the rest | key \0 | symbol \0 | log \0 | cubin
#include "cuda/runtime/disk_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <system_error>

#include "cuda/runtime/files.h"
#include "cuda/runtime/settings.h"

namespace narrowmm::cuda {
namespace {

constexpr std::string_view kMagic = "narrowmm kernel 1\n";
constexpr size_t kDigestLength = 16;

// Removes and returns the text before the next zero byte.
std::optional<std::string_view> take_field(std::string_view& bytes) {
  const size_t end = bytes.find('\0');
  if (end == std::string_view::npos) return {};
  const std::string_view field = bytes.substr(0, end);
  bytes.remove_prefix(end + 1);
  return field;
}

// Adds the digest of each header that `text` reaches, by its path.
void add_headers(std::string_view text, std::map<std::string_view, std::string>& digests) {
  constexpr std::string_view kInclude = "#include \"";
  for (size_t at = text.find(kInclude); at != std::string_view::npos; at = text.find(kInclude)) {
    text.remove_prefix(at + kInclude.size());
    const std::string_view path = text.substr(0, text.find('"'));
    const auto sources = embedded_sources();
    const auto header = std::ranges::find(sources, path, &EmbeddedSource::include_path);
    if (header == sources.end() || digests.contains(path)) continue;
    digests[path] = short_digest(header->text);
    add_headers(header->text, digests);
  }
}

}  // namespace

std::string cache_key(const CompileJob& job) {
  std::map<std::string_view, std::string> headers;
  add_headers(job.source, headers);
  std::string key = NARROWMM_VERSION "\n" + compiler_version() + "\n";
  for (const auto& [path, digest] : headers) key += digest;
  for (const std::string& flag : job.flags) key += "\n" + flag;
  return key + "\n" + job.expression + "\n" + job.source;
}

// FNV-1a. It guards against accidents; the file's owner and permissions guard against the rest.
std::string short_digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return fmt::format("{:0{}x}", hash, kDigestLength);
}

std::string encode_entry(std::string_view key, const Binary& binary) {
  const std::string body =
      std::string(key) + '\0' + binary.symbol + '\0' + binary.log + '\0' + binary.cubin;
  return std::string(kMagic) + short_digest(body) + body;
}

std::optional<Binary> decode_entry(std::string_view key, std::string_view bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < kMagic.size() + kDigestLength) return {};
  std::string_view body = bytes.substr(kMagic.size() + kDigestLength);
  if (bytes.substr(kMagic.size(), kDigestLength) != short_digest(body)) return {};
  const auto stored_key = take_field(body);
  const auto symbol = take_field(body);
  const auto log = take_field(body);
  if (stored_key != key || !symbol || !log) return {};
  return Binary{std::string(*symbol), std::string(*log), std::string(body)};
}

std::string entry_path(const std::string& directory, std::string_view key) {
  return directory + "/kernels/" + short_digest(key);
}

std::optional<Binary> load_entry(const std::string& directory, std::string_view key) {
  if (directory.empty()) return {};
  const auto bytes = read_file(entry_path(directory, key), Trust::kOnlyOwnFile);
  return bytes ? decode_entry(key, *bytes) : std::nullopt;
}

void store_entry(const std::string& directory, std::string_view key, const Binary& binary) {
  if (directory.empty()) return;
  try {
    replace_file(entry_path(directory, key), encode_entry(key, binary), Trust::kOnlyOwnFile);
  } catch (const std::system_error& error) {
    static std::atomic_flag warned;
    if (warned.test_and_set()) return;
    print_line(std::string("warning: ") + error.what() +
               ". Kernels will be compiled in every process; set NARROWMM_CACHE_DIR to a folder "
               "that you can write.");
  }
}

}  // namespace narrowmm::cuda
