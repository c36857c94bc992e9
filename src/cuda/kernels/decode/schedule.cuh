// Which tiles a block takes, and which of their units a warp takes.
//
// An item is one octet of rows of one group, and has a tile in each of the kernel's matrices.
// A window's tiles are cut into bundles of kTeamWarps. The bundles' units, end to end, are shared
// out evenly among teams, whose warps each take one tile of a bundle. A team so reads neighbouring
// rows at the same time, which in packed weights are neighbouring bytes.
//
//   bundle    |       0       |       1       |       2       |
//   team      |     0     |     1     |     2     |     3     |
#pragma once

#include "cuda/kernels/decode/groups.cuh"

namespace narrowmm::stages::decode {

inline int group_count() { return __shfl_sync(kAllLanes, slot_table().group_count, 0); }

// A block's items. Item i is octet first_octet + i % octets of group i / octets.
struct Share {
  // An even part of all groups' octets.
  static Share of_all_rows(const Params& params) {
    const int items = group_count() * params.octets.value;
    return {start_of(params, items, blockIdx.x), start_of(params, items, blockIdx.x + 1),
            params.octets, 0};
  }
  // The same few octets of every group.
  static Share of_same_rows(const Params& params) {
    const int first = start_of(params, params.octets.value, blockIdx.x);
    const int octets = start_of(params, params.octets.value, blockIdx.x + 1) - first;
    return {0, group_count() * octets, params.block_octets[octets > params.block_octets[0].value],
            first};
  }
  static int start_of(const Params& params, int count, int block) {
    const int each = params.blocks.divide(count);
    return block * each + at_most(block, count - each * params.blocks.value);
  }

  int group_of(int item) const { return octets.divide(item); }

  int begin;
  int end;
  Divisor octets;
  int first_octet;
};

struct Tile {
  int matrix;
  Group group;
  int first_row;
};

// Items [begin, end). Their tiles of the first matrix come before those of the second.
template <class V>
struct Window {
  // As many items as there is room for, in sums and in vectors. The whole warp must ask.
  static Window from(const Params& params, const Share& share, int begin) {
    if (begin >= share.end) return {begin, begin};
    const int end = at_most(share.end, begin + kWindowTiles / V::kMatrices);
    if (params.holds_all_tokens) return {begin, end};
    const SlotTable& table = slot_table();
    const int first = share.group_of(begin);
    const int group = first + thread_again() % kWarpLanes;
    const bool fits = group < table.group_count &&
                      table.groups[group].end() <= table.groups[first].first() + params.places;
    return {begin,
            at_most(end, (first + __popc(__ballot_sync(kAllLanes, fits))) * share.octets.value)};
  }

  int items() const { return end - begin; }
  int tiles() const { return items() * V::kMatrices; }

  int matrix_of(int index) const { return V::kMatrices == 2 && index >= items() ? 1 : 0; }

  Tile tile(const Share& share, int index) const {
    const int matrix = matrix_of(index);
    const int item = begin + index - matrix * items();
    const int group = share.group_of(item);
    return {matrix, slot_table().groups[group],
            (share.first_octet + item - group * share.octets.value) * kTileRows};
  }

  int units_per_team(const Params& params) const {
    const unsigned bundles = (tiles() + V::kTeamWarps - 1U) / V::kTeamWarps;
    return (bundles * params.steps.value + V::kTeams - 1) / V::kTeams;
  }

  int begin;
  int end;
};

// Units of one tile.
struct Run {
  int tile;
  int first_step;
  int steps;
};

// This warp's units of a window.
template <class V>
class Runs {
 public:
  Runs(const Params& params, const Window<V>& window, unsigned warp) {
    const int units = window.units_per_team(params);
    const int bundles = (window.tiles() + V::kTeamWarps - 1 - warp % V::kTeamWarps) / V::kTeamWarps;
    at_ = warp / V::kTeamWarps * units;
    end_ = at_most(at_ + units, bundles * params.steps.value);
  }

  bool empty() const { return at_ >= end_; }

  Run take(const Params& params, unsigned warp) {
    const int bundle = params.steps.divide(at_);
    const int step = at_ - bundle * params.steps.value;
    const int steps = at_most(params.steps.value - step, end_ - at_);
    at_ += steps;
    return {bundle * V::kTeamWarps + static_cast<int>(warp % V::kTeamWarps), step, steps};
  }

 private:
  int at_;
  int end_;
};

}  // namespace narrowmm::stages::decode
