#include "cuda/plan/steps/support.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>

#include "numerics/formats/format_list.h"

namespace narrowmm::cuda::support {
namespace {

constexpr int kMostBlocksPerSm = 32;
constexpr int kQueuedWaves = 8;

// "fp8_row" is Format::kFp8Row.
std::string enumerator_of(std::string_view name) {
  std::string text = "narrowmm::Format::k";
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] == '_') continue;
    text += i == 0 || name[i - 1] == '_' ? static_cast<char>(std::toupper(name[i])) : name[i];
  }
  return text;
}

int64_t most_tiles(int64_t rows, int64_t runs, int token_tile) {
  const int64_t first_rows = std::min(rows, runs);
  return std::max<int64_t>(first_rows + (rows - first_rows) / token_tile, 1);
}

}  // namespace

const std::string& format_argument(Format format) {
  static const auto enumerators = [] {
    std::array<std::string, formats::kFormatCount> texts;
    for (int i = 0; i < formats::kFormatCount; ++i) {
      texts[i] = enumerator_of(formats::format_info(static_cast<Format>(i)).name);
    }
    return texts;
  }();
  return enumerators.at(static_cast<size_t>(format));
}

std::string instance(std::string_view name, std::initializer_list<std::string_view> arguments) {
  std::string text;
  text.reserve(256);
  text.append("narrowmm::stages::").append(name);
  std::string_view separator = "<";
  for (const std::string_view argument : arguments) {
    text.append(separator).append(argument);
    separator = ", ";
  }
  if (arguments.size() != 0) text += '>';
  return text;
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
