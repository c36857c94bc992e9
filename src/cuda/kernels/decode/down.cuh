// The second decode kernel. A block takes the same few octets of rows of every chosen expert's down
// matrix, so the weighted sum is its own. It routes and fills its rings while the first kernel
// runs.
//
// A warp keeps to one octet, whose units, group after group, it takes in turn with a few others.
// Its lanes hold the totals of their row for the two tokens that can be their member.
#pragma once

#include "cuda/kernels/decode/constants.h"
#include "cuda/kernels/decode/groups.cuh"
#include "cuda/kernels/decode/ring.cuh"
#include "cuda/kernels/decode/row_factors.cuh"
#include "cuda/kernels/decode/vectors.cuh"
#include "cuda/kernels/ptx/sync.cuh"

namespace narrowmm::stages::decode {

// A warp's part of its block's octets. Ask again after the inner loop, and so spare its registers.
struct WarpTask {
  static WarpTask of(const DownParams& params, int warp) {
    const Share octets = Share::of(params.common, params.common.octets.value);
    const int octet = params.octet_warps.divide(warp);
    return {octet, warp - octet * params.octet_warps.value, (octets.begin + octet) * kTileRows,
            octets.begin + octet < octets.end};
  }

  int octet;  // in the block
  int turn;   // among the octet's warps
  int first_row;
  bool active;
};

// A warp's units, from `first` on.
template <class V>
class OctetLoads {
 public:
  OctetLoads(const DownParams& params, int first_row, int first, int end)
      : params_(params),
        source_(params.common, params.weights.matrix, first_row),
        at_(first),
        end_(end) {}

  void copy_next(uint32_t unit) {
    if (at_ >= end_) return;
    const Params& common = params_.common;
    const Matrix& matrix = params_.weights.matrix;
    const int group = common.steps.divide(at_);
    source_.of_expert(matrix, slot_table().groups[group].expert())
        .copy(common, matrix, at_ - group * common.steps.value, unit);
    at_ += params_.octet_warps.value;
  }

 private:
  const DownParams& params_;
  typename V::Units::Source source_;
  int at_;
  int end_;
};

// Groups [begin, end), whose slots all have a place.
struct GroupWindow {
  // The whole warp must ask.
  static GroupWindow from(const Params& params, int begin, int groups) {
    if (begin == groups) return {begin, begin, 0, 0};
    const SlotTable& table = slot_table();
    const int first = table.groups[begin].first();
    int end = begin;
#pragma unroll 1
    for (unsigned fitting = kAllLanes; fitting == kAllLanes; end += __popc(fitting)) {
      const int group = end + thread_again() % kWarpLanes;
      fitting = __ballot_sync(kAllLanes,
                              group < groups && table.groups[group].end() <= first + params.places);
    }
    return {begin, end, first, table.groups[end - 1].end() - first};
  }

  int begin;
  int end;
  int first_position;
  int positions;
};

struct alignas(8) Member {
  uint16_t span;   // where its vector starts
  uint16_t token;  // a set of one or none
  float factor;
};

// What the loop needs of a window's group: its members, and then the factors of the block's rows.
struct Record {
  static Record of(const DownParams& params, int place) {
    return {params.common.own_offset + place * 8 * (kGroupSlots + params.block_rows.value)};
  }
  Member& member(int index) const { return shared_at<Member>(offset)[index]; }
  RowFactors& row(int index) const { return shared_at<RowFactors>(offset)[kGroupSlots + index]; }

  int offset;
};

// The whole block calls this, and runs meanwhile() while its first loads are in flight.
template <class V, class Meanwhile>
void write_records(const DownParams& params, const GroupWindow& window, Meanwhile meanwhile) {
  constexpr int kAtOnce = 2;
  const SlotTable& table = slot_table();
  const Share octets = Share::of(params.common, params.common.octets.value);
  const int thread = thread_again();
  const int groups = window.end - window.begin;
  const int count = groups * params.block_rows.value;
  int first = thread;
#pragma unroll 1
  do {
    StoredFactors<V> stored[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * V::kThreads;
      const int place = params.block_rows.divide(index);
      const int row = octets.begin * kTileRows + index - place * params.block_rows.value;
      if (index >= count || row >= octets.end * kTileRows) continue;
      stored[i] = StoredFactors<V>::load(params.common, params.weights,
                                         table.groups[window.begin + place].expert(), row);
    }
    if (first == thread) meanwhile();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * V::kThreads;
      if (index >= count) break;
      const int place = params.block_rows.divide(index);
      Record::of(params, place).row(index - place * params.block_rows.value) =
          stored[i].widened(params.weights);
    }
    first += kAtOnce * V::kThreads;
  } while (first - thread < count);
#pragma unroll 1
  for (unsigned index = thread; index < groups * kGroupSlots; index += V::kThreads) {
    const Group group = table.groups[window.begin + index / kGroupSlots];
    const int member = index % kGroupSlots;
    const int position = group.position_of(group.token_read_by(member));
    Record::of(params, index / kGroupSlots).member(member) = {
        static_cast<uint16_t>((position - window.first_position) * params.common.spans.value),
        static_cast<uint16_t>(group.token_of(member)), table.factors[position]};
  }
}

