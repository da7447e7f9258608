// Follows errors along the dataflow and from step to step, to give the noise model each tensor's
// row of features.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "viewer/diff/noise/model.h"
#include "viewer/diff/noise/routing.h"
#include "viewer/diff/noise/update_memory.h"

namespace rankscope::analysis {

enum class Symptom {
  none,
  non_finite,      // finite in one run only
  replicas,        // copies within b differ
  bits,            // had to be identical
  distance,        // further apart than rounding explains
  factor,          // a common factor, though the distance passes
  outlier_tokens,  // a few tokens are far off, though the whole passes
};

// What a tensor passes on to those that are made from it. `Row` explains the figures.
struct Errors {
  double error = 0;
  double factor = 0;
  double upstream_error = 0;
  double upstream_token_error = 0;
  // `error` and `upstream_error` of the tokens that kept their experts.
  double unflipped_error = 0;
  double unflipped_upstream_error = 0;
  double weight_error = 0;
  double concentration = 0;  // of a gradient
  double epsilon = 0;
};

struct Judgement : Errors {
  Symptom symptom = Symptom::none;
  // The symptom is suspicious, and proves no bug.
  bool in_doubt = false;
  bool may_be_misplaced = false;  // which is why it is in doubt
  View view;                      // that shows the symptom
  double norm = 0;
  double input_error = 0;
  bool inputs_unseen = false;  // so `input_error` is assumed
  // Of a weight: the root mean square of a vector, and the rows of a matrix.
  std::optional<double> vector_size;
  double table_rows = 0;
  double tolerance = 0;
  double factor_tolerance = 0;
  // As in `Scores`. Unset if no factor on it could matter.
  std::optional<double> detectable;
  std::vector<int64_t> tokens;  // the keys of the outliers

  [[nodiscard]] bool is_wrong() const { return symptom != Symptom::none && !in_doubt; }
};

struct Circumstances {
  bool exact = false;
  // Both runs start here, so their weights must agree.
  bool first_step = false;
  // One run starts here, from a checkpoint, and the other has come through the steps before.
  bool resumed = false;
  // A filter hides tensors, so the recorded inputs of an operation are not all of them.
  bool sparse = false;
  // Recorded by hooks on a framework's modules: weights only after each step, and no updates.
  bool hooked = false;
  // Either trace lacks ranks or records.
  bool incomplete = false;
  // A size limit deleted the steps before this one.
  bool after_gap = false;
};

// What else is known about one tensor.
struct Hints {
  std::optional<double> limit;  // the user's own tolerance, which replaces the model's
  std::optional<double> nudged_error;
  double magnification = 1;
  double coarse_terms = 0;
  double flipped_share = 0;       // by routers
  double unseen_epsilon = 0;      // as `find_unseen_origins` says, or 0
  bool copies = false;            // as `may_hold_copies` says
  bool axes_are_guessed = false;  // as `has_square_batch` says
  bool attention = false;         // its operation mixes tokens
  // As `has_passed_gates`, `may_be_key_bias` and `is_looked_up` say.
  bool gated = false;
  bool key_bias = false;
  bool looked_up = false;
  const Routing* routing = nullptr;
};

// Is shown each row that the model scores, with the tensor of run b. `unflipped` rows are of the
// tokens that kept their experts.
using RowObserver = std::function<void(const WholeTensor&, const Row&, bool unflipped)>;

class Judge {
 public:
  explicit Judge(RowObserver observer = {}) : observer_(std::move(observer)) {}

  void begin_step(const Circumstances& circumstances);
  [[nodiscard]] const Circumstances& circumstances() const { return circumstances_; }
  UpdateMemory& update_memory() { return update_memory_; }

  // Tensors come in execution order.
  const Judgement& judge(const Comparison& comparison, const Hints& hints);
  // Lets a tensor pass unjudged, and notes the error that it passes on.
  const Judgement& excuse(const TensorKey& key, double error);
  // Notes a tensor that cannot be compared, as if it had the error that healthy ones reach.
  void assume_healthy(const WholeTensor& tensor);

  // The largest of each figure over the tensor's inputs; over all tensors, if some are unknown.
  [[nodiscard]] Errors worst_input(const WholeTensor& tensor, bool looked_up = false) const;

 private:
  [[nodiscard]] double error_of_all_inputs(const WholeTensor& tensor) const;
  Row row_of(const Comparison& comparison, const Errors& inputs, const Hints& hints);
  void describe_update(const WholeTensor& tensor, Row& row);
  void describe_updated_weight(const Comparison& comparison, const Hints& hints, Row& row);
  void apply_model(const Comparison& comparison, const Errors& inputs, const Hints& hints,
                   Judgement& result);
  void judge_unflipped(const Comparison& comparison, const Errors& inputs, const Hints& hints,
                       Row row, Judgement& result) const;

  RowObserver observer_;
  Circumstances circumstances_;
  std::map<TensorKey, Judgement> current_;
  std::map<TensorKey, Judgement> previous_;
  // The worst gradient error that has gone into each update's moments.
  std::map<TensorKey, double> moment_errors_;
  // Each weight of a as it was last seen, by site and name, and its error then.
  std::map<std::pair<std::string, std::string>, std::pair<Sketch, double>> weights_;
  UpdateMemory update_memory_;
  Errors worst_so_far_;
  // Over the weights that hooks saw after this step's update.
  Errors worst_updated_;
  Errors worst_updated_effect_;  // on what reads them
};

}  // namespace rankscope::analysis
