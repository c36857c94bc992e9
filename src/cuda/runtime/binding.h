// Slots, which stand for addresses in a plan, and the memory that one run of it puts in their
// place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace narrowmm::cuda {

// Each region of memory has a slot and a real base.
struct Binding {
  static constexpr size_t kScratchRegion = 0;
  // A plan may depend on an address's remainder by this, so real bases are multiples of it.
  static constexpr uintptr_t kAlignment = 256;
  // How far a region reaches to either side of its base.
  static constexpr int64_t kReachBytes = int64_t{1} << 43;

  // No real address has its top byte, so a kernel that followed one would fault.
  static constexpr uintptr_t slot(size_t region) {
    return (kTag << kTagShift) + region * 2 * kReachBytes + kReachBytes;
  }
  static constexpr bool is_slot(uintptr_t address) { return address >> kTagShift == kTag; }

  // Scratch is used from its first aligned address.
  static uintptr_t scratch_base(const void* data) {
    return (reinterpret_cast<uintptr_t>(data) + kAlignment - 1) & -kAlignment;
  }

  // Any other address, such as null, stays as it is.
  uintptr_t real(uintptr_t address) const {
    if (!is_slot(address)) return address;
    const size_t region = (address - (kTag << kTagShift)) / (2 * kReachBytes);
    return address - slot(region) + bases[region];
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

}  // namespace narrowmm::cuda
