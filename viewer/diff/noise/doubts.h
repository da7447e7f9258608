// Keeps a step's first difference that proves no bug, but that healthy runs hardly show.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "viewer/diff/measure/comparison.h"
#include "viewer/findings/report.h"

namespace rankscope::analysis {

class Doubts {
 public:
  Doubts(int64_t step, bool hooked) : step_(step), hooked_(hooked) {}

  void add(Finding doubt);
  void beyond_drift(Place place, double error, double input_error);
  void beyond_flips(Place place, double error, double input_error);

  // Flips excuse single gradients of weights, so those of a site are weighed together.
  void note_excused(const std::string& site, const Comparison& gradient, double input_error);
  void weigh_excused();

  [[nodiscard]] const std::optional<Finding>& first() const { return first_; }

 private:
  struct Excused {
    double differences = 0;
    double squares = 0;
    double input_error = 0;
  };

  void beyond(const char* excuse, Place place, double error, double input_error,
              const char* advice);

  int64_t step_;
  bool hooked_;
  std::map<std::string, Excused> excused_;
  std::optional<Finding> first_;
};

}  // namespace rankscope::analysis
