// Which calls the decode kernels serve, with which configs, and how long they take.
#pragma once

#include <string>
#include <string_view>

#include "cuda/plan/backend.h"
#include "cuda/runtime/plan.h"
#include "narrowmm/moe.h"

namespace narrowmm::cuda {

struct DecodeRings {
  int warps = 8;
  int depth = 3;  // units in each warp's ring
};

// Named like decode-w8d3+w16d2.
struct DecodeConfig {
  DecodeRings gate_up;
  DecodeRings down;
};

std::string config_name(const DecodeConfig& config);
DecodeConfig parse_decode_config(std::string_view name);

// How one of the two kernels divides its shared memory.
struct DecodeRoom {
  int places = 0;  // for vectors; 0 if a group's do not fit
  int scales_offset = 0;
  int own_offset = 0;
  int bytes = 0;
};

// A block of each kernel shares an SM with one of the other.
struct DecodeRooms {
  DecodeRooms(const Plan& plan, const MoeArgs& args, const DecodeConfig& config);

  DecodeRoom gate_up;
  DecodeRoom down;
};

// The registers of a thread of either kernel, with which a block of each fits on an SM.
int thread_registers(const DecodeConfig& config);

// The most octets of the output that a block of the second kernel takes.
int block_octets(const Plan& plan, const MoeArgs& args);

// The type in which these weights meet the call's vectors.
Format decode_element(const MoeArgs& args, const Matrix& weights);

// Why no config can run the call, or why this one cannot. Null if there is no such reason.
const char* decode_fault(const Plan& plan, const MoeArgs& args);
const char* decode_fault(const Plan& plan, const MoeArgs& args, const DecodeConfig& config);

// For a call without a fault: those that can run it, best first. There may be none.
std::vector<DecodeConfig> decode_configs(const Plan& plan, const MoeArgs& args);

}  // namespace narrowmm::cuda
