// The vectors in shared memory, in the order in which the weights' lanes meet their columns.
//
// They are never quantised. Weights that are quickest to widen to FP16 meet FP16 vectors, each span
// of which is multiplied by the power of two that puts its largest value just under 2^15.
#pragma once

#include "cuda/kernels/common/float_access.cuh"
#include "cuda/kernels/decode/variant.cuh"

namespace narrowmm::stages::decode {

template <class V>
class Vectors {
 public:
  // Puts row row_of(place) of Params::vectors in each of the first `count` places. The whole block
  // calls this, and runs meanwhile() while its first loads are in flight.
  template <class RowOf, class Meanwhile>
  static void load(const Params& params, int count, int warp, RowOf row_of, Meanwhile meanwhile) {
    const unsigned lane = thread_again() % kWarpLanes;
    const int spans = count * params.spans.value;
    int first = warp;
#pragma unroll 1
    do {
      Raw raws[kSpansAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kSpansAtOnce; ++i) {
        const int span = first + i * V::kWarps;
        if (span >= spans) break;
        const int place = params.spans.divide(span);
        const char* row =
            static_cast<const char*>(params.vectors) + row_of(place) * params.vector_stride_bytes;
        const int column = (span - place * params.spans.value) * kSpanColumns + lane * kLaneColumns;
        if (column < params.columns) {
          load_words<false>(raws[i].words, row + column * float_bytes(V::kInput));
        }
      }
      if (first == warp) meanwhile();
#pragma unroll
      for (int i = 0; i < kSpansAtOnce; ++i) {
        if (first + i * V::kWarps >= spans) break;
        store(params, raws[i], first + i * V::kWarps, lane);
      }
      first += kSpansAtOnce * V::kWarps;
    } while (first < spans);
  }

  // The member whose vector this lane reads, and that whose products it gets.
  static int read_member() { return lane_index() / 8; }
  static int own_member() { return lane_index() % kGroupSlots; }

  // The product of a ring's oldest unit, which is step `step` of its tile. The vectors of those two
  // members start at these spans.
  template <class Ring>
  static float multiply(const Params& params, Ring& ring, unsigned step, int read_span,
                        int own_span) {
    const unsigned column = step * V::kUnitColumns;
    const float scale =
        V::kScalesVectors ? shared_at<float>(params.scales_offset)[own_span + column / kSpanColumns]
                          : 1;
    return scale * ring.multiply(shared_address(V::kRingBytes) + lane_index() % 8 * 16 +
                                 read_span * kSpanBytes + 2 * column);
  }

 private:
  static constexpr int kLaneColumns = kSpanColumns / kWarpLanes;
  static constexpr int kSpansAtOnce = 8 / float_bytes(V::kInput);
  using Raw = RawFloats<V::kInput, kLaneColumns>;

  static void store(const Params& params, Raw raw, int span, unsigned lane) {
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
      if (lane == 0) shared_at<float>(params.scales_offset)[span] = formats::power_of_two(exponent);
    } else {
      static_assert(V::kInput == V::kElement);
    }
#pragma unroll
    for (int i = 0; i < kLaneColumns; i += V::Units::kVectorRun) {
      const int to =
          V::kRingBytes + span * kSpanBytes + V::Units::vector_offset(lane * kLaneColumns + i);
      if constexpr (V::Units::kVectorRun == 4) {
        *shared_at<uint2>(to) = {raw.words[i / 2], raw.words[i / 2 + 1]};
      } else {
        *shared_at<uint32_t>(to) = raw.words[i / 2];
      }
    }
  }
};

}  // namespace narrowmm::stages::decode
