// The two checks that walk a table, and so cannot miss an argument.
#include <cmath>
#include <string_view>
#include <vector>

#include "ops/options.h"
#include "ops/views.h"

namespace narrowmm::ops {
namespace {

using namespace std::string_view_literals;

int item_bytes(Item item) { return item == Item::kByte ? 1 : item == Item::kInt64 ? 8 : 4; }

class ValueCheck : public Options {
 public:
  explicit ValueCheck(const char* function) : function_(function) {}

  void count(const char* name, int32_t& value, Range range) override {
    check_range({function_, name}, value, range.least, range.most);
  }
  void number(const char* name, float& value) override {
    if (!std::isfinite(value)) refuse(function_, "{} is {}, expected a finite number", name, value);
  }
  void named(const char* name, int32_t& value, Names names) override {
    check_range({function_, name}, value, 0, std::ssize(names) - 1);
  }
  void vector(const char* name, Vector& value, int64_t /*batches*/, int64_t /*length*/) override {
    check_vector({function_, name}, value);
  }
  void matrix(const char* name, Matrix& value, Leading /*leading*/, Access /*access*/) override {
    check_view({function_, name}, value);
  }

 private:
  const char* function_;
};

class MemoryCheck : public Options {
 public:
  MemoryCheck(const char* function, bool in_place) : function_(function), in_place_(in_place) {}

  void vector(const char* name, Vector& value, int64_t batches, int64_t length) override {
    add(name, memory_of(value, batches, length), Access::kRead);
  }
  void items(const char* name, const void*& data, Item item, int64_t count,
             Access access) override {
    if (data != nullptr) check_pointer({function_, name}, data, item_bytes(item));
    add(name, memory_of(data, count * item_bytes(item)), access);
  }
  void matrix(const char* name, Matrix& value, Leading /*leading*/, Access access) override {
    if (is_empty(value)) return;
    (access == Access::kRead ? check_readable : check_writable)({function_, name}, value);
    add(name, memory_of(value), access);
    for (const Memory& side : side_memory_of(value)) add(name, side, access);
    PerBatch global_scale{1, value.global_scale, value.global_scale_stride};
    numbers(name, global_scale, value.batches);
  }

  void add(const char* name, const Memory& memory, Access access) {
    if (memory.begin == memory.end) return;
    for (const Use& use : uses_) {
      if (in_place_ && use.name == "x"sv && name == "out"sv) continue;
      if (access == Access::kWritten) check_apart({function_, name}, memory, use.name, use.memory);
      if (use.access == Access::kWritten)
        check_apart({function_, use.name}, use.memory, name, memory);
    }
    uses_.push_back({name, memory, access});
  }

 private:
  struct Use {
    const char* name;
    Memory memory;
    Access access;
  };

  const char* function_;
  bool in_place_;
  std::vector<Use> uses_;
};

}  // namespace

void check_values(const char* function, const Table& table) {
  ValueCheck check(function);
  table(check);
}

void check_memory(const char* function, const Table& table, Workspace workspace, bool in_place) {
  MemoryCheck check(function, in_place);
  table(check);
  check.add("workspace", memory_of(workspace.data, workspace.bytes), Access::kWritten);
}

}  // namespace narrowmm::ops
