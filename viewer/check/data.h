// Checks the datasets that a job names.
#pragma once

#include <functional>

#include "viewer/check/job.h"

namespace rankscope::check {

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

}  // namespace rankscope::check
