// The text that says what a call's tensors are, and holds all its other arguments:
//
//   x:data w:data,scales,format=mxfp4 activation:value=gelu >out:data
//
// An entry is name:fields. A field without a value takes the next tensor of the call's inputs, or
// of its outputs if the name starts with ">". Where a name comes twice, the later entry counts.
// describe() in python/narrowmm/_native/call.py writes it, and read_description() reads it.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "torch/tensor.h"

namespace narrowmm::pytorch {

enum Part : uint8_t { kData, kScales, kZeroPoints, kGlobalScale, kMetadata };
inline constexpr std::array kPartNames = {"data", "scales", "zero_points", "global_scale",
                                          "metadata"};

struct Entry {
  std::string_view name;
  bool written = false;
  std::array<const Tensor*, kPartNames.size()> parts{};
  // What strides cannot tell. Without a format the type of the data decides.
  Matrix view;
  bool has_format = false;
  bool has_size = false;
  std::string text;   // the field "value"
  double number = 0;  // the same, if it is one
};

// A call as it arrives. The entries point into it.
struct Described {
  std::string_view text;
  std::span<Tensor> inputs;
  std::span<Tensor> outputs;
};

std::vector<Entry> read_description(const Described& call);

}  // namespace narrowmm::pytorch
