#include "viewer/gui/data/inspect/errors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <set>

#include "viewer/diff/diff.h"
#include "viewer/gui/data/inspect/both_steps.h"
#include "viewer/gui/data/inspect/measures.h"

namespace rankscope::inspect {
namespace {

using analysis::Comparison;
using analysis::Token;
using analysis::WholeTensor;

constexpr int64_t most_columns = 4096;

bool runs_along_tokens(const WholeTensor& tensor) {
  return !tensor.is_local() && analysis::has_tokens(tensor.sample().placement());
}

// Lays all samples of a step side by side, and adds one row for each tensor.
class TokenMapper {
 public:
  explicit TokenMapper(std::span<const WholeTensor* const> tensors) {
    std::set<int64_t> samples;
    for (const WholeTensor* tensor : tensors) {
      if (!runs_along_tokens(*tensor)) continue;
      for (const int64_t sample : samples_of(*tensor)) samples.insert(sample);
      positions_ = std::max(positions_, positions_of(*tensor));
    }
    samples_.assign(samples.begin(), samples.end());
    const int64_t share = most_columns / std::max<int64_t>(std::ssize(samples_), 1);
    span_ = (positions_ - 1) / std::max<int64_t>(share, 1) + 1;
    width_ = (positions_ - 1) / span_ + 1;
  }

  void add(size_t index, const Comparison& comparison) {
    const WholeTensor& tensor = *comparison.b;
    if (!runs_along_tokens(tensor) || samples_.empty()) return;
    Row row{index, false, Grid::blank({.size = samples_.size() * width_}, {})};
    const std::map<int64_t, double> errors = analysis::token_errors(comparison.parts);
    row.exact = !errors.empty();
    for (const auto& [key, error] : errors) {
      raise(row, Token::from_key(key), comparison.identical() ? 0 : error);
    }
    for (const analysis::Part& part : comparison.parts) {
      if (!row.exact) add_bands(row, tensor, part);
      for (const analysis::Side* side : {&part.a, &part.b}) {
        for (const analysis::SketchedShard& piece : side->pieces) {
          if (analysis::count_non_finite(piece.event.tensor()) == 0 || part.identical) continue;
          raise(row, Token::from_key(piece.event.fingerprint().first_non_finite().row()),
                non_finite_of(piece.event.tensor()));
        }
      }
    }
    rows_.push_back(std::move(row));
  }

  [[nodiscard]] TokenMap map(const std::vector<TensorError>& tensors, bool only_exact) const {
    TokenMap result;
    Grid grid{.x = {.unit = "sample:position", .tokens = true, .span = span_}};
    for (const int64_t sample : samples_) {
      for (int64_t i = 0; i < width_; ++i) grid.x.keys.push_back(Token{0, sample, i * span_}.key());
    }
    std::vector<TensorName> names;
    for (const Row& row : rows_) {
      if (only_exact && !row.exact) continue;
      result.tensors.push_back(row.tensor);
      names.push_back(tensors[row.tensor].tensor);
      grid.cells.insert(grid.cells.end(), row.line.cells.begin(), row.line.cells.end());
      grid.missing.insert(grid.missing.end(), row.line.missing.begin(), row.line.missing.end());
    }
    grid.x.size = grid.x.keys.size();
    grid.y.names = short_titles(names);
    grid.y.size = names.size();
    grid.measure();
    if (!grid.cells.empty()) result.grid = std::make_shared<const Grid>(std::move(grid));
    return result;
  }

 private:
  struct Row {
    size_t tensor = 0;
    bool exact = false;
    Grid line;
  };

  static int64_t positions_of(const WholeTensor& tensor) {
    return static_cast<int64_t>(
        std::min(analysis::whole_rows(tensor.sample().placement()), uint64_t{1} << 28));
  }

  void raise(Row& row, Token token, double error) const {
    const auto sample = std::ranges::lower_bound(samples_, token.sample);
    if (sample == samples_.end() || *sample != token.sample) return;
    const int64_t column = std::min(token.position / span_, width_ - 1);
    row.line.raise((sample - samples_.begin()) * width_ + column, 0, error);
  }

