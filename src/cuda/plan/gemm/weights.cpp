#include "cuda/plan/gemm/weights.h"

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "cuda/plan/steps/support.h"
#include "numerics/addressing.h"

namespace narrowmm::cuda {
namespace {

using formats::format_info;
using support::is_aligned;

int64_t row_bytes(const Matrix& m) {
  return m.columns * format_info(m.format).bits / (m.layout == Layout::kSparse ? 16 : 8);
}

bool scales_run_along_rows(const Matrix& m) {
  return format_info(m.format).has_scales() && formats::group_size(m) != formats::kWholeRow;
}

int32_t leading_columns(const Matrix& m) {
  if (formats::is_packed(m.layout)) return packed::leading_columns(m.column_phase);
  return scales_run_along_rows(m) ? m.column_phase % formats::group_size(m) : 0;
}

// The most columns, up to a chunk, that always lie under one scale, counted from a chunk's start.
int columns_per_packed_scale(const Matrix& m, Format element) {
  const int columns = std::gcd(formats::group_size(m), chunk_columns_of(element));
  return std::gcd(columns, m.column_phase - packed::leading_columns(m.column_phase));
}

bool is_readable(const Card& card, const Matrix& m, Format element) {
  const formats::FormatInfo info = format_info(m.format);
  if (!is_aligned(m.data) || m.batch_stride_bytes % 16 != 0) return false;
  if (formats::is_packed(m.layout)) {
    return (m.layout == Layout::kPacked8) == (element == formats::kE4m3Element) &&
           m.row_map.step == 1 && m.row_map.shuffle == 0;
  }
  if (info.has_zero_points) return false;  // they are read only from the packed layout
  if (m.layout == Layout::kColumnMajor || m.row_stride_bytes % 16 != 0 || m.row_stride_bytes <= 0 ||
      m.row_stride_bytes > kMostRowStrideBytes || m.batch_stride_bytes < 0 ||
      leading_columns(m) * info.bits % 128 != 0) {
    return false;
  }
  if (m.layout == Layout::kSparse) {
    return card.hopper && info.has_sparse_mma() && info.bits == format_info(element).bits &&
           row_bytes(m) % (kChunkBytes / 2) == 0 && is_aligned(m.metadata, 4);
  }
  if (m.layout == Layout::kBlockMajor &&
      (row_bytes(m) % formats::kBlockMajorBytes != 0 || leading_columns(m) != 0 ||
       (m.batches > 1 && m.batch_stride_bytes % m.row_stride_bytes != 0))) {
    return false;
  }
  if (!scales_run_along_rows(m)) return true;
  // A scale that fills one of the loader's 4-byte copies can have any stride, but not be in a tile.
  if (m.scale_layout != ScaleLayout::kLinear) {
    return info.scale_bytes != 4 && is_aligned(m.scales, 4) && m.scale_batch_stride % 4 == 0;
  }
  return info.scale_bytes == 4 || m.scale_column_stride == 1 || formats::scale_columns(m) == 1;
}

// The loader finds both projections' rows and scales by the first one's rules.
bool are_alike(const Matrix& a, const Matrix& b) {
  const bool same_blocks =
      a.layout != Layout::kBlockMajor ||
      (a.row_stride_bytes == b.row_stride_bytes && a.batch_stride_bytes == b.batch_stride_bytes);
  const bool same_steps =
      a.row_map.step == b.row_map.step &&
      (a.row_map.step == 1 || (a.data == b.data && a.row_stride_bytes == b.row_stride_bytes &&
                               a.batch_stride_bytes == b.batch_stride_bytes));
  return a.layout == b.layout && same_blocks && same_steps && a.scale_layout == b.scale_layout &&
         a.scale_column_stride == b.scale_column_stride &&
         (a.batch_stride_bytes == 0) == (b.batch_stride_bytes == 0);
}

// A copy in scratch that the kernel can read: packed if it can be, else row-major and aligned.
Matrix plan_copy(Plan& plan, const Matrix& in, Format element) {
  const formats::FormatInfo info = format_info(in.format);
  Matrix out = in;
  out.row_map = {};
  out.scale_layout = ScaleLayout::kLinear;
  out.metadata = nullptr;
  if (info.is_packable()) {
    out.layout = element == formats::kE4m3Element ? Layout::kPacked8 : Layout::kPacked16;
    out.packed_version = packed::kVersion;
    out.batch_stride_bytes = formats::packed_matrix_bytes(out);
  } else {
    out.layout = Layout::kRowMajor;
    out.row_stride_bytes = (row_bytes(out) + 15) / 16 * 16;
    out.batch_stride_bytes = out.rows * out.row_stride_bytes;
    out.scale_column_stride = 1;
    out.scale_row_stride = formats::scale_columns(out);
    out.scale_batch_stride = formats::scale_rows(out) * out.scale_row_stride;
    out.scales = plan.scratch<std::byte>(out.batches * out.scale_batch_stride * info.scale_bytes);
  }
  out.data = plan.scratch<std::byte>(out.batches * out.batch_stride_bytes);
  plan_convert(plan, in, out);
  if (in.batches == 1) out.batch_stride_bytes = out.scale_batch_stride = 0;
  return out;
}

int side_alignment(const Matrix& m) {
  const formats::FormatInfo info = format_info(m.format);
  auto address_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(m.metadata)) | m.columns / 8;
  if (m.layout != Layout::kSparse) {
    if (formats::is_packed(m.layout) || !scales_run_along_rows(m)) return 1;
    const int least = info.scale_bytes == 4 ? 4 : 1;
    if (m.column_phase >= formats::group_size(m)) return least;
    if (m.scale_layout != ScaleLayout::kLinear) return 4;
    if (info.group_rows > 1 || m.scale_column_stride != 1) return least;
    address_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(m.scales)) |
                   (m.scale_row_stride | m.scale_batch_stride) * info.scale_bytes;
  }
  const bool strides_ascend =
      m.layout == Layout::kSparse ||
      (m.scale_row_stride > 0 && (m.batches == 1 || m.scale_batch_stride > 0));
  if (address_bits % 16 == 0 && m.row_map.step == 1 && m.row_map.shuffle == 0 && strides_ascend)
    return 16;
  return address_bits % 4 == 0 ? 4 : 1;
}

