// The tile table for the experts of one slab.
#pragma once

#include "cuda/kernels/backward/params.h"
#include "cuda/kernels/common/tile_table.cuh"
#include "cuda/kernels/ptx/dependent_launch.cuh"

namespace narrowmm::stages {

// One block. The experts before the slab take rows, but no tiles.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    slab_tiles_kernel(const __grid_constant__ SlabTilesParams params) {
  wait_for_predecessor();
  release_successor();
  int used_rows = 0;
  int used_tiles = 0;
  for (int first = 0; first < params.end_batch; first += kThreads) {
    const int batch = first + threadIdx.x;
    const int count = batch < params.end_batch ? params.counts[batch] : 0;
    const int own = batch < params.first_batch ? 0 : count;
    const Scan rows = block_scan(count);
    __syncthreads();
    const Scan tiles = block_scan(tiles_for(own, params.token_tile));
    __syncthreads();
    write_tiles(params.tiles.entries + used_tiles + tiles.before, batch - params.first_batch,
                used_rows + static_cast<int>(rows.before), own, params.token_tile);
    used_rows += static_cast<int>(rows.total);
    used_tiles += static_cast<int>(tiles.total);
  }
  close_table(params.tiles, used_tiles, threadIdx.x, kThreads);
}

}  // namespace narrowmm::stages
