// What CublasMMWrapper does: a column-major GEMM with a bias, under a chosen algorithm.
#include <narrowmm/blas.h>
#include <narrowmm/system.h>

#include <algorithm>
#include <cstdio>

#include "memory.h"

namespace nm = narrowmm;
namespace blas = narrowmm::blas;

int main() {
  const nm::SystemInfo system = nm::system_info();
  if (system.devices.empty() || !system.devices[0].usable) {
    std::puts("There is no usable GPU, so this example is skipped.");
    return 0;
  }
  constexpr int kM = 64;
  constexpr int kN = 8;
  constexpr int kK = 32;
  const nm::Context context{.backend = nm::Backend::kCuda};
  Memory memory(context);
  const auto filled = [&](int count, float value) {
    auto* values = memory.allocate<float>(count);
    std::fill_n(values, count, value);
    return values;
  };

  blas::Runner runner(context, {memory.allocate(blas::kWorkspaceBytes), blas::kWorkspaceBytes});
  runner.set_types(blas::Types::of(blas::Type::kFp32, blas::Type::kFp32));  // setFP32GemmConfig
  float* c = filled(kM * kN, 0);
  // createDescriptors and setBiasDescriptor
  const blas::Problem problem{.m = kM,
                              .n = kN,
                              .k = kK,
                              .a = {filled(kK * kM, 1), kK, /*transposed=*/true},
                              .b = {filled(kK * kN, 2), kK},
                              .c = {c, kM},
                              .bias = filled(kM, 3)};

  const std::vector<blas::Algorithm> algorithms = runner.algorithms(problem);     // getTactics
  if (algorithms.empty() || !runner.fits(problem, algorithms.front())) return 1;  // checkTactic
  runner.gemm(problem, algorithms.front());                                       // Gemm
  memory.synchronize();
  std::printf("%s gives %g\n", blas::describe(algorithms.front()).c_str(), c[0]);
  return std::count(c, c + kM * kN, 2 * kK + 3) == kM * kN ? 0 : 1;
}
