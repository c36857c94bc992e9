// Quantises rows by the recipe in numerics/formats/trait.h, for weights and for a GEMM's tokens.
#pragma once

#include "cuda/kernels/quantize/live_rows.cuh"
#include "cuda/kernels/quantize/quantize_chunk.cuh"

namespace narrowmm::stages {

// kWholeRows: the scale, or else the global scale, is measured over each row; a team then takes a
// whole row. kStored: kOut, or the 16-bit format that codes times narrow scales are widened to.
// kPlain: both matrices are row-major with rows in order, scales are linear, and there are no
// tiles.
template <Format kIn, Format kOut, Format kStored, bool kWholeRows, bool kPlain>
struct Quantizer {
  using Params = QuantizeParams;
  using F = formats::TraitOf<kOut>;
  using Raw = RawFloats<kIn, kChunkValues>;
  static constexpr int kThreadChunks = thread_chunks(kWholeRows);
  static constexpr bool kTiledScales = !kPlain;
  static constexpr bool kRowScale =
      F::kHasScales && (F::kGroupSize == formats::kWholeRow || (F::kGroupSizeVaries && kWholeRows));
  static constexpr int kBlocksPerSm =
      kPlain && kIn != Format::kFp32 && kStored == kOut && F::kBits == 8 ? 4 : 2;
  static constexpr bool kNarrowScale = F::kHasScales && F::Scale::kBits < 32;

  // The work of block `block` out of `blocks`.
  static void run(const Params& params, int64_t rows, int block, int blocks) {
    const int team = kWholeRows ? 1 << params.team_shift : kSegmentThreads;
    const int shift = kWholeRows ? params.team_shift : __ffs(kSegmentThreads) - 1;
    const int teams = blockDim.x >> shift;
    const int stride = team * kChunkValues;
    const int64_t items = rows * params.segments;
    for (int64_t base = int64_t{block} * teams; base < items; base += int64_t{blocks} * teams) {
      const int64_t item = base + (threadIdx.x >> shift);
      const int64_t candidate = kWholeRows ? item : item / params.segments;
      const Row row = item < items ? locate_row<!kPlain>(params.live, params.in, candidate) : Row{};
      if (!kWholeRows && !__any_sync(kAllLanes, row.live)) continue;
      int64_t column = (item - candidate * params.segments) * stride * kThreadChunks +
                       (threadIdx.x & (team - 1)) * kChunkValues - params.out.column_phase;

      Raw chunks[kThreadChunks];
      load(params, row, column, stride, chunks);
      GlobalScale global;
      uint32_t row_extent = 0;
      if constexpr (kWholeRows) {
        row_extent = max_over_threads(measure_row(params, row, column, stride, chunks), team);
        if (!__any_sync(kAllLanes, row.live)) continue;
        global = F::measure_global_scale(row_extent);
        if (!kRowScale && row.live && column == -params.out.column_phase) {
          params.row_scales[row.batch * params.in.rows + row.index] = global.decode;
        }
      } else if constexpr (F::kHasGlobalScale) {
        global = given_global_scale(params, row);
      }

      // Rows too long for the registers are read a second time.
      for (int64_t done = 0;;) {
#pragma unroll
        for (int i = 0; i < kThreadChunks; ++i) {
          const int64_t first = column + done + i * stride;
          if (i > 0 && !__any_sync(kAllLanes, first < params.stored_columns)) break;
          quantize(params, row, first, chunks[i], global, row_extent);
        }
        done += stride * kThreadChunks;
        if (!kWholeRows || done >= params.stored_columns + params.out.column_phase) break;
        load(params, row, column + done, stride, chunks);
      }
    }
  }

  static void load(const Params& params, const Row& row, int64_t column, int stride,
                   Raw (&chunks)[kThreadChunks]) {
#pragma unroll
    for (int i = 0; i < kThreadChunks; ++i) {
      const int64_t first = row.live ? column + i * stride : params.in.columns;
      if constexpr (kPlain) {
        chunks[i].load(address(params.in, row), first, params.in.columns);
      } else {
        const auto codes =
            read_chunk<formats::TraitOf<kIn>>(params.in, row.batch, row.index, first);
#pragma unroll
        for (int j = 0; j < Raw::kWords; ++j) chunks[i].words[j] = codes.words[j];
      }
    }
  }

  static char* address(const Matrix& matrix, const Row& row) {
    if (!kPlain) return row_address(matrix, row.batch, row.index);
    return static_cast<char*>(matrix.data) + row.batch * matrix.batch_stride_bytes +
           row.index * matrix.row_stride_bytes;
  }

