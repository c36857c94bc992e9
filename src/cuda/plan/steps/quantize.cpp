// Plans quantising and dequantising.
#include <algorithm>
#include <bit>
#include <stdexcept>

#include "cuda/plan/backend.h"
#include "cuda/plan/steps/support.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

constexpr const char* kMeasureHeader = "cuda/kernels/quantize/measure.cuh";
constexpr int64_t kFewRows = 256;

int64_t candidate_rows(const Matrix& matrix, const RowSelection& live) {
  if (live.tiles.entries != nullptr) return int64_t{live.tiles.capacity} * live.token_tile;
  return matrix.batches * matrix.rows;
}

void add_global_scale_step(Plan& plan, const Matrix& out, bool finish) {
  plan.add(stage_kernel(kMeasureHeader, "global_scale_kernel", out.format, finish),
           {divide_up(out.batches, kRowThreads), kRowThreads}, out);
}

void add_matrix_extents(Plan& plan, const Matrix& in, const Matrix& out) {
  const int64_t chunks = in.batches * in.rows * divide_up(in.columns, kChunkValues);
  const int64_t blocks_per_batch = divide_up(row_launch(plan, chunks).blocks, in.batches);
  add_global_scale_step(plan, out, false);
  plan.add(stage_kernel(kMeasureHeader, "measure_matrix_kernel", in.format),
           {blocks_per_batch * in.batches, kRowThreads}, MatrixPair{in, out});
}

void add_block_scales(Plan& plan, const Matrix& in, const Matrix& out) {
  plan.add(stage_kernel(kMeasureHeader, "measure_blocks_kernel", in.format, out.format),
           {out.batches * formats::scale_rows(out) * formats::scale_columns(out), kRowThreads},
           MatrixPair{in, out});
}

void quantize_rows(Plan& plan, const Matrix& in, const Matrix& out, GlobalScaleKind kind,
                   const RowSelection& live) {
  const formats::FormatInfo info = formats::format_info(out.format);
  if (!info.is_quantized()) return add_dequantize(plan, {.in = in, .out = out, .live = live});
  if (info.bits == 4 && out.column_phase % 2 != 0) {
    throw std::invalid_argument("quantize: out.column_phase is " +
                                std::to_string(out.column_phase) +
                                ", expected an even number for a 4-bit format on the GPU");
  }
  if (info.group_rows > 1) add_block_scales(plan, in, out);
  const QuantizeParams params{.in = in,
                              .out = out,
                              .stored_columns = out.columns,
                              .live = live,
                              .global_scale = {1, out.global_scale, out.global_scale_stride},
                              .global_kind = kind};
  add_quantize(plan, make_quantize_job(params, out.format));
}

bool is_aligned_matrix(const Matrix& matrix) {
  return is_plain(matrix) && matrix.batches == 1 && matrix.column_phase == 0 &&
         is_aligned(matrix.data) && matrix.row_stride_bytes % 16 == 0;
}

// Null unless AlignedQuantizer can do the work.
std::optional<QuantizeJob> make_aligned_job(const QuantizeParams& params) {
  constexpr int kGroupBlockThreads = 128;
  const Matrix& in = params.in;
  const formats::FormatInfo info = formats::format_info(params.out.format);
  const bool per_row = info.fp8_scaling == formats::Fp8Scaling::kRow;
  const int64_t chunks = in.columns / kChunkValues;
  const bool fits = per_row ? in.columns % kChunkValues == 0 && chunks <= kMostAlignedThreads
                            : info.fp8_scaling == formats::Fp8Scaling::kGroup &&
                                  in.columns % info.group_size == 0;
  if (!fits || chunks == 0 || in.rows * chunks > INT32_MAX || in.format == Format::kFp32 ||
      !is_aligned_matrix(in) || !is_aligned_matrix(params.out) ||
      params.live.per_batch != nullptr || params.live.tiles.entries != nullptr) {
    return std::nullopt;
  }
  const int threads = per_row ? static_cast<int>(divide_up(chunks, 32) * 32) : kGroupBlockThreads;
  return QuantizeJob{stage_type("AlignedQuantizer", in.format, params.out.format), params,
                     in.rows * (per_row ? threads : chunks), threads, per_row};
}

}  // namespace

