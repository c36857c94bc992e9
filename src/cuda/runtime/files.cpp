#include "cuda/runtime/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

namespace narrowmm::cuda {
namespace {

File adopt(int descriptor, const char* mode) {
  return {descriptor < 0 ? nullptr : fdopen(descriptor, mode), std::fclose};
}

// Private to this user.
void create_parent_folders(const std::string& path) {
  // A failure shows, with its cause, when the file is created.
  for (size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    mkdir(path.substr(0, end).c_str(), S_IRWXU);
  }
}

}  // namespace

std::optional<std::string> read_file(const std::string& path, Trust trust) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const File file = adopt(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "rb");
  struct stat status {};
  if (!file || fstat(fileno(file.get()), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  const bool is_own = status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  if (trust == Trust::kOnlyOwnFile && !is_own) return {};
  std::string bytes(status.st_size, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  return bytes;
}

File lock_file(const std::string& path) {
  create_parent_folders(path);
  File file(std::fopen(path.c_str(), "a+e"), std::fclose);
  while (file && flock(fileno(file.get()), LOCK_EX) != 0 && errno == EINTR) {
  }
  return file;
}

void replace_file(const std::string& path, std::string_view bytes, Trust trust) {
  create_parent_folders(path);
  std::string temporary = path + ".XXXXXX";
  File file = adopt(mkostemp(temporary.data(), O_CLOEXEC), "wb");
  if (!file) throw std::system_error(errno, std::generic_category(), "cannot write " + path);
  if (struct stat old{}; trust == Trust::kAnyFile && stat(path.c_str(), &old) == 0) {
    fchmod(fileno(file.get()), old.st_mode & ACCESSPERMS);
  }
  if (std::fwrite(bytes.data(), 1, bytes.size(), file.get()) != bytes.size() ||
      std::fclose(file.release()) != 0 || std::rename(temporary.c_str(), path.c_str()) != 0) {
    const int cause = errno;
    unlink(temporary.c_str());
    throw std::system_error(cause, std::generic_category(), "cannot write " + path);
  }
}

}  // namespace narrowmm::cuda
