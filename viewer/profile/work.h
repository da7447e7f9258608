// Reads from the recorded tensors how much there was to do.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "viewer/profile/calls.h"
#include "viewer/profile/timing.h"

namespace rankscope::profile {

void add_calls(const RankTiming& timing, StepCalls& calls);

// The tokens in this rank's batches, without padding.
int64_t count_tokens(const analysis::RankStep& rank_step);

// For each router's site, adds the tokens that this rank sent to each expert.
using ExpertTokens = std::map<std::string, std::vector<int64_t>>;
void add_expert_tokens(const analysis::RankStep& rank_step, ExpertTokens& tokens);

}  // namespace rankscope::profile
