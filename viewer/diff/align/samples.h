// Finds which sample of one run is which of the other, where the ranks only counted them.
#pragma once

#include <optional>

#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {

// Consecutive tokens of one sample: all of it, or what is left without padding, or one document.
struct Sequence {
  int64_t sample = 0;
  int64_t first = 0;
  int64_t length = 0;
  auto operator<=>(const Sequence&) const = default;
};

// Takes one run's token keys to the reference's.
class KeyMap {
 public:
  void add(const Sequence& from, const Sequence& to) {
    moves_[from.sample][from.first] = {from, to};
  }

  // -1 for padding, and nothing for a sample that it does not know.
  [[nodiscard]] std::optional<int64_t> token(int64_t key) const;
  // For a row that stands for a whole sample. Nothing unless the sample is one sequence.
  [[nodiscard]] std::optional<int64_t> sample(int64_t key) const;

 private:
  std::map<int64_t, std::map<int64_t, std::pair<Sequence, Sequence>>> moves_;
};

struct SampleMatch {
  KeyMap a;
  KeyMap b;
  uint64_t positions = 0;  // in the reference's longest sample
  // The runs have as many sequences, and at least one in common.
  bool same_batch = false;
  // The ranks that read samples in each run.
  std::pair<Ranks, Ranks> readers;
  // They hold the same tokens, but cut into other sequences.
  bool cut_differently = false;
  // Every token has the same key in both runs already.
  bool same_keys = false;
  // Padding was left out and packs were split, so a sample's length says nothing.
  bool trimmed = false;
};

// Matches by the tokens, then by the rest of the batch. Where even those are equal, as for one
// prompt with several rewards, the gradients decide. Nothing if the runs share no tensor of tokens.
std::optional<SampleMatch> match_samples(const Assembly& a, const Assembly& b);

// The first tensor of this role in b that both runs recorded with keys and row projections.
std::pair<const WholeTensor*, const WholeTensor*> first_shared(const Assembly& a, const Assembly& b,
                                                               trace::TensorRole role);

}  // namespace rankscope::analysis
