// How the steps of two runs pair up where one of them begins from a checkpoint.
#pragma once

#include "viewer/model/scope.h"
#include "viewer/resume/junction.h"

namespace rankscope::analysis {

// Reports use B's step numbers.
struct Resumption {
  resume::Junction junction;
  bool of_a = false;  // A is the resumed run, and B the whole one
  // The first step that they share, in each one's numbers.
  int64_t step_in_a = 0;
  int64_t step_in_b = 0;

  // What to add to a step of B to get A's.
  [[nodiscard]] int64_t shift() const { return step_in_a - step_in_b; }
  // Says how the steps were aligned.
  [[nodiscard]] Finding note() const;
};

// `Resumption::shift` from a report of `diff`, or 0.
int64_t step_shift(const Report& report);

// Without those that would be negative.
std::vector<int64_t> shifted(std::vector<int64_t> steps, int64_t shift);

// It needs no step to be loaded.
std::optional<Resumption> find_stated_resumption(const resume::Track& a, const resume::Track& b);
std::optional<Resumption> find_resumption(resume::Track& a, resume::Track& b);

}  // namespace rankscope::analysis
