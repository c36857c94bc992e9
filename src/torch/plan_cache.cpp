// A model makes the same few calls again and again, on other memory. Each is checked and planned
// once, with slots for its addresses. Checks and plans read nothing but what is in a call's key, so
// a call with a known key only needs its own addresses filled in.
#include <bit>
#include <cstring>
#include <unordered_map>

#include "torch/function.h"
#include "torch/regions.h"
#include "tuning/backend.h"

namespace narrowmm::pytorch {
namespace {

constexpr size_t kMostPlans = 2048;  // of a thread, of up to 9 KB each

using Key = std::vector<uint64_t>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (const uint64_t word : key) hash = (hash ^ word) * 0x9E3779B97F4A7C15 + 1;
    return hash;
  }
};

struct Planned {
  cuda::Plan plan;
  Needs needs;
};

uint64_t word_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// Each tensor's slot tells its alignment, and how it lies among those that it overlaps.
void append_call(std::string_view text, const Regions& regions, Key& key) {
  const size_t start = key.size();
  key.resize(start + text.size() / sizeof(uint64_t) + 1);
  std::memcpy(&key[start], text.data(), text.size());
  for (size_t index = 0; index < regions.count(); ++index) {
    const Tensor& tensor = regions.tensor(index);
    const std::array<int16_t, 4> kind = {
        static_cast<int16_t>(tensor.dtype), static_cast<int16_t>(tensor.device.type),
        static_cast<int16_t>(tensor.device.index), static_cast<int16_t>(tensor.dims())};
    key.push_back(std::bit_cast<uint64_t>(kind));
    key.push_back(word_of(regions.slot(index)));
    for (const int64_t size : tensor.sizes) key.push_back(size);
    for (const int64_t stride : tensor.strides) key.push_back(stride);
  }
}

Planned plan(const Function& function, const Described& described, const Regions& regions) {
  size_t index = 0;
  for (Tensor& tensor : described.inputs) tensor.data = regions.slot(index++);
  for (Tensor& tensor : described.outputs) tensor.data = regions.slot(index++);
  Call call(function.label, described, Call::Mode::kPlan);
  cuda::Plan launches = function.plan(call);
  call.want_workspace(launches.scratch_bytes());
  if (call.needs().workspace >= 0) launches.check_workspace(call.workspace());
  return {std::move(launches), call.needs()};
}

}  // namespace

std::optional<Tensor> run(const Function& function, const Described& described) {
  const Device device = device_of(described.inputs);
  const bool plans = function.plan != nullptr && device.is_cuda();
  const std::optional<uint64_t> epoch = plans ? tuning::epoch() : std::nullopt;
  if (!epoch) {
    Call call(function.label, described, Call::Mode::kRun);
    function.run(call);
    return std::move(call.result);
  }

  const Context context = context_of(device);
  Regions regions(described.inputs, described.outputs);
  thread_local std::unordered_map<Key, Planned, KeyHash> known;
  thread_local Key key;  // kept for its memory
  key = {*epoch, word_of(&function), word_of(&cuda::card_of(context))};
  append_call(described.text, regions, key);
  auto found = known.find(key);
  if (found == known.end()) {
    if (known.size() >= kMostPlans) known.clear();
    found = known.emplace(key, plan(function, described, regions)).first;
  }

  // Freeing these as the call returns is safe: the allocator reuses memory in the stream's order.
  auto& [launches, needs] = found->second;
  std::optional<Tensor> result;
  if (!needs.result_sizes.empty()) {
    result.emplace(Tensor::empty(needs.result_sizes, needs.result_dtype, device));
    regions.place(kResultRegion, result->data);
  }
  std::vector<Tensor> copies;
  for (const Needs::Copy& copy : needs.copies) {
    copies.push_back(described.inputs[copy.input].contiguous_copy(copy.dtype));
    regions.place(kFirstCopyRegion + copies.size() - 1, copies.back().data);
  }
  const int64_t bytes = needs.workspace < 0 ? launches.scratch_bytes() : 0;
  const CudaMemory scratch = allocate_on_cuda(device, bytes);
  regions.place(cuda::Binding::kScratchRegion,
                needs.workspace < 0 ? scratch.get()
                                    : regions.address(described.inputs.size() + needs.workspace));
  launches.run(cuda::Binding{context.stream, regions.bases()});
  return result;
}

}  // namespace narrowmm::pytorch
