// Plans conversions between layouts.
#include "cuda/plan/backend.h"
#include "cuda/plan/steps/support.h"
#include "cuda/runtime/stream.h"
#include "numerics/addressing.h"
#include "numerics/formats/format_list.h"

namespace narrowmm::cuda {

using namespace stages;
using namespace support;

namespace {

template <class Params>
void add_warp_per_row(Plan& plan, const char* kernel, Layout layout, const Params& params) {
  const char* layout_argument =
      layout == Layout::kPacked8 ? "narrowmm::Layout::kPacked8" : "narrowmm::Layout::kPacked16";
  const Matrix& in = params.in;
  plan.add(stage_kernel("cuda/kernels/quantize/pack.cuh", kernel, in.format, layout_argument),
           row_launch(plan, in.batches * in.rows * 32), params);
}

void add_convert(Plan& plan, const ConvertParams& params) {
  const Matrix& out = params.out;
  plan.add(stage_kernel("cuda/kernels/quantize/convert.cuh", "convert_kernel", out.format),
           row_launch(plan, out.batches * out.rows * divide_up(out.columns, kChunkValues)), params);
}

}  // namespace

void plan_convert(Plan& plan, const Matrix& in, const Matrix& out) {
  if (formats::is_packed(out.layout)) {
    add_warp_per_row(plan, "pack_kernel", out.layout, MatrixPair{in, out});
  } else if (out.layout == Layout::kColumnMajor && formats::format_info(out.format).bits == 4) {
    add_convert(plan, {in, out, 0});
    add_convert(plan, {in, out, 1});
  } else {
    add_convert(plan, {in, out});
  }
}

void convert(const Context& context, const Matrix& in, const Matrix& out) {
  Plan plan(context);
  plan_convert(plan, in, out);
  plan.run();
}

void prepare_convert(const Context& context, const Matrix& in, const Matrix& out) {
  std::vector<Plan> plans{Plan(context)};
  plan_convert(plans[0], in, out);
  if (out.layout == Layout::kPacked8) {
    add_warp_per_row(plans[0], "fits_kernel", out.layout, FitsParams{in, nullptr});
  }
  Plan::prepare(plans);
}

bool fits_packed8(const Context& context, const Matrix& weights) {
  int32_t misfit = 0;
  const DeviceBuffer flag(context, sizeof(misfit));
  fill_bytes(context, flag.data(), 0, sizeof(misfit));
  Plan plan(context);
  add_warp_per_row(plan, "fits_kernel", Layout::kPacked8,
                   FitsParams{weights, static_cast<int32_t*>(flag.data())});
  plan.run();
  copy_bytes(context, &misfit, flag.data(), sizeof(misfit));
  synchronize(context);
  return misfit == 0;
}

}  // namespace narrowmm::cuda
