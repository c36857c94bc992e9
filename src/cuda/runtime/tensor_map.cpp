#include "cuda/runtime/tensor_map.h"

#include <fmt/format.h>

#include <cstring>
#include <stdexcept>

#include "cuda/runtime/driver.h"

namespace narrowmm::cuda {
namespace {

constexpr int kAlignmentBytes = 16;
constexpr int kLargestBox = 256;
constexpr int64_t kLargestSize = int64_t{1} << 32;
constexpr int64_t kStrideLimit = int64_t{1} << 40;

static_assert(kTensorMapBytes == sizeof(CUtensorMap));

[[noreturn]] void refuse(const TensorMapShape& shape, const char* cause) {
  throw std::logic_error(fmt::format(
      "tensor map of [{}, {}, {}] bytes, strides [{}, {}], box [{}, {}, {}], swizzle {}: {}",
      shape.sizes[0], shape.sizes[1], shape.sizes[2], shape.strides_bytes[0],
      shape.strides_bytes[1], shape.box[0], shape.box[1], shape.box[2], shape.swizzle_bytes,
      cause));
}

CUtensorMapSwizzle swizzle_of(const TensorMapShape& shape) {
  if (shape.swizzle_bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (shape.box[0] > shape.swizzle_bytes) refuse(shape, "the box is wider than the swizzle");
  if (shape.swizzle_bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  if (shape.swizzle_bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  if (shape.swizzle_bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  refuse(shape, "no such swizzle");
}

cuuint64_t stride_of(const TensorMapShape& shape, int dimension) {
  const int64_t stride = shape.strides_bytes[dimension - 1];
  const bool is_legal = stride >= 0 && stride < kStrideLimit && stride % kAlignmentBytes == 0;
  // A dimension of one element never steps, but the driver still checks its stride.
  if (shape.sizes[dimension] == 1 && (!is_legal || stride == 0)) {
    return (shape.sizes[0] + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
  }
  if (!is_legal) refuse(shape, "strides must be multiples of 16 below 2^40");
  return stride;
}

}  // namespace

TensorMap::TensorMap(const TensorMapShape& shape) : shape_(shape), swizzle_(swizzle_of(shape)) {
  for (int i = 0; i < 3; ++i) {
    if (shape.sizes[i] < 1 || shape.sizes[i] > kLargestSize) refuse(shape, "sizes are 1 to 2^32");
    if (shape.box[i] < 1 || shape.box[i] > kLargestBox) refuse(shape, "box sides are 1 to 256");
    sizes_[i] = shape.sizes[i];
    box_[i] = shape.box[i];
  }
  if (shape.box[0] % kAlignmentBytes != 0) refuse(shape, "a box row is a multiple of 16 bytes");
  strides_ = {stride_of(shape, 1), stride_of(shape, 2)};
  if (shape.row_runs > 1) split_rows();
}

// From three dimensions to five.
void TensorMap::split_rows() {
  if (sizes_[1] % 32 != 0 || box_[1] % 32 != 0) refuse(shape_, "runs need rows in multiples of 32");
  const uint32_t runs = shape_.row_runs;
  const uint64_t row_stride = strides_[0];
  sizes_ = {sizes_[0], runs, 32 / runs, sizes_[1] / 32, sizes_[2]};
  box_ = {box_[0], runs, 32 / runs, box_[1] / 32, box_[2]};
  strides_ = {row_stride * (32 / runs), row_stride, row_stride * 32, strides_[1]};
}

void TensorMap::encode(const void* data, std::byte* to) const {
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap encoded;  // aligned as the driver asks
  const CUresult result = driver().encode_tensor_map(
      &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT8, shape_.row_runs > 1 ? 5 : 3, const_cast<void*>(data),
      sizes_.data(), strides_.data(), box_.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      static_cast<CUtensorMapSwizzle>(swizzle_),
      shape_.fetches_lines ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                           : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_ERROR_INVALID_VALUE) refuse(shape_, "the driver refused it");
  check(result, "encoding a tensor map");
  std::memcpy(to, &encoded, sizeof(encoded));
}

}  // namespace narrowmm::cuda
