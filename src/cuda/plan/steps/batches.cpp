// Plans the tile table for a caller's batches.
#include <algorithm>
#include <stdexcept>

#include "cuda/kernels/route/batches_params.h"
#include "cuda/plan/steps/support.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

const KernelName& batch_kernel(const char* name) {
  return stage_kernel("cuda/kernels/route/batches.cuh", name, kBatchThreads);
}

const int32_t* upload(Plan& plan, const int32_t* values, int64_t count) {
  int32_t* on_device = plan.scratch<int32_t>(count);
  for (int64_t first = 0; first < count; first += UploadParams::kCapacity) {
    UploadParams params{};
    params.destination = on_device + first;
    params.count = static_cast<int32_t>(std::min<int64_t>(count - first, UploadParams::kCapacity));
    std::copy_n(values + first, params.count, params.values);
    plan.add(batch_kernel("upload_kernel"), {1, kBatchThreads}, params);
  }
  return on_device;
}

BatchSchedule plan_tiled(Plan& plan, const Batches& batches, int64_t batch_count, const Matrix& out,
                         int token_tile) {
  const int64_t rows = std::min(out.rows, int64_t{batches.max_tiles} * batches.tile_rows);
  const TiledBatchParams params{batches.tile_batch,
                                batches.tile_limit,
                                batches.live_tiles,
                                batches.tile_rows,
                                batches.max_tiles,
                                static_cast<int32_t>(batch_count),
                                static_cast<int32_t>(out.rows),
                                token_tile,
                                reserve_tiles(plan, rows, batches.max_tiles, token_tile)};
  plan.add(batch_kernel("tiled_batches_kernel"), {1, kBatchThreads}, params);
  return {params.tiles, batches.route};
}

BatchSchedule plan_counted(Plan& plan, const Batches& batches, int64_t batch_count,
                           const Matrix& out, int token_tile) {
  const bool masked = batches.kind == BatchKind::kMasked;
  const bool zeroes = !masked && batches.zero_spare_rows;
  const bool shared = !masked && batches.shared_x;
  const CountedBatchParams params{
      .counts = batches.host_rows ? upload(plan, batches.host_rows, batch_count) : batches.rows,
      .batches = static_cast<int32_t>(batch_count),
      .rows = static_cast<int32_t>(out.rows),
      .masked = masked,
      .row_alignment = batches.row_alignment,
      .token_tile = token_tile,
      .tiles = reserve_tiles(plan, out.rows * (masked ? batch_count : 1), batch_count, token_tile),
      .route = shared ? plan.scratch<int32_t>(out.rows) : nullptr,
      .zeroed_out = zeroes ? static_cast<char*>(out.data) : nullptr,
      .row_bytes = out.columns * formats::format_info(out.format).bits / 8,
      .row_stride_bytes = out.row_stride_bytes};
  const int64_t rows_per_block = zeroes ? kBatchThreads / 32 : 4 * kBatchThreads;
  const int64_t blocks = std::clamp<int64_t>(out.rows / rows_per_block, 1, plan.sms());
  plan.add(batch_kernel("counted_batches_kernel"), {blocks, kBatchThreads}, params);
  return {params.tiles, shared ? params.route : batches.route};
}

}  // namespace

BatchSchedule plan_batches(Plan& plan, const Batches& batches, int64_t batch_count,
                           const Matrix& out, int token_tile) {
  if (out.rows > INT32_MAX) {
    throw std::invalid_argument("gemm: out has " + std::to_string(out.rows) +
                                " rows, expected fewer than 2^31 with these batches");
  }
  return batches.kind == BatchKind::kTiles
             ? plan_tiled(plan, batches, batch_count, out, token_tile)
             : plan_counted(plan, batches, batch_count, out, token_tile);
}

}  // namespace narrowmm::cuda
