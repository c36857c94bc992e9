// The first decode kernel, which shares out the chosen experts' gate and up rows.
//
// An item is one octet of rows of one group, with a tile in each matrix. A block takes an even
// share of all items, and its warps take even runs of their units, end to end:
//
//   item      |       0       |       1       |       2       |
//   warp      |     0     |     1     |     2     |     3     |
//
// The warp that starts an item finishes it. Only a warp's first units can belong to an earlier
// warp's item, and it leaves their sums, a piece, in shared memory.
#pragma once

#include "cuda/kernels/decode/constants.h"
#include "cuda/kernels/decode/groups.cuh"
#include "cuda/kernels/decode/ring.cuh"
#include "cuda/kernels/decode/row_factors.cuh"
#include "cuda/kernels/decode/vectors.cuh"
#include "cuda/kernels/ptx/sync.cuh"
#include "numerics/activations/activation_list.h"

namespace narrowmm::stages::decode {

struct Item {
  static Item of(const Params& params, int number) {
    const int group = params.octets.divide(number);
    return {slot_table().groups[group], (number - group * params.octets.value) * kTileRows};
  }

  Group group;
  int first_row;
};

// Items whose groups' tokens all have a place. One window is nearly always a block's whole share.
struct ItemWindow {
  static constexpr int kMostItems = 8192;  // keeps Params::steps exact

  static ItemWindow from(const Params& params, int begin, int end) {
    end = at_most(end, begin + kMostItems);
    uint32_t tokens = 0;
#pragma unroll 1
    for (int group = params.octets.divide(begin); group * params.octets.value < end; ++group) {
      const uint32_t more = tokens | __shfl_sync(kAllLanes, slot_table().groups[group].tokens(), 0);
      if (__popc(more) > params.places) return {begin, group * params.octets.value, tokens};
      tokens = more;
    }
    return {begin, end, tokens};
  }

  int token_at(int place) const {
    uint32_t rest = tokens;
#pragma unroll 1
    for (; place > 0; --place) rest &= rest - 1;
    return __ffs(rest) - 1;
  }

  int begin;
  int end;
  uint32_t tokens;
};

// A warp's units [begin, end) of a window, in order.
template <class V>
class ItemLoads {
 public:
  ItemLoads(const GateUpParams& params, int first_item, int begin, int end)
      : params_(params), left_(end - begin) {
    const int tile = params.common.steps.divide(begin);
    tile_ = first_item * V::kMatrices + tile;
    step_ = begin - tile * params.common.steps.value;
    if (left_ > 0) open();
  }

  void copy_next(uint32_t unit) {
    if (left_ > 0) {
      if (step_ == params_.common.steps.value) {
        step_ = 0;
        ++tile_;
        open();
      }
      source_.copy(params_.common, params_.weights[0].matrix, step_++, unit);
    }
    if (--left_ == params_.release_units) release_successor();
  }

 private:
  void open() {
    const Matrix matrix = tile_ % V::kMatrices == 0 ? Matrix(params_.weights[0].matrix)
                                                    : Matrix(params_.weights[1].matrix);
    const Item item = Item::of(params_.common, tile_ / V::kMatrices);
    source_ = typename V::Units::Source(params_.common, matrix, item.first_row)
                  .of_expert(matrix, item.group.expert());
  }

  const GateUpParams& params_;
  typename V::Units::Source source_{};
  unsigned tile_;
  int step_;
  int left_;
};

// Those of this lane's row of an item, in each matrix.
template <class V>
struct ItemFactors {
  void load(const GateUpParams& params, int number) {
    const Item item = Item::of(params.common, number);
    const int row = item.first_row + thread_again() % kWarpLanes / kGroupSlots;
#pragma unroll
    for (int i = 0; i < V::kMatrices; ++i) {
      stored[i] =
          StoredFactors<V>::load(params.common, params.weights[i], item.group.expert(), row);
    }
  }
  void widen(const GateUpParams& params) {
#pragma unroll
    for (int i = 0; i < V::kMatrices; ++i) of[i] = stored[i].widened(params.weights[i]);
  }

