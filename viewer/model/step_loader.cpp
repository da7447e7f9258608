#include <algorithm>
#include <atomic>
#include <map>
#include <memory_resource>
#include <utility>

#include "formats/base/parallel.h"
#include "formats/trace/upgrade.h"
#include "viewer/model/start_up.h"
#include "viewer/model/step.h"
#include "viewer/model/step_parts.h"

namespace rankscope::analysis {
namespace {

std::vector<size_t> chunks_outside_steps(const Run& run, const trace::Process& process) {
  const int64_t first = run.steps().empty() ? -1 : run.steps().front();
  const int64_t last = last_step_of(process);
  std::vector<size_t> chunks;
  for (size_t i = 0; i < process.chunks.size(); ++i) {
    const trace::ChunkSummary& chunk = process.chunks[i];
    if (chunk.stream() != 0 &&
        (chunk.first_step() <= first || chunk.last_step() == last ||
         (chunk.anomalies() & (trace::ANOMALY_DEATH | trace::ANOMALY_FAILURE)) != 0))
      chunks.push_back(i);
  }
  return chunks;
}

struct Encoded {
  trace::RecordHead head;
  trace::ByteSpan bytes;
};

bool parse(trace::ByteSpan bytes, Record& record) {
  return record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

bool lies_beyond(const trace::RecordHead& head, const Run::Horizon& horizon) {
  if (head.time_ns < horizon.time_ns) return false;
  if (head.kind == Record::kFailedCheck) return head.scope > horizon.id;
  return head.kind == Record::kMetric ||
         ((head.kind == Record::kTensorResult || head.kind == Record::kValues) &&
          head.id > horizon.id);
}

// One process's part of a step as it is stored, but in time order.
class StoredStep {
 public:
  StoredStep(const Run& run, size_t index, const StepParts& parts, size_t part,
             size_t expected_records)
      : run_(run), index_(index) {
    const int64_t number = parts.step();
    const trace::Process& process = run.process(index);
    chunks_ = number < 0 ? chunks_outside_steps(run, process) : parts.chunks_of(process);
    for (const size_t i : chunks_)
      has_failure |= (process.chunks[i].anomalies() & trace::ANOMALY_FAILURE) != 0;
    records.reserve(expected_records);
    const Run::Horizon horizon = run.horizon_of(index);
    const int64_t first = number < 0 ? stated_first_step(run) : 0;
    const auto visit = [&](trace::ByteSpan bytes, uint32_t /*stream*/) {
      // Chunks of short steps hold many others, which are not worth parsing.
      const trace::RecordHead head(bytes);
      if (head.malformed || (head.step < first ? -1 : head.step) != number) return !head.malformed;
      if (lies_beyond(head, horizon)) return true;
      if (head.kind != Record::kValues) {
        keep(head, bytes);
      } else if (!parse(bytes, values.emplace_back())) {
        values.pop_back();
        return false;
      }
      return true;
    };
    if (parts.count() > 1) {
      parts.read(run, index, part, visit);
    } else {
      run.reader().read_encoded(index, chunks_, visit);
    }
    const auto time = [](const Encoded& record) { return record.head.time_ns; };
    if (!std::ranges::is_sorted(records, {}, time)) std::ranges::stable_sort(records, {}, time);
  }

  // Parses every record again through the reader, which then reports the malformed one as damage.
  void report_malformed() const {
    Record record;
    run_.reader().read_encoded(
        index_, chunks_, [&](trace::ByteSpan bytes, uint32_t) { return parse(bytes, record); });
  }

  std::vector<Encoded> records;
  std::vector<Record> values;
  uint64_t first_id = UINT64_MAX;
  bool has_failure = false;

 private:
  void keep(trace::RecordHead head, trace::ByteSpan bytes) {
    auto* copy = static_cast<uint8_t*>(memory_.allocate(bytes.size(), 1));
    std::ranges::copy(bytes, copy);
    const auto moved = [&](const void* part, size_t size) {
      return size == 0
                 ? trace::ByteSpan()
                 : trace::ByteSpan(copy + (static_cast<const uint8_t*>(part) - bytes.data()), size);
    };
    head.site = trace::as_text(moved(head.site.data(), head.site.size()));
    head.body = moved(head.body.data(), head.body.size());
    records.push_back({head, {copy, bytes.size()}});
    if (head.kind >= Record::kScopeBegin && head.kind <= Record::kCollective &&
        head.kind != Record::kScopeEnd)
      first_id = std::min(first_id, head.id);
  }

  const Run& run_;
  size_t index_;
  std::vector<size_t> chunks_;
  std::pmr::monotonic_buffer_resource memory_{size_t{64} << 10};
};

// Clearing them would keep their memory.
void drop_profiles(Record& record) {
  trace::Fingerprint* print = nullptr;
  if (record.tensor().has_fingerprint()) print = record.mutable_tensor()->mutable_fingerprint();
  if (record.tensor_result().has_fingerprint())
    print = record.mutable_tensor_result()->mutable_fingerprint();
  if (print == nullptr) return;
  google::protobuf::RepeatedField<float>().Swap(print->mutable_row_profile());
  google::protobuf::RepeatedField<float>().Swap(print->mutable_column_profile());
}

// Replaces a rank step, and its records' shapes, with those of another step. `follows` says that it
// holds the step before. Returns whether the structure is the same.
bool reload(const Run& run, size_t index, const StepParts& parts, size_t part, bool follows,
            RankStep& rank_step, std::vector<trace::RecordShape>& shapes) {
  const int64_t number = parts.step();
  StoredStep stored(run, index, parts, part, shapes.size());
  // A kernel that fails on the device was accepted at first.
  const bool bare_launches = run.is_lean() && !stored.has_failure;

  std::map<uint64_t, TensorKey> earlier;
  const auto shape_of_earlier = [&](uint64_t id) -> uint64_t {
    // The part before this one has found them.
    if (const TensorKey* known = part > 0 ? rank_step.find_earlier(id) : nullptr) {
      earlier.try_emplace(id, *known);
      return id;
    }
    const Record* tensor = follows ? rank_step.find(id) : nullptr;
    if (tensor == nullptr || !tensor->has_tensor()) return 0;
    if (!earlier.contains(id)) earlier.emplace(id, TensorKey::of(*tensor));
    return shapes[rank_step.index_of(*tensor)].structure;
  };
  const trace::StepIds ids{stored.first_id, shape_of_earlier};
  std::vector<trace::RecordShape> new_shapes;
  new_shapes.reserve(stored.records.size());
  for (const Encoded& record : stored.records) {
    trace::RecordShape& shape = new_shapes.emplace_back(shape_of(record.head, ids));
    if (bare_launches && record.head.kind == Record::kLaunch) shape.details = 0;
  }
  const std::vector<trace::RecordShape> old_shapes = std::exchange(shapes, new_shapes);
  const bool same = std::ranges::equal(new_shapes, old_shapes, {}, &trace::RecordShape::structure,
                                       &trace::RecordShape::structure);

  const bool was_finished = rank_step.finished();
  std::vector<Record> records = std::move(rank_step).take_records();
  records.resize(stored.records.size());
  size_t kept = 0;
  for (size_t i = 0; i < records.size(); ++i) {
    prefetch_numbers(std::span(records).subspan(i));
    const auto& [head, bytes] = stored.records[i];
    Record& record = records[kept];
    // A RankStep has added to some records what later ones say, which this step may not say.
    const bool alike = kept == i && i < old_shapes.size() && old_shapes[i] == new_shapes[i] &&
                       (same || !is_completed_later(head));
    if (!(alike && copy_numbers(head, record, !run.is_lean())) &&
        !(bare_launches && read_bare_launch(head, record))) {
      if (!parse(bytes, record)) continue;
      trace::upgrade(record);
      if (run.is_lean()) drop_profiles(record);
    }
    shapes[kept++] = new_shapes[i];
  }
  const bool whole = kept == records.size();
  if (!whole) stored.report_malformed();
  records.resize(kept);
  shapes.resize(kept);

  rank_step = RankStep(run.process(index), number, std::move(records), std::move(stored.values),
                       std::move(earlier));
  return same && whole && rank_step.finished() == was_finished;
}

}  // namespace

bool StepLoader::load(const StepParts& parts, size_t part, Step& step) {
  const int64_t number = parts.step();
  const std::vector<size_t>& processes = run_->processes();
  const bool fresh = step.rank_steps.empty();
  const bool follows = !fresh && number >= 0 && step.number + 1 == number;
  if (fresh) {
    for (const size_t index : processes)
      step.rank_steps.emplace_back(run_->process(index), -1, std::vector<Record>());
    shapes_.assign(processes.size(), {});
  }
  step.number = number;
  std::atomic<bool> same = !fresh;
  parallel_for(processes.size(), [&](size_t i) {
    if (!reload(*run_, processes[i], parts, part, follows, step.rank_steps[i], shapes_[i]))
      same = false;
  });
  return same;
}

Step load_step(const Run& run, int64_t number) { return load_step(run, StepParts(number), 0); }

Step load_step(const Run& run, const StepParts& parts, size_t part) {
  Step step;
  StepLoader(run).load(parts, part, step);
  return step;
}

}  // namespace rankscope::analysis
