#include "viewer/diff/describe/hidden_inputs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/noise/producers.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

bool is_suspect(const Finding& finding, int64_t rank) {
  return finding.ranks.empty() || has_rank(finding.ranks, rank);
}

bool are_close(const Event& a, const Event& b) {
  const double epsilon = std::max(
      {epsilon_of(a.tensor().dtype()), epsilon_of(b.tensor().dtype()), 64.0 * FLT_EPSILON});
  const Sketch reference(a.tensor(), false);
  return a.fingerprint().hash() == b.fingerprint().hash() ||
         squared_distance(reference, Sketch(b.tensor(), false)) <=
             epsilon * epsilon * squared_norm(reference);
}

// Buffers have no placement, so a piece differs if it is like none of a's that have its size.
bool differs(const WholeTensor& a, const WholeTensor& b, const Finding& finding) {
  return !a.pending && !b.pending && std::ranges::any_of(b.copies(), [&](const Event& piece) {
    if (!is_suspect(finding, piece.rank())) return false;
    bool compared = false;
    for (const Event& other : a.copies()) {
      if (other.fingerprint().count() != piece.fingerprint().count()) continue;
      if (are_close(other, piece)) return false;
      compared = true;
    }
    return compared;
  });
}

std::vector<std::string> differing_buffers(const StepPair& pair, Phase phase,
                                           const Finding& finding) {
  std::vector<std::string> names;
  const auto& tensors = pair.b.assembly.tensors();
  for (auto at = tensors.lower_bound({phase, finding.place.site});
       at != tensors.end() && at->first.phase == phase && at->first.site == finding.place.site;
       ++at) {
    const WholeTensor* reference = pair.a.assembly.find(at->first);
    if (role_of(at->second) == trace::TENSOR_ROLE_BUFFER && reference != nullptr &&
        differs(*reference, at->second, finding))
      names.push_back(at->first.name);
  }
  return names;
}

void describe_buffers(const StepPair& pair, Finding& finding) {
  std::vector<std::string> names = differing_buffers(pair, Phase::none, finding);
  const bool at_start = !names.empty();
  if (!at_start) names = differing_buffers(pair, Phase::optimizer, finding);
  if (names.empty()) return;
  finding.message += fmt::format(
      ". Its {} {} too{}", names.size() == 1 ? "buffer" : "buffers",
      fmt::format("{} {}", fmt::join(names, ", "), names.size() == 1 ? "differs" : "differ"),
      at_start ? "" : ", at the step's end");
  finding.evidence.emplace_back("buffers", names);
  if (at_start) {
    finding.advice =
        "Check how the buffer is computed, cast and loaded. One that is not persistent is in no "
        "checkpoint, and holds garbage after a move from the meta device.";
  }
}

bool draws_random_numbers(const StepPair& pair, const WholeTensor& tensor,
                          const std::string& site) {
  return class_of(tensor, pair.b.assembly) == trace::OPERATION_CLASS_DROPOUT ||
         find_value(pair.b.run.header().layout(), trace::layout_keys::dropout) == Value(site);
}

void describe_random_state(const StepPair& pair, Finding& finding) {
  Ranks ranks;
  for (const RankStep& own : pair.b.step.rank_steps) {
    const RankStep* other = pair.a.step.rank_step_of(own.rank());
    if (other == nullptr || !is_suspect(finding, own.rank())) continue;
    const auto a = other->metric(trace::metric_names::random_state);
    const auto b = own.metric(trace::metric_names::random_state);
    if (a && b && a != b) add_rank(ranks, own.rank());
  }
  if (ranks.empty()) return;
  finding.message += ". The random state already differs as the step begins";
  finding.evidence.emplace_back("random_state_differs", ranks);
  if (pair.pairing.same_layout) {
    finding.advice =
        "Check the seeds, what else draws random numbers, and that a resumed run restores its "
        "generators. Or record both runs with --no-dropout.";
  }
}

}  // namespace

void describe_hidden_inputs(const StepPair& pair, const WholeTensor& tensor, Finding& finding) {
  if (tensor.key.phase != Phase::forward || !is_activation(tensor)) return;
  describe_buffers(pair, finding);
  if (draws_random_numbers(pair, tensor, finding.place.site)) describe_random_state(pair, finding);
}

}  // namespace rankscope::analysis
