// What the files that implement steps.h share.
#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "cuda/kernels/layer/params.h"
#include "cuda/kernels/quantize/rows_params.h"
#include "cuda/kernels/route/dispatch_params.h"
#include "cuda/plan/steps/steps.h"

namespace narrowmm::cuda::support {

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Row-major with rows in order, and linear scales.
constexpr bool is_plain(const Matrix& matrix) {
  return matrix.layout == Layout::kRowMajor && matrix.row_map.step == 1 &&
         matrix.row_map.shuffle == 0 && matrix.scale_layout == ScaleLayout::kLinear;
}

inline bool is_aligned(const void* address, int bytes = 16) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// Its rows and batches start on multiples of 16 bytes.
inline bool is_aligned(const Matrix& matrix) {
  return is_aligned(matrix.data) && (matrix.row_stride_bytes | matrix.batch_stride_bytes) % 16 == 0;
}

// The bytes of one batch's codes that lie together and can be prefetched; 0 if they are scattered.
int64_t dense_bytes(const Matrix& weights);

// Of all routed experts, those that are held here.
constexpr double local_share(const Placement& placement) {
  return 1.0 * placement.local_experts / placement.num_experts;
}

// That a routed expert gets any of `tokens`.
double chance_of_a_token(const Routing& routing, const Placement& placement, int64_t tokens);

// A type in narrowmm::stages, from stage_type(). It lasts as long as its thread.
using StageType = const std::string*;

// Template arguments, as C++ source.
std::string argument_text(Format format);
inline std::string argument_text(bool flag) { return flag ? "true" : "false"; }
inline std::string argument_text(const char* literal) { return literal; }
inline std::string argument_text(int number) { return std::to_string(number); }
inline std::string argument_text(StageType type) { return *type; }

// narrowmm::stages::name<arguments>
std::string instance(const char* name, std::initializer_list<std::string> arguments);

// `name` is a literal. A thread spells each kernel once, because that and finding it by its text
// take longer than the rest of a launch's planning.
const KernelName& stage_kernel(const char* header, const char* name, auto... arguments) {
  thread_local std::map<std::tuple<const char*, decltype(arguments)...>, KernelName> names;
  KernelName& kernel = names[{name, arguments...}];
  if (kernel.expression.empty()) kernel = {header, instance(name, {argument_text(arguments)...})};
  return kernel;
}

StageType stage_type(const char* name, auto... arguments) {
  return &stage_kernel("", name, arguments...).expression;
}

// For a kernel that loops over `threads` threads' worth of work. Where only the device knows how
// many rows are live, all blocks are resident at once, so that idle ones cost nothing.
LaunchShape row_launch(const Plan& plan, int64_t threads, const stages::RowSelection& live = {},
                       int block_threads = stages::kRowThreads, int sm_threads = 1024);

// Room for a table of `rows` rows in at most `runs` runs, with any token tile.
TileTable reserve_tiles(Plan& plan, int64_t rows, int64_t runs, int token_tile);

struct QuantizeJob {
  StageType quantizer = nullptr;
  stages::QuantizeParams params;
  int64_t threads = 0;  // that do it in one pass
  // AlignedQuantizer only: a block's threads, and whether it takes one row at a time.
  int block_threads = 0;
  bool block_per_row = false;
};

// Cuts the rows of `params` into segments. `stored` is params.out.format, or a 16-bit format.
QuantizeJob make_quantize_job(const stages::QuantizeParams& params, Format stored);
void add_quantize(Plan& plan, const QuantizeJob& job);
void add_dequantize(Plan& plan, const stages::DequantizeParams& params);

// Where a layer's slots come from: `logits`, or its choices if those have no columns.
stages::SlotSource slot_source(const MoeArgs& args, const Matrix& logits);
// Whether a layer's router has more experts or groups than a warp's registers hold.
bool routes_from_memory(const MoeArgs& args);
// The device type that produces them.
StageType slots_type(const stages::SlotSource& source);

// A GEMM's tokens, and the work, if any, that makes them.
struct TokenJob {
  TokenOperand operand;
  std::optional<QuantizeJob> quantize;
  std::optional<stages::DequantizeParams> copy;
  std::optional<stages::NarrowParams> narrow;

  bool needs_kernel() const { return quantize || copy || narrow; }
};

TokenJob make_token_job(Plan& plan, const Matrix& x, const TokenRecipe& recipe);
void add_tokens(Plan& plan, TokenJob& job, stages::LaunchOrder order);

}  // namespace narrowmm::cuda::support
