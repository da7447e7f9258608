// What is checked of a job, one source file for each subject, and what the checks work out.
#pragma once

#include <functional>

#include "viewer/check/job.h"
#include "viewer/model/backends/attention.h"

namespace rankscope::check {

// Of one of Megatron's two grids of ranks.
struct Axis {
  std::string name;
  int64_t size = 1;
  int64_t stride = 1;

  [[nodiscard]] int64_t coordinate(int64_t rank) const { return rank / stride % size; }
  // Every group along this axis, by first rank.
  [[nodiscard]] std::vector<std::vector<int64_t>> groups(int64_t world) const;
};

struct Layout {
  int64_t world = 1;
  std::vector<Axis> axes;  // tp, cp, dp and pp; with experts, also etp, ep and edp
  int64_t virtual_stages = 1;
  std::optional<int64_t> microbatches;

  [[nodiscard]] int64_t size(std::string_view axis) const;
};

// Nothing unless the world size is known and fits the parallel sizes.
std::optional<Layout> check_layout(const PlannedJob& job, Findings& findings);

// Checks how layers are shared out over stages, and the schedule. Returns the number of virtual
// stages on each rank, or 1 if it is unknown.
int64_t check_pipeline(const PlannedJob& job, std::optional<int64_t> microbatches,
                       Findings& findings);

// Flags that the framework refuses together, and flags that are probably misspelt.
void check_combinations(const PlannedJob& job, Findings& findings);

struct Attention {
  std::string problem;  // such as "bf16, thd, 16 heads of size 256 in 2 groups on each rank"
  backends::Selection selection;
};

// Nothing if the job does not use TransformerEngine's attention, or its heads are unknown.
std::optional<Attention> check_attention(const PlannedJob& job, Findings& findings);

// "refused: ...", "needs ..." or "available".
std::string describe(const backends::Candidate& candidate);

struct DataSummary {
  std::string path;
  std::string format;
  int64_t sequences = 0;
  int64_t tokens = 0;
  int64_t largest_id = 0;
  bool has_bad_ids = false;
};

// The path, and the part of it that is done, from 0 to 1.
using Progress = std::function<void(const std::string&, double)>;

// A path on the command line that cannot be read throws InputError. A script's may well exist only
// where the job runs, so it gets a warning.
std::vector<DataSummary> check_data(const PlannedJob& job, const Progress& progress,
                                    Findings& findings);

struct SmallRun {
  std::string command;      // for a POSIX shell
  std::string differences;  // what it leaves out of the layout; may be empty
};

// The `rankscope train` command for this layout with a small model. Nothing if the layout needs
// more ranks than one machine starts.
std::optional<SmallRun> plan_small_run(const PlannedJob& job, const Layout& layout,
                                       const std::vector<DataSummary>& data);

}  // namespace rankscope::check
