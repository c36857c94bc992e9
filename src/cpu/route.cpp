#include <functional>
#include <vector>

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/spans.h"
#include "numerics/addressing.h"
#include "numerics/routing/methods.h"

namespace narrowmm::cpu {
namespace {

// Routes one token at a time. route() has no workspace, so each thread keeps one of these.
class Router {
 public:
  void route(const Routing& routing, const Matrix& logits, int64_t token, int32_t* ids,
             float* weights) {
    rule_ = formats::routing_rule(routing);
    score(routing, logits, token);
    if (routing.groups > 1) mask_groups(routing);
    ranks_.resize(keys_.size());
    for (int32_t expert = 0; expert < std::ssize(keys_); ++expert) {
      ranks_[expert] = formats::rank(keys_[expert], expert);
    }
    sort_best(routing.top_k);
    for (int j = 0; j < routing.top_k; ++j) ids[j] = formats::index_of_rank(ranks_[j]);
    weigh(routing, ids, weights);
  }

 private:
  void sort_best(int32_t count) {
    std::partial_sort(ranks_.begin(), ranks_.begin() + count, ranks_.end(), std::greater());
  }

  formats::WholeRow whole_row() const {
    if (!formats::is_share(rule_.score)) return {};
    uint32_t key = formats::kMaskedKey;
    for (const float logit : logits_) key = std::max(key, formats::order_key(logit));
    formats::WholeRow row{formats::score_of_key(key)};
    if (!formats::is_share(rule_.ranked)) return row;
    for (const float logit : logits_) {
      row.units += formats::units_of(formats::score_term(rule_.score, logit, row.largest));
    }
    return row;
  }

  void score(const Routing& routing, const Matrix& logits, int64_t token) {
    logits_.resize(logits.columns);
    keys_.resize(logits.columns);
    read_span(logits, {0, token, 0, static_cast<int>(logits.columns)}, logits_.data());
    vectorized([&] {
      const formats::WholeRow row = whole_row();
      largest_ = row.largest;
      for (int64_t expert = 0; expert < logits.columns; ++expert) {
        const float bias = formats::read_vector(routing.bias, 0, expert, 0);
        keys_[expert] =
            formats::order_key(formats::selection_score(rule_.ranked, logits_[expert], row, bias));
      }
    });
  }

  void mask_groups(const Routing& routing) {
    const int64_t size = std::ssize(keys_) / routing.groups;
    ranks_.resize(routing.groups);
    for (int32_t group = 0; group < routing.groups; ++group) {
      uint32_t best = formats::kMaskedKey;
      uint32_t second = formats::kMaskedKey;
      for (int64_t expert = group * size; expert < (group + 1) * size; ++expert) {
        second = std::max(second, std::min(best, keys_[expert]));
        best = std::max(best, keys_[expert]);
      }
      ranks_[group] = formats::rank(formats::group_key(rule_.ranked, best, second), group);
    }
    sort_best(routing.top_groups);
    for (int32_t place = routing.top_groups; place < routing.groups; ++place) {
      std::fill_n(keys_.begin() + formats::index_of_rank(ranks_[place]) * size, size,
                  formats::kMaskedKey);
    }
  }

  void weigh(const Routing& routing, const int32_t* ids, float* weights) const {
    const auto term = [&](float logit) {
      return formats::score_term(rule_.score, logit, largest_);
    };
    vectorized([&] {
      double sum = 0;  // one FP32 sum in a row would lose the small terms of many experts
      if (rule_.sums_all_experts()) {
        for (const float logit : logits_) sum += term(logit);
      } else {
        for (int j = 0; j < routing.top_k; ++j) sum += term(logits_[ids[j]]);
      }
      for (int j = 0; j < routing.top_k; ++j) {
        weights[j] = formats::routing_weight(rule_, term(logits_[ids[j]]), static_cast<float>(sum),
                                             routing.scale);
      }
    });
  }

  formats::RoutingRule rule_;
  float largest_ = 0;
  std::vector<float> logits_;
  std::vector<uint32_t> keys_;
  std::vector<uint64_t> ranks_;
};

}  // namespace

void route(const Context& /*context*/, const Routing& routing, const Matrix& logits, int32_t* ids,
           float* weights) {
  constexpr int64_t kCostPerExpert = 16;  // in elements of a plain loop
  parallel_for(logits.rows, kCostPerExpert * logits.columns, [&](int64_t token) {
    thread_local Router router;
    router.route(routing, logits, token, ids + token * routing.top_k,
                 weights + token * routing.top_k);
  });
}

}  // namespace narrowmm::cpu
