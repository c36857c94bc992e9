// The name under which a call's winner is kept. It depends on no address, and on the row count only
// through its bucket, so that a warm-up and the calls that it covers agree.
#pragma once

#include "narrowmm/moe.h"

namespace narrowmm::tuning {

std::string problem_name(const Context& context, const GemmArgs& args);
std::string problem_name(const Context& context, const MoeArgs& args);

}  // namespace narrowmm::tuning
