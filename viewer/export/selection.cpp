#include <fmt/format.h>

#include <algorithm>

#include "formats/base/input_error.h"
#include "formats/base/selection.h"
#include "viewer/export/exports.h"
#include "viewer/findings/phrases.h"

namespace rankscope::exports {
namespace {

using namespace analysis;

bool matches(const std::string& pattern, const std::string& text) {
  return pattern.empty() || matches_pattern(pattern.c_str(), text.c_str());
}

// `load_step` would leave out what happened between two steps.
Step load_outside(const Run& run) {
  Step step{.number = -1};
  step.rank_steps.reserve(run.processes().size());
  for (const size_t index : run.processes()) {
    std::vector<Record> records;
    run.reader().read(index, {}, [&](Record& record, uint32_t stream) {
      if (stream != 0 && record.step() < 0) records.push_back(std::move(record));
    });
    step.rank_steps.emplace_back(run.process(index), -1, std::move(records));
  }
  return step;
}

}  // namespace

bool Selection::has(const Record& record) const {
  return matches(site, record.site()) &&
         (!record.has_tensor() || matches(tensor, record.tensor().name()));
}

void for_each_step(const Run& run, const Selection& selection,
                   const std::function<void(const Step&)>& visit) {
  if (selection.rank && !has_rank(run.ranks(), *selection.rank)) {
    throw InputError(fmt::format("there is no rank {}: the trace has {}", *selection.rank,
                                 name_ranks(run.ranks())));
  }
  const int64_t wanted = selection.step.value_or(-1);
  if (wanted != -1 && !std::ranges::binary_search(run.steps(), wanted)) {
    throw InputError(fmt::format("there is no step {}: the trace has {}", wanted,
                                 run.steps().empty() ? "none" : numbered("step", run.steps())));
  }
  for (const int64_t number : run.steps()) {
    if (!selection.step || number == wanted) visit(load_step(run, number));
  }
  if (wanted == -1) visit(load_outside(run));
}

}  // namespace rankscope::exports
