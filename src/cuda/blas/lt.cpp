#include "cuda/blas/lt.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "cuda/blas/lt_defects.h"
#include "cuda/blas/lt_library.h"
#include "cuda/runtime/settings.h"

namespace narrowmm::cuda {
namespace {

using blas::Operand;
using blas::Problem;
using blas::Type;

// No kernel needs more, and a cap keeps the choice, and so the bits, apart from the addresses.
constexpr uint32_t kFullAlignment = 16;
constexpr size_t kMostCachedChoices = 16384;

using Preference =
    std::unique_ptr<cublasLtMatmulPreferenceOpaque_t, decltype(LtLibrary::destroy_preference)>;

uint32_t alignment_of(const void* data) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(data) | kFullAlignment);
}

template <class Setter, class Descriptor, class Attribute, class Value>
void set(Setter setter, Descriptor* descriptor, Attribute attribute, const Value& value) {
  check_blas(setter(descriptor, attribute, &value, sizeof(value)), "setting a cuBLASLt attribute");
}

void init_layout(cublasLtMatrixLayout_t layout, Type type, int64_t rows, int64_t columns,
                 const Operand& operand, int64_t batches) {
  const LtLibrary& lt = lt_library();
  if (operand.transposed) std::swap(rows, columns);
  check_blas(lt.init_layout(layout, sizeof(*layout), data_type(type), rows, columns,
                            operand.leading_dimension),
             "describing a matrix to cuBLASLt");
  if (batches > 1) {
    set(lt.set_layout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batches));
    set(lt.set_layout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride);
  }
}

int32_t scale_mode(blas::Scaling scaling) {
  constexpr cublasLtMatmulMatrixScale_t kModes[] = {
      CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F,
      CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F,
      CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3};
  return kModes[static_cast<int>(scaling)];
}

void init_operation(cublasLtMatmulDesc_t operation, const LtCall& call) {
  const LtLibrary& lt = lt_library();
  const Problem& problem = call.problem;
  const Type compute = problem.types->compute;
  check_blas(
      lt.init_operation(operation, sizeof(*operation), compute_type(compute), data_type(compute)),
      "describing a GEMM to cuBLASLt");
  const auto put = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    set(lt.set_operation, operation, attribute, value);
  };

  if (problem.a.transposed) put(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{CUBLAS_OP_T});
  if (problem.b.transposed) put(CUBLASLT_MATMUL_DESC_TRANSB, int32_t{CUBLAS_OP_T});
  if (problem.a.scaling != blas::Scaling::kTensor) {
    put(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode(problem.a.scaling));
  }
  if (problem.b.scaling != blas::Scaling::kTensor) {
    put(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode(problem.b.scaling));
  }
  if (problem.bias != nullptr) put(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
  if (problem.device_alpha != nullptr) {
    put(CUBLASLT_MATMUL_DESC_POINTER_MODE, int32_t{CUBLASLT_POINTER_MODE_DEVICE});
  }
  if (problem.fast_accum) put(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  const int most_sms = call.context.max_sms > 0 ? call.context.max_sms : INT32_MAX;
  const int sms = std::min(most_sms, card_of(call.context).sms);
  if (sms < device_at(call.context.device).card.sms) put(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sms);
}

// Descriptors hold some of the call's pointers, so each call makes its own, in place.
struct Descriptors {
  explicit Descriptors(const LtCall& call) {
    const Problem& problem = call.problem;
    init_operation(&operation, call);
    point_to(problem);
    init_layout(&a, problem.types->a, problem.m, problem.k, problem.a, problem.batches);
    init_layout(&b, problem.types->b, problem.k, problem.n, problem.b, problem.batches);
    init_layout(
        &c, problem.types->c, problem.m, problem.n,
        {.leading_dimension = problem.c.leading_dimension, .batch_stride = problem.c.batch_stride},
        problem.batches);
  }

  void point_to(const Problem& problem) {
    const auto put = [&](cublasLtMatmulDescAttributes_t attribute, const void* address) {
      if (address != nullptr) set(lt_library().set_operation, &operation, attribute, address);
    };
    put(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, problem.a.scales);
    put(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, problem.b.scales);
    put(CUBLASLT_MATMUL_DESC_BIAS_POINTER, problem.bias);
  }

  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t a, b, c;
};

cublasLtHandle_t handle_of(const LtCall& call, const ContextGuard& guard) {
  return call.handle != nullptr ? static_cast<cublasLtHandle_t>(call.handle) : lt_handle(guard);
}

Preference make_preference(const LtCall& call) {
  const LtLibrary& lt = lt_library();
  cublasLtMatmulPreference_t created = nullptr;
  check_blas(lt.create_preference(&created), "cublasLtMatmulPreferenceCreate");
  Preference preference(created, lt.destroy_preference);
  const auto put = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    set(lt.set_preference, preference.get(), attribute, value);
  };
  put(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(call.workspace_limit_bytes));
  put(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  put(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(call.problem.a.data));
  put(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(call.problem.b.data));
  put(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(call.problem.c.data));
  put(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(call.problem.c.data));
  return preference;
}

// All that the heuristic sees.
auto key_of(const LtCall& call) {
  const Problem& problem = call.problem;
  const auto presence = [](const void* data) { return data == nullptr ? 0 : alignment_of(data); };
  const auto operand_key = [&](const Operand& operand, Type type) {
    return std::tuple(operand.leading_dimension, operand.batch_stride, operand.transposed, type,
                      operand.scaling, alignment_of(operand.data), presence(operand.scales));
  };
  return std::tuple(
      problem.m, problem.n, problem.k, problem.batches, operand_key(problem.a, problem.types->a),
      operand_key(problem.b, problem.types->b), problem.c.leading_dimension, problem.c.batch_stride,
      alignment_of(problem.c.data), problem.types->c, problem.types->compute,
      presence(problem.bias), presence(problem.device_alpha), problem.fast_accum,
      call.workspace_limit_bytes, &card_of(call.context), call.context.max_sms);
}

// Zero if cuBLASLt does not have it for this algorithm.
template <class Value>
Value attribute_of(const blas::Algorithm& algorithm, cublasLtMatmulAlgoConfigAttributes_t which) {
  const auto native = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  Value value = 0;
  size_t written = 0;
  lt_library().algorithm_attribute(&native, which, &value, sizeof(value), &written);
  return value;
}

LtConfig config_of(const blas::Algorithm& algorithm) {
  return {attribute_of<int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_ID),
          attribute_of<int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM),
          attribute_of<int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_STAGES_ID),
          attribute_of<uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID)};
}

