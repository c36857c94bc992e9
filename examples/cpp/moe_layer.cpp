// A Mixture-of-Experts layer with NVFP4 weights, on the CPU and, if there is one, on the GPU.
#include <narrowmm/moe.h>
#include <narrowmm/quantize.h>
#include <narrowmm/system.h>

#include <bit>
#include <cmath>
#include <cstdio>
#include <random>

#include "memory.h"

namespace nm = narrowmm;

constexpr int kTokens = 5;
constexpr int kExperts = 8;
constexpr int kHidden = 256;
constexpr int kIntermediate = 192;

// Gives a view its memory. Packed views keep their scales with their codes.
nm::Matrix with_memory(nm::Matrix view, Memory& memory) {
  view.data = memory.allocate(view.batches * view.batch_stride_bytes);
  return view;
}

nm::Matrix random_bf16(Memory& memory, int batches, int rows, int columns, float deviation,
                       int seed) {
  const nm::Matrix matrix =
      with_memory(nm::describe(nm::Format::kBf16, batches, rows, columns), memory);
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, deviation);
  for (int i = 0; i < batches * rows * columns; ++i) {
    static_cast<uint16_t*>(matrix.data)[i] = std::bit_cast<uint32_t>(normal(generator)) >> 16;
  }
  return matrix;
}

// Once, at load time. A checkpoint that is already quantised starts at `stored`.
nm::Matrix packed_nvfp4(const nm::Context& context, Memory& memory, const nm::Matrix& weights) {
  nm::Matrix stored = with_memory(
      nm::describe(nm::Format::kNvfp4, weights.batches, weights.rows, weights.columns), memory);
  stored.scales = memory.allocate(stored.batches * stored.scale_batch_stride);
  stored.global_scale = memory.allocate<float>(stored.batches);
  nm::quantize(context, weights, stored);

  const nm::Matrix packed =
      with_memory(nm::packed_view(context, stored, nm::Format::kBf16), memory);
  nm::convert(context, stored, packed);
  return packed;
}

std::vector<float> run_layer(const nm::Context& context, bool quantized) {
  Memory memory(context);
  const auto experts = [&](int rows, int columns, int seed) {
    const nm::Matrix weights =
        random_bf16(memory, kExperts, rows, columns, 1 / std::sqrt(float(columns)), seed);
    return nm::Projection{quantized ? packed_nvfp4(context, memory, weights) : weights};
  };
  const nm::MoeArgs args{
      .x = random_bf16(memory, 1, kTokens, kHidden, 1, 1),
      .routing = {.method = nm::RoutingMethod::kRenormalize, .top_k = 2},
      .logits = random_bf16(memory, 1, kTokens, kExperts, 1, 2),
      .placement = {.num_experts = kExperts, .local_experts = kExperts},
      .gate = experts(kIntermediate, kHidden, 3),
      .up = experts(kIntermediate, kHidden, 4),
      .down = experts(kHidden, kIntermediate, 5),
      .out = with_memory(nm::describe(nm::Format::kFp32, 1, kTokens, kHidden), memory)};

  const int64_t bytes = nm::moe_workspace_bytes(context, args);
  nm::moe(context, args, {memory.allocate(bytes), bytes});
  memory.synchronize();
  const auto* out = static_cast<const float*>(args.out.data);
  return {out, out + kTokens * kHidden};
}

bool report(const char* label, const std::vector<float>& result,
            const std::vector<float>& reference, double bound) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < result.size(); ++i) {
    error += std::pow(result[i] - reference[i], 2);
    norm += std::pow(reference[i], 2);
  }
  std::printf("%s: relative error %.2g\n", label, std::sqrt(error / norm));
  return std::sqrt(error / norm) < bound;
}

int main() {
  const nm::Context cpu;
  const std::vector<float> on_cpu = run_layer(cpu, true);
  // Each of the three matrices loses about a tenth to its four bits.
  bool passed =
      report("NVFP4 against BF16 weights, on the CPU", on_cpu, run_layer(cpu, false), 0.25);

  const nm::SystemInfo system = nm::system_info();
  if (system.devices.empty() || !system.devices[0].usable) {
    std::puts("There is no usable GPU, so that run is skipped.");
  } else {
    const nm::Context gpu{.backend = nm::Backend::kCuda};
    passed &= report("NVFP4 on the GPU against the CPU", run_layer(gpu, true), on_cpu, 0.01);
  }
  return passed ? 0 : 1;
}