  static int64_t scale_offset(const Matrix& out, const Row& row, int64_t column) {
    const int64_t scale_column = formats::scale_column_of<F>(out, column);
    if constexpr (kPlain) {
      return row.batch * out.scale_batch_stride + row.index * out.scale_row_stride +
             scale_column * out.scale_column_stride;
    } else {
      return formats::scale_offset(out, row.batch, formats::scale_row_of<F>(out, row.index),
                                   scale_column);
    }
  }

  template <bool kFiniteOnly>
  static uint32_t measure(const Raw& chunk) {
    uint32_t extent = 0;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      extent =
          at_least(extent, kFiniteOnly ? formats::finite_extent(chunk[i]) : F::extent(chunk[i]));
    }
    return extent;
  }

  // This thread's share of the row, of which `first` is already loaded.
  static uint32_t measure_row(const Params& params, const Row& row, int64_t column, int stride,
                              const Raw (&first)[kThreadChunks]) {
    uint32_t extent = 0;
#pragma unroll
    for (const Raw& chunk : first) extent = at_least(extent, measure<!kRowScale>(chunk));
    while (row.live && (column += stride * kThreadChunks) < params.in.columns) {
      Raw more[kThreadChunks];
      load(params, row, column, stride, more);
#pragma unroll
      for (const Raw& chunk : more) extent = at_least(extent, measure<!kRowScale>(chunk));
    }
    return extent;
  }

  static GlobalScale given_global_scale(const Params& params, const Row& row) {
    const float given = formats::read_per_batch(params.global_scale, row.scale_batch);
    if (params.global_kind == GlobalScaleKind::kDecode) return GlobalScale::from_decode(given);
    if (params.global_kind == GlobalScaleKind::kEncode) return GlobalScale::from_encode(given);
    return F::measure_global_scale(formats::to_bits(given));
  }

  // The whole warp calls this. Scales that span several rows are already in `out`.
  static BlockScale scale_chunk(const Params& params, const Row& row, int64_t column,
                                uint32_t extent, GlobalScale global) {
    const Matrix& out = params.out;
    const bool inside = row.live && column < out.columns;
    if constexpr (F::kGroupRows > 1) {
      const uint32_t code = inside ? formats::read_scale<F>(out, row.batch, row.index, column) : 0;
      return {code, inside ? F::Scale::decode(code) : 1.0f};
    } else if constexpr (F::kHasScales) {
      const int group = formats::group_size<F>(out);
      if (!kRowScale) extent = max_over_lanes(extent, group / kChunkValues);
      const BlockScale block = F::choose_scale(extent, global);
      const bool kept = kStored == kOut || !kNarrowScale;
      if (kept && inside && ((column + out.column_phase) & (group - 1)) == 0) {
        formats::store_code<typename F::Scale>(out.scales, scale_offset(out, row, column),
                                               block.code);
      }
      return block;
    } else {
      return F::choose_scale(extent, global);
    }
  }

  static void quantize(const Params& params, const Row& row, int64_t column, const Raw& raw,
                       GlobalScale global, uint32_t row_extent) {
    const uint32_t extent = kRowScale ? row_extent : measure<false>(raw);
    const BlockScale block = scale_chunk(params, row, column, extent, global);
    if (!row.live || column >= params.stored_columns) return;

    // Scales that rows share leave Inf out of their extents, but the division must see it.
    uint32_t largest = F::kGroupRows > 1 ? 0 : extent;
#pragma unroll
    for (int i = 0; i < kChunkValues && F::kGroupRows > 1; ++i) {
      largest = at_least(largest, formats::magnitude_bits(raw[i]));
    }
    const auto codes = encode_chunk<F>(raw, largest, block);
    char* destination = address(params.out, row);
    if constexpr (kStored == kOut) {
      codes.store_in_row(destination, column, params.stored_columns);
    } else {
      Floats<kChunkValues> values;
      const float scale = kNarrowScale ? F::Scale::decode(block.code) : 1.0f;
#pragma unroll
      for (int i = 0; i < kChunkValues; ++i) values[i] = F::decode(codes[i]) * scale;
      store_floats(kStored, destination, column, params.stored_columns, values);
    }
  }
};

template <class Job>
__global__ void __launch_bounds__(kRowThreads, Job::kBlocksPerSm)
    quantize_kernel(const __grid_constant__ QuantizeParams params) {
  const int64_t rows = begin_rows(params.order, params.live, params.in);
  Job::run(params, rows, blockIdx.x, gridDim.x);
  if constexpr (Job::kTiledScales) clear_scale_padding<typename Job::F>(params.out);
  end_rows(params.order);
}

}  // namespace narrowmm::stages
