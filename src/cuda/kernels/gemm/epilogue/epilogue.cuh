// From a warp's sums to the output: scales, bias, activation and the store.
#pragma once

#include "cuda/kernels/gemm/epilogue/groups.cuh"
#include "cuda/kernels/gemm/epilogue/numbers.cuh"
#include "cuda/kernels/gemm/epilogue/split.cuh"
#include "cuda/kernels/gemm/epilogue/store.cuh"
#include "cuda/kernels/gemm/tokens.cuh"

namespace narrowmm {

// A Vector's value as loaded. Converting it would stall the warp until it arrives.
struct PendingValue {
  void load(const Vector& vector, int batch, int64_t index) {
    if (vector.data == nullptr) return;
    index += batch * vector.batch_stride;
    if (vector.format == Format::kFp32) {
      bits = __ldcg(static_cast<const uint32_t*>(vector.data) + index);
    } else {
      asm volatile("ld.global.cg.u16 %0, [%1];"
                   : "=r"(bits)
                   : "l"(static_cast<const uint16_t*>(vector.data) + index));
    }
  }
  float get(const Vector& vector, float if_absent) const {
    if (vector.data == nullptr) return if_absent;
    if (vector.format == Format::kFp16) return formats::Float16::decode(bits);
    return __uint_as_float(vector.format == Format::kFp32 ? bits : bits << 16);
  }

  uint32_t bits = 0;
};

// The constructor starts every load before the main loop, one value per lane to spare registers;
// finish() hands them round with shuffles.
template <class G, class Source>
class Epilogue {
 public:
  Epilogue(const GemmParams& params, const Work& work)
      : params_(params), work_(work), numbers_(params, work.batch), targets_(params, work) {
    const Thread thread;
    const WeightOperand& weights = lane_operand(thread);
    const int row = weight_row<G>(params, work, lane_row(thread));
    row_scale_ = Source::load_row_scale(params, weights.matrix, work.batch, row);
    if constexpr (G::Weights::kHasGlobalScale) {
      global_scale_ = formats::read_global_scale(weights.matrix, work.batch);
    }
    if constexpr (G::kKind.channel_vectors) {
      const int64_t stored = formats::stored_row(weights.vector_map, row);
      bias_.load(weights.bias, work.batch, stored);
      channel_scale_.load(weights.channel_scale, work.batch, stored);
    }
    if constexpr (kTokenFactors) load_token_factors(thread);
  }

  void finish(const Sums<G>& sums) const {
    if constexpr (G::kKind.quantizes_groups) {
      finish_through<GroupWriter<G>>(sums);
    } else {
      finish_through<TileWriter<G>>(sums);
    }
  }

 private:
  template <class Writer>
  void finish_through(const Sums<G>& sums) const {
    if constexpr (G::kSplit > 1) SplitSums<G>::publish(sums, work_.tokens);
    const Thread thread;
    const Factors factors = gather_factors(thread);
    // Batches between two tests overlap; a split tile has no sums past its last token.
    constexpr int kCheckedTokens = G::kSplit > 1 ? Writer::kBatchTokens : 32;
    Writer writer(params_, work_);
#pragma unroll
    for (int first = 0; first < G::kTokens; first += Writer::kBatchTokens) {
      if (first % kCheckedTokens == 0 && first >= work_.tokens) break;
      if (G::kSplit > 1 && !SplitSums<G>::is_mine(first / Writer::kBatchTokens)) continue;
      float2 values[4] = {};
#pragma unroll
      for (int i = 0; i < Writer::kBatchTokens / 8; ++i) {
        const int group = first / 8 + i;
        if (group * 8 < G::kTokens)
          finish_group(values + i * Writer::kRuns, sums, group, factors, thread);
      }
      writer.store(first, values, targets_);
    }
    writer.flush();
    if constexpr (G::kSplit > 1) SplitSums<G>::finish();
  }

  static constexpr bool kTokenFactors = G::kKind.token_row_scales || G::kKind.token_vector;
  static constexpr uint32_t kNoToken = formats::kSignBit;  // as a factor, -0
  static constexpr int kTokenPasses = (G::kTokens + 31) / 32;

  struct Factors {
    float scales[G::kSlabs][2];
    float biases[G::kSlabs][2];
    formats::ActivationNumbers activation;
    float output_scale;
  };

