// Compiled kernels on disk, one file each. Any number of processes may share the folder.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cuda/runtime/compiler.h"

namespace narrowmm::cuda {

// Everything that decides a job's result: its source and headers, flags, compiler and library
// version.
std::string cache_key(const CompileJob& job);
// 16 hexadecimal digits.
std::string short_digest(std::string_view bytes);

// An entry holds its whole key and a checksum, so a damaged or misplaced file is only a miss.
std::string encode_entry(std::string_view key, const Binary& binary);
std::optional<Binary> decode_entry(std::string_view key, std::string_view bytes);

std::string entry_path(const std::string& directory, std::string_view key);
std::optional<Binary> load_entry(const std::string& directory, std::string_view key);
// Warns, once, if the folder cannot be written.
void store_entry(const std::string& directory, std::string_view key, const Binary& binary);

}  // namespace narrowmm::cuda
