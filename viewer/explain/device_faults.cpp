#include "viewer/explain/device_faults.h"

#include <fmt/format.h>

#include "viewer/explain/clues.h"

namespace rankscope::analysis {

std::vector<Clue> find_failed_kernels(const StepView& view) {
  std::vector<Event> failed;
  for (const RankStep& rank_step : view.step.rank_steps) {
    for (const Record& record : rank_step.records()) {
      if (record.completion().outcome() != trace::OUTCOME_FAILED) continue;
      const Record* launch = rank_step.find(record.id());
      if (launch != nullptr && launch->has_launch()) failed.push_back({&rank_step, launch});
    }
  }
  const auto key = [](const Event& event) {
    return event.record->site() + " " + event.record->launch().kernel();
  };
  std::vector<Clue> clues;
  for (const auto& launches : group_events(view, failed, key)) {
    const Event& first = launches.front();
    const std::string& kernel = first.record->launch().kernel();
    const std::string& error = first.rank_step->end_of(*first.record)->completion().message();
    Finding& finding = clues.emplace_back(clue_at(view, launches, Kind::crash)).finding;
    // Kernels on other streams may have been running too.
    finding.confidence = Confidence::likely;
    finding.message =
        fmt::format("The kernel {} failed on {}: {}", kernel, who(view, finding.ranks), error);
    finding.details = {
        "It is the first that the GPU did not finish. The call that reported the error came later, "
        "and only noticed it."};
    finding.evidence = {{"kernel", kernel}, {"error", error}};
    finding.advice =
        "Check the indices and sizes that it is given. compute-sanitizer names the line.";
  }
  return clues;
}

}  // namespace rankscope::analysis
