// Reads what a header says of the records that a size limit deleted.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/trace/reader.h"

namespace rankscope::trace {

struct StepSpan {
  int64_t first = 0;
  int64_t last = 0;
};

// Ascending, and no two touch.
class StepSpans {
 public:
  void add(StepSpan span);

  [[nodiscard]] bool overlaps(StepSpan span) const;
  [[nodiscard]] bool contains(int64_t step) const { return overlaps({step, step}); }
  [[nodiscard]] bool empty() const { return spans_.empty(); }
  [[nodiscard]] const std::vector<StepSpan>& spans() const { return spans_; }

 private:
  std::vector<StepSpan> spans_;
};

// The steps of which the process lacks some or all records.
StepSpans discarded_steps(const Process& process);

// The parts of `range` that were not announced as discarded.
std::vector<StreamRange> unannounced(const Discarded& discarded, const StreamRange& range);

}  // namespace rankscope::trace
