// The profile of one attempt.
#pragma once

#include "viewer/profile/profile.h"

namespace rankscope::profile {

// It knows only of the damage in the chunks that have been read.
Result profile_attempt(const analysis::Run& run, const analysis::Scope& scope);

}  // namespace rankscope::profile