  // Lane 16 * slab + 8 * half + line loads for that row of its warp.
  static int lane_row(Thread thread) {
    return G::first_row(thread, thread.lane % 8) +
           G::row_step(thread.lane / 16 % G::kSlabs, thread.lane / 8 % 2);
  }
  const WeightOperand& lane_operand(Thread thread) const {
    return params_.weights[G::kGated ? thread.lane / 8 % 2 : 0];
  }

  void load_token_factors(Thread thread) {
    const TokenOperand& tokens = params_.tokens;
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      const int output_row = work_.first_token + min(pass * 32 + thread.lane, work_.tokens - 1U);
      const uint32_t row = source_row(params_, output_row);
      const bool outside = G::kKind.token_vector && row >= params_.token_rows;
      float& factor = token_factors_[pass];
      factor = outside ? __uint_as_float(kNoToken) : 1;
      if (outside) continue;
      if constexpr (G::kKind.token_row_scales) {
        factor = __ldcg(tokens.scales + work_.batch * tokens.scale_batch_stride +
                        row * tokens.scale_row_stride);
      }
      if constexpr (G::kKind.token_vector) {
        factor *= formats::read_vector(params_.token_vector, work_.batch,
                                       params_.token_vector_follows_route ? row : output_row, 1);
      }
    }
  }

  Factors gather_factors(Thread thread) const {
    Factors factors;
    factors.activation = numbers_.activation();
    factors.output_scale = numbers_[kOutputScale];
    if constexpr (formats::TraitOf<G::kKind.out>::kHasGlobalScale)
      factors.output_scale /= numbers_[kOutGlobalScale];

    float scale = Source::row_scale(row_scale_) * (global_scale_ * numbers_[kTokenGlobalScale]);
    float bias = 0;
    if constexpr (G::kKind.channel_vectors) {
      const WeightOperand& weights = lane_operand(thread);
      scale *= channel_scale_.get(weights.channel_scale, 1);
      bias = bias_.get(weights.bias, 0);
    }
    if (takes_output_scale<G>(thread.lane / 8 % 2 == 1)) {
      scale *= factors.output_scale;
      bias *= factors.output_scale;
    }
#pragma unroll
    for (int i = 0; i < 2 * G::kSlabs; ++i) {
      factors.scales[i / 2][i % 2] = __shfl_sync(~0U, scale, i * 8 + thread.lane / 4);
      factors.biases[i / 2][i % 2] =
          G::kKind.channel_vectors ? __shfl_sync(~0U, bias, i * 8 + thread.lane / 4) : 0;
    }
    return factors;
  }

  // The warp's runs of 8 channels, for one group of 8 tokens.
  void finish_group(float2* runs, const Sums<G>& sums, int group, const Factors& factors,
                    Thread thread) const {
    float token_factors[2] = {1, 1};
    if constexpr (kTokenFactors) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        token_factors[i] =
            __shfl_sync(~0U, token_factors_[group / 4], group % 4 * 8 + thread.lane % 4 * 2 + i);
      }
    }
    const float weights[2] = {targets_.weight(group * 8, thread.lane % 4 * 2),
                              targets_.weight(group * 8, thread.lane % 4 * 2 + 1)};
#pragma unroll
    for (int slab = 0; slab < G::kSlabs; ++slab) {
      const float* mine = sums.slabs[slab] + 4 * group;
      float4 total{mine[0], mine[1], mine[2], mine[3]};
      if constexpr (G::kSplit > 1) total = SplitSums<G>::total(slab, group);
      float v[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // A route that led outside the tokens read another row, which may hold NaN.
        if (G::kKind.token_vector && __float_as_uint(token_factors[i % 2]) == kNoToken) v[i] = 0;
        v[i] = __fmaf_rn(v[i] * token_factors[i % 2], factors.scales[slab][i / 2],
                         factors.biases[slab][i / 2]);
        if constexpr (kAddsRows<G>) v[i] *= weights[i % 2];
      }
      const auto result = [&](int i) {
        return activated<G>(v[i], v[i | 2], factors.activation, factors.output_scale);
      };
      runs[G::kGated ? slab : 2 * slab] = {result(0), result(1)};
      if constexpr (!G::kGated) runs[2 * slab + 1] = {result(2), result(3)};
    }
  }

  const GemmParams& params_;
  Work work_;
  BatchNumbers numbers_;
  RowTargets<G> targets_;
  uint32_t row_scale_;
  float global_scale_ = 1;
  PendingValue bias_;
  PendingValue channel_scale_;
  float token_factors_[kTokenPasses];
};

}  // namespace narrowmm
