#include "cpu/dot_products.h"

#include "cpu/simd.h"
#include "cpu/spans.h"

namespace narrowmm::cpu {
namespace {

// Twelve sums, three tokens and one weight fill the 16 registers of AVX2.
constexpr int kStepChannels = 4;
constexpr int kStepTokens = 3;

using Quad = float __attribute__((vector_size(16)));
using WeightSpans = float[kStepChannels][kSpanColumns];

// The sum of the lanes of each of four vectors.
Quad sum_lanes(const Floats (&sums)[kStepChannels]) {
  const auto fold = [](const Floats& v) {
    return Quad{v[0], v[1], v[2], v[3]} + Quad{v[4], v[5], v[6], v[7]};
  };
  const auto pair_up = [](Quad a, Quad b) {
    return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
  };
  return pair_up(pair_up(fold(sums[0]), fold(sums[1])), pair_up(fold(sums[2]), fold(sums[3])));
}

template <int kTokens>
void multiply_step(const float* tokens, int64_t token_stride, const WeightSpans& weights,
                   int columns, float* sums) {
  Floats lanes[kTokens][kStepChannels] = {};
  for (int k = 0; k < columns; k += kLanes) {
#pragma GCC unroll 4
    for (int channel = 0; channel < kStepChannels; ++channel) {
      const auto weight = load_unaligned<Floats>(&weights[channel][k]);
#pragma GCC unroll 4
      for (int token = 0; token < kTokens; ++token) {
        lanes[token][channel] += weight * load_unaligned<Floats>(tokens + token * token_stride + k);
      }
    }
  }
#pragma GCC unroll 4
  for (int64_t token = 0; token < kTokens; ++token) {
    float* target = sums + token * kPanelChannels;
    store_unaligned(target, load_unaligned<Quad>(target) + sum_lanes(lanes[token]));
  }
}

void multiply_tokens(const float* tokens, int count, int64_t stride, const WeightSpans& weights,
                     int columns, float* sums) {
  vectorized([&] {
    for (int64_t token = 0; token < count; token += kStepTokens) {
      const float* source = tokens + token * stride;
      float* target = sums + token * kPanelChannels;
      if (count - token == 1) {
        multiply_step<1>(source, stride, weights, columns, target);
      } else if (count - token == 2) {
        multiply_step<2>(source, stride, weights, columns, target);
      } else {
        multiply_step<kStepTokens>(source, stride, weights, columns, target);
      }
    }
  });
}

// Reads a span, or zeros if it is not wanted, and pads it with zeros to whole vectors.
void read_padded(const Matrix& matrix, const Span& span, bool is_wanted, float* values) {
  if (is_wanted) read_span(matrix, span, values);
  std::fill(values + (is_wanted ? span.columns : 0), values + round_up(span.columns, kLanes), 0.0F);
}

}  // namespace

void dot_products(const Matrix& x, const TileTokens& tokens, std::span<const Matrix* const> weights,
                  const Panel& panel, TileSums* sums) {
  // Fewer tokens keep more of K decoded, so that weight rows stream from memory in longer runs.
  alignas(64) float decoded_tokens[kTileRows * kSpanColumns];
  alignas(64) WeightSpans decoded_weights;
  const int stride = kTileRows / tokens.count * kSpanColumns;
  const int64_t depth = std::min(x.columns, weights[0]->columns);
  for (size_t w = 0; w < weights.size(); ++w) {
    std::memset(sums[w], 0, tokens.count * sizeof(sums[w][0]));
  }

  for (int64_t first = 0; first < depth; first += stride) {
    const auto columns = static_cast<int>(std::min<int64_t>(stride, depth - first));
    for (int64_t token = 0; token < tokens.count; ++token) {
      read_padded(x, {tokens.batch, tokens.rows[token], first, columns},
                  tokens.rows[token] != TileTokens::kZeros, decoded_tokens + token * stride);
    }
    for (size_t w = 0; w < weights.size(); ++w) {
      for (int channel = 0; channel < panel.channels; channel += kStepChannels) {
        for (int k = 0; k < columns; k += kSpanColumns) {
          Span span{panel.batch, 0, first + k, std::min(kSpanColumns, columns - k)};
          for (int i = 0; i < kStepChannels; ++i) {
            span.row = panel.first_channel + channel + i;
            read_padded(*weights[w], span, channel + i < panel.channels, decoded_weights[i]);
          }
          multiply_tokens(decoded_tokens + k, tokens.count, stride, decoded_weights, span.columns,
                          &sums[w][0][channel]);
        }
      }
    }
  }
}

}  // namespace narrowmm::cpu
