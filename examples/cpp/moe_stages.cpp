// What TensorRT-LLM's MoE runners do: Routing, PermuteGemm1, Gemm2 and finalize one by one, then
// the same layer as one call, like MoE::Runner.
// For a GPU, use {Backend::kCuda, device, stream} as the context.
#include <narrowmm/moe.h>
#include <narrowmm/quantize.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include "memory.h"

namespace {

namespace nm = narrowmm;

constexpr int kTokens = 6;
constexpr int kExperts = 4;
constexpr int kTopK = 2;
constexpr int kSlots = kTokens * kTopK;
constexpr int kHidden = 128;
constexpr int kIntermediate = 64;
constexpr int kTile = 8;
constexpr nm::Context kContext;

nm::Matrix new_matrix(Memory& memory, nm::Format format, int batches, int rows, int columns) {
  nm::Matrix view = nm::describe(format, batches, rows, columns);
  view.data = memory.allocate(batches * view.batch_stride_bytes);
  return view;
}

// BF16 values of either sign, from 1/16 to 1/4.
nm::Matrix random_matrix(Memory& memory, int batches, int rows, int columns) {
  static std::mt19937 generator;
  const nm::Matrix matrix = new_matrix(memory, nm::Format::kBf16, batches, rows, columns);
  std::generate_n(static_cast<uint16_t*>(matrix.data), batches * rows * columns,
                  [] { return (generator() & 0x80ff) + 0x3d80; });
  return matrix;
}

nm::Workspace scratch(Memory& memory, int64_t bytes) { return {memory.allocate(bytes), bytes}; }

void run_stages(const nm::MoeArgs& layer, Memory& memory) {
  // Routing::Runner
  auto* ids = memory.allocate<int32_t>(kSlots);
  auto* weights = memory.allocate<float>(kSlots);
  nm::route(kContext, layer.routing, layer.logits, ids, weights);
  const int tiles = static_cast<int>(nm::max_tiles(kSlots, kExperts, kTile));
  const int rows = tiles * kTile;
  const nm::SortedSlots sorted{.tile_rows = kTile,
                               .counts = memory.allocate<int32_t>(kExperts),
                               .slot_to_row = memory.allocate<int32_t>(kSlots),
                               .row_to_slot = memory.allocate<int32_t>(rows),
                               .route = memory.allocate<int32_t>(rows),
                               .tile_batch = memory.allocate<int32_t>(tiles),
                               .tile_limit = memory.allocate<int32_t>(tiles),
                               .live_tiles = memory.allocate<int32_t>(1),
                               .padded_rows = memory.allocate<int32_t>(1)};
  const nm::SortArgs sort{kTokens, kTopK, {.ids = ids}, layer.placement, sorted};
  nm::sort_slots(kContext, sort, scratch(memory, nm::sort_workspace_bytes(kContext, sort)));
  const nm::Batches batches{.kind = nm::BatchKind::kTiles,
                            .tile_batch = sorted.tile_batch,
                            .tile_limit = sorted.tile_limit,
                            .live_tiles = sorted.live_tiles,
                            .tile_rows = kTile,
                            .max_tiles = tiles};

  // PermuteGemm1::Runner
  nm::GemmArgs first{.x = layer.x,
                     .up = layer.up,
                     .gate = layer.gate,
                     .batches = batches,
                     .activation = layer.activation,
                     .out = new_matrix(memory, nm::Format::kBf16, 1, rows, kIntermediate)};
  first.batches.route = sorted.route;
  nm::gemm(kContext, first, scratch(memory, nm::gemm_workspace_bytes(kContext, first)));

  // Gemm2::Runner
  const nm::GemmArgs second{.x = first.out,
                            .up = layer.down,
                            .batches = batches,
                            .out = new_matrix(memory, nm::Format::kBf16, 1, rows, kHidden)};
  nm::gemm(kContext, second, scratch(memory, nm::gemm_workspace_bytes(kContext, second)));

  nm::finalize(kContext, {second.out, kTopK, sorted.slot_to_row, {weights}, layer.out});
}

}  // namespace

int main() {
  Memory memory(kContext);
  nm::MoeArgs layer;
  layer.x = random_matrix(memory, 1, kTokens, kHidden);
  layer.logits = random_matrix(memory, 1, kTokens, kExperts);
  layer.routing = {.method = nm::RoutingMethod::kRenormalize, .top_k = kTopK};
  layer.placement = {.num_experts = kExperts, .local_experts = kExperts};
  // Up and gate are the even and the odd rows of one shuffled matrix.
  layer.up.weights = random_matrix(memory, kExperts, 2 * kIntermediate, kHidden);
  layer.up.weights.rows = kIntermediate;
  layer.up.weights.row_map = {.first = 0, .step = 2, .shuffle = 32};
  layer.gate = layer.up;
  layer.gate.weights.row_map.first = 1;
  layer.down.weights = random_matrix(memory, kExperts, kHidden, kIntermediate);
  layer.down.weights.row_map.shuffle = 32;

  layer.out = new_matrix(memory, nm::Format::kFp32, 1, kTokens, kHidden);
  run_stages(layer, memory);
  const auto* staged = static_cast<const float*>(layer.out.data);

  // MoE::Runner
  layer.out = new_matrix(memory, nm::Format::kFp32, 1, kTokens, kHidden);
  nm::moe(kContext, layer, scratch(memory, nm::moe_workspace_bytes(kContext, layer)));
  const auto* fused = static_cast<const float*>(layer.out.data);

  memory.synchronize();
  float distance = 0;
  float norm = 0;
  for (int i = 0; i < kTokens * kHidden; ++i) {
    distance = std::hypot(distance, staged[i] - fused[i]);
    norm = std::hypot(norm, fused[i]);
  }
  std::printf("the stages and the fused layer differ by %.2g\n", distance / norm);
  return distance < 1e-2F * norm ? 0 : 1;
}
