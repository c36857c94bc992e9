#include "cpu/open_activation.h"

#include <algorithm>

#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/spans.h"
#include "numerics/activations/activation_list.h"

namespace narrowmm::cpu {
namespace {

void save(const Matrix& saved, const Span& span, const float* values) {
  if (saved.columns != 0) write_span(saved, span, values);
}

// `span` is a slot's. Leaves `values` as they are if there are no sums.
void read_input(const Matrix& sums, int32_t row, const Matrix& addend, const Span& span,
                float* values) {
  if (sums.columns == 0) return;
  read_span(sums, {0, row, span.first_column, span.columns}, values);
  if (addend.columns == 0) return;
  float added[kSpanColumns];
  read_span(addend, span, added);
  for (int i = 0; i < span.columns; ++i) values[i] += added[i];
}

}  // namespace

void run_open_activation(const MoeArgs& args, const GemmArgs& first, const float* row_weights,
                         const SortedSlots& sorted, const int32_t* row_ends,
                         const Matrix& gate_sums, const Matrix& up_sums) {
  const auto project = [&](const Projection& projection, const Matrix& sums) {
    gemm_to_plain({.x = first.x,
                   .up = projection,
                   .batches = first.batches,
                   .token_scale = first.token_scale,
                   .out = sums},
                  row_weights);
  };
  if (is_gated(args.activation.kind)) project(args.gate, gate_sums);
  project(args.up, up_sums);

  parallel_for(up_sums.rows, up_sums.columns, [&](int64_t slot) {
    const int32_t row = sorted.slot_to_row[slot];
    const int64_t batch =
        std::upper_bound(row_ends, row_ends + args.up.weights.batches, row) - row_ends;
    const auto numbers = formats::read_activation(args.activation, batch);
    const float output_scale = formats::read_per_batch(args.up_output_scale, batch);
    for_each_span(0, slot, up_sums.columns, [&](const Span& span) {
      float gate[kSpanColumns] = {};
      float up[kSpanColumns] = {};
      float result[kSpanColumns] = {};
      if (row >= 0) {
        read_input(gate_sums, row, args.gate_addend, span, gate);
        read_input(up_sums, row, args.up_addend, span, up);
        formats::visit_activation(args.activation.kind, [&]<class A>(A /*trait*/) {
          for (int i = 0; i < span.columns; ++i) {
            result[i] = A::apply(gate[i], up[i], numbers) * output_scale;
          }
        });
        write_span(first.out, {0, row, span.first_column, span.columns}, result);
      }
      save(args.saved_gate, span, gate);
      save(args.saved_up, span, up);
      save(args.saved_intermediate, span, result);
    });
  });
}

}  // namespace narrowmm::cpu
