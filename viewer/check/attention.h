#pragma once

#include "viewer/check/job.h"
#include "viewer/model/backends/attention.h"

namespace rankscope::check {

struct Attention {
  std::string problem;  // such as "bf16, thd, 16 heads in 2 groups of size 256 on each rank"
  backends::Selection selection;
};

// Nothing if the job does not use TransformerEngine's attention, or its heads are unknown.
std::optional<Attention> check_attention(const PlannedJob& job, Findings& findings);

// "refused: ...", "needs ..." or "available".
std::string describe(const backends::Candidate& candidate);

}  // namespace rankscope::check
