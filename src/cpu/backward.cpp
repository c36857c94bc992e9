#include "cpu/backward.h"

#include <numeric>

#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/spans.h"
#include "numerics/activations/activation_list.h"

namespace narrowmm::cpu {
namespace {

// Of the weights: a task fills one cache line of each row of the slab.
constexpr int kTransposedRows = 32;

void transpose_rows(const formats::Transposition& step, int64_t out_batch, int64_t first_row) {
  const Matrix& out = step.out;
  const int64_t batch = step.first_batch + out_batch;
  if (step.counts != nullptr && step.counts[batch] == 0) return;
  const auto rows = static_cast<int>(std::min<int64_t>(kTransposedRows, out.columns - first_row));
  auto* const first = static_cast<char*>(out.data) + out_batch * out.batch_stride_bytes;
  for_each_span(batch, 0, out.rows, [&](const Span& span) {
    uint16_t codes[kTransposedRows][kSpanColumns];
    for (int i = 0; i < rows; ++i) {
      float values[kSpanColumns];
      const int64_t row = first_row + i;
      read_span(step.in, {batch, row, step.first_column + span.first_column, span.columns}, values);
      const float scale = formats::read_global_scale(step.in, batch) *
                          formats::read_vector(step.channel_scale, batch,
                                               formats::stored_row(step.in.row_map, row), 1);
      vectorized([&] {
        for (int c = 0; c < span.columns; ++c) {
          codes[i][c] = static_cast<uint16_t>(formats::BFloat16::encode(values[c] * scale));
        }
      });
    }
    for (int c = 0; c < span.columns; ++c) {
      auto* to =
          reinterpret_cast<uint16_t*>(first + (span.first_column + c) * out.row_stride_bytes);
      for (int i = 0; i < rows; ++i) to[first_row + i] = codes[i][c];
    }
  });
}

// Leaves `values` as they are if the matrix is absent.
void read_if_present(const Matrix& matrix, const Span& span, float* values) {
  if (matrix.columns != 0) read_span(matrix, span, values);
}

}  // namespace

void run_step(const formats::Transposition& step) {
  const Matrix& out = step.out;
  parallel_for(out.batches, divide_up(out.columns, kTransposedRows), kTransposedRows * out.rows,
               [&](int64_t batch, int64_t i) { transpose_rows(step, batch, i * kTransposedRows); });
}

void run_step(const SlabProduct& step) {
  GemmArgs args{.x = step.x, .up = {step.slab}, .out = step.out};
  if (step.is_grouped()) {
    const int32_t* counts = step.counts + step.first_batch;
    const int64_t skipped = std::accumulate(step.counts, counts, int64_t{0});
    args.batches = {.kind = BatchKind::kRagged, .rows = counts, .route = step.route + skipped};
    args.out.data = static_cast<char*>(step.out.data) + skipped * step.out.row_stride_bytes;
    args.out.rows -= skipped;
  }
  gemm_to_plain(args);
}

void run_step(const formats::ActivationGradient& step) {
  const int64_t channels = step.up.columns;
  parallel_for(step.out.batches, step.out.rows, channels, [&](int64_t batch, int64_t row) {
    const formats::GradientRow own(step, batch, row);
    for_each_span(batch, row, channels, [&](const Span& span) {
      float gate[kSpanColumns] = {};
      float up[kSpanColumns] = {};
      if (own.source >= 0) {
        float gradient[kSpanColumns];
        float added[kSpanColumns] = {};
        read_if_present(step.gate, span, gate);
        read_span(step.up, span, up);
        read_span(step.gradient, {batch, own.source, span.first_column, span.columns}, gradient);
        read_if_present(step.added_gradient, span, added);
        formats::visit_activation(step.activation.kind, [&]<class A>(A /*trait*/) {
          for (int i = 0; i < span.columns; ++i) {
            const formats::Slopes result = own.through<A>(gate[i], up[i], gradient[i], added[i]);
            gate[i] = result.gate;
            up[i] = result.up;
          }
        });
      }
      if (step.gate.columns != 0) write_span(step.out, span, gate);
      write_span(step.out, {batch, row, step.gate.columns + span.first_column, span.columns}, up);
    });
  });
}

void run_step(const formats::SlotDots& step) {
  const int64_t columns = step.tokens.columns;
  parallel_for(step.tokens.rows * step.slots_per_token, columns, [&](int64_t slot) {
    const int64_t row = step.slot_to_row[slot];
    float sum = 0;
    for_each_span(0, row, row >= 0 && row < step.rows.rows ? columns : 0, [&](const Span& span) {
      float left[kSpanColumns];
      float right[kSpanColumns];
      read_span(step.tokens, {0, slot / step.slots_per_token, span.first_column, span.columns},
                left);
      read_span(step.rows, span, right);
      sum += std::inner_product(left, left + span.columns, right, 0.0F);
    });
    step.out[slot] = sum;
  });
}

void run_step(const formats::LogitGradient& step) {
  parallel_for(step.logits.rows, step.logits.columns,
               [&](int64_t token) { write_logit_gradients(step, token, 0, 1); });
}

}  // namespace narrowmm::cpu
