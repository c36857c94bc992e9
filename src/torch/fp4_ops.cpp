// fp4_gemm and fp4_bmm, with TensorRT-LLM's schema:
//
//   globalScale * mat1 [B, M, K / 2] * mat2 [B, N, K / 2]^T, with block scales in 128x4.
//
// They check the arguments under those names, and are then an ordinary GEMM on views.
#include <torch/csrc/stable/library.h>

#include "torch/function.h"
#include "torch/python.h"

namespace narrowmm::pytorch {
namespace {

using torch::headeronly::ScalarType;

// In the order of the schema.
enum Argument : uint8_t { kMat1, kMat2, kScales1, kScales2, kGlobal, kUseMx, kOutDtype };
constexpr std::array kTensorNames = {"mat1", "mat2", "mat1Scale", "mat2Scale", "globalScale"};

constexpr int64_t kScaleTileRows = 128;
constexpr int64_t kScaleTileColumns = 4;

void check_operand(const char* function, const std::vector<Tensor>& tensors, int which, int dims,
                   bool mx) {
  const Tensor& data = tensors[which];
  if (data.dtype != aoti_torch_dtype_uint8() && data.dtype != torch_dtype_float4_e2m1fn_x2()) {
    refuse(function, "{} is {}, expected torch.uint8", kTensorNames[which], dtype_name(data.dtype));
  }
  if (data.dims() != dims) {
    refuse(function, "{} has shape {}, expected {} dimensions", kTensorNames[which], data.shape(),
           dims);
  }
  const Tensor& scales = tensors[kScales1 + which];
  const int64_t tile_bytes = kScaleTileColumns * (mx ? 16 : 8);  // of a row's codes
  const int64_t tiles = (dims == 3 ? data.sizes[0] : 1) *
                        ((data.sizes[dims - 2] + kScaleTileRows - 1) / kScaleTileRows) *
                        ((data.sizes.back() + tile_bytes - 1) / tile_bytes);
  const int64_t count = tiles * kScaleTileRows * kScaleTileColumns;
  if (scales.item_bytes() != 1 || scales.numel() != count || !scales.is_contiguous()) {
    refuse(function, "{} is {} {}, expected {} contiguous bytes: the {} scales of {} in 128x4",
           kTensorNames[kScales1 + which], dtype_name(scales.dtype), scales.shape(), count,
           mx ? "MXFP4" : "NVFP4", data.shape());
  }
}

void check_tensors(const char* function, const std::vector<Tensor>& tensors, int dims, bool mx) {
  const Tensor& x = tensors[kMat1];
  const Tensor& w = tensors[kMat2];
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].device != x.device) {
      refuse(function, "{} is on {}, expected the device of mat1, {}", kTensorNames[i],
             tensors[i].device.name(), x.device.name());
    }
  }
  check_operand(function, tensors, kMat1, dims, mx);
  check_operand(function, tensors, kMat2, dims, mx);
  if (w.sizes.back() != x.sizes.back() || (dims == 3 && w.sizes[0] != x.sizes[0])) {
    refuse(function, "mat2 has shape {}, expected the {} of mat1, {}", w.shape(),
           dims == 3 ? "B and K" : "K", x.shape());
  }
  const Tensor& scale = tensors[kGlobal];
  if (scale.dtype != aoti_torch_dtype_float32() || scale.numel() != 1) {
    refuse(function, "globalScale is {} {}, expected one value of torch.float32",
           dtype_name(scale.dtype), scale.shape());
  }
}

const char* out_format(const char* function, ScalarType dtype) {
  if (dtype == ScalarType::Half) return "fp16";
  if (dtype == ScalarType::BFloat16) return "bf16";
  if (dtype == ScalarType::Float) return "fp32";
  refuse(function, "out_dtype is {}, expected torch.float16, torch.bfloat16 or torch.float32",
         torch::headeronly::toString(dtype));
}

template <int kDims>
void fp4_kernel(StableIValue* stack) {
  const char* function = kDims == 2 ? "fp4_gemm" : "fp4_bmm";
  std::vector<Tensor> tensors;
  tensors.reserve(kTensorNames.size());
  for (size_t i = 0; i < kTensorNames.size(); ++i) {
    tensors.emplace_back(boxing::to<AtenTensorHandle>(stack[i]));
  }
  const bool mx = boxing::to<bool>(stack[kUseMx]);
  const auto dtype = boxing::to<std::optional<ScalarType>>(stack[kOutDtype]);
  check_tensors(function, tensors, kDims, mx);

  const std::string description = fmt::format(
      "x:data,scales,format={0},scale_layout=128x4 w:data,scales,format={0},scale_layout=128x4 "
      "output_scale:data out_dtype:format={1}",
      mx ? "mxfp4" : "nvfp4", out_format(function, dtype.value_or(ScalarType::Half)));
  std::swap(tensors[kMat2], tensors[kScales1]);  // a description lists scales after their data
  std::optional<Tensor> result = run(Functions::named("gemm", false), {description, tensors, {}});
  stack[0] = boxing::from(result.value().release());
}

#define NARROWMM_FP4_SCHEMA                                                             \
  "(Tensor mat1, Tensor mat2, Tensor mat1Scale, Tensor mat2Scale, Tensor globalScale, " \
  "bool sfUseUE8M0, ScalarType? out_dtype=None) -> Tensor"

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowmm, library) {
  library.def("fp4_gemm" NARROWMM_FP4_SCHEMA);
  library.def("fp4_bmm" NARROWMM_FP4_SCHEMA);
}

STABLE_TORCH_LIBRARY_IMPL(narrowmm, CompositeExplicitAutograd, library) {
  library.impl("fp4_gemm", noting_errors<fp4_kernel<2>>);
  library.impl("fp4_bmm", noting_errors<fp4_kernel<3>>);
}

}  // namespace narrowmm::pytorch
