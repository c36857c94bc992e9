// Turns a caller's row counts or tile tables, which may hold anything, into a trusted tile table.
#pragma once

#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/common/tile_table.cuh"
#include "cuda/kernels/ptx/dependent_launch.cuh"
#include "cuda/kernels/route/batches_params.h"

namespace narrowmm::stages {

// Warp `warp` of `warps` helps to zero rows [begin, end).
inline void zero_rows(const CountedBatchParams& params, int64_t begin, int64_t end, int warp,
                      int warps) {
  for (int64_t row = begin + warp; row < end; row += warps) {
    char* bytes = params.zeroed_out + row * params.row_stride_bytes;
    const int64_t vectors = is_aligned(bytes, 16) ? params.row_bytes / 16 : 0;
    for (int64_t i = lane_index(); i < vectors; i += kWarpLanes) {
      reinterpret_cast<uint4*>(bytes)[i] = {};
    }
    for (int64_t i = vectors * 16 + lane_index(); i < params.row_bytes; i += kWarpLanes) {
      bytes[i] = 0;
    }
  }
}

struct RowSpan {
  int32_t first;
  int32_t end;
  int32_t padded_end;
};

// The grid shares the work of filling `route` and the padding for one span per thread.
inline void fill_spans(const CountedBatchParams& params, RowSpan own, int count) {
  __shared__ RowSpan spans[kBatchThreads];
  spans[threadIdx.x] = own;
  __syncthreads();
  for (int i = blockIdx.x; i < count; i += gridDim.x) {
    const RowSpan span = spans[i];
    if (params.zeroed_out)
      zero_rows(params, span.end, span.padded_end, warp_index(), block_warps());
    if (!params.route) continue;
    for (int64_t row = threadIdx.x; row < span.end - span.first; row += blockDim.x) {
      params.route[span.first + row] = static_cast<int32_t>(row);
    }
  }
}

// Every block works out all the offsets, and writes its share of the results.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    counted_batches_kernel(const __grid_constant__ CountedBatchParams params) {
  wait_for_predecessor();
  release_successor();
  const int64_t limit = params.rows;
  int64_t used_rows = 0;
  int used_tiles = 0;
  for (int first = 0; first < params.batches; first += kThreads) {
    const int batch = first + threadIdx.x;
    const int count = batch < params.batches ? clamped(params.counts[batch], 0, params.rows) : 0;
    RowSpan span{0, count, count};
    if (!params.masked) {
      const int64_t padded = int64_t{tiles_for(count, params.row_alignment)} * params.row_alignment;
      const Scan scan = block_scan(padded);
      const auto row = [&](int64_t offset) {
        return static_cast<int32_t>(at_most(used_rows + scan.before + offset, limit));
      };
      span = {row(0), row(count), row(padded)};
      used_rows = at_most(used_rows + scan.total, limit);
      __syncthreads();
    }
    const Scan tiles = block_scan(tiles_for(span.end - span.first, params.token_tile));
    write_tiles(params.tiles.entries + used_tiles + tiles.before, batch, span.first,
                span.end - span.first, params.token_tile, blockIdx.x, gridDim.x);
    used_tiles += static_cast<int>(tiles.total);
    if (params.route || (params.zeroed_out && params.row_alignment > 1)) {
      fill_spans(params, span, at_most(params.batches - first, kThreads));
    }
    __syncthreads();
  }
  close_table(params.tiles, used_tiles, grid_thread(), grid_threads());
  if (params.zeroed_out) {
    zero_rows(params, used_rows, limit, grid_thread() / kWarpLanes, grid_threads() / kWarpLanes);
  }
}

struct Run {
  int32_t batch;
  int32_t first_row;
  int32_t rows;
};

// One block. Neighbouring tiles of a batch merge into a run, which our own token tile cuts anew.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    tiled_batches_kernel(const __grid_constant__ TiledBatchParams params) {
  __shared__ int32_t continued_batch[kThreads];  // -1 unless the tile is full
  __shared__ Run runs[kThreads];
  wait_for_predecessor();
  release_successor();
  const int live_tiles = clamped(*params.live_tiles, 0, params.max_tiles);
  const int thread = threadIdx.x;
  int used_tiles = 0;
  for (int64_t first = 0; first < live_tiles; first += kThreads) {
    const int64_t tile = first + thread;
    const int64_t first_row = tile * params.tile_rows;
    const int batch = tile < live_tiles ? params.tile_batch[tile] : -1;
    int rows = 0;
    if (batch >= 0 && batch < params.batches) {
      const int64_t end = at_most(params.tile_limit[tile], params.rows);
      rows = static_cast<int>(clamped<int64_t>(end - first_row, 0, params.tile_rows));
    }
    continued_batch[thread] = rows == params.tile_rows ? batch : -1;
    runs[thread] = {};
    __syncthreads();

    const bool starts_run = rows > 0 && (thread == 0 || continued_batch[thread - 1] != batch);
    const int run = static_cast<int>(block_scan(starts_run).before) + starts_run - 1;
    if (starts_run) {
      runs[run].batch = batch;
      runs[run].first_row = static_cast<int32_t>(first_row);
    }
    if (rows > 0) atomicAdd(&runs[run].rows, rows);
    __syncthreads();

    const Run own = runs[thread];
    const Scan tiles = block_scan(tiles_for(own.rows, params.token_tile));
    write_tiles(params.tiles.entries + used_tiles + tiles.before, own.batch, own.first_row,
                own.rows, params.token_tile);
    used_tiles += static_cast<int>(tiles.total);
  }
  close_table(params.tiles, used_tiles, thread, kThreads);
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    upload_kernel(const __grid_constant__ UploadParams params) {
  wait_for_predecessor();
  release_successor();
  for (int i = threadIdx.x; i < params.count; i += kThreads) {
    params.destination[i] = params.values[i];
  }
}

}  // namespace narrowmm::stages
