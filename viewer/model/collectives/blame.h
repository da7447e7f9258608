// Who is at fault when members make different calls, or when a job hangs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "viewer/findings/report.h"

namespace rankscope::analysis {

// Each side is the ranks that made one call. Returns those outside a side that holds more than half
// of all, and nobody if none does: sizes that depend on the data often split 2, 1, 1 by chance.
Ranks outvoted_ranks(const std::vector<Ranks>& sides);

// A rank that waits is a victim. The job is held up by the graph's sinks: ranks that others wait
// for and that wait for nobody.
class WaitGraph {
 public:
  // `rank` is blocked in `call`, which `absent` have not entered.
  void add_wait(int64_t rank, const Ranks& absent = {}, std::string call = {});
  // `rank` may be blocked, or have given up, but the evidence does not show it.
  void add_possible_wait(int64_t rank) { add_rank(possibly_waiting_, rank); }

  [[nodiscard]] const Ranks& waiting() const { return waiting_; }
  [[nodiscard]] const Ranks& awaited() const { return awaited_; }

  struct Sinks {
    Ranks certain;
    Ranks possible;  // they have a possible wait
  };
  [[nodiscard]] Sinks sinks() const { return sinks_among(awaited_); }
  // For evidence that shows who is absent, but not from whose call.
  [[nodiscard]] Sinks sinks_among(const Ranks& absent) const;

  struct Line {
    Ranks absent;
    std::string text;  // "Waiting for rank 2: ranks 0, 1, in CALL."
  };
  // Each rank is listed once: with its first wait that lacks a member, or else with its first.
  [[nodiscard]] std::vector<Line> describe() const;

 private:
  Ranks waiting_;
  Ranks possibly_waiting_;
  Ranks awaited_;
  std::map<int64_t, std::pair<std::string, Ranks>> listed_;  // call and absent members, by rank
};

}  // namespace rankscope::analysis
