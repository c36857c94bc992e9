// Dense, batched and grouped GEMM: out = x * weights^T for each batch, with a fused epilogue.
#pragma once

#include <string>
#include <vector>

#include "narrowmm/activation.h"
#include "narrowmm/context.h"
#include "narrowmm/matrix.h"

namespace narrowmm {

// v = dot(x row, weight row) * token scale * channel_scale + bias, all in FP32.
// The two vectors are indexed by stored row, so they follow weights.row_map.
struct Projection {
  Matrix weights;  // [batches, n, k]
  Vector bias;
  Vector channel_scale;
};

enum class BatchKind : int32_t {
  // out is [batches, rows, n]; x is [batches, rows, k], or [1, rows, k] if shared.
  kUniform,
  // The same, but only the first rows[b] rows of batch b are read and written.
  kMasked,
  // x and out are single matrices. Batch b owns rows[b] rows, from the sum of the earlier counts,
  // each rounded up to row_alignment.
  kRagged,
  // x and out are single matrices. Tile i < *live_tiles is rows [i * tile_rows, tile_limit[i]) of
  // batch tile_batch[i].
  kTiles,
};

// Which rows meet which weights. Device values are clamped to the buffers, never trusted.
struct Batches {
  BatchKind kind = BatchKind::kUniform;
  const int32_t* rows = nullptr;       // on the device
  const int32_t* host_rows = nullptr;  // or on the host, read during the call
  int32_t row_alignment = 1;

  const int32_t* tile_batch = nullptr;
  const int32_t* tile_limit = nullptr;
  const int32_t* live_tiles = nullptr;
  int32_t tile_rows = 0;
  int32_t max_tiles = 0;

  // kRagged and kTiles only.
  const int32_t* route = nullptr;  // output row -> row of x; an index outside x reads zeros
  bool shared_x = false;           // kRagged: every batch reads x from its first row
  bool zero_spare_rows = false;    // kRagged: rows of out that no batch owns get zeros
};

struct GemmOptions {
  bool batch_invariant = false;  // a row's bits do not depend on the other rows
  bool fast_accum = false;       // FP8 sums stay in the tensor cores' 14 bits
  std::string config;            // one of gemm_configs(), or empty to choose
};

struct GemmArgs {
  Matrix x;         // row-major, any format
  Projection up;    // the only projection, unless the activation is gated
  Projection gate;  // same format, layout and shape as `up`
  Batches batches;
  Vector token_scale;  // per row of x
  Activation activation;
  PerBatch output_scale{1};  // multiplies the activation's result
  Matrix out;                // row-major, any format; a global scale is read, not measured
  GemmOptions options;
};

// Enough for any config, any device-side row counts, and any strides and alignment of x and out.
int64_t gemm_workspace_bytes(const Context& context, const GemmArgs& args);
void gemm(const Context& context, const GemmArgs& args, Workspace workspace = {});

// Compiles and loads what gemm() needs for these arguments, with any such x and out.
void prepare_gemm(const Context& context, const GemmArgs& args);

// The valid configs, best first by the cost model.
std::vector<std::string> gemm_configs(const Context& context, const GemmArgs& args);

// The thread blocks that the main kernel launches.
int64_t gemm_grid_blocks(const Context& context, const GemmArgs& args);

}  // namespace narrowmm
