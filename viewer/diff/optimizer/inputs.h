// Each of these compares one input of the optimizer, and makes one finding for all weights.
#pragma once

#include "viewer/diff/optimizer/update_pairs.h"

namespace rankscope::analysis {

// ---- Which weights there are to train ----

struct Untied {
  Clue clue;
  std::vector<std::string> sites;  // of both weights
};
std::optional<Untied> compare_tying(const UpdatePairs& updates);

// Weights that one run trains, and the other has frozen or given to no optimizer.
std::optional<Clue> compare_trained_weights(const UpdatePairs& updates, const UpdateMemory& memory,
                                            const Overrides& overrides);

// ---- Settings ----

// The algorithm, and the numbers that are known to change the update.
std::optional<Clue> compare_optimizer_settings(const UpdatePairs& updates);

// Sentences on the other numbers that differ. They may be mere bookkeeping, so they prove nothing.
std::vector<std::string> describe_other_settings(const UpdatePair& pair);

// Both runs' optimizers keep their state in the same form.
bool have_one_algorithm(const UpdatePair& pair);
// How much of the weight is added to its gradient.
double coupled_decay(const Update& update);

// ---- The rest, for which the gradients of the backward pass must agree ----

std::optional<Clue> compare_clipping(const UpdatePairs& updates);

// For reduced gradients that differ, and that a run recorded only after any clipping by hand:
// nothing unless that explains it.
std::optional<Clue> explain_by_clipping(const UpdatePairs& updates);
bool may_be_clipped(const UpdatePair& pair);

// These two also note what the next step needs.
std::optional<Clue> compare_state(const UpdatePairs& updates);
std::optional<Clue> compare_rounding(const UpdatePairs& updates);

}  // namespace rankscope::analysis
