// The inner loops of the GEMM: one tile of tokens times one panel of output channels.
#pragma once

#include <span>

#include "cpu/row_tiles.h"

namespace narrowmm::cpu {

inline constexpr int kPanelChannels = 64;

struct TileTokens {
  static constexpr int64_t kZeros = -1;

  int64_t batch = 0;
  int count = 0;
  int64_t rows[kTileRows];  // of x, or kZeros
};

struct Panel {
  int64_t batch = 0;
  int64_t first_channel = 0;
  int channels = 0;
};

using TileSums = float[kTileRows][kPanelChannels];

// sums[w][token][channel] = the dot product with weights[w], with block scales but no global ones.
// The order of a sum depends on K alone: not on the layout, the other tokens or the threads.
void dot_products(const Matrix& x, const TileTokens& tokens, std::span<const Matrix* const> weights,
                  const Panel& panel, TileSums* sums);

}  // namespace narrowmm::cpu
