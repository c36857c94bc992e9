#include "torch/call.h"

#include <algorithm>

#include "core/error.h"

namespace narrowmm::pytorch {
namespace {

const Role kWorkspace{"workspace"};
const Role kMaxSms{"max_sms"};
const Role kDependentLaunch{"dependent_launch"};

}  // namespace

Call::Call(const char* function_name, std::vector<Tensor> inputs, std::vector<Tensor> outputs,
           std::string_view spec, bool plans_only)
    : function(function_name),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      spec_(Spec::of(spec)),
      plans_only_(plans_only) {
  if (std::ssize(inputs_) != spec_->inputs || std::ssize(outputs_) != spec_->outputs) {
    refuse(function, "there are {} inputs and {} outputs, expected {} and {} by the spec",
           inputs_.size(), outputs_.size(), spec_->inputs, spec_->outputs);
  }
  const auto real =
      std::ranges::find_if(inputs_, [](const Tensor& tensor) { return !tensor.device.is_meta(); });
  device_ = real != inputs_.end() ? real->device : Device{aoti_torch_device_type_meta(), -1};
  context_ = context_of(device_);
  context_.max_sms = count(kMaxSms, 0);
  context_.dependent_launch = flag(kDependentLaunch, true);
}

const char* Call::label(const char* role) const {
  // A GEMM's weights have the role of a layer's first.
  return role == std::string_view("up") && function == std::string_view("gemm") ? "w" : role;
}

const Entry& Call::entry(const Role& role) const {
  const Entry* found = spec_->find(role);
  if (found == nullptr) refuse(function, "{} is missing", label(role));
  return *found;
}

const std::string& Call::text(const Role& role) const {
  static const std::string none;
  const Entry* found = spec_->find(role);
  return found == nullptr ? none : found->text;
}

double Call::number(const Role& role, double if_absent) const {
  const Entry* found = spec_->find(role);
  return found == nullptr ? if_absent : found->number;
}

int32_t Call::count(const Role& role, int32_t if_absent) const {
  return static_cast<int32_t>(std::clamp<double>(number(role, if_absent), INT32_MIN, INT32_MAX));
}

const Tensor& Call::tensor(const Role& role, Part part) const {
  const Entry& found = entry(role);
  if (found.parts[part] < 0) {
    constexpr std::array kNames = {"data", "scales", "global_scale", "metadata"};
    refuse(function, "{} has no {}", label(role), kNames[part]);
  }
  const Tensor& tensor = (found.written ? outputs_ : inputs_)[found.parts[part]];
  if (tensor.device != device_ && !(plans_only_ && tensor.device.is_meta())) {
    const auto first = std::ranges::find_if(spec_->entries, [this](const Entry& each) {
      return !each.written && each.parts[kData] >= 0 &&
             inputs_[each.parts[kData]].device == device_;
    });
    refuse(
        function, "{} is on {}, expected the device of {}, {}", label(role), tensor.device.name(),
        first == spec_->entries.end() ? "the others" : label(first->role.c_str()), device_.name());
  }
  return tensor;
}

const Tensor& Call::contiguous(const Role& role, Part part) {
  const Tensor& given = tensor(role, part);
  if (given.is_contiguous()) return given;
  if (entry(role).written) refuse(function, "{} is strided, expected it contiguous", label(role));
  return keep(given.contiguous_copy(given.dtype));
}

Vector Call::vector(const Role& role, int64_t batches, int64_t length) {
  if (!has(role)) return {};
  const Tensor* values = &tensor(role);
  const std::optional<Format> format = float_format(values->dtype);
  if (!format) {
    refuse(function, "{} is {}, expected torch.float32, torch.bfloat16 or torch.float16", role.name,
           dtype_name(values->dtype));
  }
  const int last = values->dims() - 1;
  if (last < 0 || values->sizes[last] != length ||
      (values->numel() != length && values->numel() != batches * length)) {
    refuse(function, "{} has shape {}, expected [{}]{}", role.name, values->shape(), length,
           batches == 1 ? "" : fmt::format(" or [{}, {}]", batches, length));
  }
  if (!values->fold(0, last) || (length > 1 && values->strides[last] != 1)) {
    values = &contiguous(role);
  }
  const Folded leading = values->fold(0, last).value_or(Folded{});
  return {values->data, *format, leading.size == 1 ? 0 : leading.stride};
}

PerBatch Call::floats(const Role& role, Part part, int64_t batches) {
  const Tensor* values = &tensor(role, part);
  const char* whose = part == kGlobalScale ? "the global_scale of " : "";
  if (values->numel() != 1 && values->numel() != batches) {
    refuse(function, "{}{} has shape {}, expected one value{}", whose, label(role), values->shape(),
           batches == 1 ? "" : fmt::format(" or {}", batches));
  }
  const int32_t fp32 = aoti_torch_dtype_float32();
  if (values->dtype != fp32 || !values->fold(0, values->dims())) {
    if (entry(role).written || !float_format(values->dtype)) {
      refuse(function, "{}{} is {}, expected contiguous torch.float32", whose, label(role),
             dtype_name(values->dtype));
    }
    values = &keep(values->contiguous_copy(fp32));
  }
  const Folded all = values->fold(0, values->dims()).value_or(Folded{});
  return {1, static_cast<const float*>(values->data), all.size == 1 ? 0 : all.stride};
}

PerBatch Call::per_batch(const Role& role, int64_t batches, float if_absent) {
  const Entry* found = spec_->find(role);
  if (found == nullptr) return {if_absent};
  return found->parts[kData] < 0 ? PerBatch{static_cast<float>(found->number)}
                                 : floats(role, kData, batches);
}

int32_t* Call::integers(const Role& role, int64_t count) {
  if (!has(role)) return nullptr;
  const Tensor& values = tensor(role);
  if (values.numel() != count) {
    refuse(function, "{} has shape {}, expected {} values", role.name, values.shape(), count);
  }
  const int32_t int32 = aoti_torch_dtype_int32();
  if (values.dtype == int32) return static_cast<int32_t*>(contiguous(role).data);
  if (values.dtype != aoti_torch_dtype_int64() || entry(role).written) {
    refuse(function, "{} is {}, expected torch.int32", role.name, dtype_name(values.dtype));
  }
  return static_cast<int32_t*>(keep(values.contiguous_copy(int32)).data);
}

void Call::check_leading_like_x(const Role& role) const {
  const Tensor& x = tensor(kX);
  const Tensor& other = tensor(role);
  if (x.dims() > 2 && other.dims() > 2 &&
      !std::ranges::equal(x.sizes.first(x.dims() - 1), other.sizes.first(other.dims() - 1))) {
    refuse(function, "{} has shape {}, expected the leading dimensions of x, {}", role.name,
           other.shape(), x.shape());
  }
}

std::optional<Workspace> Call::given_workspace() {
  if (!has(kWorkspace)) return std::nullopt;
  const Tensor& given = contiguous(kWorkspace);
  return Workspace{given.data, given.numel() * given.item_bytes()};
}

// Freeing it as the call returns is safe: the allocator reuses memory in the stream's order.
Workspace Call::new_workspace(int64_t bytes) {
  if (bytes == 0) return {};
  if (device_.is_cuda()) {
    scratch_ = allocate_on_cuda(device_, bytes);
    return {scratch_.get(), bytes};
  }
  return {keep(Tensor::empty({&bytes, 1}, aoti_torch_dtype_uint8(), device_)).data, bytes};
}

AtenTensorHandle Call::release_result() {
  if (!result_) refuse(function, "out has no effect on an op that returns its result");
  return result_->release();
}

}  // namespace narrowmm::pytorch
