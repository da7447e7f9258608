// Finds memory that keeps growing, in memory that does not.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "viewer/model/step.h"

namespace rankscope::profile {

class MemoryGrowth {
 public:
  // Steps come in order.
  void add(const analysis::Step& step);

  // Of the tensors that the allocator counts, and of the processes' resident memory.
  [[nodiscard]] std::optional<analysis::Finding> of_tensors() const;
  [[nodiscard]] std::optional<analysis::Finding> of_host() const;

 private:
  // Evenly spaced steps, which get sparser as the run gets longer.
  struct Sample {
    analysis::Series series;
    int64_t seen = 0;
    int64_t stride = 1;

    void add(int64_t step, std::optional<double> value);
  };
  struct Rank {
    int64_t stage = 0;
    // Hooks end their last step as the process exits, when it has freed most of what it held.
    int64_t step_of_exit = -1;
    Sample live;
    Sample host;
  };

  [[nodiscard]] std::optional<analysis::Finding> find(bool on_host) const;

  std::map<int64_t, Rank> ranks_;
};

}  // namespace rankscope::profile
