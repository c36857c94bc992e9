#include "cuda/runtime/settings.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace narrowmm::cuda {
namespace {

bool is_on(const char* name) {
  const std::string value = environment(name);
  return !value.empty() && value != "0" && value != "false" && value != "off";
}

std::string cache_directory() {
  if (auto chosen = environment("NARROWMM_CACHE_DIR"); !chosen.empty()) return chosen;
  if (auto caches = environment("XDG_CACHE_HOME"); !caches.empty()) return caches + "/narrowmm";
  if (auto home = environment("HOME"); !home.empty()) return home + "/.cache/narrowmm";
  return "";
}

Settings read_settings() {
  Settings result{.log = is_on("NARROWMM_LOG"),
                  .strict = is_on("NARROWMM_STRICT"),
                  .debug_timeout = is_on("NARROWMM_DEBUG_TIMEOUT"),
                  .line_info = is_on("NARROWMM_LINEINFO"),
                  .emulate = environment("NARROWMM_EMULATE"),
                  .cache_directory = cache_directory(),
                  .export_directory = environment("NARROWMM_EXPORT_DIR")};
  std::istringstream defines(environment("NARROWMM_DEFINES"));
  for (std::string define; defines >> define;) result.defines.push_back(define);
  return result;
}

}  // namespace

const Settings& settings() {
  static const Settings* const instance = new Settings(read_settings());
  return *instance;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void print_line(std::string_view text) {
  std::fprintf(stderr, "narrowmm: %.*s\n", static_cast<int>(text.size()), text.data());
}

}  // namespace narrowmm::cuda
