// Which calls the decode kernels serve, with which configs, and how long they take.
#pragma once

#include <string>
#include <string_view>

#include "cuda/runtime/plan.h"
#include "narrowmm/moe.h"

namespace narrowmm::cuda {

inline constexpr std::string_view kDecodePrefix = "decode-";

// Named like decode-w12d4t4.
struct DecodeConfig {
  int warps = 8;
  int depth = 3;       // units in each warp's ring
  int team_warps = 1;  // that read neighbouring rows together
};

std::string config_name(const DecodeConfig& config);
DecodeConfig parse_decode_config(std::string_view name);

// How one of the two kernels divides its shared memory.
struct DecodeRoom {
  int places = 0;  // for vectors; 0 if not even one fits
  int scales_offset = 0;
  int totals_offset = 0;
  int bytes = 0;
};

DecodeRoom gate_up_room(const Plan& plan, const MoeArgs& args, const DecodeConfig& config);
DecodeRoom down_room(const Plan& plan, const MoeArgs& args, const DecodeConfig& config);

// The type in which these weights meet the call's vectors.
Format decode_element(const MoeArgs& args, const Matrix& weights);

// Why no config can run the call, or why this one cannot. Null if there is no such reason.
const char* decode_fault(const Plan& plan, const MoeArgs& args);
const char* decode_fault(const Plan& plan, const MoeArgs& args, const DecodeConfig& config);

// For a call without a fault: those that can run it, best first. There may be none.
std::vector<DecodeConfig> decode_configs(const Plan& plan, const MoeArgs& args);

}  // namespace narrowmm::cuda
