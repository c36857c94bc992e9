#include "cuda/plan/gemm/config_candidates.h"

#include <cmath>

namespace narrowmm::cuda {
namespace {

class CandidateList {
 public:
  CandidateList(int tokens, const GemmProblem& problem, const Card& card)
      : tokens_(tokens),
        problem_(problem),
        row_bytes_(GemmGeometry(problem.kind, {}).row_chunk_bytes),
        deep_(row_bytes_ <= 32 ? 4 : 2) {
    if (tokens > 64) {
      add_wide();
    } else if (tokens > 16) {
      add_medium();
    } else if (!card.hopper) {
      add_narrow_portable();
    } else if (problem.uniform) {
      add_narrow_dense();
    } else {
      add_narrow_routed(card.sms);
    }
    if (!card.hopper) add(1, 1, 2, 1);  // fits the smallest card
    if (problem.can_flip) add_flipped();
  }

  std::vector<Candidate> found;

 private:
  static constexpr int kHalf = 2;  // of each SM, so that the next kernel can start loading

  void add(int warpgroups, int slabs, int chunks, int blocks,
           std::initializer_list<int> splits = {1}, int sm_shares = 1) {
    for (const int split : splits) {
      found.push_back({{tokens_, warpgroups, slabs, chunks, 0, blocks, split}, sm_shares});
    }
  }
  bool promotes() const { return GemmGeometry(problem_.kind, {.tokens = tokens_}).promotes; }
  bool waits_for_each_part() const {
    return promotes() && !GemmGeometry(problem_.kind, {tokens_, 2, 2, 1}).overlaps_parts;
  }
  bool decodes() const { return row_bytes_ < kChunkBytes; }
  // A second GEMM with a short K is bound by memory, and shallow stages keep more of it in flight.
  bool has_short_rows() const {
    return problem_.follows_gemm && !decodes() && problem_.chunks <= (tokens_ > 64 ? 12 : 16);
  }

  // A stage costs each warp some 100 cycles, which a second chunk halves if enough stages still
  // fit.
  bool suits_wide_stages(int chunks) const {
    if (chunks == 1)
      return !(deep_ == 4 && problem_.kind.hopper && tokens_ > 160 && tokens_ <= 256);
    return tokens_ <= 256 && !has_short_rows() && (!problem_.uniform || decodes() || promotes());
  }

  // Only these tiles multiply about as fast as L2 can feed them. Short ones need their tickets.
  bool suits_pairs() const {
    return tokens_ >= 128 && !decodes() && !promotes() && !has_short_rows();
  }

  void add_wide() {
    if (promotes() && tokens_ > 160) return;
    add(2, 2, 1, 1);
    if (suits_pairs())
      found.push_back(
          {{.tokens = tokens_, .warpgroups = 2, .slabs = 2, .chunks = 1, .paired = true}});
    if (tokens_ <= (deep_ == 4 ? 144 : 112) && !has_short_rows()) add(2, 2, 2, 1);
    for (const int chunks : {1, 2}) {
      if (!suits_wide_stages(chunks)) continue;
      add(3, 1, chunks, 1);
      if (problem_.uniform) add(3, 1, chunks, 1, {2});
      if (problem_.uniform || tokens_ > 160 || waits_for_each_part() || !problem_.kind.hopper)
        add(2, 1, chunks, 1);
      if (problem_.uniform && tokens_ <= 128) add(2, 1, chunks, 1, {2, 3});
    }
    if (tokens_ <= 128 && problem_.uniform) add(1, 1, 1, 2, {2});
  }

  void add_flipped() {
    const auto add = [&](int warpgroups, int slabs, int chunks) {
      found.push_back({{tokens_, warpgroups, slabs, chunks, 0, 1, 1, true}});
    };
    if (tokens_ == 128 || ((tokens_ == 144 || tokens_ == 152) && !problem_.uniform)) add(2, 2, 1);
    // A second, shorter tile would run ahead, and the two would each read the weights from DRAM.
    if (tokens_ == 128 && problem_.rows <= 128) add(2, 1, 2);
    if (tokens_ == 64) add(1, 1, 4);
  }

