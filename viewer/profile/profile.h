// Where a run's time and memory go, and who waits for whom.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "viewer/findings/report.h"

namespace rankscope::trace {
class Reader;
}

namespace rankscope::profile {

// Seconds in one step. No moment counts twice.
struct Times {
  double compute = 0;
  double communication = 0;
  double waiting = 0;  // in a collective, until its last member arrived
  double other = 0;    // outside any operation or collective

  [[nodiscard]] double total() const { return compute + communication + waiting + other; }
  void add(const Times& more, double weight = 1) {
    compute += weight * more.compute;
    communication += weight * more.communication;
    waiting += weight * more.waiting;
    other += weight * more.other;
  }
};

// One row of a breakdown: the mean over ranks and steps, so that the rows add up to a step.
struct Entry {
  std::string name;
  double calls = 0;
  Times times;
};

struct RankProfile {
  int64_t rank = 0;
  std::string name;  // "rank 5 (tp 1, pp 2)"
  int64_t stage = 0;
  Times times;
  double waited_for = 0;    // what the other ranks together waited for this one
  double tokens = 0;        // in a step, without padding; 0 if the trace does not say
  double clock_offset = 0;  // ahead of the lowest rank that it is linked to, in the last step
  analysis::Series live_bytes;
  analysis::Series peak_bytes;
};

struct Wait {
  int64_t rank = 0;
  int64_t waits_for = 0;
  double seconds = 0;
};

struct Pipeline {
  int64_t stages = 0;
  int64_t microbatches = 0;
  double bubble = 0;            // the share of a step spent waiting for another stage
  double ideal_bubble = 0;      // what equal stages and free transfers would leave
  std::vector<double> compute;  // of each stage
};

struct ExpertLoad {
  std::string site;
  std::vector<int64_t> tokens;  // of each expert, over all steps
  double imbalance = 1;         // the busiest over the mean, averaged over steps
};

// Lists of entries and of waits are sorted, longest first.
struct Profile {
  std::filesystem::path trace;
  std::string layout;
  int64_t steps = 0;                    // those in the means
  std::optional<int64_t> warm_up_step;  // left out of them
  Times times;
  analysis::Series step_seconds;
  std::vector<RankProfile> ranks;
  std::vector<Entry> phases;
  std::vector<Entry> sites;
  std::vector<Entry> site_families;  // `layers.*.attn.core`
  std::vector<Entry> kernels;
  std::vector<Entry> collectives;
  std::vector<Wait> waits;
  std::optional<Pipeline> pipeline;
  std::optional<double> token_imbalance;  // the fullest rank over the mean, averaged over steps
  std::vector<ExpertLoad> experts;
};

// Compute and communication at a family of sites in two runs. Waiting is left out, because it shows
// at the victims' sites.
struct Change {
  std::string name;
  double a = 0;
  double b = 0;
};

struct Result {
  analysis::Report report;
  std::vector<Profile> runs;    // one, or the reference and the other
  std::vector<Change> changes;  // largest first
};

// Of several attempts, the last counts. Holds one step's records at a time.
Result profile(const trace::Reader& trace);

// From the results for two single runs.
Result compare(Result a, Result b);

}  // namespace rankscope::profile
