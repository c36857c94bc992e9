#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "cuda/runtime/device.h"
#include "cuda/runtime/plan.h"

namespace narrowmm::cuda {
namespace {

constexpr int kAlignmentBytes = 16;
constexpr int kLargestBox = 256;
constexpr int64_t kLargestSize = int64_t{1} << 32;
constexpr int64_t kStrideLimit = int64_t{1} << 40;

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));

[[noreturn]] void refuse(const TensorMapShape& shape, const char* cause) {
  throw std::logic_error(fmt::format(
      "tensor map at {} of [{}, {}, {}] bytes, strides [{}, {}], box [{}, {}, {}], swizzle {}: {}",
      shape.data, shape.sizes[0], shape.sizes[1], shape.sizes[2], shape.strides_bytes[0],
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

// From three dimensions to five.
void split_rows(const TensorMapShape& shape, cuuint64_t* sizes, cuuint64_t* strides,
                cuuint32_t* box) {
  if (sizes[1] % 32 != 0 || box[1] % 32 != 0) refuse(shape, "runs need rows in multiples of 32");
  const cuuint32_t runs = shape.row_runs;
  const cuuint64_t row_stride = strides[0];
  std::ranges::copy(std::array<cuuint64_t, 4>{runs, 32 / runs, sizes[1] / 32, sizes[2]}, sizes + 1);
  std::ranges::copy(std::array{runs, 32 / runs, box[1] / 32, box[2]}, box + 1);
  std::ranges::copy(std::array{row_stride * (32 / runs), row_stride, row_stride * 32, strides[1]},
                    strides);
}

}  // namespace

// The driver's rules are checked here too, so that a dry plan finds a fault without a GPU.
TensorMap Plan::tensor_map(const TensorMapShape& shape) const {
  TensorMap map{};
  if (!card_->hopper) return map;

  cuuint64_t sizes[5];
  cuuint32_t box[5];
  for (int i = 0; i < 3; ++i) {
    if (shape.sizes[i] < 1 || shape.sizes[i] > kLargestSize) refuse(shape, "sizes are 1 to 2^32");
    if (shape.box[i] < 1 || shape.box[i] > kLargestBox) refuse(shape, "box sides are 1 to 256");
    sizes[i] = shape.sizes[i];
    box[i] = shape.box[i];
  }
  if (shape.box[0] % kAlignmentBytes != 0) refuse(shape, "a box row is a multiple of 16 bytes");
  cuuint64_t strides[4] = {stride_of(shape, 1), stride_of(shape, 2)};
  if (shape.row_runs > 1) split_rows(shape, sizes, strides, box);
  const CUtensorMapSwizzle swizzle = swizzle_of(shape);
  if (!has_real_scratch()) return map;

  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const ContextGuard guard(context_.device);
  // The driver's type asks for 128-byte alignment in recent headers.
  CUtensorMap encoded;
  const CUresult result = driver().encode_tensor_map(
      &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.row_runs > 1 ? 5 : 3,
      const_cast<void*>(shape.data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_ERROR_INVALID_VALUE) refuse(shape, "the driver refused it");
  check(result, "encoding a tensor map");
  std::memcpy(&map, &encoded, sizeof(map));
  return map;
}

}  // namespace narrowmm::cuda
