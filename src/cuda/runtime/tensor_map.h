// The copy engine's descriptors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace narrowmm::cuda {

inline constexpr size_t kTensorMapBytes = 128;

// A box copy out of a 3-D array of bytes. Reads outside the array give zeros.
struct TensorMapShape {
  const void* data = nullptr;
  std::array<int64_t, 3> sizes{};          // innermost first
  std::array<int64_t, 2> strides_bytes{};  // of dimensions 1 and 2
  std::array<int, 3> box{};
  int swizzle_bytes = 128;  // 0, 32, 64 or 128
  // With 2 or 4, each 32 rows are that many runs, of which a box takes a row in turn. The map then
  // has five dimensions: bytes, run, row of the run, 32 rows, and the last of `sizes`.
  int row_runs = 1;
  bool fetches_lines = false;  // L2 then fetches 128 bytes at a time, not 256
};

// A shape in the driver's terms.
class TensorMap {
 public:
  // Checks the driver's rules, so that a dry plan finds a fault without a GPU.
  explicit TensorMap(const TensorMapShape& shape);

  const void* data() const { return shape_.data; }
  // Writes the descriptor of such an array at `data`. Needs a context.
  void encode(const void* data, std::byte* to) const;

 private:
  void split_rows();

  TensorMapShape shape_;
  std::array<uint64_t, 5> sizes_{};
  std::array<uint64_t, 4> strides_{};
  std::array<uint32_t, 5> box_{};
  int swizzle_;
};

}  // namespace narrowmm::cuda
