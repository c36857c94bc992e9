#include "cuda/plan/layer/expert_sum.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "cuda/kernels/sum/finalize_params.h"
#include "cuda/plan/backend.h"
#include "cuda/plan/steps/support.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

constexpr int kValueBytes = 2;
constexpr int kRunColumns = 8;

struct SumConfig {
  RowSum way = RowSum::kNone;
  int64_t slab_columns = 0;
  int64_t depth = 0;
};

std::string name_of(const SumConfig& sum) {
  if (sum.way == RowSum::kNone) return "apart";
  return sum.way == RowSum::kAtomic ? fmt::format("a{}", sum.slab_columns)
                                    : fmt::format("r{}d{}", sum.slab_columns, sum.depth);
}

// What the second GEMM's own sums need to know of the call.
struct SumProblem {
  const Card& card;
  const MoeArgs& args;
  const Dispatch& dispatch;
  const TileConfig& config;
  int64_t tile_columns;
  double intermediate_bytes;  // of one slot

  int64_t slab_tiles(const SumConfig& sum) const {
    return divide_up(std::min(sum.slab_columns, args.out.columns), tile_columns);
  }
  int64_t slabs(const SumConfig& sum) const {
    return divide_up(args.out.columns, slab_tiles(sum) * tile_columns);
  }

  // Null if the sum can be made so.
  const char* obstacle(const SumConfig& sum) const {
    // Each addition rounds to BF16, and more would come near the layer's error bound.
    constexpr int kMostAtomicSlots = 16;
    constexpr int kMostRingSlots = 32;
    const Matrix& out = args.out;
    if (sum.way == RowSum::kNone) return nullptr;
    if (!card.hopper || config.split != 1)
      return "it needs Hopper, and a tile that does not split K";
    const auto address_bits = reinterpret_cast<intptr_t>(out.data) | out.row_stride_bytes;
    if (out.format != Format::kBf16 || out.columns % kRunColumns != 0 || address_bits % 16 != 0 ||
        out.row_stride_bytes > kMostRowStrideBytes) {
      return "it needs a BF16 out whose rows are whole, aligned runs of 16 bytes";
    }
    if (sum.slab_columns < 1) return "a slab needs columns";
    if (args.slots_per_token() > (sum.way == RowSum::kAtomic ? kMostAtomicSlots : kMostRingSlots)) {
      return "a token has too many experts";
    }
    if (sum.way == RowSum::kAtomic) return args.fast_sum ? nullptr : "atomics need fast_sum";
    if (dispatch.slab_counters == nullptr) return "there are too few tokens for a ring";
    const bool fits = sum.depth >= 2 && sum.depth <= out.columns / (slab_tiles(sum) * tile_columns);
    return fits && slabs(sum) <= kMostSlabs ? nullptr : "there is no such ring";
  }

  // Every slab reads the whole intermediate again, which must cost less than writing the experts'
  // outputs and reading them back.
  bool pays(const SumConfig& sum) const {
    return obstacle(sum) == nullptr && static_cast<double>(slabs(sum) - 1) * intermediate_bytes <
                                           static_cast<double>(args.out.columns * kValueBytes);
  }

  SumConfig choose() const {
    constexpr int64_t kAtomicSlabBytes = 8 << 20;  // a few such fit in L2 beside the weights
    const int64_t tokens = row_bucket(args.x.rows);
    const SumConfig atomic{RowSum::kAtomic, divide_up(kAtomicSlabBytes, tokens * kValueBytes)};
    return pays(atomic) ? atomic : SumConfig{};
  }

  SumConfig parse(std::string_view name) const {
    SumConfig sum;
    if (name != name_of(sum)) {
      sum.way = name.starts_with('a') ? RowSum::kAtomic : RowSum::kRing;
      const char* end = name.data() + name.size();
      const char* at = std::from_chars(name.data() + 1, end, sum.slab_columns).ptr;
      if (at != end) std::from_chars(at + 1, end, sum.depth);
    }
    if (const char* fault = name_of(sum) == name ? obstacle(sum) : "that is no sum's name") {
      throw std::invalid_argument(fmt::format(
          "moe: config ends in \"{}\", expected a sum that suits this call: {}", name, fault));
    }
    return sum;
  }
};

void add_clear(Plan& plan, const Matrix& out, LaunchOrder order) {
  plan.add(stage_kernel("cuda/kernels/sum/clear.cuh", "clear_kernel", kRunColumns),
           row_launch(plan, out.rows * 32), ClearParams{out, order});
}

}  // namespace

ExpertSum::ExpertSum(const Plan& plan, const MoeArgs& args, const Dispatch& dispatch,
                     std::string_view name, const TileConfig& config, GemmLaunch& second)
    : args_(args),
      apart_{second.out, args.slots_per_token(), dispatch.slot_to_row,
             Vector{dispatch.slot_weights}, args.out} {
  const SumProblem problem{plan.card(),
                           args,
                           dispatch,
                           config,
                           GemmGeometry({}, config).channels,
                           static_cast<double>(second.tokens.row_stride_bytes)};
  const SumConfig sum = name.empty() ? problem.choose() : problem.parse(name);
  second.row_sum = way_ = sum.way;
  if (way_ == RowSum::kNone) return;
  const auto slab_tiles = static_cast<int32_t>(problem.slab_tiles(sum));
  if (way_ == RowSum::kAtomic) {
    second.sum = {.slab_tiles = slab_tiles, .targets = dispatch.row_targets};
    second.out = args.out;
    return;
  }
  constexpr int64_t kJobColumns = 1024;  // enough work to repay drawing it
  const int64_t slab_columns = slab_tiles * problem.tile_columns;
  const int64_t job_tokens = std::max<int64_t>(kJobColumns / slab_columns, 1);
  second.out.row_stride_bytes = sum.depth * slab_columns * kValueBytes;
  second.sum = {.slab_tiles = slab_tiles,
                .slabs = static_cast<int32_t>(problem.slabs(sum)),
                .depth = static_cast<int32_t>(sum.depth),
                .counters = dispatch.slab_counters,
                .slot_to_row = dispatch.slot_to_row,
                .slot_weights = dispatch.slot_weights,
                .slots_per_token = args.slots_per_token(),
                .tokens = static_cast<int32_t>(args.x.rows),
                .job_tokens = static_cast<int32_t>(job_tokens),
                .jobs = static_cast<int32_t>(divide_up(args.x.rows, job_tokens)),
                .out = args.out.data,
                .out_row_stride_bytes = args.out.row_stride_bytes};
}

// Beside the sorting, when DRAM is idle; but not while `out` still holds the tokens.
void ExpertSum::plan_before_gemms(Plan& plan) const {
  if (way_ == RowSum::kAtomic && !separates_gemms()) {
    add_clear(plan, args_.out, LaunchOrder::kWaitLast);
  }
}

void ExpertSum::plan_between_gemms(Plan& plan) const {
  if (separates_gemms()) add_clear(plan, args_.out, LaunchOrder::kReleaseFirst);
}

void ExpertSum::plan_after_gemms(Plan& plan) const {
  if (way_ == RowSum::kNone) plan_finalize(plan, apart_);
}

}  // namespace narrowmm::cuda