  void add_bands(Row& row, const WholeTensor& tensor, const analysis::Part& part) const {
    if (part.b.pieces.empty()) return;
    const trace::SketchParameters& sketch =
        part.b.pieces.front().event.rank_step->header().sketch();
    const std::vector<double>& reference = part.a.sketch.row_profile;
    const std::vector<double>& own = part.b.sketch.row_profile;
    const int64_t bands = sketch.position_bands();
    if (reference.size() != own.size() || own.empty() ||
        std::ssize(own) != bands * sketch.sample_bands()) {
      return;
    }
    double squares = 0;
    double used = 0;
    for (const double value : reference) {
      squares += value * value;
      used += value != 0 ? 1 : 0;
    }
    std::set<int64_t> samples;
    for (const analysis::SketchedShard& piece : part.b.pieces) {
      samples.insert(piece.shard->samples.begin(), piece.shard->samples.end());
    }
    const int64_t positions = positions_of(tensor);
    for (const int64_t sample : samples) {
      for (int64_t band = 0; band < bands; ++band) {
        const size_t at = sample % sketch.sample_bands() * bands + band;
        if (reference[at] == 0 && own[at] == 0) continue;
        const double gap = part.identical ? 0 : std::abs(own[at] - reference[at]);
        const double error = squares > 0 ? gap / std::sqrt(squares / used) : 1;
        const int64_t first = (band * positions + bands - 1) / bands;
        const int64_t end = ((band + 1) * positions + bands - 1) / bands;
        for (int64_t position = first; position < end; position = (position / span_ + 1) * span_) {
          raise(row, {0, sample, position}, error);
        }
      }
    }
  }

  std::vector<int64_t> samples_;
  int64_t positions_ = 1;
  int64_t span_ = 1;
  int64_t width_ = 1;
  std::vector<Row> rows_;
};

// Set only where one piece, on one rank, stands for the largest part of the difference.
std::optional<int64_t> rank_of(const Comparison& comparison) {
  if (!comparison.odd_replicas.empty()) return comparison.odd_replicas.front().rank();
  const auto worst = std::ranges::max_element(comparison.parts, {}, [](const analysis::Part& part) {
    return std::pair(part.b.non_finite > 0, part.squared_error);
  });
  if (worst->b.pieces.size() != 1 || worst->identical) return std::nullopt;
  return worst->b.pieces.front().event.rank();
}

class ErrorCollector {
 public:
  ErrorCollector(const analysis::Assembly& assembly, int64_t step)
      : order_(assembly.in_execution_order()), mapper_(order_), errors_{.step = step} {
    std::ranges::stable_sort(order_, {}, [](const WholeTensor* one) { return one->key.phase; });
  }

  [[nodiscard]] const std::vector<const WholeTensor*>& order() const { return order_; }

  void add(const Comparison& comparison) {
    if (comparison.parts.empty()) return;
    mapper_.add(errors_.tensors.size(), comparison);
    errors_.tensors.push_back(
        {.tensor = name_of(comparison.b->key),
         .error = comparison.error,
         .non_finite = comparison.non_finite_differs(),
         .rank = rank_of(comparison),
         .is_weight = analysis::role_of(*comparison.b) == trace::TENSOR_ROLE_PARAMETER});
  }

  StepErrors finish() {
    errors_.every_tensor = mapper_.map(errors_.tensors, false);
    errors_.projected = mapper_.map(errors_.tensors, true);
    return std::move(errors_);
  }

