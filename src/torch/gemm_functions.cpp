// GEMM: the roles x, up, gate, out, those below, and those of arguments.h.
#include <charconv>

#include "core/error.h"
#include "ops/buckets.h"
#include "torch/arguments.h"

namespace narrowmm::pytorch {
namespace {

const Role kBias{"bias"};
const Role kChannelScale{"channel_scale"};
const Role kTokenScale{"token_scale"};
const Role kOutputScale{"output_scale"};
const Role kHostRows{"host_rows"};  // counts, separated by "/"
const Role kRowAlignment{"row_alignment"};
const Role kSharedX{"shared_x"};
const Role kOrFewerRows{"or_fewer_rows"};

// GemmArgs, and the memory that they point to.
class Gemm {
 public:
  explicit Gemm(Call& call) {
    args.up = read_projection(call, kUp, kBias, kChannelScale);
    args.gate = read_projection(call, kGate, kGateBias, kGateChannelScale);
    const int64_t batches = args.up.weights.batches;
    args.batches.kind = kind_of(call);
    const bool dense = args.batches.kind == BatchKind::kUniform && batches == 1;
    const Leading leading = dense ? Leading::kRows : Leading::kBatches;
    args.x = call.matrix(kX, leading);
    args.out = call.out(leading, args.up.weights.rows, batches);
    if (call.has(kOut)) call.check_leading_like_x(kOut);
    read_batches(call, batches);
    read_token_scale(call, dense);
    args.activation = read_activation(call, batches, ActivationKind::kNone);
    args.output_scale = call.per_batch(kOutputScale, batches, 1);
    args.options = read_options(call);
  }

  GemmArgs args;

 private:
  static BatchKind kind_of(const Call& call) {
    if (call.has(kTileBatch)) return BatchKind::kTiles;
    if (!call.has(kRows) && !call.has(kHostRows)) return BatchKind::kUniform;
    return call.tensor(kX).dims() > 2 ? BatchKind::kMasked : BatchKind::kRagged;
  }

  void read_batches(Call& call, int64_t count) {
    Batches& batches = args.batches;
    batches.rows = call.integers(kRows, count);
    if (call.has(kHostRows)) read_host_rows(call, count);
    batches.row_alignment = call.count(kRowAlignment, 1);
    batches.shared_x = call.flag(kSharedX);
    batches.zero_spare_rows = batches.kind == BatchKind::kRagged;
    batches.route = call.integers(kRoute, args.out.rows);
    // An empty tensor has no address, yet an empty route still decides the output's rows.
    if (call.has(kRoute) && args.out.rows == 0) batches.route = &kNoRow;
    if (batches.kind != BatchKind::kTiles) return;
    const int64_t tiles = call.tensor(kTileBatch).numel();
    batches.tile_rows = call.count(kTileRows, 0);
    batches.max_tiles = static_cast<int32_t>(std::min<int64_t>(tiles, INT32_MAX));
    batches.tile_batch = call.integers(kTileBatch, tiles);
    batches.tile_limit = call.integers(kTileLimit, tiles);
    batches.live_tiles = call.integers(kLiveTiles, 1);
  }

  void read_host_rows(const Call& call, int64_t count) {
    const std::string& text = call.text(kHostRows);
    const char* end = text.data() + text.size();
    for (const char* next = text.data(); next < end;) {
      next = std::from_chars(next, end, host_rows_.emplace_back()).ptr + 1;
    }
    if (std::ssize(host_rows_) != count) {
      refuse(call.function, "rows has {} counts, expected {}, one for each batch of w",
             host_rows_.size(), count);
    }
    args.batches.host_rows = host_rows_.data();
  }

  void read_token_scale(Call& call, bool dense) {
    if (!call.has(kTokenScale)) return;
    // The leading dimensions of x became rows, and so do those of its scales.
    const Tensor& given = call.tensor(kTokenScale);
    if (dense && given.dims() > 1 && given.numel() == args.x.rows && float_format(given.dtype)) {
      args.token_scale = {call.contiguous(kTokenScale).data,
                          float_format(given.dtype).value_or(Format::kFp32)};
    } else {
      args.token_scale = call.vector(kTokenScale, args.x.batches, args.x.rows);
    }
  }

  static constexpr int32_t kNoRow = -1;
  std::vector<int32_t> host_rows_;
};

void run(Call& call) {
  const Gemm problem(call);
  call.with_workspace([&] { return gemm_workspace_bytes(call.context(), problem.args); },
                      [&](Workspace workspace) { gemm(call.context(), problem.args, workspace); });
}

std::string prepare(Call& call) {
  Gemm problem(call);
  GemmArgs& args = problem.args;
  prepare_gemm(call.context(), args);
  if (call.flag(kOrFewerRows) && call.context().backend == Backend::kCuda) {
    for (const int64_t rows : ops::covering_row_counts(args.x.rows)) {
      args.x.rows = rows;
      args.out.rows = rows;
      prepare_gemm(call.context(), args);
    }
  }
  return "null";
}

// With no rows, a query checks its arguments and asks no backend.
std::string check(Call& call) {
  Gemm problem(call);
  problem.args.x.rows = 0;
  problem.args.out.rows = 0;
  return std::to_string(gemm_workspace_bytes(call.context(), problem.args));
}

template <int64_t (*kQuery)(const Context&, const GemmArgs&)>
std::string count(Call& call) {
  return std::to_string(kQuery(call.context(), Gemm(call).args));
}

std::string configs(Call& call) {
  return json_strings(gemm_configs(call.context(), Gemm(call).args));
}

const Function kFunctions[] = {
    {"gemm", "gemm", [](Call& call) { call.run_or_repeat(run); }},
    {"check_gemm", "gemm", check},
    {"prepare_gemm", "gemm", prepare},
    {"gemm_configs", "gemm", configs},
    {"gemm_workspace_bytes", "gemm", count<gemm_workspace_bytes>},
    {"gemm_grid_blocks", "gemm", count<gemm_grid_blocks>},
};

}  // namespace

}  // namespace narrowmm::pytorch
