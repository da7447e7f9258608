#include "viewer/diff/optimizer/optimizer_diff.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "viewer/diff/optimizer/inputs.h"

namespace rankscope::analysis {
namespace {

bool is_before_optimizer(const WrongTensor& one) {
  return one.tensor->key.phase < Phase::optimizer;
}

const UpdatePair* pair_with(const UpdatePairs& updates, const WholeTensor* Update::* member,
                            const WholeTensor* tensor) {
  const auto found = std::ranges::find(updates.pairs, tensor,
                                       [&](const UpdatePair& pair) { return pair.b.*member; });
  return found == updates.pairs.end() ? nullptr : &*found;
}

// Tying changes the weights' first values and their gradients.
void put_first(Untied untied, std::vector<WrongTensor>& wrong) {
  const auto is_effect = [&](const WrongTensor& one) {
    return one.tensor->key.phase > Phase::forward ||
           std::ranges::count(untied.sites, one.tensor->key.site) > 0;
  };
  const auto effect = std::ranges::find_if(wrong, is_effect);
  if (effect != wrong.end()) untied.clue.time = 0;
  wrong.erase(effect, wrong.end());
  wrong.push_back({std::move(untied.clue)});
}

// Replaces reduced gradients that differ, if a clipping by hand has made them.
std::optional<Clue> find_hidden_clipping(const UpdatePairs& updates,
                                         std::vector<WrongTensor>& wrong) {
  const auto may_be_its_effect = [&](const WrongTensor& one) {
    const UpdatePair* pair = pair_with(updates, &Update::reduced, one.tensor);
    // A group's size as the factor points to the reduction.
    return pair != nullptr && may_be_clipped(*pair) && one.clue.finding.kind == Kind::divergence &&
           std::ranges::count(one.clue.finding.evidence | std::views::keys, "factor_equals") == 0;
  };
  if (wrong.empty() || !std::ranges::all_of(wrong, may_be_its_effect)) return std::nullopt;
  std::optional<Clue> clipping = explain_by_clipping(updates);
  if (clipping) {
    clipping->time = wrong.front().clue.time;
    wrong.clear();
  }
  for (WrongTensor& one : wrong) {
    one.clue.finding.details.emplace_back(
        "It was recorded only as the optimizer got it, so any clipping by hand went into it.");
  }
  return clipping;
}

void note_other_settings(const UpdatePairs& updates, std::vector<WrongTensor>& wrong) {
  for (WrongTensor& one : wrong) {
    if (const UpdatePair* pair = pair_with(updates, &Update::result, one.tensor))
      std::ranges::move(describe_other_settings(*pair),
                        std::back_inserter(one.clue.finding.details));
  }
}

void find_causes(const UpdatePairs& updates, const UpdateMemory& memory, const Overrides& overrides,
                 std::vector<WrongTensor>& wrong) {
  std::vector<WrongTensor> causes;
  const auto add = [&](std::optional<Clue> clue) {
    if (clue) causes.push_back({std::move(*clue)});
  };
  add(compare_trained_weights(updates, memory, overrides));
  // Other weights have another norm.
  if (!causes.empty()) std::erase_if(wrong, std::not_fn(is_before_optimizer));
  const auto is_result = [](const WrongTensor& one) { return is_result_of_update(*one.tensor); };
  const bool gradients_agree = causes.empty() && std::ranges::all_of(wrong, is_result);
  if (causes.empty())
    add(gradients_agree ? compare_clipping(updates) : find_hidden_clipping(updates, wrong));
  add(compare_optimizer_settings(updates));
  // All of the above go into the state, and that into the size of the update.
  std::optional<Clue> state = compare_state(updates);
  std::optional<Clue> rounding = compare_rounding(updates);
  if (gradients_agree && causes.empty()) add(state ? std::move(state) : std::move(rounding));

  if (causes.empty()) return note_other_settings(updates, wrong);
  std::erase_if(wrong, is_result);
  std::ranges::move(causes, std::back_inserter(wrong));
}

}  // namespace

bool is_result_of_update(const WholeTensor& tensor) {
  return is_updated_weight(tensor) || role_of(tensor) == trace::TENSOR_ROLE_UPDATE;
}

std::vector<Clue> charge_optimizer(const StepPair& pair, const Overrides& overrides, Judge& judge,
                                   const Judgements& judgements, bool skipped,
                                   std::vector<WrongTensor> wrong) {
  UpdateMemory& memory = judge.update_memory();
  const int64_t step = pair.b.step.number;
  const std::optional<int64_t> last = std::exchange(memory.step, step);
  // A later part of a step adds only evaluation passes.
  if (last != step) {
    const UpdatePairs updates(pair, judge.circumstances(), overrides, judgements, memory);
    // A step without records hides what the updates did meanwhile.
    if (last != step - 1 || (updates.pairs.empty() && !skipped)) {
      for (auto& [name, weight] : memory.weights) weight = {};
    }
    if (auto untied = compare_tying(updates)) {
      put_first(std::move(*untied), wrong);
    } else if (!skipped) {
      find_causes(updates, memory, overrides, wrong);
    }
  }
  std::vector<Clue> clues;
  for (WrongTensor& one : wrong) clues.push_back(std::move(one.clue));
  return clues;
}

}  // namespace rankscope::analysis