LtDefects defects_of(const LtCall& call) {
  return {lt_library().version, device_at(call.context.device), card_of(call.context)};
}

bool has_scalings(const Problem& problem) {
  return lt_library().version >= kFirstLtWithVectorScales ||
         (problem.a.scaling == blas::Scaling::kTensor && problem.b.scaling == problem.a.scaling);
}

// None if it is defective, does not suit the problem or needs too much workspace.
std::optional<LtChoice> checked_choice(const LtCall& call, const blas::Algorithm& algorithm) {
  const LtDefects defects = defects_of(call);
  const LtConfig config = config_of(algorithm);
  if (defects.loses_tail(config, call.problem.k) || defects.has_unsafe_cluster(config)) return {};
  const ContextGuard guard(call.context.device);
  Descriptors on(call);
  const auto native = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  cublasLtMatmulHeuristicResult_t result{};
  if (lt_library().check_algorithm(handle_of(call, guard), &on.operation, &on.a, &on.b, &on.c,
                                   &on.c, &native, &result) != CUBLAS_STATUS_SUCCESS ||
      static_cast<int64_t>(result.workspaceSize) > call.workspace_limit_bytes) {
    return {};
  }
  return LtChoice{algorithm, static_cast<int64_t>(result.workspaceSize)};
}

// A large cluster gives way to a small one on the same tile, as NVIDIA advises.
std::optional<LtChoice> without_defects(const LtCall& call, const LtChoice& choice) {
  const LtDefects defects = defects_of(call);
  const LtConfig config = config_of(choice.algorithm);
  if (defects.loses_tail(config, call.problem.k)) return {};
  if (!defects.has_unsafe_cluster(config)) return choice;
  auto native = std::bit_cast<cublasLtMatmulAlgo_t>(choice.algorithm);
  for (const uint16_t cluster : kSmallClusters) {
    set(lt_library().set_algorithm, &native, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, cluster);
    if (auto mended = checked_choice(call, std::bit_cast<blas::Algorithm>(native))) return mended;
  }
  return {};
}

// With many rounds of tiles, cuBLASLt would deal them from a counter in the workspace. Clearing
// that takes a second launch, which costs both host and GPU more than the counter saves.
std::optional<LtChoice> best_choice(LtCall call) {
  constexpr int64_t kMostCounterBytes = 256;
  const std::vector<LtChoice> best = lt_algorithms(call, 1);
  if (best.empty()) return {};
  if (best[0].workspace_bytes == 0 || best[0].workspace_bytes > kMostCounterBytes) return best[0];
  call.workspace_limit_bytes = 0;
  const std::vector<LtChoice> without = lt_algorithms(call, 1);
  return without.empty() ? best[0] : without[0];
}

void multiply(const LtCall& call, Descriptors& on, const blas::Algorithm& algorithm,
              Workspace workspace, const float* device_beta) {
  const Problem& problem = call.problem;
  const ContextGuard guard(call.context.device);
  const auto native = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  const uint32_t host_alpha = scalar_bits(problem.alpha, problem.types->compute);
  const uint32_t host_beta = scalar_bits(problem.beta, problem.types->compute);
  const bool on_device = problem.device_alpha != nullptr;
  const void* alpha = on_device ? static_cast<const void*>(problem.device_alpha) : &host_alpha;
  const void* beta = on_device ? static_cast<const void*>(device_beta) : &host_beta;
  check_blas(lt_library().matmul(handle_of(call, guard), &on.operation, alpha, problem.a.data,
                                 &on.a, problem.b.data, &on.b, beta, problem.c.data, &on.c,
                                 problem.c.data, &on.c, &native, workspace.data, workspace.bytes,
                                 static_cast<cudaStream_t>(call.context.stream)),
             "cublasLtMatmul");
}

