// Compiles kernels for the offline device. See scripts/compile-kernels.
#include <atomic>
#include <cstdio>
#include <functional>
#include <set>
#include <string_view>
#include <thread>

#include "cuda/plan/backward.h"
#include "cuda/runtime/kernel.h"
#include "narrowmm/moe.h"
#include "narrowmm/quantize.h"
#include "narrowmm/system.h"
#include "numerics/formats/format_list.h"

namespace narrowmm {
namespace {

constexpr Context kOffline{.backend = Backend::kCuda, .device = kOfflineDevice};
constexpr int64_t kExperts = 8;
constexpr int64_t kWidth = 2048;
// Rows over all experts: their default configs span the token tiles.
constexpr int64_t kRowCounts[] = {4, 8192, 96, 1024, 400};

// No address is followed.
alignas(256) char nowhere[256];

using Jobs = std::vector<std::function<void()>>;

struct Pair {
  Format tokens;
  Matrix weights;
};

struct Epilogue {
  ActivationKind activation;
  Format out;
};

const Epilogue kEpilogues[] = {
    {ActivationKind::kNone, Format::kBf16},          {ActivationKind::kSwiglu, Format::kBf16},
    {ActivationKind::kGeglu, Format::kFp16},         {ActivationKind::kGelu, Format::kFp32},
    {ActivationKind::kGegluTanh, Format::kFp8},      {ActivationKind::kGeluTanh, Format::kNvfp4},
    {ActivationKind::kRelu2, Format::kFp8Group},     {activation_kind("situ"), Format::kBf16},
    {activation_kind("swiglu_step"), Format::kBf16},
};

Matrix placed(Matrix matrix) {
  const formats::FormatInfo info = formats::format_info(matrix.format);
  const bool is_packed = matrix.layout == Layout::kPacked16 || matrix.layout == Layout::kPacked8;
  matrix.data = nowhere;
  if (info.has_scales() && !is_packed) matrix.scales = nowhere;
  if (info.has_zero_points && !is_packed) matrix.zero_points = reinterpret_cast<int8_t*>(nowhere);
  if (info.has_global_scale) matrix.global_scale = reinterpret_cast<float*>(nowhere);
  return matrix;
}

Matrix weights_in(Format format) { return placed(describe(format, kExperts, kWidth, kWidth)); }

Matrix sparse(Matrix weights) {
  weights.layout = Layout::kSparse;
  weights.row_stride_bytes /= 2;
  weights.batch_stride_bytes /= 2;
  weights.metadata = reinterpret_cast<uint8_t*>(nowhere);
  return weights;
}

// Every pair that the library accepts, so a new format needs no entry here. FP16 tokens differ from
// BF16 only in decoding, which is the same on every card, and so do the formats of one family.
std::vector<Pair> format_pairs(bool with_every_decoder) {
  std::vector<Pair> pairs;
  for (int w = 0; w < formats::kFormatCount; ++w) {
    const Matrix weights = weights_in(static_cast<Format>(w));
    const formats::FormatInfo info = formats::format_info(weights.format);
    const bool is_variant = std::string_view(info.name) != info.family;
    if (is_variant && !with_every_decoder) continue;
    for (int t = 0; t < formats::kFormatCount; ++t) {
      const auto tokens = static_cast<Format>(t);
      if (tokens == Format::kFp16 && weights.format != tokens && !with_every_decoder) continue;
      if (is_variant && tokens == Format::kFp8) continue;
      try {
        pairs.push_back({tokens, placed(packed_view(kOffline, weights, tokens))});
      } catch (const std::invalid_argument&) {
        continue;
      }
      if (tokens == Format::kBf16 && pairs.back().weights.layout != weights.layout && !is_variant) {
        pairs.push_back({tokens, weights});
      }
    }
  }
  for (const Format format : {Format::kBf16, Format::kFp8}) {
    pairs.push_back({format, sparse(weights_in(format))});
  }
  return pairs;
}

GemmArgs grouped_gemm(const Pair& pair, const Epilogue& epilogue, int64_t rows) {
  GemmArgs args{.x = placed(describe(pair.tokens, 1, rows, kWidth)),
                .up = {pair.weights, {nowhere}},
                .batches = {BatchKind::kRagged, reinterpret_cast<int32_t*>(nowhere)},
                .activation = {epilogue.activation},
                .out = placed(describe(epilogue.out, 1, rows, kWidth))};
  if (is_gated(epilogue.activation)) args.gate = args.up;
  return args;
}

void add_gemm(Jobs& jobs, GemmArgs args, const std::string& config = "") {
  args.options.config = config;
  jobs.emplace_back([args] { prepare_gemm(kOffline, args); });
}

// With `one_per_tile`, only the best config of each token tile, which is the number in "t64w2...".
void add_configs(Jobs& jobs, const GemmArgs& args, bool one_per_tile) {
  std::set<int> tiles;
  for (const std::string& config : gemm_configs(kOffline, args)) {
    if (tiles.insert(std::stoi(config.substr(1))).second || !one_per_tile) {
      add_gemm(jobs, args, config);
    }
  }
}

void add_layer(Jobs& jobs, const Pair& pair, int64_t tokens) {
  const Projection projection{pair.weights};
  const Matrix x = placed(describe(Format::kBf16, 1, tokens, kWidth));
  MoeArgs args{.x = x,
               .routing = {.top_k = 2},
               .placement = {kExperts, kExperts},
               .gate = projection,
               .up = projection,
               .down = projection,
               .out = x};
  if (pair.tokens == Format::kFp16) {
    args.x.format = args.out.format = pair.tokens;
  } else if (pair.tokens != Format::kBf16) {
    args.act_format = pair.tokens;
  }
  jobs.emplace_back([args] { prepare_moe(kOffline, args); });
}

void add_step(Jobs& jobs, const auto& step) {
  jobs.emplace_back([step] { cuda::Plan::prepare({{cuda::plan_step(kOffline, step)}}); });
}

void add_backward(Jobs& jobs, std::span<const Pair> pairs, std::span<const Epilogue> epilogues) {
  const Matrix slab = weights_in(Format::kBf16);
  const Matrix rows = placed(describe(Format::kBf16, 1, 1024, kWidth));
  for (const Pair& pair : pairs)
    add_step(jobs, formats::Transposition{.in = pair.weights, .out = slab});
  for (const Epilogue& epilogue : epilogues) {
    add_step(jobs, formats::ActivationGradient{.activation = {epilogue.activation}, .out = rows});
  }
  add_step(jobs, SlabProduct{.x = rows, .slab = slab, .out = rows, .tokens = 128});
  add_step(jobs, formats::SlotDots{rows});
  add_step(jobs, formats::LogitGradient{.logits = rows});
}

Jobs covering_jobs() {
  const bool hopper = cuda::card_of(kOffline).hopper;
  Jobs jobs;
  // Cards start at different points, so that together they try more combinations.
  size_t turn = cuda::card_of(kOffline).capability;
  const std::vector<Pair> pairs = format_pairs(hopper);
  // The other cards share their code, and each takes a third of the pairs.
  const size_t step = hopper ? 1 : 3;
  for (size_t i = turn % step; i < pairs.size(); i += step) {
    const Pair& pair = pairs[i];
    ++turn;
    add_gemm(jobs, grouped_gemm(pair, kEpilogues[turn % std::size(kEpilogues)],
                                kRowCounts[turn % std::size(kRowCounts)]));
  }
  const Pair block_fp8{Format::kFp8Group, weights_in(Format::kFp8Block)};
  add_layer(jobs, block_fp8, hopper ? 512 : 1);
  if (hopper) {
    for (const auto& [format, config] : {std::pair{Format::kFp8Block32, "t128w2s2c1d4b1k1f"},
                                         {Format::kFp8Block64, "t144w2s2c1d4b1k1f"},
                                         {Format::kFp8Block, "t152w2s2c1d4b1k1f"}}) {
      GemmArgs flipped = grouped_gemm({Format::kFp8Group, weights_in(format)}, kEpilogues[0], 1024);
      flipped.up.bias = {};
      add_gemm(jobs, flipped, config);
    }
  }
  if (hopper)
    add_layer(
        jobs,
        {Format::kBf16, placed(packed_view(kOffline, weights_in(Format::kNvfp4), Format::kBf16))},
        8);
  if (hopper) {  // its tile has no register to spare
    const Matrix weights = packed_view(kOffline, weights_in(Format::kMxfp4), Format::kFp8Group);
    GemmArgs wide = grouped_gemm({Format::kFp8Group, placed(weights)}, kEpilogues[0], 1024);
    wide.up.bias = {};
    add_gemm(jobs, wide, "t144w2s2c1d6b1k1");
  }
  if (hopper)
    add_configs(jobs, grouped_gemm({Format::kBf16, weights_in(Format::kBf16)}, kEpilogues[1], 1024),
                true);
  if (hopper)
    add_gemm(jobs, grouped_gemm({Format::kBf16, weights_in(Format::kBf16)}, kEpilogues[1], 1024),
             "t160w2s2c1d4b1k1p");
  if (hopper)  // two partial sums at once take all its registers
    add_gemm(jobs, grouped_gemm({Format::kBf16, weights_in(Format::kInt4)}, kEpilogues[1], 1024),
             "t80w2s2c2d4b1k1");
  const Pair packed{Format::kBf16,
                    placed(packed_view(kOffline, weights_in(Format::kInt4Zp), Format::kBf16))};
  if (hopper)  // two main loops, and no register to spare
    add_gemm(jobs, grouped_gemm(packed, kEpilogues[1], 1024), "t144w2s2c2d3b1k1");
  if (hopper) add_backward(jobs, {{packed, block_fp8}}, {{kEpilogues[1]}});
  return jobs;
}

Jobs all_jobs() {
  Jobs jobs;
  for (const Pair& pair : format_pairs(true)) {
    for (const Epilogue& epilogue : kEpilogues) {
      for (const int64_t rows : kRowCounts) add_gemm(jobs, grouped_gemm(pair, epilogue, rows));
    }
    add_configs(jobs, grouped_gemm(pair, kEpilogues[0], 1024), false);
    add_configs(jobs, grouped_gemm(pair, kEpilogues[1], 1024), false);
    add_layer(jobs, pair, 4096);
  }
  add_backward(jobs, format_pairs(true), kEpilogues);
  return jobs;
}

int count_failures(const Jobs& jobs) {
  std::atomic<size_t> next = 0;
  std::atomic<int> failures = 0;
  const auto work = [&] {
    for (size_t i = next++; i < jobs.size(); i = next++) {
      try {
        jobs[i]();
      } catch (const std::exception& error) {
        ++failures;
        std::fprintf(stderr, "%s\n", error.what());
      }
      if ((i + 1) % 100 == 0) std::fprintf(stderr, "  %zu of %zu calls\n", i + 1, jobs.size());
    }
  };
  std::vector<std::jthread> threads;
  for (size_t i = 0; i < cuda::compiler_threads(); ++i) threads.emplace_back(work);
  threads.clear();
  return failures;
}

}  // namespace
}  // namespace narrowmm

int main(int count, char** arguments) {
  using namespace narrowmm;
  const bool all = count > 1 && std::string(arguments[1]) == "--all";
  const Jobs jobs = all ? all_jobs() : covering_jobs();
  const int failures = count_failures(jobs);
  const KernelCounts counts = kernel_counts();
  std::printf("  %zu calls, %d failed; %ld kernels compiled, %ld read from the cache\n",
              jobs.size(), failures, counts.compiled, counts.read_from_disk);
  return failures == 0 && counts.compiled + counts.read_from_disk > 0 ? 0 : 1;
}
