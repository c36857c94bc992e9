// What BatchedGemmInterface and TrtllmGenBatchedGemmRunner do: a static batched GEMM with a
// per-batch scale, under the default config and then under every valid one.
// For a GPU, use {Backend::kCuda, device, stream} as the context, and device pointers.
#include <narrowmm/gemm.h>
#include <narrowmm/quantize.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <vector>

namespace nm = narrowmm;

int main() {
  constexpr int kBatches = 3;
  constexpr int kTile = 4;
  constexpr int kPaddedRows = 12;
  constexpr int kN = 32;
  constexpr int kK = 64;
  constexpr uint8_t kOneInE4m3 = 0x38;
  const int32_t rows[kBatches] = {5, 0, 2};  // batch 2 starts at row 8
  const float scale_c[kBatches] = {1, 2, 3};
  std::vector<uint8_t> x(size_t{kPaddedRows} * kK, kOneInE4m3);
  std::vector<uint8_t> weights(size_t{kBatches} * kN * kK, kOneInE4m3);
  std::vector<float> out(size_t{kPaddedRows} * kN);

  const nm::Context context;
  nm::GemmArgs args;
  args.x = nm::describe(nm::Format::kFp8, 1, kPaddedRows, kK);
  args.x.data = x.data();
  args.up.weights = nm::describe(nm::Format::kFp8, kBatches, kN, kK);
  args.up.weights.data = weights.data();
  args.up.weights.row_map.shuffle = 32;  // as shuffleMatrixA leaves them
  args.batches = {.kind = nm::BatchKind::kRagged, .host_rows = rows, .row_alignment = kTile};
  args.output_scale.values = scale_c;
  args.out = nm::describe(nm::Format::kFp32, 1, kPaddedRows, kN);
  args.out.data = out.data();

  const int64_t scratch_bytes = nm::gemm_workspace_bytes(context, args);
  std::vector<std::byte> scratch(scratch_bytes);
  std::vector<std::string> configs = nm::gemm_configs(context, args);
  configs.insert(configs.begin(), "");
  for (const std::string& config : configs) {
    std::ranges::fill(out, 0.0F);
    args.options.config = config;
    nm::gemm(context, args, {scratch.data(), scratch_bytes});
    const float first = out[0];
    const float last = out[size_t{9} * kN];
    std::printf("%s: %g and %g\n", config.empty() ? "default" : config.c_str(), first, last);
    if (first != kK * scale_c[0] || last != kK * scale_c[2]) return 1;
  }
  return 0;
}
