// Files that other processes read and write at the same time.
#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace narrowmm::cuda {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

enum class Trust { kAnyFile, kOnlyOwnFile };

// Nothing if it is missing, unreadable or not a regular file; for kOnlyOwnFile, also if another
// user owns it or may write to it.
std::optional<std::string> read_file(const std::string& path, Trust trust);

// Waits for the lock, if the file can have one, and holds it while the result lives.
File lock_file(const std::string& path);

// A reader sees the old file or the new one, whole. A new file or folder is private to this user;
// an old file keeps its permissions if `trust` is kAnyFile. Throws std::system_error.
void replace_file(const std::string& path, std::string_view bytes, Trust trust);

}  // namespace narrowmm::cuda
