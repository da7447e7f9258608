// Which part of a run an export covers.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "viewer/model/step.h"

namespace rankscope::exports {

struct Selection {
  std::optional<int64_t> rank;
  std::optional<int64_t> step;
  // Shell patterns; empty for all.
  std::string site;
  std::string tensor;

  [[nodiscard]] bool has_rank(int64_t other) const { return !rank || *rank == other; }
  [[nodiscard]] bool has(const trace::Record& record) const;
};

// The selected steps in order, one in memory at a time; then, as step -1, all that lies outside
// them. Throws InputError for a rank or step that the run does not have.
void for_each_step(const analysis::Run& run, const Selection& selection,
                   const std::function<void(const analysis::Step&)>& visit);

}  // namespace rankscope::exports
