// The string that says what an op's tensors are, and holds all its other arguments:
//
//   x:data up:data,scales,format=mxfp4 activation:value=gelu >out:data
//
// An entry is role:fields. A field without a value takes the next tensor of the op's inputs, or of
// its outputs if the role starts with ">". Where a role comes twice, the later entry counts.
// One string costs the dispatcher less than many arguments, and a spec is parsed only once.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "narrowmm/matrix.h"

namespace narrowmm::pytorch {

// A name that specs may use. Define roles at namespace scope; equal names are the same role.
struct Role {
  explicit Role(const char* role_name);

  const char* name;
  size_t index;
};

enum Part : uint8_t { kData, kScales, kGlobalScale, kMetadata };

struct Entry {
  std::string role;
  bool written = false;
  std::array<int, 4> parts = {-1, -1, -1, -1};  // indices into the inputs or outputs
  // What strides cannot tell. Without a format the type of the data decides.
  Matrix view;
  bool has_format = false;
  bool has_size = false;
  std::string text;   // the field "value"
  double number = 0;  // the same, if it is one
};

struct Spec {
  // Parsed on this thread's first use of `text`.
  static std::shared_ptr<Spec> of(std::string_view text);

  const Entry* find(const Role& role) const {
    const int slot = slots[role.index];
    return slot < 0 ? nullptr : &entries[slot];
  }

  std::vector<Entry> entries;
  std::vector<int> slots;  // role -> entry
  int inputs = 0;
  int outputs = 0;
};

// Throws if there is no such format.
Format format_named(std::string_view name);

}  // namespace narrowmm::pytorch
