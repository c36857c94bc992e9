#include "cuda/runtime/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <stdexcept>

#include "cuda/runtime/settings.h"

namespace narrowmm::cuda {
namespace {

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

// Each ends in a slash, but for the empty one, which leaves the search to the loader.
std::vector<std::string> search_folders() {
  std::vector<std::string> folders;
  if (auto chosen = environment("NARROWMM_CUDA_LIBRARY_DIR"); !chosen.empty()) {
    folders.push_back(chosen + "/");
  }
  if (Dl_info self; dladdr(reinterpret_cast<void*>(&search_folders), &self) != 0) {
    // CUDA 13's packages share one folder, and CUDA 12's have one each.
    for (const char* package : {"cu13", "cuda_nvrtc", "cublas"}) {
      folders.push_back(folder_of(self.dli_fname) + "../../nvidia/" + package + "/lib/");
    }
  }
  folders.emplace_back();
  if (auto toolkit = environment("CUDA_HOME"); !toolkit.empty()) {
    folders.push_back(toolkit + "/lib64/");
  }
  folders.emplace_back("/usr/local/cuda/lib64/");
  return folders;
}

void* open_first(const std::vector<std::string>& names, const std::string& remedy) {
  for (const std::string& name : names) {
    if (void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return handle;
  }
  std::string cause;
  for (const std::string& folder : search_folders()) {
    for (const std::string& name : names) {
      if (void* handle = dlopen((folder + name).c_str(), RTLD_LAZY)) return handle;
      if (folder.empty() && cause.empty()) cause = dlerror();
    }
  }
  throw std::runtime_error(cause + ". " + remedy);
}

}  // namespace

SharedLibrary::SharedLibrary(const std::vector<std::string>& names, const std::string& remedy)
    : handle_(open_first(names, remedy)), remedy_(remedy) {
  link_map* map = nullptr;
  path_ = dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : names.front();
}

void SharedLibrary::preload_neighbour(const std::string& name) const {
  dlopen((folder_of(path_) + name).c_str(), RTLD_LAZY);
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) {
    throw std::runtime_error(path_ + " has no " + name + ": it is too old. " + remedy_);
  }
  return address;
}

}  // namespace narrowmm::cuda