LtCall bound(LtCall call, const Binding& binding) {
  Problem& problem = call.problem;
  for (const void** address :
       {&problem.a.data, &problem.a.scales, &problem.b.data, &problem.b.scales, &problem.bias}) {
    *address = binding.real(*address);
  }
  problem.c.data = binding.real(problem.c.data);
  call.context.stream = binding.stream;
  return call;
}

}  // namespace

std::vector<LtChoice> lt_algorithms(const LtCall& call, int most) {
  if (!has_scalings(call.problem)) return {};
  const ContextGuard guard(call.context.device);
  Descriptors on(call);
  const RelaxedCapture relaxed;
  std::vector<cublasLtMatmulHeuristicResult_t> results(most);
  int count = 0;
  const cublasStatus_t status =
      lt_library().heuristic(handle_of(call, guard), &on.operation, &on.a, &on.b, &on.c, &on.c,
                             make_preference(call).get(), most, results.data(), &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return {};
  check_blas(status, "cublasLtMatmulAlgoGetHeuristic");
  std::vector<LtChoice> choices;
  for (int i = 0; i < count; ++i) {
    if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
    const auto choice = without_defects(call, {std::bit_cast<blas::Algorithm>(results[i].algo),
                                               static_cast<int64_t>(results[i].workspaceSize)});
    if (choice) choices.push_back(*choice);
  }
  if (count == most && std::ssize(choices) < most && most < blas::kMaxAlgorithms) {
    choices = lt_algorithms(call, blas::kMaxAlgorithms);
    choices.resize(std::min<size_t>(choices.size(), most));
  }
  return choices;
}

std::optional<LtChoice> lt_default(const LtCall& call) {
  static std::shared_mutex mutex;
  static auto* const cache = new std::map<decltype(key_of(call)), std::optional<LtChoice>>;
  const auto key = key_of(call);
  {
    const std::shared_lock lock(mutex);
    if (const auto found = cache->find(key); found != cache->end()) return found->second;
  }
  const std::optional<LtChoice> choice = best_choice(call);
  const std::lock_guard lock(mutex);
  if (cache->size() >= kMostCachedChoices) cache->clear();
  return (*cache)[key] = choice;
}

bool lt_fits(const LtCall& call, const blas::Algorithm& algorithm) {
  if (!has_scalings(call.problem) || !checked_choice(call, algorithm)) return false;
  const auto native = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  // That check does not see the addresses.
  const auto is_aligned = [&](const void* data, cublasLtMatmulAlgoCapAttributes_t which) {
    uint32_t needed = kFullAlignment;
    size_t written = 0;
    lt_library().algorithm_capability(&native, which, &needed, sizeof(needed), &written);
    return needed == 0 || reinterpret_cast<uintptr_t>(data) % needed == 0;
  };
  return is_aligned(call.problem.a.data, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES) &&
         is_aligned(call.problem.b.data, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_B_BYTES) &&
         is_aligned(call.problem.c.data, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_D_BYTES);
}

bool lt_is_defective_for(const LtCall& call) {
  return call.problem.types->a != Type::kFp32 && defects_of(call).can_strike(call.problem.k);
}

void lt_gemm(const LtCall& call, const blas::Algorithm& algorithm, Workspace workspace,
             const float* device_beta) {
  Descriptors on(call);
  multiply(call, on, algorithm, workspace, device_beta);
}

void plan_lt_gemm(Plan& plan, const LtCall& call, const LtChoice& choice) {
  // No more than it asked for, so that a larger workspace cannot change the bits.
  void* scratch =
      choice.workspace_bytes == 0 ? nullptr : plan.scratch<char>(choice.workspace_bytes);
  plan.end_with([=, kept = std::make_shared<Descriptors>(call)](const Binding& binding) {
    if (settings().log) print_line("launch cuBLASLt " + lt_describe(choice.algorithm));
    const LtCall real = bound(call, binding);
    kept->point_to(real.problem);
    multiply(real, *kept, choice.algorithm, {binding.real(scratch), choice.workspace_bytes},
             nullptr);
  });
}

std::string lt_describe(const blas::Algorithm& algorithm) {
  const auto wide = [&](cublasLtMatmulAlgoConfigAttributes_t which) {
    return std::to_string(attribute_of<int32_t>(algorithm, which));
  };
  const auto narrow = [&](cublasLtMatmulAlgoConfigAttributes_t which) {
    return std::to_string(attribute_of<uint16_t>(algorithm, which));
  };
  return "id=" + wide(CUBLASLT_ALGO_CONFIG_ID) + " tile=" + wide(CUBLASLT_ALGO_CONFIG_TILE_ID) +
         " stages=" + wide(CUBLASLT_ALGO_CONFIG_STAGES_ID) +
         " split_k=" + wide(CUBLASLT_ALGO_CONFIG_SPLITK_NUM) +
         " reduction=" + wide(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME) +
         " swizzle=" + wide(CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING) +
         " mma=" + narrow(CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID) +
         " cluster=" + narrow(CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
}

}  // namespace narrowmm::cuda
