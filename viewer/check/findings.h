// Collects what the rules find, and what they could not decide.
#pragma once

#include "viewer/check/flags.h"
#include "viewer/findings/report.h"

namespace rankscope::check {

class Findings {
 public:
  analysis::Finding& add(analysis::Severity severity, std::string message, std::string advice = "");
  analysis::Finding& error(std::string message, std::string advice = "") {
    return add(analysis::Severity::error, std::move(message), std::move(advice));
  }
  analysis::Finding& warning(std::string message, std::string advice = "") {
    return add(analysis::Severity::warning, std::move(message), std::move(advice));
  }

  // A flag's whole number from 1 to 2^31 - 1. Any other value is an error in a script, and throws
  // InputError on the command line.
  Size size(const Flags& flags, std::string_view name, std::optional<int64_t> fallback = {});

  // Requires that `divisor` divide `total`. An absent total is not checked. `why` is a sentence.
  // False if it fails or cannot be decided.
  bool divides(const Size& divisor, const Size& total, std::string_view why,
               std::string advice = "");

  // `subject` could not be checked without `needs`. The verdict is then at best inconclusive.
  void unsettled(const std::string& subject, const Names& needs);

  [[nodiscard]] bool failed() const { return analysis::has_error(list); }

  std::vector<analysis::Finding> list;
  std::map<std::string, Names> open;  // for each unknown, the subjects that wait for it
};

}  // namespace rankscope::check
