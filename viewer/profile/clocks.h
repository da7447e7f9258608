// Aligns the ranks' clocks through their collectives.
#pragma once

#include <vector>

#include "viewer/analysis/causality.h"

namespace rankscope::profile {

// `call` cannot end before `other`, in the same exchange, has begun.
bool depends_on(const analysis::Event& call, const analysis::Event& other);

// For each timeline, the nanoseconds by which its clock is ahead of the first timeline that
// collectives link it to. Made anew for each step, so that drift does not add up.
std::vector<double> clock_offsets(const analysis::Step& step, const analysis::Causality& causality);

// `later - earlier`, exact for times of any size that lie close together.
inline double nanoseconds_between(uint64_t earlier, uint64_t later) {
  return static_cast<double>(static_cast<int64_t>(later - earlier));
}

}  // namespace rankscope::profile
