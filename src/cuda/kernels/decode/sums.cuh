// A window's products, from units to finished rows.
//
// Shared memory has a sum for each tile, row and member. The warp that starts a tile writes it.
// One that takes over in the middle of a tile, as only its first run can, has a spare tile of its
// own. The parts are then added in the order of their columns.
#pragma once

#include "cuda/kernels/decode/ring.cuh"
#include "cuda/kernels/decode/vectors.cuh"

namespace narrowmm::stages::decode {

template <class V>
float* sums_of(int tile, int row) {
  return shared_at<float>(V::kSumsOffset) + (tile * kTileRows + row) * kGroupSlots;
}

// Calls after_unit() after each of the warp's units.
template <class V, bool kOfTokens, class AfterUnit>
void multiply_window(const Params& params, const Share& share, const Window<V>& window, int warp,
                     Ring<V>& ring, const Vectors<V, kOfTokens>& vectors, AfterUnit after_unit) {
  for (Runs<V> runs(params, window, warp); !runs.empty();) {
    const unsigned lane = thread_again() % kWarpLanes;
    const Run run = runs.take(params, warp);
    const Group group = window.tile(share, run.tile).group;
    const uint32_t vector = shared_address(V::kVectorsOffset) + lane % 8 * 16 +
                            vectors.first_span(group, lane / 8) * kSpanBytes;
    const int scales = V::kScalesVectors ? vectors.first_span(group, lane % kGroupSlots) : 0;
    float sum = 0;
    unsigned column = run.first_step * V::kUnitColumns;
    const unsigned end = column + run.steps * V::kUnitColumns;
#pragma unroll 1
    do {
      const float scale = V::kScalesVectors ? vectors.scale(scales + column / kSpanColumns) : 1;
      sum += scale * V::Units::multiply(ring.wait(), vector + 2 * column);
      ring.refill();
      after_unit();
      column += V::kUnitColumns;
    } while (column < end);
    sums_of<V>(run.first_step == 0 ? run.tile : kWindowTiles + warp, 0)[lane] = sum;
  }
}

// What a thread needs to finish its rows of a window. It is loaded as stored, before the window is
// multiplied, and not looked at until afterwards: these loads miss every cache.
template <class V>
class RowFinisher {
 public:
  RowFinisher(const Params& params, const Share& share, const Window<V>& window) {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (tile_index(i) >= window.tiles()) break;
      const Tile tile = window.tile(share, tile_index(i));
      const Operand& operand = params.weights[tile.matrix];
      const int expert = tile.group.expert();
      const int row = tile.first_row + thread_again() % kTileRows;
      const int stored = operand.matrix.row_map.first + row * operand.matrix.row_map.step;
      const auto bits_of = [&](const Vector& vector) {
        return vector.data
                   ? load_bits(vector.format, vector.data, expert * vector.batch_stride + stored)
                   : 0;
      };
      stored_[i] = {V::Units::load_row_scale(params, operand.matrix, expert, row),
                    formats::read_global_scale(operand.matrix, expert),
                    bits_of(operand.channel_scale), bits_of(operand.bias)};
    }
  }

  // Leaves each tile's results in its sums. With `weighs_input`, slots' factors scale the products.
  void finish(const Params& params, const Share& share, const Window<V>& window,
              bool weighs_input) const {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int index = tile_index(i);
      if (index >= window.tiles()) break;
      const Operand& operand = params.weights[V::kMatrices == 2 && index >= window.items()];
      float scale = V::Units::row_scale(stored_[i].row_scale) * stored_[i].global_scale;
      if (operand.channel_scale.data) {
        scale *= widen(operand.channel_scale.format, stored_[i].channel_scale);
      }
      const float bias = widen(operand.bias.format, stored_[i].bias);
      Four sums = add_parts(params, window, index);
      if (weighs_input) weigh(sums, window.tile(share, index).group);
#pragma unroll
      for (float& sum : sums.values) sum = sum * scale + bias;
      own_row(index) = sums;
    }
  }

 private:
  static constexpr int kTurns = (kWindowTiles * kTileRows + V::kThreads - 1) / V::kThreads;

  struct Stored {
    uint32_t row_scale;
    float global_scale;
    uint32_t channel_scale;
    uint32_t bias;
  };
  struct alignas(16) Four {
    float values[kGroupSlots];
  };

  static int tile_index(int turn) { return (turn * V::kThreads + thread_again()) / kTileRows; }
  static Four& own_row(int tile) {
    return *reinterpret_cast<Four*>(sums_of<V>(tile, thread_again() % kTileRows));
  }

  static Four add_parts(const Params& params, const Window<V>& window, unsigned tile) {
    const int units = window.units_per_team(params);
    const int first = tile / V::kTeamWarps * params.steps.value;
    Four sums = own_row(tile);
    // The half keeps the quotient, which is below 17, clear of whole numbers.
    int team = static_cast<int>(__fdividef(first + 0.5F, units)) + 1;
#pragma unroll 1
    for (; team * units < first + params.steps.value; ++team) {
      const Four part = own_row(kWindowTiles + team * V::kTeamWarps + tile % V::kTeamWarps);
#pragma unroll
      for (int i = 0; i < kGroupSlots; ++i) sums.values[i] += part.values[i];
    }
    return sums;
  }

  static void weigh(Four& sums, Group group) {
    const SlotTable& table = slot_table();
#pragma unroll
    for (int i = 0; i < kGroupSlots; ++i) {
      if (i < group.count())
        sums.values[i] *= table.uses[table.sorted[group.first() + i].slot].factor;
    }
  }

  Stored stored_[kTurns];
};

}  // namespace narrowmm::stages::decode
