// Cuts a call's workspace into arrays. A call takes the same arrays to learn the size it needs.
#pragma once

#include <stdexcept>
#include <string>

#include "cpu/parallel.h"
#include "narrowmm/context.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cpu {

class Arena {
 public:
  // Only counts: every array is null.
  Arena() = default;
  explicit Arena(Workspace workspace) : workspace_(workspace), counts_only_(false) {}

  int64_t bytes_needed() const { return used_ == 0 ? 0 : used_ + kAlignment; }

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    if (counts_only_ || count == 0) return nullptr;
    if (workspace_.data == nullptr || workspace_.bytes < bytes_needed()) {
      throw std::invalid_argument("workspace has " + std::to_string(workspace_.bytes) +
                                  " bytes, expected at least " + std::to_string(bytes_needed()));
    }
    const uintptr_t skip = -reinterpret_cast<uintptr_t>(workspace_.data) % kAlignment;
    return reinterpret_cast<T*>(static_cast<uint8_t*>(workspace_.data) + skip + offset);
  }

  // Row-major, with linear scales and no global scale.
  Matrix take_matrix(Format format, int64_t batches, int64_t rows, int64_t columns,
                     int32_t column_phase = 0) {
    const formats::FormatInfo info = formats::format_info(format);
    Matrix matrix{.format = format, .batches = batches, .rows = rows, .columns = columns};
    matrix.column_phase = column_phase % info.group_size;
    matrix.row_stride_bytes = divide_up(columns * info.bits, 8);
    matrix.batch_stride_bytes = rows * matrix.row_stride_bytes;
    matrix.data = take<uint8_t>(batches * matrix.batch_stride_bytes);
    matrix.scale_row_stride = formats::scale_columns(matrix);
    matrix.scale_batch_stride = formats::scale_rows(matrix) * matrix.scale_row_stride;
    matrix.scales = take<uint8_t>(batches * matrix.scale_batch_stride * info.scale_bytes);
    return matrix;
  }

 private:
  static constexpr int64_t kAlignment = 64;

  Workspace workspace_;
  bool counts_only_ = true;
  int64_t used_ = 0;
};

}  // namespace narrowmm::cpu
