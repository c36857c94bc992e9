// What each kernel makes of a window's finished rows.
#pragma once

#include "cuda/kernels/decode/rows.cuh"
#include "numerics/activations/activation_list.h"

namespace narrowmm::stages::decode {

// The intermediate is BF16 or FP32, whose range is that of the sums.
template <class V, ActivationKind kKind>
void store_activated(const Params& params, const Share& share, const Window<V>& window) {
  const int row = thread_again() % kTileRows;
#pragma unroll 1
  for (int item = thread_again() / kTileRows; item < window.items();
       item += V::kThreads / kTileRows) {
    const Tile tile = window.tile(share, item);
    const formats::ActivationNumbers numbers =
        formats::read_activation(params.activation, tile.group.expert());
    const float scale = formats::read_per_batch(params.output_scale, tile.group.expert());
    const float* gate = sums_of<V>(item, row);
    const float* up = sums_of<V>(item + (V::kMatrices - 1) * window.items(), row);
#pragma unroll 1
    for (int member = 0; member < tile.group.count(); ++member) {
      char* out =
          static_cast<char*>(params.out) + (tile.group.first() + member) * params.out_stride_bytes;
      store_float(params.out_format, out, tile.first_row + row,
                  formats::fast_activation<kKind>(gate[member], up[member], numbers) * scale);
    }
  }
}

// What the second kernel multiplies a slot's rows by.
inline float output_factor(const Params& params, Slot slot) {
  if (slot.expert < 0) return 0;
  const bool routed = slot.expert < params.source.placement.local_experts;
  return (params.scale_on_input ? 1.0F : slot.weight) * (routed ? params.routed_scale : 1.0F) *
         formats::read_per_batch(params.output_scale, slot.expert);
}

// A thread keeps the totals of the same outputs from window to window, and adds each window's
// slots in their order. The last window stores them.
template <class V>
void add_to_totals(const Params& params, const Share& share, const Window<V>& window) {
  const int octets = share.octets.value;
  const int slots = params.slots_per_token.value;
  const int row = thread_again() % kTileRows;
#pragma unroll 1
  for (int i = thread_again() / kTileRows; i < params.source.tokens * octets;
       i += V::kThreads / kTileRows) {
    const int token = share.octets.divide(i);
    const int octet = i - token * octets;
    float& kept = shared_at<float>(params.totals_offset)[i * kTileRows + row];
    float total = window.begin == 0 ? 0 : kept;
#pragma unroll 4
    for (int slot = token * slots; slot < (token + 1) * slots; ++slot) {
      const SlotUse use = slot_table().uses[slot];
      const unsigned place = use.place;
      const unsigned tile = place / kGroupSlots * octets + octet - window.begin;
      if (tile < static_cast<unsigned>(window.items())) {
        total += use.factor * sums_of<V>(tile, row)[place % kGroupSlots];
      }
    }
    const int column = (share.first_octet + octet) * kTileRows + row;
    if (window.end < share.end) {
      kept = total;
    } else if (column < params.out_columns) {
      store_float(params.out_format,
                  static_cast<char*>(params.out) + token * params.out_stride_bytes, column, total);
    }
  }
}

}  // namespace narrowmm::stages::decode
