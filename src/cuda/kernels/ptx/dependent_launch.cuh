// Programmatic dependent launch: a kernel may start while the one before it still runs.
//
// The first kernel of a call reads no value before it waits, and releases its successor only
// afterwards. So a later kernel of the call may read the caller's weights before its own wait.
// The router of the decode kernels releases at once, so their first one keeps that rule too.
// Every kernel waits before it exits, which makes completion transitive along the chain.
#pragma once

namespace narrowmm {

// Returns once the previous kernel has finished and its writes are visible.
inline void wait_for_predecessor() {
#if NARROWMM_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or exited.
inline void release_successor() {
#if NARROWMM_HOPPER
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace narrowmm
