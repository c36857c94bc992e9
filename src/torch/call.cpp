#include "torch/call.h"

#include <algorithm>
#include <charconv>

#include "ops/views.h"
#include "torch/regions.h"

namespace narrowmm::pytorch {
namespace {

// A tensor's bytes, as some columns of a matrix whose rows are `stride` bytes apart.
ops::Memory as_columns(const Tensor& tensor, int64_t stride) {
  ops::Memory memory = ops::memory_of(tensor.data, tensor.spanned_bytes());
  memory.stride = stride;
  memory.width = tensor.item_bytes();
  for (int dim = 0; stride > 0 && dim < tensor.dims(); ++dim) {
    memory.width += tensor.strides[dim] * tensor.item_bytes() % stride * (tensor.sizes[dim] - 1);
  }
  return memory;
}

}  // namespace

Call::Call(const char* function_name, const Described& described, Mode call_mode)
    : function(function_name),
      mode(call_mode),
      described_(described),
      entries_(read_description(described)),
      device_(device_of(described.inputs)),
      context_(context_of(device_)) {}

const Entry* Call::find(const char* name) const {
  const auto found = std::find_if(entries_.rbegin(), entries_.rend(),
                                  [&](const Entry& entry) { return entry.name == name; });
  return found == entries_.rend() ? nullptr : &*found;
}

const Entry* Call::row(const char* name, const char* kind, Access access) {
  if (mode == Mode::kList) {
    constexpr std::array kScopes = {"internal", "setting", "call"};
    listed[name] = {kind, kScopes[static_cast<int>(scope)], access == Access::kWritten};
  }
  const Entry* entry = find(name);
  if (entry != nullptr && access == Access::kWritten && !entry->written) {
    refuse(function, "{} is an input, expected an output", name);
  }
  return entry;
}

const Entry* Call::value_row(const char* name, const char* kind) {
  const Entry* entry = row(name, kind);
  if (entry != nullptr && entry->parts[kData] != nullptr) {
    refuse(function, "{} is a Tensor, expected a {}", name, kind);
  }
  return entry;
}

const Tensor* Call::tensor_row(const char* name, Access access) {
  const Entry* entry = row(name, "tensor", access);
  if (entry == nullptr) return nullptr;
  if (entry->has_format) refuse(function, "{} is a QTensor, expected a Tensor", name);
  return &tensor(name);
}

void Call::require(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    if (!sets(name)) refuse(function, "{} is missing", name);
  }
}

const Tensor& Call::tensor(const char* name, Part part) const {
  const Entry* entry = find(name);
  const Tensor* given = entry == nullptr ? nullptr : entry->parts[part];
  if (given == nullptr) refuse(function, "{} has no {}", name, kPartNames[part]);
  if (given->device != device_ && !(mode == Mode::kPlan && given->device.is_meta())) {
    const auto first = std::ranges::find_if(entries_, [this](const Entry& each) {
      return each.parts[kData] != nullptr && each.parts[kData]->device == device_;
    });
    refuse(function, "{} is on {}, expected the device of {}, {}", name, given->device.name(),
           first == entries_.end() ? "the others" : first->name, device_.name());
  }
  return *given;
}

void Call::flag(const char* name, bool& value) {
  if (const Entry* entry = value_row(name, "flag")) value = entry->number != 0;
}

void Call::count(const char* name, int32_t& value, ops::Range range) {
  const Entry* entry = value_row(name, "count");
  if (entry == nullptr) return;
  if (entry->number < static_cast<double>(range.least) ||
      entry->number > static_cast<double>(range.most)) {
    refuse(function, "{} is {}, expected {} to {}", name, entry->text, range.least, range.most);
  }
  value = static_cast<int32_t>(entry->number);
}

void Call::number(const char* name, float& value) {
  if (const Entry* entry = value_row(name, "number")) value = static_cast<float>(entry->number);
}