// Whole tiles have no padding columns, whose values could be NaN.
bool has_whole_scale_tiles(const Matrix& m) {
  return m.scale_layout == ScaleLayout::k128x4 && !formats::is_packed(m.layout) &&
         scales_run_along_rows(m) && format_info(m.format).scale_bytes == 1 &&
         m.column_phase == 0 && formats::scale_columns(m) % 4 == 0 && is_aligned(m.scales) &&
         m.scale_batch_stride % 16 == 0;
}

WeightOperand operand_of(const Projection& projection) {
  WeightOperand operand{projection.weights, projection.bias, projection.channel_scale,
                        projection.weights.row_map};
  Matrix& m = operand.matrix;
  if (m.batches == 1) m.batch_stride_bytes = m.scale_batch_stride = 0;
  return operand;
}

TensorMapShape box_shape(const Matrix& m, const GemmGeometry& geometry) {
  const int64_t batches = m.batch_stride_bytes == 0 ? 1 : m.batches;
  TensorMapShape shape{
      m.data,
      {row_bytes(m), formats::stored_rows(m), batches},
      {m.row_stride_bytes, batches == 1 ? m.row_stride_bytes : m.batch_stride_bytes},
      {geometry.box_bytes, geometry.rows / 2, 1},
      geometry.box_bytes};
  if (m.layout == Layout::kBlockMajor) {  // the third dimension counts the blocks of all batches
    constexpr int kBytes = formats::kBlockMajorBytes;
    shape.sizes[0] = kBytes;
    shape.sizes[2] =
        (batches - 1) * m.batch_stride_bytes / m.row_stride_bytes + row_bytes(m) / kBytes;
    shape.strides_bytes = {kBytes, m.row_stride_bytes};
  }
  return shape;
}

TensorMapShape side_box_shape(const Matrix& m, const GemmGeometry& geometry) {
  const bool sparse = m.layout == Layout::kSparse;
  const int item_bytes = format_info(m.format).scale_bytes;
  const int64_t bytes = sparse ? m.columns / 8 : formats::scale_columns(m) * item_bytes;
  const int64_t row_stride = sparse ? bytes : m.scale_row_stride * item_bytes;
  const int64_t batch_stride = sparse ? m.rows * bytes : m.scale_batch_stride * item_bytes;
  return {sparse ? m.metadata : m.scales,
          {bytes, m.rows, m.batches},
          {row_stride, m.batches == 1 ? row_stride : batch_stride},
          {geometry.side_units * geometry.side_unit_bytes, geometry.rows / 2, 1},
          0};
}

}  // namespace

