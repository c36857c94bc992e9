// The environment switches, read once per process. docs/install.md describes them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace narrowmm::cuda {

struct Settings {
  bool log = false;
  bool strict = false;
  bool debug_timeout = false;
  bool line_info = false;
  std::string emulate;
  std::vector<std::string> defines;
  std::string cache_directory;  // empty if the user has no home
  std::string export_directory;
};

const Settings& settings();

// Empty if unset.
std::string environment(const char* name);

// Writes one line to standard error.
void print_line(std::string_view text);

}  // namespace narrowmm::cuda
