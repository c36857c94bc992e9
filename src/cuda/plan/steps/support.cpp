#include "cuda/plan/steps/support.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <stdexcept>

#include "numerics/formats/format_list.h"

namespace narrowmm::cuda::support {
namespace {

constexpr int kMostBlocksPerSm = 32;
constexpr int kQueuedWaves = 8;

int64_t most_tiles(int64_t rows, int64_t runs, int token_tile) {
  const int64_t first_rows = std::min(rows, runs);
  return std::max<int64_t>(first_rows + (rows - first_rows) / token_tile, 1);
}

}  // namespace

int64_t dense_bytes(const Matrix& weights) {
  const formats::FormatInfo info = formats::format_info(weights.format);
  if (!is_aligned(weights.data) || weights.batch_stride_bytes % 16 != 0) return 0;
  if (formats::is_packed(weights.layout)) return formats::packed_exponents_offset(weights);
  const bool dense = weights.layout == Layout::kRowMajor &&
                     weights.row_stride_bytes * 8 == weights.columns * info.bits;
  return dense ? weights.rows * weights.row_map.step * weights.row_stride_bytes : 0;
}

double chance_of_a_token(const Routing& routing, const Placement& placement, int64_t tokens) {
  return 1 - std::pow(1 - std::min(1.0, 1.0 * routing.top_k / placement.num_experts), tokens);
}

// "fp8_row" is Format::kFp8Row.
std::string argument_text(Format format) {
  const std::string_view name = formats::format_info(format).name;
  std::string text = "narrowmm::Format::k";
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] == '_') continue;
    text += i == 0 || name[i - 1] == '_' ? static_cast<char>(std::toupper(name[i])) : name[i];
  }
  return text;
}

std::string instance(const char* name, std::initializer_list<std::string> arguments) {
  std::string list;
  for (const std::string& argument : arguments) list += (list.empty() ? "<" : ", ") + argument;
  return "narrowmm::stages::" + (name + list) + (list.empty() ? "" : ">");
}

LaunchShape row_launch(const Plan& plan, int64_t threads, const stages::RowSelection& live,
                       int block_threads, int sm_threads) {
  const bool counted_on_device = live.total != nullptr || live.tiles.entries != nullptr;
  const int64_t most = int64_t{plan.sms()} *
                       std::min(sm_threads / block_threads, kMostBlocksPerSm) *
                       (counted_on_device ? 1 : kQueuedWaves);
  return {std::min(divide_up(threads, block_threads), most), block_threads};
}

TileTable reserve_tiles(Plan& plan, int64_t rows, int64_t runs, int token_tile) {
  const int64_t room = most_tiles(rows, runs, kSmallestTokenTile);
  if (token_tile < kSmallestTokenTile) throw std::logic_error("the token tile is too small");
  if (room > INT32_MAX / 2) {
    throw std::invalid_argument(std::to_string(rows) + " rows in " + std::to_string(runs) +
                                " batches need more than 2^30 tiles; split the call");
  }
  return {plan.scratch<TileEntry>(room), plan.scratch<TileTableHeader>(1),
          static_cast<int32_t>(most_tiles(rows, runs, token_tile))};
}

}  // namespace narrowmm::cuda::support