// What a slot's rows are multiplied by.
inline float output_factor(const DownParams& params, Slot slot) {
  if (slot.expert < 0) return 0;
  const Params& common = params.common;
  const bool routed = slot.expert < common.source.placement.local_experts;
  return (common.scale_on_input ? 1.0F : slot.weight) * (routed ? params.routed_scale : 1.0F) *
         formats::read_per_batch(common.output_scale, slot.expert);
}

// Adds the totals of an octet's warps, in their order, and stores them. They pass through the
// rings.
template <class V>
void store_totals(const DownParams& params, float2 totals) {
  const Params& common = params.common;
  const unsigned lane = thread_again() % kWarpLanes;
  const int warp = thread_again() / kWarpLanes;
  const WarpTask task = WarpTask::of(params, warp);
  const auto totals_of = [&](int other) { return shared_at<float2>(other * V::kUnitBytes) + lane; };
  *totals_of(warp) = totals;
  __syncthreads();
  const int column = task.first_row + lane / kGroupSlots;
  if (!task.active || task.turn != 0 || column >= params.out_columns) return;
#pragma unroll 1
  for (int next = 1; next < params.octet_warps.value; next += 4) {
#pragma unroll
    for (int i = next; i < next + 4; ++i) {
      const float2 more = i < params.octet_warps.value ? *totals_of(warp + i) : float2{};
      totals = {totals.x + more.x, totals.y + more.y};
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = lane % kGroupSlots + i * kGroupSlots;
    if (token >= common.source.tokens) break;
    store_float(common.out_format, static_cast<char*>(common.out) + token * common.out_stride_bytes,
                column, i == 0 ? totals.x : totals.y);
  }
}

template <class V, class Slots, class Layer>
__global__ void __maxnreg__(V::kRegisters) down_kernel(const __grid_constant__ DownParams given) {
  const DownParams params = Layer::put_in(given);
  const Params& common = params.common;
  const int warp = uniform_warp();
  // This early, the next kernel's blocks take the places that the first kernel's leave, one to an
  // SM.
  release_successor();
  // The first kernel has waited for whatever wrote the logits.
  ptx::drop_stale_copies();
  warm_up(given, warp);
  route_into_groups<Slots>(common, warp, [&](Slot slot) { return output_factor(params, slot); });

  const WarpTask task = WarpTask::of(params, warp);
  const int groups = group_count();
  const int units = groups * common.steps.value;
  int at = task.active ? task.turn : units;
  Ring<V, OctetLoads<V>> ring({params, task.first_row, at, units}, warp);
  float2 totals{};
  int begin = 0;
#pragma unroll 1
  do {
    const auto window = GroupWindow::from(common, begin, groups);
    if (begin != 0) __syncthreads();
    write_records<V>(params, window, [&] { ring.fill(begin == 0 ? V::kDepth : 0); });
    wait_for_predecessor();
    Vectors<V>::load(
        common, window.positions, thread_again() / kWarpLanes,
        [&](int place) { return window.first_position + place; }, [] {});
    __syncthreads();
#pragma unroll 1
    for (; at < window.end * common.steps.value; at += params.octet_warps.value) {
      const int group = common.steps.divide(at);
      const int step = at - group * common.steps.value;
      const Record record = Record::of(params, group - window.begin);
      const Member& own = record.member(Vectors<V>::own_member());
      const float product = Vectors<V>::multiply(
          common, ring, step, record.member(Vectors<V>::read_member()).span, own.span);
      const RowFactors row = record.row(task.octet * kTileRows + lane_index() / kGroupSlots);
      const float value = own.factor * (product * row.scale + (step == 0 ? row.bias : 0));
      if (own.token % (1 << kGroupSlots) != 0) totals.x += value;
      if (own.token / (1 << kGroupSlots) != 0) totals.y += value;
    }
    begin = window.end;
  } while (begin < groups);
  store_totals<V>(params, totals);
}

}  // namespace narrowmm::stages::decode
