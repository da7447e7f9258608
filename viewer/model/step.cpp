#include "viewer/model/step.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include "formats/trace/conventions.h"
#include "formats/trace/upgrade.h"
#include "viewer/model/global_loss.h"

namespace rankscope::analysis {
namespace {

// A plot has far fewer columns.
constexpr size_t most_points = 8192;

// Keeps the lowest and the highest of each stretch of steps, so that no spike is lost, nor a NaN.
void thin(Series& series) {
  constexpr int64_t stretches = most_points / 4;
  const auto [first_step, last_step] = std::ranges::minmax(series.steps);
  const int64_t width = (last_step - first_step) / stretches + 1;
  Series kept{series.name};
  for (size_t begin = 0, end = 0; begin < series.steps.size(); begin = end) {
    size_t low = begin;
    size_t high = begin;
    for (; end < series.steps.size() && series.steps[end] / width == series.steps[begin] / width;
         ++end) {
      if (series.values[end] < series.values[low]) low = end;
      if (series.values[end] > series.values[high] || std::isnan(series.values[end])) high = end;
    }
    for (const size_t i : std::set{low, high}) {
      kept.steps.push_back(series.steps[i]);
      kept.values.push_back(series.values[i]);
    }
  }
  series = std::move(kept);
}

}  // namespace

int64_t last_step_of(const trace::Process& process) {
  int64_t last = -1;
  for (const auto& chunk : process.chunks) last = std::max<int64_t>(last, chunk.last_step());
  return last;
}

uint64_t estimate_records(const trace::Process& process, int64_t step) {
  uint64_t records = 0;
  for (const auto& chunk : process.chunks) {
    if (chunk.first_step() > step || step > chunk.last_step()) continue;
    const uint64_t more_steps = static_cast<uint64_t>(chunk.last_step()) - chunk.first_step();
    records += std::min<uint64_t>(chunk.record_count(), UINT32_MAX) /
               (std::min<uint64_t>(more_steps, UINT32_MAX) + 1);
  }
  return records;
}

RankStep::RankStep(const trace::Process& process, int64_t step, std::vector<Record> records,
                   std::vector<Record> values, std::map<uint64_t, TensorKey> earlier)
    : process_(&process), records_(std::move(records)), earlier_(std::move(earlier)) {
  for (Record& record : values) values_[record.id()].push_back(std::move(*record.mutable_values()));
  for (Record& record : records_) {
    if (record.has_values()) values_[record.id()].push_back(std::move(*record.mutable_values()));
  }
  if (!values_.empty()) std::erase_if(records_, std::mem_fn(&Record::has_values));
  if (!std::ranges::is_sorted(records_, {}, &Record::time_ns)) {
    std::vector<Record> unsorted = std::exchange(records_, {});
    std::vector<Record*> order;
    for (Record& record : unsorted) order.push_back(&record);
    std::ranges::stable_sort(order, {}, &Record::time_ns);
    records_.reserve(order.size());
    for (Record* record : order) records_.push_back(std::move(*record));
  }

  begins_.resize(std::bit_ceil(records_.size() * 3 / 2 + 2));
  ends_.resize(begins_.size());
  for (size_t i = 0; i < records_.size(); ++i) {
    const Record& record = records_[i];
    if (record.has_tensor()) tensors_.push_back(i);
    if (record.has_metric()) metrics_.push_back(i);
    if (record.has_scope_begin() || record.has_collective() || record.has_tensor() ||
        record.has_launch()) {
      begins_[slot_of(begins_, record.id())] = i + 1;
    } else if (record.has_completion() || (record.has_scope_end() && record.scope_end().outcome() !=
                                                                         trace::OUTCOME_ENQUEUED)) {
      ends_[slot_of(ends_, record.id())] = i + 1;
    }
  }
  for (Record& record : records_) {
    if (const Record* call = record.completion().registers() != 0 ? find(record.id()) : nullptr;
        call != nullptr && call->has_launch()) {
      trace::Launch& launch = *records_[index_of(*call)].mutable_launch();
      launch.set_registers(record.completion().registers());
      launch.set_static_shared_bytes(record.completion().static_shared_bytes());
    }
    if (!record.has_tensor_result()) continue;
    const Record* pending = find(record.id());
    if (pending == nullptr || !pending->has_tensor()) continue;
    trace::Tensor& tensor = *records_[index_of(*pending)].mutable_tensor();
    if (record.tensor_result().has_fingerprint())
      tensor.mutable_fingerprint()->Swap(record.mutable_tensor_result()->mutable_fingerprint());
    record.mutable_tensor_result()->clear_fingerprint();
    tensor.set_value_bytes(record.tensor_result().value_bytes());
    tensor.set_pending(false);
    // A late result with -Inf and no anomaly is a mask, which the writer could not know earlier.
    if (tensor.fingerprint().negative_inf_count() == 0 || tensor.inherits_mask() ||
        tensor.infinity_allowed())
      continue;
    if ((record.anomalies() & trace::ANOMALY_NON_FINITE) == 0) {
      tensor.set_infinity_allowed(true);
    } else if (trace::may_inherit_mask(header(), tensor)) {
      tensor.set_inherits_mask(true);
    }
  }
  const double loss_scale = metric(trace::metric_names::loss_scale).value_or(1);
  for (const uint32_t at : tensors_) {
    if (records_[at].tensor().loss_scale() != 0)
      records_[at].mutable_tensor()->set_loss_scale(loss_scale > 0 ? loss_scale : 1);
    if (records_[at].tensor().inherits_mask())
      records_[at].mutable_tensor()->set_infinity_allowed(passes_mask_on(records_[at]));
  }

  const auto step_scope = std::ranges::find_if(records_, [](const Record& record) {
    return record.scope_begin().kind() == trace::SCOPE_KIND_STEP;
  });
  if (step_scope != records_.end()) {
    finished_ = outcome_of(*step_scope) == trace::OUTCOME_DONE;
  } else {
    finished_ = last_step_of(process) > step || (process.close && process.close->exit_code() == 0);
  }
}

bool RankStep::passes_mask_on(const Record& result) const {
  const auto has_infinity = [](const trace::Fingerprint& print) {
    return print.negative_inf_count() + print.positive_inf_count() > 0;
  };
  const trace::Fingerprint& print = result.tensor().fingerprint();
  const Record* operation = has_infinity(print) ? operation_of(result) : nullptr;
  if (operation == nullptr) return false;
  // A single operator may turn a mask's sign. A module must keep it.
  if (print.positive_inf_count() > 0 &&
      !find_value(operation->scope_begin().attributes(), trace::scope_keys::source))
    return false;
  const auto is_mask = [&](const Record* input) {
    return input->tensor().infinity_allowed() && has_infinity(input->tensor().fingerprint());
  };
  return std::ranges::any_of(inputs(*operation), is_mask) ||
         metric(trace::metric_names::given_mask, *operation) == 1;
}

std::optional<double> RankStep::metric(std::string_view name, const Record& scope) const {
  for (const Record& record : metrics()) {
    if (record.scope() == scope.id() && record.metric().name() == name)
      return record.metric().value();
  }
  return std::nullopt;
}

size_t RankStep::slot_of(const std::vector<uint32_t>& table, uint64_t id) const {
  const size_t mask = table.size() - 1;
  size_t slot = (id * 0x9e3779b97f4a7c15 >> 32) & mask;
  while (table[slot] != 0 && records_[table[slot] - 1].id() != id) slot = (slot + 1) & mask;
  return slot;
}

const Record* RankStep::find(uint64_t id) const {
  const uint32_t at = begins_[slot_of(begins_, id)];
  return at == 0 ? nullptr : &records_[at - 1];
}

const TensorKey* RankStep::find_earlier(uint64_t id) const {
  const auto at = earlier_.find(id);
  return at == earlier_.end() ? nullptr : &at->second;
}

const Record* RankStep::end_of(const Record& begin) const {
  const uint32_t at = ends_[slot_of(ends_, begin.id())];
  return at == 0 ? nullptr : &records_[at - 1];
}

std::optional<trace::Outcome> RankStep::outcome_of(const Record& begin) const {
  const Record* end = end_of(begin);
  if (end == nullptr) return std::nullopt;
  return end->has_completion() ? end->completion().outcome() : end->scope_end().outcome();
}

const Record* RankStep::operation_of(const Record& record) const {
  // A parent precedes its child, which also rules out a loop in a made-up trace.
  for (const Record *child = &record, *parent = nullptr;; child = parent) {
    parent = find(child->scope());
    if (parent == nullptr || parent >= child) return nullptr;
    if (is_operation(*parent)) return parent;
  }
}

std::vector<const Record*> RankStep::inputs(const Record& operation) const {
  std::vector<const Record*> tensors;
  for (const uint64_t id : inputs_of(operation)) {
    const Record* input = find(id);
    if (input != nullptr && input->has_tensor()) tensors.push_back(input);
  }
  return tensors;
}

const Record* RankStep::latest_tensor(std::string_view name, const Record& before) const {
  for (size_t i = index_of(before); i-- > 0;) {
    const Record& record = records_[i];
    if (record.has_tensor() && record.microbatch() == before.microbatch() &&
        record.tensor().name() == name) {
      return &record;
    }
  }
  return nullptr;
}

std::optional<double> RankStep::metric(std::string_view name) const {
  for (const uint32_t at : std::views::reverse(metrics_)) {
    if (records_[at].metric().name() == name) return records_[at].metric().value();
  }
  return std::nullopt;
}

std::optional<trace::TensorValues> RankStep::values_of(const Record& tensor) const {
  const auto fragments = values_.find(tensor.id());
  if (fragments == values_.end()) return std::nullopt;
  trace::TensorValues values(tensor.tensor().dtype(), tensor.tensor().value_bytes());
  for (const trace::Values& fragment : fragments->second) values.add(fragment);
  uint64_t elements = 1;
  for (const trace::Axis& axis : tensor.tensor().placement().axes()) elements *= axis.size();
  if (!values.complete() || values.size() != elements) return std::nullopt;
  return values;
}

std::optional<std::vector<int64_t>> RankStep::integers(const Record& tensor) const {
  if (!trace::is_integer(tensor.tensor().dtype())) return std::nullopt;
  const auto values = values_of(tensor);
  return values ? std::optional(values->as_integers()) : std::nullopt;
}

std::optional<std::vector<double>> RankStep::reals(const Record& tensor) const {
  const auto values = values_of(tensor);
  return values ? std::optional(values->as_doubles()) : std::nullopt;
}

const RankStep* Step::rank_step_of(int64_t rank) const {
  const auto at = std::ranges::lower_bound(rank_steps, rank, {}, &RankStep::rank);
  return at != rank_steps.end() && at->rank() == rank ? &*at : nullptr;
}

bool Step::finished() const { return std::ranges::all_of(rank_steps, &RankStep::finished); }

std::optional<double> Step::metric(std::string_view name) const {
  std::vector<double> losses;
  for (const RankStep& rank_step : rank_steps) {
    const auto value = rank_step.metric(name);
    if (!value) continue;
    if (name != trace::metric_names::loss) return value;
    losses.push_back(*value);
  }
  if (losses.empty()) return std::nullopt;
  return global_loss(losses);
}

Ranks ranks_of(const std::vector<Event>& events) {
  Ranks ranks;
  for (const Event& event : events) add_rank(ranks, event.rank());
  return ranks;
}

void add_metrics(const Step& step, std::string_view suffix, std::vector<Series>& series) {
  for (const std::string_view metric :
       {trace::metric_names::loss, trace::metric_names::grad_norm}) {
    const auto value = step.metric(metric);
    if (!value) continue;
    const std::string name = std::string(metric).append(suffix);
    auto line = std::ranges::find(series, name, &Series::name);
    if (line == series.end()) line = series.insert(line, {.name = name});
    line->steps.push_back(step.number);
    line->values.push_back(*value);
    if (line->steps.size() % most_points == 0) thin(*line);
  }
}

}  // namespace rankscope::analysis
