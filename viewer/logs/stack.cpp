#include <re2/re2.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "viewer/logs/log.h"

namespace rankscope::logs {
namespace {

using analysis::Phase;
constexpr auto nowhere = std::string_view::npos;
constexpr size_t most_frames = 60;

struct Frame {
  std::string_view path;
  std::string_view line;
  std::string_view function;

  [[nodiscard]] std::string text() const {
    const size_t slash = path.find_last_of("/\\");
    return tidy(std::string(path.substr(slash == nowhere ? 0 : slash + 1)) + ":" +
                    std::string(line) + " in " + std::string(function),
                120);
  }
};

// `File "PATH", line N, in NAME`, where the quotes may be escaped.
std::optional<Frame> parse_frame(std::string_view text) {
  if (!text.starts_with("File \"") && !text.starts_with("File \\\"")) return std::nullopt;
  const size_t line = text.find("\", line ");
  const size_t name = text.find(", in ", line);
  const size_t open = text.find('"') + 1;
  if (name == nowhere || name - line > 16 || line < open) return std::nullopt;
  Frame frame{text.substr(open, line - open), text.substr(line + 8, name - line - 8),
              text.substr(name + 5)};
  if (frame.path.ends_with('\\')) frame.path.remove_suffix(1);
  frame.function = frame.function.substr(0, frame.function.find_first_of(" \\\r['"));
  return frame;
}

Phase phase_of(const Frame& frame) {
  if (StrContains(frame.function, "backward") && !StrContains(frame.function, "forward"))
    return Phase::backward;
  if (StrContains(frame.path, "/utils/data/") || frame.function == "get_batch") return Phase::data;
  if (frame.function == "step" && StrContains(frame.path, "optim")) return Phase::optimizer;
  return frame.function == "forward" ? Phase::forward : Phase::none;
}

bool is_library(const Frame& frame) {
  return StrContains(frame.path, "/torch/") || frame.path.starts_with('<') ||
         (StrContains(frame.path, "/lib/python") && !StrContains(frame.path, "-packages/"));
}

}  // namespace

Stack stack_before(std::string_view text, const char* at, const Speaker& speaker) {
  const auto is_own = [&](const char* place) {
    return speaker_of(text_before(text, place, 1024)) == speaker;
  };
  const auto find_own = [&](std::string_view span, std::string_view part) -> const char* {
    for (size_t found = span.find(part); found != nowhere; found = span.find(part, found + 1)) {
      if (is_own(span.data() + found)) return span.data() + found;
    }
    return nullptr;
  };
  // Without a prefix, only nearness ties a frame to a message.
  const ptrdiff_t gap = speaker.known() ? 32 << 10 : 2500;
  const auto gap_before = [&](const char* place) {
    return std::string_view(place - std::min(gap, place - text.data()), place);
  };
  constexpr std::string_view header = "Traceback (most recent";

  Stack stack;
  const char* later = at;
  const char* cursor = at;
  bool found_own = false;
  for (size_t frames = 0; frames < most_frames;) {
    const char* const floor = gap_before(later).data();
    cursor = static_cast<const char*>(memrchr(floor, 'F', cursor - floor));
    if (cursor == nullptr) break;
    const auto frame = parse_frame(text_from(text, cursor, 600));
    if (!frame || !is_own(cursor)) continue;
    if (find_own({cursor, later}, header) != nullptr) break;
    if (frames++ == 0) stack.innermost = frame->text();
    if (!found_own && !is_library(*frame)) {
      found_own = true;
      if (frames > 1) stack.own = frame->text();
    }
    // Recomputation runs forward inside backward, so the outer frame wins.
    if (const Phase phase = phase_of(*frame); phase != Phase::none) stack.phase = phase;
    stack.ignored = stack.ignored || frame->function == "_run_finalizers";
    later = cursor;
  }
  if (later != at) {
    const std::string_view lead = gap_before(later);
    if (const size_t start = lead.rfind(header); start != nowhere) {
      const size_t room = std::min<size_t>(start, 300);
      const std::string_view above = lead.substr(start - room, room);
      for (const char* words : {"Exception ignored", "Logging error", "Error in atexit"})
        stack.ignored = stack.ignored || StrContains(above, words);
      stack.background = StrContains(above, "Exception in thread");
      static const RE2 relayed(R"(^[^:]*: \(RANK (\d{1,8})\))", RE2::Latin1);
      const std::string_view title = lead.substr(start, 64);
      RE2::PartialMatch(title, relayed, &stack.raised_on);
    }
  }
  std::string_view after = text.substr(at - text.data(), 1500);
  if (const char* next = find_own(after, header)) after = {at, next};
  // ms-swift prints the traceback of each sample that it drops.
  stack.ignored = stack.ignored || StrContains(after.substr(0, 500), "👆There are errors in the");
  stack.chained = find_own(after, "above exception") != nullptr;
  return stack;
}

const char* line_after_frames(std::string_view text, const char* at, const Speaker& speaker) {
  const size_t column = text_before(text, at, 1024).size();
  const std::string_view rest = text.substr(at - text.data(), 24 << 10);
  const size_t first = rest.find('\n');
  for (size_t end = first; end != nowhere; end = rest.find('\n', end + 1)) {
    const std::string_view line = text_from(rest, rest.data() + end + 1, column + 1);
    if (line.size() > column && !absl::ascii_isspace(line[column]) &&
        speaker_of(line.substr(0, column)) == speaker)
      return end != first ? &line[column] : nullptr;
  }
  return nullptr;
}

}  // namespace rankscope::logs
