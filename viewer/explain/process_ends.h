// What each process was last doing, and how it stopped.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

struct ProcessEnd {
  const trace::Process* process = nullptr;
  int64_t rank = 0;
  // The first death that it recorded, with a backtrace if one followed.
  std::optional<Record> death;
  // Collectives that it began and never completed.
  std::vector<Event> calls;
  // The members that those still lack.
  Ranks awaited;
  // The innermost operation that it never finished; otherwise its last record with a site.
  Event work;
  bool inside_work = false;
  bool timed_out = false;
  // Its heartbeat has moved since the trace was opened.
  bool alive = false;
  // Wall-clock times of its last record of work, and of its last sign of life.
  uint64_t busy_until_ns = 0;
  uint64_t seen_until_ns = 0;

  [[nodiscard]] double idle_seconds() const {
    return seen_until_ns > busy_until_ns ? static_cast<double>(seen_until_ns - busy_until_ns) * 1e-9
                                         : 0;
  }
};

bool was_asked_to_stop(const ProcessEnd& end);
// It recorded a death that neither a request to stop nor a peer's failure explains.
bool died_by_itself(const ProcessEnd& end);
inline bool vanished(const ProcessEnd& end) { return !end.death && !end.process->close; }
bool is_between_steps(const ProcessEnd& end);
// "in all-reduce 3 of group tp (...) at SITE", or "after SITE".
std::string doing(const ProcessEnd& end);

// One for each process. Their events point into the steps that this loads into `views`.
std::vector<ProcessEnd> find_process_ends(const Run& run, std::map<int64_t, StepView>& views);

}  // namespace rankscope::analysis
