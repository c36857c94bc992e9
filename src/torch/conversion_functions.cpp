// Quantising, and copying between layouts.
#include "narrowmm/quantize.h"
#include "ops/views.h"
#include "torch/function.h"

namespace narrowmm::pytorch {
namespace {

struct Conversion {
  Matrix in;
  Matrix out;
  QuantizeOptions options;
};

template <Leading kIn, Leading kOut>
Conversion read_conversion(Call& call) {
  Conversion args;
  call.require({"x", "out"});
  call.read_context();
  call.matrix("x", args.in, kIn, Access::kRead);
  call.matrix("out", args.out, kOut, Access::kWritten);
  return args;
}

constexpr auto read_convert = read_conversion<Leading::kWeights, Leading::kWeights>;
constexpr auto read_dequantize = read_conversion<Leading::kWeights, Leading::kBatches>;

Conversion read_quantize(Call& call) {
  Conversion args = read_conversion<Leading::kBatches, Leading::kBatches>(call);
  args.options.measure_global_scale = args.out.global_scale != nullptr;
  call.read_out_global_scale(args.out, 1);
  call.flag("encodes", args.options.global_scale_encodes);
  call.flag("search", args.options.search);
  return args;
}

void run_quantize(const Context& context, const Conversion& args) {
  quantize(context, args.in, args.out, args.options);
}

template <auto kCopy>
void in_to_out(const Context& context, const Conversion& args) {
  kCopy(context, args.in, args.out);
}

std::pair<Matrix, Format> read_packing(Call& call) {
  std::pair<Matrix, Format> args;
  call.require({"x", "act_format"});
  call.matrix("x", args.first, Leading::kWeights, Access::kRead);
  call.choice("act_format", args.second, ops::kFormatNames);
  return args;
}

std::string ask_packed_view(Call& call) {
  call.mode = Call::Mode::kRun;  // it may read the scales, so a copy must be a real one
  const auto [weights, tokens] = read_packing(call);
  const Matrix view = packed_view(call.context(), weights, tokens);
  // Irregular data was copied, and so is not in place.
  const bool in_place = view.layout == weights.layout && weights.data == call.tensor("x").data &&
                        view.row_stride_bytes == weights.row_stride_bytes &&
                        view.batch_stride_bytes == weights.batch_stride_bytes &&
                        reinterpret_cast<uintptr_t>(weights.data) % 16 == 0;
  return fmt::format(
      R"({{"in_place": {}, "layout": "{}", "row_stride_bytes": {}, "batch_stride_bytes": {}}})",
      in_place, ops::name_of(view.layout), view.row_stride_bytes, view.batch_stride_bytes);
}

const Functions kFunctions = {
    runner("quantize", read_quantize, run_quantize),
    runner("dequantize", read_dequantize, in_to_out<dequantize>),
    runner("convert", read_convert, in_to_out<convert>),
    question("prepare_convert", "convert", read_convert, in_to_out<prepare_convert>),
    {.name = "packed_view", .label = "pack", .read = read_packing, .ask = ask_packed_view},
};

}  // namespace
}  // namespace narrowmm::pytorch
