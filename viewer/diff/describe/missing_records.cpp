#include "viewer/diff/describe/missing_records.h"

#include <fmt/format.h>

#include <algorithm>

#include "viewer/findings/phrases.h"
#include "viewer/model/events.h"

namespace rankscope::analysis {
namespace {

// Its pieces on the ranks and in the microbatch that the finding names.
std::vector<Event> suspect_pieces(const WholeTensor& tensor, const Finding& finding) {
  std::vector<Event> pieces;
  for (const Event& copy : tensor.copies()) {
    const int64_t microbatch = copy.record->microbatch();
    if (finding.ranks.empty() || (has_rank(finding.ranks, copy.rank()) &&
                                  finding.place.microbatch.value_or(microbatch) == microbatch))
      pieces.push_back(copy);
  }
  return pieces;
}

// A local tensor has no counterpart in any case.
bool was_compared(const Record* tensor, const ComparedRecords& compared) {
  return tensor != nullptr &&
         (tensor->tensor().role() == trace::TENSOR_ROLE_LOCAL || compared.contains(tensor));
}

bool inputs_were_compared(const Event& operation, const ComparedRecords& compared) {
  return std::ranges::all_of(inputs_of(*operation.record), [&](uint64_t id) {
    return was_compared(operation.rank_step->find(id), compared);
  });
}

// Of the collectives that the operation made before it recorded the piece.
void add_uncompared_senders(const StepView& view, const ComparedRecords& compared,
                            const Event& piece, const Record& operation, Ranks& senders) {
  for (const Record* own = &operation; own < piece.record; ++own) {
    const Exchange* exchange = view.causality.exchange_of({piece.rank_step, own});
    if (exchange == nullptr || own->collective().kind() == trace::COLLECTIVE_KIND_SEND) continue;
    for (const Event& call : exchange->calls) {
      if (!inputs_were_compared(call, compared)) add_rank(senders, call.rank());
    }
  }
}

}  // namespace

void add_compared(const Comparison& comparison, ComparedRecords& compared) {
  for (const Part& part : comparison.parts) {
    for (const SketchedShard& piece : part.b.pieces) {
      for (const Event& copy : piece.shard->copies) compared.insert(copy.record);
    }
  }
}

bool confirm_or_weaken(const StepView& view, const ComparedRecords& compared,
                       const WholeTensor& tensor, Finding& finding) {
  const trace::TensorRole role = role_of(tensor);
  const bool initial = view.step.number == view.run.steps().front() &&
                       role == trace::TENSOR_ROLE_PARAMETER && tensor.inputs.empty();
  if (role == trace::TENSOR_ROLE_DATA || initial) return true;

  const std::vector<Event> pieces = suspect_pieces(tensor, finding);
  Ranks senders;
  bool own_inputs = true;
  bool received = true;
  for (const Event& piece : pieces) {
    const Record* operation = piece.operation();
    const bool moves = operation != nullptr && operation->has_collective();
    received = received && moves;
    own_inputs = own_inputs && operation != nullptr && (moves || !inputs_of(*operation).empty()) &&
                 inputs_were_compared({piece.rank_step, operation}, compared);
    for (const int64_t rank : unseen_peers(view, piece)) add_rank(senders, rank);
    if (operation != nullptr) add_uncompared_senders(view, compared, piece, *operation, senders);
  }
  if (own_inputs && senders.empty()) return true;

  finding.advice = "The cause may lie earlier. Compare again with all files of both runs, whole.";
  finding.confidence = Confidence::unknown;
  // These ranks are victims only if all that they did before was compared. Otherwise the sender may
  // have passed back an error that they gave it.
  const auto clean_before = [&](const Event& piece) {
    return std::ranges::all_of(piece.rank_step->tensors(), [&](const Record& earlier) {
      return &earlier >= piece.record || was_compared(&earlier, compared);
    });
  };
  if (own_inputs && received && senders.size() == 1 && std::ranges::all_of(pieces, clean_before)) {
    finding.message += fmt::format(", after an exchange with {}, whose part could not be compared",
                                   name_ranks(senders));
    finding.confidence = Confidence::likely;
    finding.victims = without(ranks_of(pieces), senders);
    finding.ranks = senders;
    return false;
  }
  finding.message += ", but not all that it was made from could be compared";
  for (const Event& piece : pieces) add_rank(senders, piece.rank());
  leave_open(finding, senders);
  return false;
}

}  // namespace rankscope::analysis