void Call::text(const char* name, std::string& value) {
  if (const Entry* entry = value_row(name, "text")) value = entry->text;
}

void Call::named(const char* name, int32_t& value, ops::Names names) {
  const Entry* entry = value_row(name, "text");
  if (entry == nullptr) return;
  const auto found = std::ranges::find(names, entry->text);
  if (found == names.end()) {
    refuse(function, "{} is '{}', expected one of {}", name, entry->text, fmt::join(names, ", "));
  }
  value = static_cast<int32_t>(found - names.begin());
}

std::span<const int32_t> Call::counts(const char* name) {
  const Entry* entry = value_row(name, "counts");
  if (entry == nullptr) return {};
  const char* end = entry->text.data() + entry->text.size();
  for (const char* next = entry->text.data(); next < end;) {
    next = std::from_chars(next, end, counts_.emplace_back()).ptr + 1;
  }
  return counts_;
}

void Call::numbers(const char* name, PerBatch& value, int64_t batches) {
  const Entry* entry = row(name, "numbers");
  if (entry == nullptr) return;
  value = entry->parts[kData] == nullptr ? PerBatch{static_cast<float>(entry->number)}
                                         : floats(name, kData, batches);
}

void Call::vector(const char* name, Vector& value, int64_t batches, int64_t length) {
  const Tensor* given = tensor_row(name);
  if (given == nullptr) return;
  const Format format = float_format_of(name, *given);
  const int last = given->dims() - 1;
  if (last < 0 || given->sizes[last] != length ||
      (given->numel() != length && given->numel() != batches * length)) {
    refuse(function, "{} has shape {}, expected [{}]{}", name, given->shape(), length,
           batches == 1 ? "" : fmt::format(" or [{}, {}]", batches, length));
  }
  if (!given->fold(0, last) || (length > 1 && given->strides[last] != 1)) given = &contiguous(name);
  const Folded leading = given->fold(0, last).value_or(Folded{});
  value = {given->data, format, leading.size == 1 ? 0 : leading.stride};
}

void Call::values(const char* name, Vector& value, int64_t count) {
  const Tensor* given = tensor_row(name);
  if (given == nullptr) return;
  const Format format = float_format_of(name, *given);
  if (given->numel() != count) {
    refuse(function, "{} has shape {}, expected [{}]", name, given->shape(), count);
  }
  value = {contiguous(name).data, format};
}

void Call::items(const char* name, const void*& data, ops::Item item, int64_t count,
                 Access access) {
  const Tensor* given = tensor_row(name, access);
  if (given == nullptr) return;
  const int32_t int64 = aoti_torch_dtype_int64();
  const int32_t wanted = std::array{aoti_torch_dtype_bool(), aoti_torch_dtype_int32(), int64,
                                    aoti_torch_dtype_float32()}[static_cast<int>(item)];
  const bool narrows =
      item == ops::Item::kInt32 && given->dtype == int64 && access == Access::kRead;
  const bool bytes = item == ops::Item::kByte && given->dtype == aoti_torch_dtype_uint8();
  if (given->dtype != wanted && !narrows && !bytes) {
    refuse(function, "{} is {}, expected {}", name, dtype_name(given->dtype), dtype_name(wanted));
  }
  if (given->numel() != count) {
    refuse(function, "{} has shape {}, expected {} values", name, given->shape(), count);
  }
  data = narrows ? copy_of(name, *given, wanted).data : contiguous(name).data;
}

const Tensor& Call::contiguous(const char* name, Part part) {
  const Tensor& given = tensor(name, part);
  if (given.is_contiguous()) return given;
  if (find(name)->written) refuse(function, "{} is strided, expected it contiguous", name);
  return copy_of(name, given, given.dtype);
}

