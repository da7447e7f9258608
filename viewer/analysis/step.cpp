#include "viewer/analysis/step.h"

#include <algorithm>

namespace rankscope::analysis {

int64_t last_step_of(const trace::Process& process) {
  int64_t last = -1;
  for (const auto& chunk : process.chunks) last = std::max<int64_t>(last, chunk.last_step());
  return last;
}

namespace {

trace::ChunkFilter chunks_of_step(const Run& run, const trace::Process& process, int64_t number) {
  if (number >= 0) {
    return [number](const trace::ChunkSummary& chunk) {
      return chunk.first_step() <= number && number <= chunk.last_step();
    };
  }
  const int64_t first = run.steps().empty() ? -1 : run.steps().front();
  return [first, last = last_step_of(process)](const trace::ChunkSummary& chunk) {
    return chunk.first_step() <= first || chunk.last_step() == last ||
           (chunk.anomalies() & (trace::ANOMALY_DEATH | trace::ANOMALY_FAILURE)) != 0;
  };
}

}  // namespace

Timeline::Timeline(const trace::Process& process, int64_t step, std::vector<Record> records)
    : process_(&process) {
  std::vector<Record*> order;
  for (Record& record : records) {
    if (record.has_values()) {
      values_[record.id()].push_back(std::move(*record.mutable_values()));
    } else {
      order.push_back(&record);
    }
  }
  std::ranges::stable_sort(order, {}, [](const Record* record) { return record->time_ns(); });
  records_.reserve(order.size());
  for (Record* record : order) records_.push_back(std::move(*record));

  for (size_t i = 0; i < records_.size(); ++i) {
    const Record& record = records_[i];
    if (record.has_scope_begin() || record.has_collective() || record.has_tensor() ||
        record.has_launch()) {
      begins_[record.id()] = i;
    } else if (record.has_completion() || (record.has_scope_end() && record.scope_end().outcome() !=
                                                                         trace::OUTCOME_ENQUEUED)) {
      ends_[record.id()] = i;
    }
  }
  for (Record& record : records_) {
    if (!record.has_tensor_result()) continue;
    const auto pending = begins_.find(record.id());
    if (pending == begins_.end() || !records_[pending->second].has_tensor()) continue;
    trace::Tensor& tensor = *records_[pending->second].mutable_tensor();
    tensor.mutable_fingerprint()->Swap(record.mutable_tensor_result()->mutable_fingerprint());
    tensor.set_value_bytes(record.tensor_result().value_bytes());
    tensor.set_pending(false);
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

const Record* Timeline::find(uint64_t id) const {
  const auto at = begins_.find(id);
  return at == begins_.end() ? nullptr : &records_[at->second];
}

const Record* Timeline::end_of(const Record& begin) const {
  const auto at = ends_.find(begin.id());
  return at == ends_.end() ? nullptr : &records_[at->second];
}

std::optional<trace::Outcome> Timeline::outcome_of(const Record& begin) const {
  const Record* end = end_of(begin);
  if (end == nullptr) return std::nullopt;
  return end->has_completion() ? end->completion().outcome() : end->scope_end().outcome();
}

const Record* Timeline::operation_of(const Record& record) const {
  // A parent precedes its child, which also rules out a loop in a made-up trace.
  for (const Record *child = &record, *parent = nullptr;; child = parent) {
    parent = find(child->scope());
    if (parent == nullptr || parent >= child) return nullptr;
    if (is_operation(*parent)) return parent;
  }
}

std::vector<const Record*> Timeline::inputs(const Record& operation) const {
  std::vector<const Record*> tensors;
  for (const uint64_t id : inputs_of(operation)) {
    const Record* input = find(id);
    if (input != nullptr && input->has_tensor()) tensors.push_back(input);
  }
  return tensors;
}

const Record* Timeline::latest_tensor(std::string_view name, const Record& before) const {
  for (size_t i = index_of(before); i-- > 0;) {
    const Record& record = records_[i];
    if (record.has_tensor() && record.microbatch() == before.microbatch() &&
        record.tensor().name() == name) {
      return &record;
    }
  }
  return nullptr;
}

std::optional<double> Timeline::metric(std::string_view name) const {
  std::optional<double> latest;
  for (const Record& record : records_) {
    if (record.has_metric() && record.metric().name() == name) latest = record.metric().value();
  }
  return latest;
}

std::optional<trace::TensorValues> Timeline::values_of(const Record& tensor) const {
  const auto fragments = values_.find(tensor.id());
  if (fragments == values_.end()) return std::nullopt;
  trace::TensorValues values(tensor.tensor().dtype(), tensor.tensor().value_bytes());
  for (const trace::Values& fragment : fragments->second) values.add(fragment);
  uint64_t elements = 1;
  for (const trace::Axis& axis : tensor.tensor().placement().axes()) elements *= axis.size();
  if (!values.complete() || values.size() != elements) return std::nullopt;
  return values;
}

std::optional<std::vector<int64_t>> Timeline::integers(const Record& tensor) const {
  if (!trace::is_integer(tensor.tensor().dtype())) return std::nullopt;
  const auto values = values_of(tensor);
  return values ? std::optional(values->as_integers()) : std::nullopt;
}

std::optional<std::vector<double>> Timeline::reals(const Record& tensor) const {
  const auto values = values_of(tensor);
  return values ? std::optional(values->as_doubles()) : std::nullopt;
}

const Timeline* Step::timeline_of(int64_t rank) const {
  const auto at = std::ranges::lower_bound(timelines, rank, {}, &Timeline::rank);
  return at != timelines.end() && at->rank() == rank ? &*at : nullptr;
}

bool Step::finished() const { return std::ranges::all_of(timelines, &Timeline::finished); }

bool Step::empty() const {
  return std::ranges::all_of(timelines, [](const Timeline& one) { return one.records().empty(); });
}

std::optional<double> Step::metric(std::string_view name) const {
  for (const Timeline& timeline : timelines) {
    if (const auto value = timeline.metric(name)) return value;
  }
  return std::nullopt;
}

Step load_step(const Run& run, int64_t number) {
  Step step{.number = number};
  step.timelines.reserve(run.processes().size());
  for (const size_t index : run.processes()) {
    std::vector<Record> records;
    const trace::Process& process = run.process(index);
    run.reader().read(index, chunks_of_step(run, process, number),
                      [&](Record& record, uint32_t stream) {
                        if (stream != 0 && std::max<int64_t>(record.step(), -1) == number) {
                          records.push_back(std::move(record));
                        }
                      });
    step.timelines.emplace_back(process, number, std::move(records));
  }
  return step;
}

Ranks ranks_of(const std::vector<Event>& events) {
  Ranks ranks;
  for (const Event& event : events) add_rank(ranks, event.rank());
  return ranks;
}

void add_metrics(const Step& step, std::string_view suffix, std::vector<Series>& series) {
  for (const std::string_view metric : {"loss", "grad_norm"}) {
    const auto value = step.metric(metric);
    if (!value) continue;
    const std::string name = std::string(metric).append(suffix);
    auto line = std::ranges::find(series, name, &Series::name);
    if (line == series.end()) line = series.insert(line, {.name = name});
    line->steps.push_back(step.number);
    line->values.push_back(*value);
  }
}

}  // namespace rankscope::analysis
