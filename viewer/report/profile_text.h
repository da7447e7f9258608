// Draws a profile for a terminal.
#pragma once

#include <string>

#include "viewer/profile/profile.h"
#include "viewer/report/text.h"

namespace rankscope::report {

std::string to_text(const profile::Result& result, const TextStyle& style);

}  // namespace rankscope::report
