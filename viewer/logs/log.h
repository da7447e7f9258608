// What one pass keeps of a job's logs. Every part is bounded.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "viewer/findings/report.h"
#include "viewer/logs/lines.h"
#include "viewer/logs/rules.h"

namespace rankscope::logs {

struct Quote {
  size_t file = 0;
  int64_t line = 0;
  std::string text;
};

using QuoteAt = std::function<Quote(const char* at, std::string_view text)>;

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

// One message of one process, however often it was repeated.
struct Sighting {
  const Rule* rule = nullptr;
  Speaker speaker;
  std::vector<std::pair<std::string, std::string>> fields;  // the groups that matched
  Quote quote;
  Stack stack;
  bool uncaught = false;    // PyTorch's hook for uncaught exceptions printed it
  uint64_t repeat_key = 0;  // a hash of what must be equal in a repeat
  int64_t count = 1;
  int64_t first = 0;  // positions, in bytes through all files
  int64_t last = 0;
  int64_t steps_before = 0;  // step lines in its file before the last repeat

  [[nodiscard]] std::string_view field(std::string_view name) const;
  [[nodiscard]] std::optional<int64_t> number(std::string_view name) const;
};

struct StepLine {
  Quote quote;
  Speaker speaker;
  std::optional<int64_t> step;  // as printed
  std::optional<int64_t> total;
};

struct BadValues {
  int64_t count = 0;
  StepLine first;
};

struct Steps {
  std::optional<StepLine> last;
  analysis::Series loss{.name = "loss"};
  analysis::Series grad_norm{.name = "grad_norm"};
  std::optional<StepLine> before_bad_loss;
  BadValues bad_loss;
  BadValues bad_evaluation;
  BadValues nan_iterations;
  BadValues bad_norm;
  BadValues lasting_bad_norm;  // the longest run that reaches the end of a file
  bool scaled = false;         // a line with a bad value shows a loss scale above 1
  bool zero_loss = false;      // beside that run
};

struct LogFile {
  std::string name;
  int64_t lines = 0;
  int64_t step_lines = 0;
  std::string damage;
  std::optional<Quote> alarm;  // a line near the end, after the last step, that sounds like trouble
};

struct Log {
  std::vector<LogFile> files;
  std::vector<Sighting> sightings;  // in order of first appearance
  Steps steps;
  int64_t unexamined = 0;  // error lines passed over in a flood of different ones
};

// Reads each file once, a block at a time. Takes and throws what explain_logs does.
Log scan_logs(const std::vector<std::filesystem::path>& paths);

}  // namespace rankscope::logs
