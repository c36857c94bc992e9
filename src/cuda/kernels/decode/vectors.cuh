// The vectors in shared memory, in the order in which the weights' lanes meet their columns.
//
// They are never quantised. Weights that are quickest to widen to FP16 meet FP16 vectors, each span
// of which is multiplied by the power of two that puts its largest value just under 2^15.
#pragma once

#include "cuda/kernels/decode/variant.cuh"

namespace narrowmm::stages::decode {

// kOfTokens: a position's vector is its token's row of Params::vectors, and not its own.
template <class V, bool kOfTokens>
class Vectors {
 public:
  explicit Vectors(const Params& params) : params_(params) {}

  // With holds_all_tokens. The warps that route no token do this meanwhile.
  void load_all_tokens(int warp) const {
    const int tokens = params_.source.tokens;
    if (warp < tokens) return;
    load(tokens, warp - tokens, V::kWarps - tokens, [](int place) { return place; });
  }

  // Loads what the window lacks, and as much of the rest of the share's as fits.
  void cover(const Share& share, const Window<V>& window, int warp) {
    const SlotTable& table = slot_table();
    if (holds_all_tokens() || window.items() == 0) return;
    if (table.groups[share.group_of(window.end - 1)].end() <= end_) return;
    begin_ = table.groups[share.group_of(window.begin)].first();
    end_ = at_most(begin_ + params_.places, table.groups[share.group_of(share.end - 1)].end());
    load(end_ - begin_, warp, V::kWarps, [&](int place) -> int {
      return kOfTokens ? table.sorted[begin_ + place].token : begin_ + place;
    });
  }

  // A group's spare members repeat its last one.
  int first_span(Group group, int member) const {
    const int position = group.first() + at_most<int>(member, group.count() - 1);
    const int place = holds_all_tokens() ? slot_table().sorted[position].token : position - begin_;
    return place * params_.spans.value;
  }
  float scale(int span) const { return shared_at<float>(params_.scales_offset)[span]; }

 private:
  static constexpr int kLaneColumns = kSpanColumns / kWarpLanes;
  static constexpr int kSpansAtOnce = 4;
  using Raw = RawFloats<V::kInput, kLaneColumns>;

  bool holds_all_tokens() const { return kOfTokens && params_.holds_all_tokens; }

  template <class RowOf>
  void load(int count, int warp, int warps, RowOf row_of) const {
    const unsigned lane = thread_again() % kWarpLanes;
    const int spans = count * params_.spans.value;
#pragma unroll 1
    for (int first = warp; first < spans; first += kSpansAtOnce * warps) {
      Raw raws[kSpansAtOnce];
#pragma unroll
      for (int i = 0; i < kSpansAtOnce; ++i) {
        const int span = first + i * warps;
        if (span >= spans) break;
        const int place = params_.spans.divide(span);
        const char* row =
            static_cast<const char*>(params_.vectors) + row_of(place) * params_.vector_stride_bytes;
        const int column = (span - place * params_.spans.value) * kSpanColumns;
        load_lane(raws[i], row, column + lane * kLaneColumns);
      }
#pragma unroll
      for (int i = 0; i < kSpansAtOnce; ++i) {
        if (first + i * warps >= spans) break;
        store(raws[i], first + i * warps, lane);
      }
    }
  }

  void load_lane(Raw& raw, const char* row, int column) const {
    raw = {};
    if (column < params_.columns)
      load_words<false>(raw.words, row + column * float_bytes(V::kInput));
  }

  void store(Raw raw, int span, unsigned lane) const {
    if constexpr (V::kScalesVectors) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) largest = fmaxf(largest, fabsf(raw[i]));
      const int biased = __reduce_max_sync(kAllLanes, formats::to_bits(largest)) >> 23;
      const int exponent = clamped(biased, 15, 254) - 127 - 14;
      const float factor = formats::power_of_two(-exponent);
#pragma unroll
      for (int i = 0; i < kLaneColumns; i += 2) {
        raw.words[i / 2] = round_to_fp16_pair(raw[i] * factor, raw[i + 1] * factor);
      }
      if (lane == 0) {
        shared_at<float>(params_.scales_offset)[span] = formats::power_of_two(exponent);
      }
    } else {
      static_assert(V::kInput == V::kElement);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int offset = V::Units::vector_offset(lane * kLaneColumns + 4 * i);
      *shared_at<uint2>(V::kVectorsOffset + span * kSpanBytes + offset) = {raw.words[2 * i],
                                                                           raw.words[2 * i + 1]};
    }
  }

  const Params& params_;
  int begin_ = 0;  // the positions that are here
  int end_ = 0;
};

}  // namespace narrowmm::stages::decode
