// Every argument of a call is declared once, as a row of a table in option_tables.cpp: its name,
// its type, its range or extent, and the field that holds it, whose initialiser is its default.
// Walking a table checks a call, fills one in from PyTorch, and tells Python what there is.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <type_traits>

#include "narrowmm/backward.h"

namespace narrowmm::ops {

// Who may give an option by its name in Python.
enum class Scope : uint8_t {
  kInternal,  // only our own code
  kSetting,   // users, to what stays the same between calls, such as a layer
  kCall,      // users, to each call
};
enum class Access : uint8_t { kRead, kWritten };
// What the dimensions before a tensor's last two become. Only weights may be column-major.
enum class Leading : uint8_t { kWeights, kBatches, kRows };
enum class Item : uint8_t { kByte, kInt32, kInt64, kFp32 };

struct Range {
  int64_t least;
  int64_t most;
};

// Of an enumeration's values, from 0.
using Names = std::span<const char* const>;

// What walks a table. Each function is a type of row.
class Options {
 public:
  virtual ~Options() = default;

  virtual void flag(const char* /*name*/, bool& /*value*/) {}
  virtual void count(const char* /*name*/, int32_t& /*value*/, Range /*range*/) {}
  virtual void number(const char* /*name*/, float& /*value*/) {}
  virtual void text(const char* /*name*/, std::string& /*value*/) {}
  virtual void named(const char* /*name*/, int32_t& /*value*/, Names /*names*/) {}
  // [length], or [batches, length].
  virtual void vector(const char* /*name*/, Vector& /*value*/, int64_t /*batches*/,
                      int64_t /*length*/) {}
  // So many contiguous floating-point values, in any shape.
  virtual void values(const char* name, Vector& value, int64_t count) {
    vector(name, value, 1, count);
  }
  // One number for all batches, or one for each on the device.
  virtual void numbers(const char* name, PerBatch& value, int64_t batches) {
    Vector on_device{value.values, Format::kFp32, value.stride};
    vector(name, on_device, batches, 1);
  }
  virtual void items(const char* /*name*/, const void*& /*data*/, Item /*item*/, int64_t /*count*/,
                     Access /*access*/) {}
  virtual void matrix(const char* /*name*/, Matrix& /*value*/, Leading /*leading*/,
                      Access /*access*/) {}

  // Whether this walk will set the option.
  virtual bool sets(const char* /*name*/) const { return false; }

  template <class Enum>
  void choice(const char* name, Enum& value, Names names) {
    auto index = static_cast<int32_t>(value);
    named(name, index, names);
    value = static_cast<Enum>(index);
  }

  // An array, which the call writes unless its items are const.
  template <class T>
  void array(const char* name, T*& data, int64_t count) {
    using Plain = std::remove_const_t<T>;
    constexpr Item kItem = std::is_same_v<Plain, float> ? Item::kFp32
                           : sizeof(T) == 1             ? Item::kByte
                                                        : Item::kInt32;
    const void* address = data;
    items(name, address, kItem, count, std::is_const_v<T> ? Access::kRead : Access::kWritten);
    data = static_cast<T*>(const_cast<void*>(address));
  }

  // Null if the option is absent, and will stay so.
  template <class T>
  T* present(const char* name, std::optional<T>& value) {
    if (sets(name)) value.emplace();
    return value ? &*value : nullptr;
  }

  Scope scope = Scope::kInternal;  // of the rows that follow
};

extern const Names kFormatNames;

// The parameters of route().
struct RouteArgs {
  Routing routing;
  Matrix logits;
  int32_t* ids = nullptr;
  float* weights = nullptr;
};

// Most tables have two parts: what decides the sizes, and all the rest.
void walk_sizes(GemmArgs& args, Options& options);
void walk_options(GemmArgs& args, Options& options);
void walk_sizes(MoeArgs& args, Options& options);
void walk_options(MoeArgs& args, Options& options);
void walk_options(RouteArgs& args, Options& options);
void walk_sizes(SortArgs& args, Options& options);
void walk_options(SortArgs& args, Options& options);
void walk_options(FinalizeArgs& args, Options& options);
void walk_options(GemmBackwardArgs& args, Options& options);
void walk_options(ActivationBackwardArgs& args, Options& options);
void walk_options(RouteBackwardArgs& args, Options& options);
void walk_sizes(MoeBackwardArgs& args, Options& options);  // the layer's own
void walk_options(MoeBackwardArgs& args, Options& options);

using Table = std::function<void(Options&)>;

// Both parts of the table, on a copy of `args`.
template <class Args>
Table table_of(const Args& args) {
  return [&args](Options& options) {
    Args copy = args;
    if constexpr (requires { walk_sizes(copy, options); }) walk_sizes(copy, options);
    walk_options(copy, options);
  };
}

// Each value by itself. Follows no pointer.
void check_values(const char* function, const Table& table);

// The matrices are there, and nothing that the call writes overlaps anything else. With
// `in_place`, "out" may be "x".
void check_memory(const char* function, const Table& table, Workspace workspace = {},
                  bool in_place = false);

}  // namespace narrowmm::ops
