// A run's choices of back end, launches and metrics, each from one pass that keeps no record.
#pragma once

#include <functional>

#include "viewer/gui/data/inspect/source.h"

namespace rankscope::trace {
class Record;
}

namespace rankscope::tables {

using inspect::Effort;
using inspect::Source;

// One record that stands for a group of like ones.
struct Example {
  int64_t rank = 0;
  uint64_t record = 0;
  analysis::Place place;
};

// Rank by rank. `kind` is a `Record::BodyCase`.
void scan(const Source& source, const Effort& effort, int kind, std::optional<int64_t> step,
          const std::function<void(int64_t rank, const trace::Record&)>& visit);

struct Candidate {
  std::string name;
  std::vector<std::string> refusals;
};

// Decisions at one family of sites in which the same candidates were refused.
struct Decisions {
  std::string subject;
  std::string sites;  // `layers.*.attn.core`
  std::string requested;
  std::string chosen;
  bool fell_back = false;
  analysis::Ranks ranks;
  int64_t count = 0;
  Example first;
  // These three are the example's.
  std::vector<Candidate> candidates;
  analysis::Evidence facts;
  analysis::Evidence libraries;
};

// Those that chose nothing first, then the fallbacks.
std::vector<Decisions> decisions_in(const Source& source, const Effort& effort);

struct Limit {
  std::string name;  // "grid.y"
  int64_t value = 0;
  int64_t least = 0;
  int64_t most = 0;

  [[nodiscard]] bool broken() const { return value < least || value > most; }
  [[nodiscard]] double share() const {
    return static_cast<double>(value) / static_cast<double>(most);
  }
};

// Launches of one kernel at one site, with one geometry.
struct Launches {
  std::string kernel;
  std::string target;
  bool planned = false;
  std::vector<int64_t> grid;
  std::vector<int64_t> block;
  int64_t shared_bytes = 0;
  std::string error;
  std::vector<Limit> limits;  // empty unless the target is an NVIDIA GPU
  analysis::Ranks ranks;
  int64_t count = 0;
  Example first;

  // A broken limit, or else the one that is most used up; null if there are none.
  [[nodiscard]] const Limit* nearest_limit() const;
};

// Refused ones first, then in the order of the first rank that made them.
std::vector<Launches> launches_in(const Source& source, int64_t step, const Effort& effort);

// One entry for each step that has it. One rank's NaN or Inf takes over both extremes.
struct Metric {
  std::string name;
  std::vector<double> steps;
  std::vector<double> least;
  std::vector<double> most;
  std::vector<int64_t> rank_of_most;
};

// The loss, the gradient norm and memory first; the rest by name.
std::vector<Metric> metrics_of(const Source& source, const Effort& effort);

}  // namespace rankscope::tables
