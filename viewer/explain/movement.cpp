#include <fmt/format.h>

#include <algorithm>

#include "viewer/explain/clues.h"
#include "viewer/explain/detectors.h"

namespace rankscope::analysis {
namespace {

bool is_token_activation(const trace::Tensor& tensor) {
  return (tensor.role() == trace::TENSOR_ROLE_ACTIVATION ||
          tensor.role() == trace::TENSOR_ROLE_ACTIVATION_GRADIENT) &&
         has_tokens(tensor.placement());
}

bool same_first_axis(const trace::Placement& a, const trace::Placement& b) {
  return std::ranges::equal(a.axes(0).ranges(), b.axes(0).ranges()) &&
         std::ranges::equal(a.axes(0).indices(), b.axes(0).indices());
}

std::vector<int64_t> tokens_of(const trace::Placement& placement) {
  std::vector<int64_t> tokens;
  for (const int64_t key : row_keys(placement)) {
    if (key >= 0) tokens.push_back(original_token(key));
  }
  std::ranges::sort(tokens);
  tokens.erase(std::ranges::unique(tokens).begin(), tokens.end());
  return tokens;
}

// The first input that lacks tokens of what was made from it, in an operation that does not
// communicate.
const Record* first_short_input(const RankStep& rank_step) {
  for (const Record& output : rank_step.records()) {
    const Record* operation =
        is_token_activation(output.tensor()) ? rank_step.operation_of(output) : nullptr;
    if (operation == nullptr || has_inferred_inputs(*operation) ||
        std::any_of(operation, &output,
                    [](const Record& record) { return record.has_collective(); }))
      continue;
    const trace::Placement& made = output.tensor().placement();
    for (const Record* input : rank_step.inputs(*operation)) {
      const trace::Placement& read = input->tensor().placement();
      if (is_token_activation(input->tensor()) && !same_first_axis(read, made) &&
          !std::ranges::includes(tokens_of(read), tokens_of(made)))
        return input;
    }
  }
  return nullptr;
}

}  // namespace

std::vector<Clue> find_missing_movement(const StepView& view) {
  std::vector<Event> short_inputs;
  for (const RankStep& rank_step : view.step.rank_steps) {
    if (const Record* input = first_short_input(rank_step))
      short_inputs.push_back({&rank_step, input});
  }
  if (short_inputs.empty() || !view.run.is_whole()) return {};
  // If some members did make the call, the mismatch names the others.
  if (!find_collective_mismatches(view).empty()) return {};
  Clue clue = clue_at(view, at_first_site(view, short_inputs), Kind::collective_mismatch);
  Finding& finding = clue.finding;
  finding.message =
      fmt::format("On {}, the next operation computes tokens that {} of {} does not hold there",
                  who(view, finding.ranks), finding.place.tensor, finding.place.site);
  finding.advice =
      fmt::format("The all-gather or all-to-all after {} is missing.", finding.place.site);
  return {std::move(clue)};
}

}  // namespace rankscope::analysis
