// What is open. A session never changes, so background work may hold on to it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "viewer/findings/report.h"
#include "viewer/gui/data/state.h"

namespace rankscope::trace {
class Reader;
}

namespace rankscope::gui {

// What the user asked to open.
struct Request {
  std::filesystem::path a;
  std::filesystem::path b;                           // empty unless two runs are compared
  std::optional<std::pair<int64_t, int64_t>> ranks;  // two ranks of `a` to compare
  bool exact = false;
  bool operator==(const Request&) const = default;
};

struct RankInfo {
  std::string name;  // "rank 5 (tp 1, cp 0)"
  std::string host;
  std::vector<int64_t> coordinates;  // one for each of the run's dimensions
  bool recorded = false;
};

struct Dimension {
  std::string name;  // "tp"
  int64_t size = 1;
};

struct OpenRun {
  std::shared_ptr<const trace::Reader> reader;
  uint32_t attempt = 0;  // the one that the report is about
  std::string name;      // the folder's own name
  std::string layout;    // "tp 2, cp 2"
  std::vector<int64_t> steps;
  std::vector<Dimension> dimensions;  // those larger than 1
  std::vector<RankInfo> ranks;        // by global rank, for the whole world
  bool closed = true;                 // every process closed its recorder
  bool alive = false;                 // some process gave a sign of life just now
};

struct Session {
  Request request;
  OpenRun a;
  OpenRun b;  // the judged run: findings name its ranks. The same as `a` if only one is open.

  // Of `explain`, `diff` or `diff_ranks`. The window opens before it is ready: until then it is
  // empty or a first guess, and a session with the same readers and generation follows.
  analysis::Report report;
  bool examined = false;

  // Rises when a growing trace is read again. Whatever came from the old readers is then stale.
  uint64_t generation = 0;

  [[nodiscard]] const OpenRun& run(Side side) const { return side == Side::a ? a : b; }
  [[nodiscard]] const std::filesystem::path& path(Side side) const {
    return side == Side::b && compares_runs() ? request.b : request.a;
  }
  [[nodiscard]] bool compares_runs() const { return !request.b.empty(); }
  [[nodiscard]] bool compares() const { return compares_runs() || request.ranks; }
};

}  // namespace rankscope::gui
