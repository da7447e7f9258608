// Inline SVG plots. Their size follows the pixels, not the data, and they keep every extreme.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "viewer/findings/report.h"

namespace rankscope::report {

enum class Unit { number, seconds, bytes };

struct PlotOptions {
  std::string title;
  Unit unit = Unit::number;
  bool logarithmic = false;  // otherwise only where the values span many decades
  std::optional<int64_t> marked_step;
};

// Values by step. Empty if there are none.
std::string line_plot(const std::vector<analysis::Series>& lines, const PlotOptions& options);

// Each tensor's error in execution order, against what it was allowed. Empty if there are none.
std::string error_plot(const std::vector<analysis::TensorAgreement>& tensors,
                       const analysis::Place* cause);

// Above what was allowed, or not a number.
inline bool exceeds(const analysis::TensorAgreement& tensor) {
  return !(tensor.error <= tensor.allowed);
}

}  // namespace rankscope::report