  StoredFactors<V> stored[V::kMatrices] = {};
  RowFactors of[V::kMatrices];
};

// The intermediate is BF16 or FP32, whose range is that of the sums.
template <class V, ActivationKind kKind>
void store_activated(const GateUpParams& params, Item item, float2 sums,
                     const ItemFactors<V>& factors) {
  const Params& common = params.common;
  const unsigned lane = thread_again() % kWarpLanes;
  const uint32_t token = item.group.token_of(lane % kGroupSlots);
  if (token == 0) return;
  const int position = item.group.position_of(token);
  const float weight = common.scale_on_input ? slot_table().factors[position] : 1.0F;
  const auto finished = [&](float sum, RowFactors row) {
    return sum * weight * row.scale + row.bias;
  };
  const float gate = finished(sums.x, factors.of[0]);
  const float up = V::kMatrices == 1 ? gate : finished(sums.y, factors.of[V::kMatrices - 1]);
  const int expert = item.group.expert();
  const float value = formats::fast_activation<kKind>(
      gate, up, formats::read_activation(params.activation, expert));
  store_float(common.out_format,
              static_cast<char*>(common.out) + position * common.out_stride_bytes,
              item.first_row + lane / kGroupSlots,
              value * formats::read_per_batch(common.output_scale, expert));
}

// DRAM would be idle from when a warp has no more to load until the second kernel multiplies.
inline void prefetch_next(const NextWeights& next, int warp) {
  const int piece = next.first_piece + warp * gridDim.x + blockIdx.x;
  const int group = next.pieces.divide(piece);
  if (!next.weights || lane_index() != 0 || group >= slot_table().group_count) return;
  ptx::prefetch_bulk(static_cast<const char*>(next.weights) +
                         slot_table().groups[group].expert() * next.batch_stride_bytes +
                         (piece - group * next.pieces.value) * next.piece_bytes,
                     next.piece_bytes);
}

// Every thread arrives at the barrier `pieces_ready` once.
template <class V, ActivationKind kKind>
void multiply_items(const GateUpParams& params, const ItemWindow& window, int warp,
                    uint32_t pieces_ready, uint32_t parity) {
  const Params& common = params.common;
  const int steps = common.steps.value;
  const int item_units = V::kMatrices * steps;
  const unsigned units = (window.end - window.begin) * item_units;
  const int warp_units = (units + V::kWarps - 1) / V::kWarps;
  int at = at_most<int>(warp * warp_units, units);
  const int end = at_most<int>(at + warp_units, units);

  // An SM's loads return in order, so nothing else may queue behind a whole ring.
  Ring<V, ItemLoads<V>> ring({params, window.begin, at, end}, warp);
  ring.fill(1);
  if (warp_units <= params.release_units) release_successor();
  int item = static_cast<unsigned>(common.steps.divide(at)) / V::kMatrices;
  const bool has_piece = at != item * item_units;
  const int first_own = item + has_piece;
  ItemFactors<V> factors;
  if (first_own * item_units < end) factors.load(params, window.begin + first_own);
  Vectors<V>::load(
      common, __popc(window.tokens), warp, [&](int place) { return window.token_at(place); },
      [&] { ring.fill(V::kDepth - 1); });
  factors.widen(params);
  if (!has_piece) ptx::barrier_arrive(pieces_ready);
  __syncthreads();

  float2* const pieces = shared_at<float2>(common.own_offset) + lane_index();
#pragma unroll 1
  for (; at < end; ++item) {
    const Item own = Item::of(common, window.begin + item);
    const auto span_of = [&](int member) {
      return place_among(window.tokens, own.group.token_read_by(member)) * common.spans.value;
    };
    const int read_span = span_of(Vectors<V>::read_member());
    const int own_span = span_of(Vectors<V>::own_member());
    const int first = item * item_units;
    const bool starts = at == first;
    float2 sums{};
#pragma unroll 1
    for (const int stop = at_most(end, first + item_units); at < stop; ++at) {
      const bool second = V::kMatrices == 2 && at >= first + steps;
      const float product = Vectors<V>::multiply(common, ring, at - first - (second ? steps : 0),
                                                 read_span, own_span);
      sums.x += second ? 0 : product;
      sums.y += second ? product : 0;
    }
    if (at == end) prefetch_next(params.next, warp);
    if (!starts) {
      pieces[warp * kWarpLanes] = sums;
      ptx::barrier_arrive(pieces_ready);
      continue;
    }
    if (at < first + item_units) {
      ptx::barrier_wait(pieces_ready, parity);
#pragma unroll 1
      for (int next = warp + 1; next * warp_units < first + item_units; next += 4) {
#pragma unroll
        for (int i = next; i < next + 4; ++i) {
          const float2 piece =
              i * warp_units < first + item_units ? pieces[i * kWarpLanes] : float2{};
          sums = {sums.x + piece.x, sums.y + piece.y};
        }
      }
    }
    store_activated<V, kKind>(params, own, sums, factors);
    if (at < end) {
      factors.load(params, window.begin + item + 1);
      factors.widen(params);
    }
  }
}

template <class V, class Slots, int kActivation, class Layer>
__global__ void __maxnreg__(V::kRegisters)
    gate_up_kernel(const __grid_constant__ GateUpParams given) {
  const GateUpParams params = Layer::put_in(given);
  __shared__ uint64_t pieces_barrier;
  const auto pieces_ready = static_cast<uint32_t>(__cvta_generic_to_shared(&pieces_barrier));
  const Params& common = params.common;
  const int warp = uniform_warp();
  if (threadIdx.x == 0) ptx::barrier_init(pieces_ready, V::kThreads);
  if (blockIdx.x == 0) prefetch_routing(common.source, warp);
  if (blockIdx.x == gridDim.x - 1 && warp < common.source.tokens) {
    prefetch_values(static_cast<const char*>(common.vectors) + warp * common.vector_stride_bytes,
                    V::kInput, common.columns);
  }
  warm_up(given, warp);
  wait_for_predecessor();

  route_into_groups<Slots>(common, warp, [](Slot slot) { return slot.weight; });
  Share share = Share::of(common, group_count() * common.octets.value);
#pragma unroll 1
  for (uint32_t parity = 0; share.begin < share.end; parity ^= 1) {
    const auto window = ItemWindow::from(common, share.begin, share.end);
    multiply_items<V, static_cast<ActivationKind>(kActivation)>(params, window, warp, pieces_ready,
                                                                parity);
    share.begin = window.end;
    if (share.begin == share.end) break;
    ptx::barrier_wait(pieces_ready, parity);  // every phase needs a wait before the next
    __syncthreads();
  }
}

}  // namespace narrowmm::stages::decode