Format mma_element(const Card& card, const Matrix& weights, Format tokens) {
  if (!format_info(tokens).is_quantized()) return tokens;
  // FP8 arithmetic takes FP32 scales or none: others have to be multiplied into 16-bit values.
  const bool fp8 =
      card.kernels_use_fp8() && !formats::is_narrow(weights) && format_info(tokens).runs_in_fp8() &&
      (format_info(weights.format).runs_in_fp8() || weights.layout == Layout::kPacked8);
  return fp8 ? formats::kE4m3Element : Format::kBf16;
}

GemmWeights plan_weights(Plan& plan, const Projection* gate, const Projection& up, Format element) {
  GemmWeights weights;
  weights.operands[0] = operand_of(gate != nullptr ? *gate : up);
  weights.operands[1] = operand_of(up);
  Matrix& first = weights.operands[0].matrix;
  Matrix& second = weights.operands[1].matrix;
  weights.converted = !is_readable(plan.card(), first, element) ||
                      !is_readable(plan.card(), second, element) || !are_alike(first, second) ||
                      (gate == nullptr && first.row_map.step != 1);
  if (weights.converted) {
    second = plan_copy(plan, second, element);
    first = gate != nullptr ? plan_copy(plan, first, element) : second;
  }
  weights.one_matrix = gate == nullptr || first.row_map.step == 2;
  weights.side_alignment = std::min(side_alignment(first), side_alignment(second));
  if (plan.card().hopper && weights.one_matrix && first.scales == second.scales &&
      first.scale_batch_stride == second.scale_batch_stride && has_whole_scale_tiles(first)) {
    weights.side_alignment = kScaleTileBytes;
  }
  if (plan.card().hopper && first.row_map.shuffle == 32 && second.row_map.shuffle == 32 &&
      formats::stored_rows(first) % 32 == 0) {
    weights.row_runs = row_runs(first.row_map.step);
  }
  weights.leading_columns = leading_columns(first);
  weights.group_size = formats::group_size(first);
  if (formats::is_packed(first.layout)) {
    weights.source = WeightSource::kPacked;
    weights.group_size =
        format_info(first.format).decode_rounds ? columns_per_packed_scale(first, element) : 0;
  }
  if (first.layout == Layout::kSparse) weights.source = WeightSource::kSparse;
  return weights;
}

void describe_weights(const GemmWeights& weights, GemmParams& params) {
  const Matrix& m = weights.matrix();
  params.one_matrix = weights.one_matrix;
  params.leading_columns = weights.leading_columns;
  params.columns = static_cast<int32_t>(m.columns);
  params.boxes_per_batch = m.batch_stride_bytes == 0 ? 0 : 1;
  if (m.layout == Layout::kBlockMajor) {
    params.boxes_per_batch = static_cast<int32_t>(m.batch_stride_bytes / m.row_stride_bytes);
  }
  params.exponents_offset = formats::packed_exponents_offset(m);
  std::ranges::copy(weights.operands, params.weights);
}

std::vector<MapField> weight_maps(const GemmWeights& weights, const GemmGeometry& geometry,
                                  bool fetches_lines) {
  std::vector<MapField> maps;
  const auto add = [&](size_t offset, auto shape_of) {
    maps.push_back(
        {offset, TensorMap(shape_of(weights.matrix(), geometry)), weights.one_matrix ? 2 : 1});
    if (weights.one_matrix) return;
    maps.push_back(
        {offset + kTensorMapBytes, TensorMap(shape_of(weights.operands[1].matrix, geometry))});
  };
  if (weights.source != WeightSource::kPacked) {
    add(offsetof(GemmParams, tensor_maps), [&](const Matrix& each, const GemmGeometry& tile) {
      TensorMapShape shape = box_shape(each, tile);
      shape.row_runs = weights.row_runs;
      shape.fetches_lines = fetches_lines;
      return shape;
    });
  }
  if (geometry.side_in_boxes) add(offsetof(GemmParams, side_maps), side_box_shape);
  return maps;
}

}  // namespace narrowmm::cuda
