// Pairs each weight's update in one step of both runs, for the comparisons of this folder.
#pragma once

#include "viewer/diff/measure/step_pair.h"
#include "viewer/diff/noise/judge.h"
#include "viewer/diff/noise/overrides.h"
#include "viewer/model/updates.h"

namespace rankscope::analysis {

// Of b's tensors that were compared.
using Judgements = std::map<const WholeTensor*, const Judgement*>;

struct UpdatePair {
  const Update& a;
  const Update& b;
  // Null if they were not compared.
  const Judgement* gradient = nullptr;
  const Judgement* result = nullptr;
  WeightMemory& memory;

  [[nodiscard]] bool result_is_wrong() const { return result != nullptr && result->is_wrong(); }
};

// The updates that one finding is about, and the ranks of b that are at fault.
struct Affected {
  std::vector<const Update*> weights;
  Ranks ranks;

  void add(const Update& weight, const Ranks& more);
  [[nodiscard]] bool empty() const { return weights.empty(); }
};

class UpdatePairs {
 public:
  UpdatePairs(const StepPair& pair, const Circumstances& given, const Overrides& overrides,
              const Judgements& judgements, UpdateMemory& memory);
  // The members point into each other.
  UpdatePairs(const UpdatePairs&) = delete;
  UpdatePairs& operator=(const UpdatePairs&) = delete;
  ~UpdatePairs() = default;

  // At the optimizer, or at the first weight if others are not affected. It lists the weights.
  [[nodiscard]] Clue clue(Kind kind, const Affected& affected) const;
  // "B", or "B on rank 1" if other ranks that hold these weights are right.
  [[nodiscard]] std::string name_b(const Affected& affected) const;

  const StepPair& steps;
  const Circumstances& circumstances;
  // By full name.
  const std::map<std::string, Update> a;
  const std::map<std::string, Update> b;
  // Those that both runs updated, and for which the user has given no tolerance.
  std::vector<UpdatePair> pairs;
  // The relative error of all gradients as one tensor, which bounds that of their norm.
  double gradient_error = 0;
};

// The optimizer's class, `no_optimizer`, or empty if the trace does not say.
std::string optimizer_of(const Update& update);
// The trace says that one holds it.
bool has_optimizer(const Update& update);

std::optional<double> number_in(const Attributes& settings, std::string_view key);

// Both with the fewest digits that tell them apart, and at least 3.
std::pair<std::string, std::string> tell_apart(double a, double b);

}  // namespace rankscope::analysis
