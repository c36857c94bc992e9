// A call that is planned once, with placeholders for its addresses, and can then run on any memory.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace narrowmm::cuda {

// What one run of a recording works on. Each region of memory has a placeholder and a real base.
struct Binding {
  // A plan may depend on an address's remainder by this, so real bases are multiples of it.
  static constexpr uintptr_t kAlignment = 256;
  // How far a region reaches to either side of its base.
  static constexpr int64_t kReachBytes = int64_t{1} << 43;

  // No real address has its top byte, so a kernel that followed one would fault.
  static constexpr uintptr_t placeholder(size_t region) {
    return (kTag << kTagShift) + region * 2 * kReachBytes + kReachBytes;
  }
  static constexpr bool is_placeholder(uintptr_t address) { return address >> kTagShift == kTag; }

  // Any other address, such as null, stays as it is.
  uintptr_t real(uintptr_t address) const {
    if (!is_placeholder(address)) return address;
    const size_t region = (address - (kTag << kTagShift)) / (2 * kReachBytes);
    return address - placeholder(region) + bases[region];
  }
  template <class T>
  T* real(T* address) const {
    return reinterpret_cast<T*>(real(reinterpret_cast<uintptr_t>(address)));
  }

  void* stream = nullptr;
  std::span<const uintptr_t> bases;

 private:
  static constexpr uintptr_t kTag = 0x5A;
  static constexpr int kTagShift = 56;
};

// Takes the steps of Plan::run() and lt_gemm(), through which a GEMM or a layer does all its work.
// It holds sizes and offsets, never memory or its contents.
class Recording {
 public:
  using Step = std::function<void(const Binding&)>;

  // Calls `plan`, and keeps the steps that it would have taken on this thread.
  explicit Recording(const std::function<void()>& plan);

  // The one that this thread is making, or null.
  static Recording* current();
  // The step uses so much of the workspace, from its first aligned address.
  void add(Step step, int64_t workspace_bytes);

  int64_t workspace_bytes() const { return workspace_bytes_; }
  void run(const Binding& binding) {
    for (const Step& step : steps_) step(binding);
  }

 private:
  std::vector<Step> steps_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace narrowmm::cuda
