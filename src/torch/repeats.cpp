// A loop over a model makes the same calls at the same addresses, as the allocator hands the same
// blocks out again. Checks and plans read nothing but what is in a call's key, so a call with a
// known key would pass them again and launch the same. It replays those launches instead.
#include <array>
#include <bit>
#include <bitset>
#include <unordered_map>
#include <utility>

#include "cuda/runtime/recording.h"
#include "torch/call.h"
#include "tuning/backend.h"

namespace narrowmm::pytorch {
namespace {

constexpr size_t kMostRepeats = 2048;  // of about 7 KB each

// Only a call that comes twice is recorded, so that the others cost little.
class Sightings {
 public:
  // Wrong for a few hashes, which only costs time.
  bool is_first(uint64_t hash) {
    const size_t bit = hash >> (64 - kHashBits);
    if (seen_[bit]) return false;
    if (++count_ % (seen_.size() / 16) == 0) seen_.reset();
    seen_.set(bit);
    return true;
  }

 private:
  static constexpr int kHashBits = 17;
  std::bitset<size_t{1} << kHashBits> seen_;
  size_t count_ = 0;
};

struct Repeat {
  std::vector<uint64_t> key;
  std::shared_ptr<Spec> spec;  // the key has its address, which no other spec may take
  cuda::Recording recording;
};

struct Repeats {
  std::unordered_map<uint64_t, Repeat> by_hash;
  Sightings sightings;
};

uint64_t word_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }

}  // namespace

void Call::visit_key(uint64_t epoch, auto visit) const {
  const auto visit_tensor = [&visit](const Tensor& tensor) {
    visit(word_of(tensor.data));
    const std::array<int16_t, 4> kind = {
        static_cast<int16_t>(tensor.dtype), static_cast<int16_t>(tensor.device.type),
        static_cast<int16_t>(tensor.device.index), static_cast<int16_t>(tensor.dims())};
    visit(std::bit_cast<uint64_t>(kind));
    for (const int64_t size : tensor.sizes) visit(size);
    for (const int64_t stride : tensor.strides) visit(stride);
  };
  visit(epoch);
  visit(word_of(function));
  visit(word_of(spec_.get()));
  visit(word_of(context_.stream));
  visit(word_of(scratch_.get()));
  visit(scratch_bytes_);
  for (const Tensor& tensor : inputs_) visit_tensor(tensor);
  for (const Tensor& tensor : outputs_) visit_tensor(tensor);
  if (result_) visit_tensor(*result_);
}

void Call::run_or_repeat(void (*run)(Call&)) {
  const std::optional<uint64_t> epoch = device_.is_cuda() ? tuning::epoch() : std::nullopt;
  if (!epoch) return run(*this);

  // The addresses of the result and the scratch are part of the key.
  const Needs& known = needs();
  if (!known.result_sizes.empty()) new_result(known.result_sizes, known.result_dtype);
  if (known.workspace_bytes > 0) new_workspace(known.workspace_bytes);
  uint64_t hash = 0;
  size_t words = 0;
  visit_key(*epoch, [&](uint64_t word) {
    hash = mixed(hash, word);
    ++words;
  });

  thread_local Repeats repeats;
  const auto found = repeats.by_hash.find(hash);
  if (found != repeats.by_hash.end() && found->second.key.size() == words) {
    const uint64_t* next = found->second.key.data();
    uint64_t differences = 0;
    visit_key(*epoch, [&](uint64_t word) { differences |= word ^ *next++; });
    if (differences == 0) return found->second.recording.replay();
  }
  if (repeats.sightings.is_first(hash)) return run(*this);

  Repeat repeat{.spec = spec_, .recording = cuda::Recording([&] { run(*this); })};
  if (!temporaries_.empty()) return;  // copies of inputs, which a replay would not make
  visit_key(*epoch, [&](uint64_t word) { repeat.key.push_back(word); });
  if (repeats.by_hash.size() >= kMostRepeats) repeats.by_hash.clear();
  repeats.by_hash.insert_or_assign(hash, std::move(repeat));
}

}  // namespace narrowmm::pytorch
