// Checks that a resumed run goes on where the run before it stood.
#pragma once

#include "viewer/resume/junction.h"

namespace rankscope::resume {

struct Seam {
  Track& whole;
  Track& resumed;
  Junction junction;

  // The steps that come `later` steps after the junction.
  [[nodiscard]] const Snapshot& expected(int64_t later) const;
  [[nodiscard]] const Snapshot& actual(int64_t later) const;

  // An error of the resumed run, with what all of them share.
  [[nodiscard]] analysis::Finding fault(analysis::Kind kind, analysis::Place place,
                                        std::string cause, const std::string& predicate) const;
};

// Places are in the resumed run's steps.
std::optional<analysis::Finding> find_lost_state(const Seam& seam);
std::optional<analysis::Finding> find_reset_schedule(const Seam& seam);
std::optional<analysis::Finding> find_replayed_data(const Seam& seam);
// All three, in the order in which they act.
std::vector<analysis::Finding> find_faults(const Seam& seam);

// It matters only where dropout is active, and is no fault unless the runs are compared.
std::optional<analysis::Finding> find_lost_random_state(const Seam& seam);

// Puts a fault before the first error that it may have caused.
void insert_cause(analysis::Finding fault, std::vector<analysis::Finding>& findings);

}  // namespace rankscope::resume