  void add_medium() {
    const int chunks = has_short_rows() ? 1 : deep_;
    add(3, 1, chunks, 1);
    add(2, 2, tokens_ < 64 ? chunks : deep_ / 2, 1);
    if (decodes() && tokens_ == 64) add(3, 2, deep_ / 2, 1);
    if (decodes() && problem_.follows_gemm) add(4, 2, deep_ / 2, 1);
    add(2, 1, deep_ / 2, 1, {1, 2, 3});
    add(1, 1, 2, 1, {1, 2});
    if (!problem_.uniform) return;
    // One tile of tokens leaves few tiles, which only a split K spreads evenly over the SMs.
    add(3, 1, deep_, 1, {2});
    add(2, 1, deep_, 1, {1, 2});
    add(1, 1, 2, 2, {2, 4});
    if (decodes()) {
      add(1, 1, deep_, 2, {1, 2});
      add(1, 1, deep_, 3, {2});
    } else {
      add(1, 1, tokens_ == 32 ? 4 : 2, 1, {2, 4});
    }
  }

  void add_narrow_portable() {
    for (const int blocks : {1, 2}) {
      add(1, 1, deep_, blocks);
      add(2, 1, deep_, blocks);
    }
    add(1, 1, deep_, 3);
    add(3, 1, deep_, 1);
  }

  // Blocks of two warpgroups that leave room crowd onto some SMs, which only a split K cannot bear.
  void add_narrow_dense() {
    add(1, 1, deep_, 3);
    add(2, 1, deep_, 2, {1, 2});
    if (decodes()) {
      if (problem_.kind.source == WeightSource::kPacked) add(1, 1, deep_, 4, {3});
      add(1, 1, deep_, 4, {1, 2, 4});
      add(1, 1, deep_, 2, {1, 2, 3}, kHalf);
    } else {
      add(2, 1, deep_, 1, {1}, kHalf);
      add(1, 1, 4, 1, {1, 2, 4});
    }
  }

  // Small tiles spread best over the SMs. A second GEMM fills each SM, since blocks that leave room
  // crowd onto the SMs that the first one frees first.
  void add_narrow_routed(int sms) {
    const int channels = is_gated(problem_.kind.activation) ? 32 : 64;
    const double tiles = expected_token_tiles(problem_, tokens_) *
                         std::ceil(static_cast<double>(problem_.channels) / channels);
    const bool many = tiles > 4 * sms;
    const bool second = problem_.follows_gemm;
    if (tokens_ == 16 && tiles > 2 * sms) {
      if (decodes()) add(4, 1, deep_, 1);
      add(2, 2, deep_, 1);
      add(3, 1, deep_, 1);
    } else if (!decodes()) {
      add(1, 1, 2, 2, {1, second ? 1 : 2});
      add(1, 1, 2, 3);
      if (!second || problem_.chunks >= 32) add(1, 1, 4, 1);
      if (!second) add(1, 1, 2, 4, {2, 3, 4});
      if (!second && !promotes()) add(1, 1, 4, 1, {1}, kHalf);
      if (second && many) add(2, 1, 2, 2);
    } else if (problem_.kind.source != WeightSource::kPacked) {  // its decoding takes more warps
      for (const int blocks : {2, 3, 4}) add(1, 1, deep_, blocks, {1, second || many ? 1 : 2});
      if (many) add(3, 1, deep_, 1);
      if (!second && !many) add(1, 1, deep_, 4, {3, 4});
    } else if (many && second) {
      add(1, 1, deep_, problem_.chunks <= 16 ? 4 : 3);
    } else if (many) {
      add(1, 1, deep_, 2, {1}, kHalf);
    } else if (second) {
      for (const int blocks : {2, 3, 4}) add(1, 1, deep_, blocks);
    } else {
      add(1, 1, deep_, 4);
      if (tiles < sms) add(1, 1, deep_, 4, {2, 3, 4});
    }
  }

  int tokens_;
  const GemmProblem& problem_;
  int row_bytes_;  // of a weight row in a chunk
  int deep_;       // the chunks of a stage with 128 to 256 bytes of each row
};

}  // namespace

std::vector<Candidate> candidates(int tokens, const GemmProblem& problem, const Card& card) {
  return CandidateList(tokens, problem, card).found;
}

}  // namespace narrowmm::cuda
