// What the cuBLAS and cuBLASLt calls share.
#pragma once

#include <library_types.h>

#include <cstdint>

#include "narrowmm/blas.h"
#include "numerics/elements.h"

namespace narrowmm::cuda {

inline constexpr char kBlasRemedy[] =
    "Install a CUDA build of PyTorch or the CUDA toolkit, run `pip install nvidia-cublas`, or set "
    "NARROWMM_CUDA_LIBRARY_DIR to cuBLAS's folder.";

inline constexpr int64_t kBlasWorkspaceAlignment = 256;

inline cudaDataType data_type(blas::Type type) {
  constexpr cudaDataType kTypes[] = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF, CUDA_R_8F_E4M3,
                                     CUDA_R_4F_E2M1};
  return kTypes[static_cast<int>(type)];
}

constexpr bool is_narrow(blas::Type type) {
  return type == blas::Type::kE4m3 || type == blas::Type::kE2m1;
}

// Alpha or beta in the compute type, in the low bytes.
inline uint32_t scalar_bits(float value, blas::Type compute) {
  return compute == blas::Type::kFp16 ? formats::Float16::encode(value)
                                      : formats::Float32::encode(value);
}

// The part of `workspace` that starts at an aligned address.
inline Workspace aligned_part(Workspace workspace) {
  const auto skipped =
      static_cast<int64_t>(-reinterpret_cast<uintptr_t>(workspace.data) % kBlasWorkspaceAlignment);
  if (workspace.data == nullptr || workspace.bytes <= skipped) return {};
  return {static_cast<char*>(workspace.data) + skipped, workspace.bytes - skipped};
}

}  // namespace narrowmm::cuda
