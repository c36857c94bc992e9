// From a window's sums to finished rows. A thread takes the same rows in each step.
#pragma once

#include "cuda/kernels/decode/sums.cuh"

namespace narrowmm::stages::decode {

template <class V>
inline constexpr int kRowTurns = (kWindowTiles * kTileRows + V::kThreads - 1) / V::kThreads;

struct alignas(8) RowFactors {
  float scale;
  float bias;
};

// These loads miss every cache, so they start before the window is multiplied. meanwhile() runs
// while they are in flight.
template <class V, class Meanwhile>
void load_row_factors(const Params& params, const Share& share, const Window<V>& window,
                      Meanwhile meanwhile) {
  struct {
    uint32_t row_scale;
    float global_scale;
    uint32_t channel_scale;
    uint32_t bias;
  } stored[kRowTurns<V>];
  const unsigned thread = thread_again();
#pragma unroll
  for (int turn = 0; turn < kRowTurns<V>; ++turn) {
    const int index = (turn * V::kThreads + thread) / kTileRows;
    if (index >= window.tiles()) break;
    const Tile tile = window.tile(share, index);
    const Operand& operand = params.weights[tile.matrix];
    const int expert = tile.group.expert();
    const int row = tile.first_row + thread % kTileRows;
    const int stored_row = operand.matrix.row_map.first + row * operand.matrix.row_map.step;
    const auto bits_of = [&](const Vector& vector) {
      if (!vector.data) return 0U;
      return load_bits(vector.format, vector.data, expert * vector.batch_stride + stored_row);
    };
    stored[turn] = {V::Units::load_row_scale(params, operand.matrix, expert, row),
                    formats::read_global_scale(operand.matrix, expert),
                    bits_of(operand.channel_scale), bits_of(operand.bias)};
  }
  meanwhile();
#pragma unroll
  for (int turn = 0; turn < kRowTurns<V>; ++turn) {
    const int index = (turn * V::kThreads + thread) / kTileRows;
    if (index >= window.tiles()) break;
    const Operand& operand = params.weights[window.matrix_of(index)];
    float scale = V::Units::row_scale(stored[turn].row_scale) * stored[turn].global_scale;
    if (operand.channel_scale.data) {
      scale *= widen(operand.channel_scale.format, stored[turn].channel_scale);
    }
    shared_at<RowFactors>(V::kFactorsOffset)[turn * V::kThreads + thread] = {
        scale, widen(operand.bias.format, stored[turn].bias)};
  }
}

struct alignas(16) MemberSums {
  float values[kGroupSlots];
};

template <class V>
MemberSums& member_sums(int tile, int row) {
  return *reinterpret_cast<MemberSums*>(sums_of<V>(tile, row));
}

// Adds the parts of a row in the order of their columns.
template <class V>
MemberSums whole_sums(const Params& params, const Window<V>& window, unsigned tile, int row) {
  const int units = window.units_per_team(params);
  const int first = tile / V::kTeamWarps * params.steps.value;
  MemberSums sums = member_sums<V>(tile, row);
  // The half keeps the quotient, which is below 17, clear of whole numbers.
  int team = static_cast<int>(__fdividef(first + 0.5F, units)) + 1;
#pragma unroll 1
  for (; team * units < first + params.steps.value; ++team) {
    const int warp = team * V::kTeamWarps + tile % V::kTeamWarps;
    const MemberSums part = member_sums<V>(kWindowTiles + warp, row);
#pragma unroll
    for (int i = 0; i < kGroupSlots; ++i) sums.values[i] += part.values[i];
  }
  return sums;
}

// Leaves each tile's results in its sums. With `weighs_input`, slots' factors scale the products.
template <class V>
void finish_rows(const Params& params, const Share& share, const Window<V>& window,
                 bool weighs_input) {
  const SlotTable& table = slot_table();
#pragma unroll 1
  for (unsigned i = thread_again(); i < window.tiles() * kTileRows; i += V::kThreads) {
    const RowFactors factors = shared_at<RowFactors>(V::kFactorsOffset)[i];
    MemberSums sums = whole_sums(params, window, i / kTileRows, i % kTileRows);
    if (weighs_input) {
      const Group group = window.tile(share, i / kTileRows).group;
#pragma unroll
      for (int member = 0; member < kGroupSlots; ++member) {
        if (member >= group.count()) break;
        sums.values[member] *= table.uses[table.sorted[group.first() + member].slot].factor;
      }
    }
#pragma unroll
    for (float& sum : sums.values) sum = sum * factors.scale + factors.bias;
    member_sums<V>(i / kTileRows, i % kTileRows) = sums;
  }
}

}  // namespace narrowmm::stages::decode
