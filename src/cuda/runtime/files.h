// Files that other processes read and write at the same time.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace narrowmm::cuda {

enum class Trust { kAnyFile, kOnlyOwnFile };

// Nothing if it is missing, unreadable or not a regular file; for kOnlyOwnFile, also if another
// user owns it or may write to it.
std::optional<std::string> read_file(const std::string& path, Trust trust);

// Creates the missing folders above `path`, private to this user.
void create_parent_folders(const std::string& path);

// A reader sees the old file or the new one, whole. A new file is private to this user; an old one
// keeps its permissions if `trust` is kAnyFile. Throws std::system_error.
void replace_file(const std::string& path, std::string_view bytes, Trust trust);

}  // namespace narrowmm::cuda
