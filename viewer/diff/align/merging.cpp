#include "viewer/diff/align/merging.h"

#include <algorithm>
#include <iterator>

namespace rankscope::analysis {

std::vector<Clue> merge_clues(std::vector<Clue> differences, std::vector<Clue> own) {
  const auto same_place = [](const Clue& one, const Clue& other) {
    return is_error(one) && is_error(other) && one.finding.place.site == other.finding.place.site &&
           one.finding.place.phase == other.finding.place.phase;
  };
  // Only the reference shows which of two replicas is the wrong one. Anything else that b proves by
  // itself says more than that a tensor differs.
  std::erase_if(own, [&](const Clue& clue) {
    return (clue.finding.kind == Kind::replica_mismatch ||
            clue.finding.confidence != Confidence::proven) &&
           std::ranges::any_of(differences, [&](const Clue& other) {
             return same_place(clue, other) && !other.finding.ranks.empty();
           });
  });
  for (Clue& clue : own) {
    std::erase_if(differences, [&](const Clue& other) {
      if (!same_place(clue, other)) return false;
      clue.time = std::min(clue.time, other.time);
      return true;
    });
  }
  // The differences are in the order of the dataflow already, which is finer than logical time.
  std::ranges::stable_sort(own, {}, &Clue::time);
  std::vector<Clue> merged;
  auto next = own.begin();
  for (Clue& difference : differences) {
    for (; next != own.end() && next->time <= difference.time; ++next)
      merged.push_back(std::move(*next));
    merged.push_back(std::move(difference));
  }
  std::move(next, own.end(), std::back_inserter(merged));
  return merged;
}

}  // namespace rankscope::analysis
