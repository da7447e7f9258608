// Draws the result of `rankscope check`.
#pragma once

#include "viewer/check/check.h"
#include "viewer/report/text.h"

namespace rankscope::cli {

std::string to_text(const check::Result& result, const report::TextStyle& style);
std::string to_json(const check::Result& result);

}  // namespace rankscope::cli