QuantizeJob support::make_quantize_job(const QuantizeParams& params, Format stored) {
  if (stored == params.out.format) {
    if (std::optional<QuantizeJob> job = make_aligned_job(params)) return *job;
  }
  const formats::FormatInfo info = formats::format_info(params.out.format);
  const bool whole_rows =
      params.row_scales != nullptr ||
      (info.has_scales() && formats::group_size(params.out) == formats::kWholeRow);
  // A few rows finish sooner with a thread for every chunk.
  const int64_t rows = candidate_rows(params.in, params.live);
  const int chunks = rows <= kFewRows ? 1 : thread_chunks(whole_rows);
  const int64_t row_threads =
      divide_up(params.stored_columns + params.out.column_phase, int64_t{kChunkValues} * chunks);
  const auto team = std::bit_ceil(static_cast<unsigned>(
      whole_rows ? std::clamp<int64_t>(row_threads, kSegmentThreads, kRowThreads)
                 : kSegmentThreads));
  const bool plain =
      is_plain(params.in) && is_plain(params.out) && params.live.tiles.entries == nullptr;
  QuantizeJob job{
      stage_type("Quantizer", params.in.format, params.out.format, stored, whole_rows, plain),
      params};
  job.params.team_shift = std::countr_zero(team);
  job.params.segments = whole_rows ? 1 : static_cast<int32_t>(divide_up(row_threads, team));
  job.threads = rows * job.params.segments * team;
  return job;
}

void support::add_quantize(Plan& plan, const QuantizeJob& job) {
  if (job.block_threads != 0) {
    const int sm_threads = plan.card().hopper ? 2048 : 1024;
    return plan.add(stage_kernel("cuda/kernels/quantize/quantize_aligned.cuh",
                                 "quantize_aligned_kernel", job.quantizer),
                    row_launch(plan, job.threads, job.params.live, job.block_threads, sm_threads),
                    job.params);
  }
  plan.add(stage_kernel("cuda/kernels/quantize/quantize.cuh", "quantize_kernel", job.quantizer),
           row_launch(plan, job.threads, job.params.live), job.params);
}

void support::add_dequantize(Plan& plan, const DequantizeParams& params) {
  const int64_t chunks =
      candidate_rows(params.in, params.live) * divide_up(params.in.columns, kChunkValues);
  plan.add(
      stage_kernel("cuda/kernels/quantize/dequantize.cuh", "dequantize_kernel", params.in.format),
      row_launch(plan, chunks, params.live), params);
}

void plan_quantize(Plan& plan, const Matrix& in, const Matrix& out,
                   const QuantizeOptions& options) {
  const bool measure = options.measure_global_scale && out.global_scale != nullptr &&
                       formats::format_info(out.format).has_global_scale;
  const auto given =
      options.global_scale_encodes ? GlobalScaleKind::kEncode : GlobalScaleKind::kDecode;
  if (measure) add_matrix_extents(plan, in, out);
  quantize_rows(plan, in, out, measure ? GlobalScaleKind::kExtent : given, {});
  if (measure) add_global_scale_step(plan, out, true);
  if (!options.search) return;
  plan.add(stage_kernel("cuda/kernels/quantize/search.cuh", "search_kernel", in.format, out.format),
           row_launch(plan, out.batches * out.rows * formats::scale_columns(out)),
           MatrixPair{in, out});
}

void plan_quantize_output(Plan& plan, const Matrix& in, const Matrix& out, const TileTable& tiles,
                          int token_tile) {
  const formats::FormatInfo info = formats::format_info(out.format);
  if (tiles.entries != nullptr && info.group_rows > 1) {
    throw std::invalid_argument(std::string("gemm: out is ") + info.name +
                                ", whose scales would span batches; expected a format with scales "
                                "along one row, such as fp8_group");
  }
  quantize_rows(plan, in, out, GlobalScaleKind::kDecode,
                {.tiles = tiles, .token_tile = token_tile});
}

void quantize(const Context& context, const Matrix& in, const Matrix& out,
              const QuantizeOptions& options) {
  Plan plan(context);
  plan_quantize(plan, in, out, options);
  plan.run();
}

void dequantize(const Context& context, const Matrix& in, const Matrix& out) {
  Plan plan(context);
  add_dequantize(plan, {.in = in, .out = out});
  plan.run();
}

}  // namespace narrowmm::cuda
