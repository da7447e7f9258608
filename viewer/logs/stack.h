#pragma once

#include <string>
#include <string_view>

#include "viewer/findings/report.h"
#include "viewer/logs/lines.h"

namespace rankscope::logs {

// The Python traceback that ends in a message.
struct Stack {
  std::string innermost;  // "rope.py:120 in forward"; empty if there is no traceback
  std::string own;        // the innermost frame outside PyTorch and Python, if that is another
  analysis::Phase phase = analysis::Phase::none;
  bool ignored = false;     // Python printed it and went on
  int32_t raised_on = -1;   // the rank whose exception this is, if another prints it
  bool background = false;  // it ended only a thread
  bool chained = false;     // another exception was raised while it was handled
};

// Looks back from `at` for the frames that `speaker` printed, among those of others.
Stack stack_before(std::string_view text, const char* at, const Speaker& speaker);

// Where the exception's line starts, of the traceback whose header is at `at`; or null.
const char* line_after_frames(std::string_view text, const char* at, const Speaker& speaker);

}  // namespace rankscope::logs