const Tensor& Call::copy_of(const char* name, const Tensor& input, int32_t dtype) {
  // The later checks see only the copy.
  for (const Entry& entry : entries_) {
    const Tensor* written = entry.written ? entry.parts[kData] : nullptr;
    if (written == nullptr || written->device != input.device || input.device.is_meta()) continue;
    const int row = written->dims() - 2;
    const int64_t stride = row < 0 ? 0 : written->strides[row] * written->item_bytes();
    ops::check_apart({function, std::string(entry.name).c_str()}, as_columns(*written, stride),
                     name, as_columns(input, stride));
  }
  if (mode == Mode::kRun) return temporaries_.emplace_back(input.contiguous_copy(dtype));
  Tensor& copy = temporaries_.emplace_back(Tensor::empty(input.sizes, dtype, meta_device()));
  copy.data = pointer_to(cuda::Binding::slot(kFirstCopyRegion + needs_.copies.size()));
  needs_.copies.push_back({static_cast<size_t>(&input - described_.inputs.data()), dtype});
  return copy;
}

Format Call::float_format_of(const char* name, const Tensor& values) const {
  if (const std::optional<Format> format = float_format(values.dtype)) return *format;
  refuse(function, "{} is {}, expected torch.float32, torch.bfloat16 or torch.float16", name,
         dtype_name(values.dtype));
}

PerBatch Call::floats(const char* name, Part part, int64_t batches) {
  const Tensor* given = &tensor(name, part);
  const char* whose = part == kGlobalScale ? "the global_scale of " : "";
  if (given->numel() != 1 && given->numel() != batches) {
    refuse(function, "{}{} has shape {}, expected one value{}", whose, name, given->shape(),
           batches == 1 ? "" : fmt::format(" or {}", batches));
  }
  const int32_t fp32 = aoti_torch_dtype_float32();
  if (given->dtype != fp32 || !given->fold(0, given->dims())) {
    if (find(name)->written || !float_format(given->dtype)) {
      refuse(function, "{}{} is {}, expected contiguous torch.float32", whose, name,
             dtype_name(given->dtype));
    }
    given = &copy_of(name, *given, fp32);
  }
  const Folded all = given->fold(0, given->dims()).value_or(Folded{});
  return {1, static_cast<const float*>(given->data), all.size == 1 ? 0 : all.stride};
}

void Call::read_context() {
  scope = Scope::kSetting;
  count("max_sms", context_.max_sms, {1, INT32_MAX});
  flag("dependent_launch", context_.dependent_launch);
  scope = Scope::kInternal;
}

void Call::read_workspace() {
  scope = Scope::kCall;
  if (tensor_row("workspace", Access::kWritten) != nullptr) {
    needs_.workspace = &contiguous("workspace") - described_.outputs.data();
  }
  scope = Scope::kInternal;
  flag("workspace_is_optional", workspace_is_optional_);
}

void Call::want_workspace(int64_t bytes) {
  if (workspace_is_optional_ && needs_.workspace >= 0 &&
      described_.outputs[needs_.workspace].spanned_bytes() < bytes) {
    needs_.workspace = -1;
  }
}

Workspace Call::workspace(int64_t bytes) {
  want_workspace(bytes);
  if (needs_.workspace < 0 && bytes == 0) return {};
  const Tensor& memory = needs_.workspace >= 0
                             ? described_.outputs[needs_.workspace]
                             : temporaries_.emplace_back(
                                   Tensor::empty({&bytes, 1}, aoti_torch_dtype_uint8(), device_));
  return {memory.data, memory.numel() * memory.item_bytes()};
}

void Call::check_leading_like_x(const char* name) const {
  if (!has(name)) return;
  const Tensor& x = tensor("x");
  const Tensor& other = tensor(name);
  if (x.dims() > 2 && other.dims() > 2 &&
      !std::ranges::equal(x.sizes.first(x.dims() - 1), other.sizes.first(other.dims() - 1))) {
    refuse(function, "{} has shape {}, expected the leading dimensions of x, {}", name,
           other.shape(), x.shape());
  }
}

}  // namespace narrowmm::pytorch