 private:
  std::vector<const WholeTensor*> order_;
  TokenMapper mapper_;
  StepErrors errors_;
};

StepErrors compare_ranks(const Pair& pair, int64_t step, const Effort& effort) {
  const auto [first, second] = *pair.ranks;
  const analysis::Run run(*pair.b.reader, pair.b.attempt);
  const Slice slice{.keep =
                        [](const trace::Record& record) {
                          return record.has_tensor() || analysis::is_operation(record);
                        },
                    .kinds = ~uint64_t{0}};
  const analysis::Step records =
      load_slice(run, processes_of(run, std::array{first, second}), step, slice, effort);
  const analysis::Assembly assembly(records);
  ErrorCollector collector(assembly, step);
  for (const WholeTensor* tensor : collector.order()) {
    const WholeTensor a = shared_replicas(*tensor, first, second);
    const WholeTensor b = shared_replicas(*tensor, second, first);
    if (!b.shards.empty()) collector.add(analysis::compare(a, b, {.same_layout = true}));
  }
  StepErrors errors = collector.finish();
  for (TensorError& tensor : errors.tensors) tensor.allowed = 0;
  errors.note = errors.tensors.empty()
                    ? fmt::format("Ranks {} and {} hold no replica in common in step {}.", first,
                                  second, step)
                    : "Replicas must agree in every bit. Shards are not compared.";
  return errors;
}

// A report names tensors by their place alone, so those that share one are matched in order.
void add_verdicts(StepErrors& errors, const std::vector<analysis::TensorAgreement>& verdicts) {
  using Name = std::tuple<analysis::Phase, std::string, std::string>;
  std::map<Name, std::deque<const analysis::TensorAgreement*>> waiting;
  for (const analysis::TensorAgreement& verdict : verdicts) {
    waiting[{verdict.place.phase, verdict.place.site, verdict.place.tensor}].push_back(&verdict);
  }
  for (TensorError& tensor : errors.tensors) {
    auto& own = waiting[{tensor.tensor.phase, tensor.tensor.site, tensor.tensor.name}];
    if (own.empty()) continue;
    tensor.error = own.front()->error;
    tensor.allowed = own.front()->allowed;
    own.pop_front();
  }
}

StepErrors from_verdicts(const std::vector<analysis::TensorAgreement>& verdicts, int64_t step) {
  StepErrors errors{.step = step,
                    .note = "This step is too large to compare again token by token.",
                    .whole = false};
  for (const analysis::TensorAgreement& verdict : verdicts) {
    errors.tensors.push_back({{verdict.place.phase, verdict.place.site, verdict.place.tensor},
                              verdict.error,
                              verdict.allowed});
  }
  std::ranges::stable_sort(errors.tensors, {},
                           [](const TensorError& one) { return one.tensor.phase; });
  return errors;
}

StepErrors measure_runs(const analysis::Run& run_a, const analysis::Run& run_b, int64_t step,
                        int64_t shift, const Effort& effort) {
  const BothSteps both(run_a, run_b, step, shift);
  if (!both.settings.comparable) {
    return {.step = step, .note = "The traces' sketches were made with different keys."};
  }
  ErrorCollector collector(both.aligned.b->assembly, step);
  for (const WholeTensor* tensor : collector.order()) {
    effort.check();
    const WholeTensor* reference = analysis::counterpart(both.aligned.a->assembly, tensor->key);
    if (reference != nullptr && both.aligned.pairing.can_relate(*reference, *tensor)) {
      collector.add(analysis::compare(*reference, *tensor, both.aligned.pairing));
    }
  }
  StepErrors errors = collector.finish();
  if (errors.tensors.empty()) {
    errors.note = fmt::format("The runs have no tensor in common in step {}.", step);
  }
  return errors;
}

}  // namespace

StepErrors compare_step(const Pair& pair, const analysis::Report& report, int64_t step,
                        const Effort& effort) {
  if (pair.ranks) return compare_ranks(pair, step, effort);
  const analysis::Run a(*pair.a.reader, pair.a.attempt);
  const analysis::Run b(*pair.b.reader, pair.b.attempt);
  const int64_t step_in_a = step + pair.shift;
  const bool in_a = std::ranges::binary_search(a.steps(), step_in_a);
  if (in_a != std::ranges::binary_search(b.steps(), step)) {
    return {.step = step,
            .note = fmt::format("Run {} has no step {} to compare with.", in_a ? "B" : "A",
                                in_a ? step : step_in_a)};
  }
  const analysis::Agreement none;
  const analysis::Agreement& agreement = report.agreement ? *report.agreement : none;
  const int64_t last = agreement.steps.empty() ? -1 : agreement.steps.back().step;
  if (bytes_of(a, step_in_a, step_in_a) + bytes_of(b, step, step) > effort.bytes) {
    return step == last ? from_verdicts(agreement.tensors, step) : from_verdicts({}, step);
  }
  StepErrors errors = measure_runs(a, b, step, pair.shift, effort);
  if (errors.tensors.empty()) return errors;
  if (step == last) {
    add_verdicts(errors, agreement.tensors);
  } else if (step > last) {
    errors.note = "The diff stopped before this step, so there is no noise band.";
  } else if (bytes_of(a, -1, step_in_a) + bytes_of(b, -1, step) > effort.bytes ||
             a.reader().bytes_on_disk() + b.reader().bytes_on_disk() > 4 * effort.bytes) {
    errors.note = fmt::format(
        "The diff found nothing wrong here. Its noise band is kept only for "
        "step {}.",
        last);
  } else {
    // What is allowed in a step depends on all the steps before it.
    const analysis::Report earlier =
        analysis::diff(a.reader(), b.reader(), {.exact = pair.exact, .last_step = step});
    if (earlier.agreement && !earlier.agreement->steps.empty() &&
        earlier.agreement->steps.back().step == step) {
      add_verdicts(errors, earlier.agreement->tensors);
    }
  }
  return errors;
}

}  // namespace rankscope::inspect
