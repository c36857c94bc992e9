// NVIDIA's libraries are loaded at run time, so that one binary imports on any machine.
#pragma once

#include <string>
#include <vector>

namespace narrowmm::cuda {

// Never unloaded.
class SharedLibrary {
 public:
  // The first of `names` that the process already holds; else the first in
  // NARROWMM_CUDA_LIBRARY_DIR, in NVIDIA's Python packages beside ours, on the loader's path or in
  // a toolkit. Throws std::runtime_error, ending in `remedy`, if there is none.
  SharedLibrary(const std::vector<std::string>& names, const std::string& remedy);

  const std::string& path() const { return path_; }

  // Loads a library from this one's folder, if it is there.
  void preload_neighbour(const std::string& name) const;

  // Throws if the library lacks `name`.
  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  void* handle_ = nullptr;
  std::string remedy_;
  std::string path_;
};

// In a struct that begins with a SharedLibrary named `library`: a member that points to `symbol`.
#define NARROWMM_ENTRY(member, symbol) \
  decltype(&symbol) member = library.find<decltype(symbol)>(#symbol)

}  // namespace narrowmm::cuda
