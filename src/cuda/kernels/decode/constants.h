// The arguments that are the same in every call of a layer, which are compiled into its kernels.
//
// Much of a decode kernel's time goes to code that runs once, as fast as it can be fetched, and
// constants remove about half of that code. The host lists them with visit_constants(), and the
// kernel puts them back in the same order. Of a pointer, only whether it is null is a constant.
#pragma once

#include "cuda/kernels/decode/params.h"

namespace narrowmm::stages::decode {

template <class Visit, class... Fields>
[[gnu::always_inline]] constexpr void visit_each(Visit& visit, Fields&... fields) {
  (visit(fields), ...);
}

template <class Visit>
[[gnu::always_inline]] constexpr void visit_constants(Visit& visit, Divisor& divisor) {
  visit_each(visit, divisor.value, divisor.magic);
}

template <class Visit>
[[gnu::always_inline]] constexpr void visit_constants(Visit& visit, Vector& vector) {
  visit_each(visit, vector.data, vector.format);
}

template <class Visit>
[[gnu::always_inline]] constexpr void visit_constants(Visit& visit, Operand& operand) {
  Matrix& matrix = operand.matrix;
  visit_each(visit, matrix.global_scale, matrix.row_map.first, matrix.row_map.step,
             matrix.row_phase, matrix.row_stride_bytes, matrix.batch_stride_bytes,
             matrix.scale_column_stride, matrix.scale_row_stride, matrix.scale_batch_stride);
  visit_constants(visit, operand.bias);
  visit_constants(visit, operand.channel_scale);
}

template <class Visit>
[[gnu::always_inline]] constexpr void visit_constants(Visit& visit, Params& params) {
  SlotSource& source = params.source;
  Placement& placement = source.placement;
  visit_each(visit, source.rule.score, source.rule.normalisation, source.routing.top_k,
             source.routing.groups, source.routing.top_groups, source.group_size);
  visit_each(visit, placement.expert_map, placement.shared_experts, placement.num_experts,
             placement.local_experts);
  visit_each(visit, params.columns, params.scale_on_input, params.output_scale.values,
             params.exponents_offset);
  visit_constants(visit, source.routing.bias);
  visit_constants(visit, params.experts);
  visit_constants(visit, params.slots_per_token);
  visit_constants(visit, params.blocks);
  visit_constants(visit, params.octets);
  visit_constants(visit, params.steps);
  visit_constants(visit, params.spans);
  // One token has kernels of its own, and all other counts share theirs.
  visit(params.one_token);
  if (params.one_token) {
    visit_each(visit, source.tokens, params.places, params.scales_offset, params.own_offset);
  }
}

template <class Visit>
[[gnu::always_inline]] constexpr void visit_constants(Visit& visit, GateUpParams& params) {
  Params& common = params.common;
  Activation& activation = params.activation;
  visit_each(visit, common.source.chosen_ids, common.source.chosen_weights, common.out_format,
             common.out_stride_bytes, params.release_units, params.next.weights);
  visit_each(visit, activation.alpha.values, activation.beta.values, activation.limit.values,
             activation.input_scale.values);
  visit_constants(visit, params.weights[0]);
  visit_constants(visit, params.weights[1]);
  visit_constants(visit, common);
}

template <class Visit>
[[gnu::always_inline]] constexpr void visit_constants(Visit& visit, DownParams& params) {
  visit_each(visit, params.common.vector_stride_bytes, params.out_columns);
  visit_constants(visit, params.weights);
  visit_constants(visit, params.octet_warps);
  visit_constants(visit, params.block_rows);
  visit_constants(visit, params.common);
}

#ifdef __CUDA_ARCH__
template <int64_t... kValues>
class Constants {
 public:
  template <class KernelParams>
  static __forceinline__ KernelParams put_in(KernelParams params) {
    Constants values;
    visit_constants(values, params);
    return params;
  }

  template <class T>
  __forceinline__ void operator()(T*& field) {
    if (next() == 0) field = nullptr;
  }
  template <class T>
  __forceinline__ void operator()(T& field) {
    field = static_cast<T>(next());
  }

 private:
  __forceinline__ int64_t next() {
    constexpr int64_t values[] = {kValues...};
    return values[at_++];
  }

  int at_ = 0;
};
#endif

}  // namespace narrowmm::stages::decode
