// A model makes the same few calls again and again, on other memory. Each is checked and planned
// once, with placeholders for its addresses. Checks and plans read nothing but what is in a call's
// key, so a call with a known key only needs its own addresses filled in.
#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>
#include <utility>

#include "cuda/runtime/recording.h"
#include "torch/call.h"
#include "torch/regions.h"
#include "tuning/backend.h"

namespace narrowmm::pytorch {

struct Repeat {
  std::shared_ptr<Spec> spec;  // the key has its address, which no other spec may take
  cuda::Recording recording;
  int64_t scratch_bytes = 0;
  int32_t result_dtype = 0;
  std::vector<int64_t> result_sizes;  // empty if the call writes to `out`
  std::vector<int64_t> result_strides;
};

namespace {

constexpr size_t kMostRepeats = 2048;  // of up to 9 KB each

using Key = std::vector<uint64_t>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (const uint64_t word : key) hash = (hash ^ word) * 0x9E3779B97F4A7C15 + 1;
    return hash;
  }
};

struct Repeats {
  std::unordered_map<Key, Repeat, KeyHash> known;
  Key key;  // the current call's; kept for its memory
};

uint64_t word_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// Each tensor's placeholder tells its alignment, and how it lies among those that it overlaps.
void append_tensors(const Regions& regions, Key& key) {
  for (size_t index = 0; index < regions.count(); ++index) {
    const Tensor& tensor = regions.tensor(index);
    const std::array<int16_t, 4> kind = {
        static_cast<int16_t>(tensor.dtype), static_cast<int16_t>(tensor.device.type),
        static_cast<int16_t>(tensor.device.index), static_cast<int16_t>(tensor.dims())};
    key.push_back(std::bit_cast<uint64_t>(kind));
    key.push_back(word_of(regions.placeholder(index)));
    for (const int64_t size : tensor.sizes) key.push_back(size);
    for (const int64_t stride : tensor.strides) key.push_back(stride);
  }
}

}  // namespace

Repeat Call::record(void (*run)(Call&), const Regions& regions) {
  size_t index = 0;
  for (Tensor& tensor : inputs_) tensor.data = regions.placeholder(index++);
  for (Tensor& tensor : outputs_) tensor.data = regions.placeholder(index++);
  placeholders_ = {regions.result_placeholder(), regions.scratch_placeholder()};
  Repeat repeat{spec_, cuda::Recording([&] { run(*this); })};
  if (!given_workspace()) repeat.scratch_bytes = repeat.recording.workspace_bytes();
  if (result_) {
    repeat.result_dtype = result_->dtype;
    repeat.result_sizes.assign(result_->sizes.begin(), result_->sizes.end());
    repeat.result_strides.assign(result_->strides.begin(), result_->strides.end());
  }
  return repeat;
}

void Call::replay(Repeat& repeat, Regions& regions) {
  if (!repeat.result_sizes.empty() && !result_) {
    result_.emplace(
        Tensor::empty(repeat.result_sizes, repeat.result_strides, repeat.result_dtype, device_));
  }
  const int64_t slack = repeat.scratch_bytes == 0 ? 0 : cuda::Binding::kAlignment - 1;
  const Workspace scratch = new_workspace(repeat.scratch_bytes + slack);
  repeat.recording.run(
      {context_.stream, regions.bases(result_ ? result_->data : nullptr, scratch.data)});
}

void Call::run_or_repeat(void (*run)(Call&)) {
  const std::optional<uint64_t> epoch = device_.is_cuda() ? tuning::epoch() : std::nullopt;
  if (!epoch) return run(*this);

  Regions regions(inputs_, outputs_);
  thread_local Repeats thread_repeats;
  auto& [known, key] = thread_repeats;
  key = {*epoch, word_of(function), word_of(spec_.get())};
  append_tensors(regions, key);
  if (const auto found = known.find(key); found != known.end()) {
    return replay(found->second, regions);
  }

  Key new_key = key;
  Repeat repeat = record(run, regions);
  replay(repeat, regions);
  if (!temporaries_.empty()) return;  // copies of inputs, which a replay would not make
  if (known.size() >= kMostRepeats) known.clear();
  known.emplace(std::move(new_key), std::move(repeat));
}

}  // namespace narrowmm::pytorch
