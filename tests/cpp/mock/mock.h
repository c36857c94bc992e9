// A driver that runs nothing, enforces the rules in cuda.h, and records what it is asked.
// Its devices: 0 and 1 are H100s, 2 is an RTX 4090 and 3 is a T4.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace mock {

struct Launch {
  std::string kernel;
  CUcontext context;
  void* stream;
  unsigned blocks, threads, shared_bytes, cluster_blocks;
  bool dependent;
  int first_word;  // of the parameter
};

struct State {
  std::mutex mutex;
  std::vector<Launch> launches;
  int retains = 0;
  int live_allocations = 0;
  bool capturing = false;
  bool fail_loads = false;
  std::vector<uint64_t> tensor_map;  // the last: sizes, strides, box, swizzle, L2 promotion
  std::function<double(const Launch&)> microseconds;
  std::function<void(const Launch&, const void*)> see_params;
};

State& state();
CUcontext new_context(int device);
CUcontext new_green_context(int device, int sms, int cluster_blocks);
inline CUstream stream_in(CUcontext green) { return reinterpret_cast<CUstream>(green); }

// The mock compiler's symbol is the expression itself. It fails on one that contains "broken", and
// reports 16 bytes of static shared memory, and spills for one that contains "spills".
std::string last_flags();

}  // namespace mock
