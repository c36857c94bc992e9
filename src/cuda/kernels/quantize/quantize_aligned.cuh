// Quantises a layer's usual tokens: one aligned 16-bit matrix of whole chunks, to E4M3 with FP32
// scales along its rows. The result is Quantizer's, from far fewer instructions and registers.
#pragma once

#include "cuda/kernels/quantize/quantize.cuh"

namespace narrowmm::stages {

// For a dispatch kernel whose tokens stay as they are.
struct NoQuantizer {
  static void run(const QuantizeParams&, int64_t, int, int) {}
};

// A thread takes one chunk in each step. With a scale per row, a block's step is one row.
template <Format kIn, Format kOut>
struct AlignedQuantizer {
  using F = formats::TraitOf<kOut>;
  using Raw = RawFloats<kIn, kChunkValues>;
  static constexpr bool kRowScale = F::kGroupSize == formats::kWholeRow;
  static constexpr int kGroupChunks = F::kGroupSize / kChunkValues;

  // The work of block `block` out of `blocks`, from the last row back: that one is likeliest to be
  // in L2. With `waits`, a step without data comes first and fills the instruction cache, and only
  // then does the block wait for its predecessor.
  static void run(const QuantizeParams& params, int64_t rows, int block, int blocks,
                  bool waits = false) {
    const auto row_chunks = static_cast<unsigned>(params.in.columns / kChunkValues);
    const unsigned chunks = static_cast<unsigned>(rows) * row_chunks;
    const int steps = kRowScale ? rows : (chunks + blockDim.x - 1) / blockDim.x;
    const int first = steps - 1 - block;
    if (first < 0) return;
#pragma unroll 1
    for (int step = waits ? first + blocks : first; step >= 0; step -= blocks) {
      const unsigned item = step * blockDim.x + threadIdx.x;
      const unsigned row = kRowScale ? step : item / row_chunks;
      const unsigned chunk = kRowScale ? threadIdx.x : item - row * row_chunks;
      bool live = step <= first && (kRowScale ? chunk < row_chunks : item < chunks);
      if (params.slots != nullptr) {
        const bool wanted = has_slot(params, row, kRowScale || live);
        if (!__any_sync(kAllLanes, wanted)) continue;
        live &= wanted;
      }
      const char* source = static_cast<const char*>(params.in.data) +
                           row * params.in.row_stride_bytes + chunk * sizeof(Raw);
      if (waits && step == first) wait_for_predecessor();
      Raw raw{};
      if (live) load_words<true>(raw.words, source);
      quantize(params.out, raw, row, chunk, live);
    }
  }

  // Eight lanes that share a row look together. The sorting may be rewriting the slots, but keeps
  // their signs.
  static bool has_slot(const QuantizeParams& params, unsigned row, bool live) {
    bool found = false;
#pragma unroll 1
    for (int slot = threadIdx.x % 8; live && slot < params.slots_per_row; slot += 8)
      found |= __ldcg(params.slots + int64_t{row} * params.slots_per_row + slot) >= 0;
    return (__ballot_sync(kAllLanes, found) >> (threadIdx.x & 24) & 255) != 0;
  }

  static void quantize(const Matrix& out, const Raw& raw, unsigned row, unsigned chunk, bool live) {
    const uint32_t extent = kRowScale ? max_over_block(measure_narrow(raw))
                                      : max_over_lanes(measure_narrow(raw), kGroupChunks);
    const BlockScale scale = F::choose_scale(extent, {});
    char* destination =
        static_cast<char*>(out.data) + row * out.row_stride_bytes + chunk * kChunkValues;
    if (live && chunk % kGroupChunks == 0) {
      static_cast<uint32_t*>(
          out.scales)[row * out.scale_row_stride + chunk / kGroupChunks * out.scale_column_stride] =
          scale.code;
    }
    if (divides_by_reciprocal(scale.factor, extent)) {
      const Chunk<8> codes = encode_quotients<F>(raw, scale.factor);
      if (live) codes.store(destination);
    } else if (live) {
      store_one_by_one(raw, scale, destination);
    }
  }

  static void store_one_by_one(Raw raw, BlockScale scale, char* destination) {
#pragma unroll 1
    for (int i = 0; i < kChunkValues; ++i) {
      destination[i] = static_cast<char>(F::encode(raw[0], scale));
#pragma unroll
      for (int j = 0; j < Raw::kWords; ++j) {
        raw.words[j] = raw.words[j] >> 16 | raw.words[(j + 1) % Raw::kWords] << 16;
      }
    }
  }
};

// At 32 registers, an SM holds all the threads it can, and a waiting block fits beside most GEMMs.
template <class Job>
__global__ void __launch_bounds__(kMostAlignedThreads, NARROWMM_HOPPER ? 4 : 2)
    quantize_aligned_kernel(const __grid_constant__ QuantizeParams params) {
  if (params.order == LaunchOrder::kWaitFirst) wait_for_predecessor();
  release_successor();
  if (params.order == LaunchOrder::kWaitLast) prepare_early_reads();
  // See begin_rows() on reading the total early. Blocks without rows leave at once.
  Job::run(params, count_rows(params.live, params.in), blockIdx.x, gridDim.x,
           params.order == LaunchOrder::kReleaseFirst);
  if (blockIdx.x == 0) wait_for_predecessor();
}

}  // namespace narrowmm::stages
