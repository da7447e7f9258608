#pragma once

#include "viewer/report/text.h"

namespace rankscope::cli {

// The colour and width that suit standard output.
report::TextStyle terminal_style(bool verbose);

}  // namespace rankscope::cli
