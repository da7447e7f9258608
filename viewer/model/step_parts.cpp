#include "viewer/model/step_parts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "formats/base/parallel.h"
#include "formats/trace/record_bodies.h"
#include "formats/trace/retention.h"
#include "viewer/model/step.h"

namespace rankscope::analysis {
namespace {

// What a part's evaluation passes may take in memory, over all ranks.
constexpr double part_bytes = 48 << 20;
// The pass of what is in every part.
constexpr int64_t no_pass = -1;

double memory_of(double records, double encoded_bytes) { return 400 * records + 2 * encoded_bytes; }

double estimate_memory(const trace::ChunkSummary& chunk) {
  const double steps =
      static_cast<double>(chunk.last_step()) - static_cast<double>(chunk.first_step()) + 1;
  return memory_of(static_cast<double>(chunk.record_count()),
                   static_cast<double>(chunk.stream_end() - chunk.stream_begin())) /
         steps;
}

// It has only the id of the record that it belongs to.
bool is_sequel(const trace::RecordHead& head) {
  return head.kind == Record::kScopeEnd || head.kind == Record::kCompletion ||
         head.kind == Record::kTensorResult || head.kind == Record::kValues;
}

// The forward pass that a record belongs to. `current` is its thread's latest, which also gets what
// the script does between two passes.
int64_t pass_of(const trace::RecordHead& head, int64_t& current) {
  if (head.phase == trace::PHASE_BACKWARD || head.phase == trace::PHASE_OPTIMIZER)
    return current = no_pass;
  if (head.kind == Record::kMetric || head.kind == Record::kDeath) return no_pass;
  if (head.microbatch >= 0 && head.phase != trace::PHASE_NONE) return current = head.microbatch;
  const bool of_whole_step = (head.kind == Record::kScopeBegin &&
                              trace::ScopeBeginView{head.body}.kind == trace::SCOPE_KIND_STEP) ||
                             (head.kind == Record::kTensor &&
                              trace::TensorView{head.body}.role == trace::TENSOR_ROLE_PARAMETER);
  return of_whole_step ? no_pass : current;
}

// An evaluation's tensors have no place in the batch, and so are no activations.
bool shows_training(const trace::RecordHead& head) {
  return head.phase == trace::PHASE_BACKWARD ||
         (head.kind == Record::kTensor &&
          trace::TensorView{head.body}.role == trace::TENSOR_ROLE_ACTIVATION);
}

std::optional<CollectiveKey> key_of(const trace::RecordHead& head, const trace::Header& header) {
  if (head.kind != Record::kCollective) return std::nullopt;
  const trace::CollectiveView call{head.body};
  return key_of(CollectiveCall{.rank = header.rank(),
                               .kind = call.kind,
                               .group = call.group,
                               .sequence = call.sequence,
                               .peer = call.peer},
                header);
}

auto channel_of(const CollectiveKey& key) {
  return std::tuple(key.first, key.receiver, std::string(key.group));
}

// The entry after the one that holds this call.
auto after(const std::vector<std::pair<uint64_t, int64_t>>& schedule, uint64_t sequence) {
  return std::ranges::upper_bound(schedule, std::pair(sequence, INT64_MAX));
}

int64_t pass_at(const std::vector<std::pair<uint64_t, int64_t>>& schedule, uint64_t sequence) {
  const auto next = after(schedule, sequence);
  return next == schedule.begin() ? no_pass : std::prev(next)->second;
}

}  // namespace

struct StepParts::ProcessIndex {
  std::vector<Chunk> chunks;
  Schedules schedules;  // of the channels that it leads
  int64_t passes = 0;
  int64_t training_passes = 0;
  double bytes = 0;
  double bytes_outside_passes = 0;
  Passes first_anomaly;
  int64_t last_pass = no_pass;
};

std::vector<size_t> StepParts::chunks_of(const trace::Process& process, int64_t step) const {
  if (chunk_indices_ == nullptr || !chunk_indices_->contains(&process))
    return ChunkIndex(process).holding(step);
  return chunk_indices_->at(&process).holding(step);
}

// From the summaries alone, since an index costs another pass. A step of many ranks is large
// without any evaluation, but then its neighbours are too.
bool StepParts::may_be_long(const Run& run) const {
  if (step_ < 0 || run.steps().empty() || run.header().recorded_by() != trace::RECORDED_BY_HOOKS)
    return false;
  const auto total = [&](int64_t number) {
    double bytes = 0;
    for (const trace::Process& process : run.members()) {
      for (const size_t chunk : chunks_of(process, number))
        bytes += estimate_memory(process.chunks[chunk]);
    }
    return bytes;
  };
  const double own = total(step_);
  if (own < part_bytes) return false;
  return own > part_bytes / 2 * static_cast<double>(run.processes().size()) ||
         own > 2 * total(step_ == run.steps().front() ? step_ + 1 : step_ - 1);
}

StepParts::ProcessIndex StepParts::index_of(const Run& run, size_t process) const {
  const std::vector<trace::ChunkSummary>& summaries = run.process(process).chunks;
  const trace::Header& header = run.process(process).header;
  ProcessIndex index;
  std::map<uint32_t, int64_t> current;    // by stream
  std::map<Channel, uint64_t> next_call;  // of the channels that it leads
  uint64_t alarming_id = UINT64_MAX;
  for (const size_t number : chunks_of(run.process(process))) {
    int64_t& latest = current.try_emplace(summaries[number].stream(), no_pass).first->second;
    Chunk& chunk = index.chunks.emplace_back(Chunk{.number = number, .pass_before = latest});
    run.reader().read_encoded(process, {&number, 1}, [&](trace::ByteSpan bytes, uint32_t) {
      const trace::RecordHead head(bytes);
      if (head.malformed || head.step != step_) return !head.malformed;
      const double memory = memory_of(1, static_cast<double>(bytes.size()));
      const bool alarming = (head.anomalies & trace::alarming_anomalies) != 0;
      index.bytes += memory;
      if (is_sequel(head)) {
        chunk.ends.add(head.id);
        if (alarming) alarming_id = std::min(alarming_id, head.id);
        return true;
      }
      const int64_t pass = pass_of(head, latest);
      chunk.passes.add(pass);
      if (head.id != 0) chunk.begins.add(head.id);
      index.passes = std::max(index.passes, pass + 1);
      if (pass == no_pass) {
        index.bytes_outside_passes += memory;
      } else {
        index.last_pass = pass;
      }
      if (shows_training(head))
        index.training_passes = std::max(index.training_passes, head.microbatch + int64_t{1});
      if (alarming && pass != no_pass && pass < index.first_anomaly.first)
        index.first_anomaly = {pass, pass};
      const auto key = key_of(head, header);
      if (!key) return true;
      const Channel channel = channel_of(*key);
      chunk.sequences[channel].add(key->sequence);
      if (key->first != header.rank()) return true;
      Schedule& schedule = index.schedules[channel];
      const bool follows = std::exchange(next_call[channel], key->sequence + 1) == key->sequence;
      if (schedule.empty() || !follows || schedule.back().second != pass)
        schedule.emplace_back(key->sequence, pass);
      return true;
    });
  }
  // A late result says only which tensor it is of.
  for (const Chunk& chunk : index.chunks) {
    if (chunk.begins.overlaps({alarming_id, alarming_id}) && chunk.passes.last != no_pass &&
        chunk.passes.first < index.first_anomaly.first)
      index.first_anomaly = chunk.passes;
  }
  return index;
}

StepParts::StepParts(const std::vector<const Run*>& runs, int64_t step, const StepParts* earlier)
    : step_(step), chunk_indices_(earlier != nullptr ? earlier->chunk_indices_ : nullptr) {
  if (chunk_indices_ == nullptr) {
    ChunkIndices indices;
    for (const Run* run : runs) {
      for (const trace::Process& process : run->members()) indices.try_emplace(&process, process);
    }
    chunk_indices_ = std::make_shared<const ChunkIndices>(std::move(indices));
  }
  const auto is_long = [this](const Run* run) { return may_be_long(*run); };
  if (std::ranges::none_of(runs, is_long)) return;
  int64_t passes = 0;
  double fewest_in_part = HUGE_VAL;
  for (const Run* run : runs) {
    std::vector<ProcessIndex> indices(run->processes().size());
    parallel_for(indices.size(),
                 [&](size_t i) { indices[i] = index_of(*run, run->processes()[i]); });
    double bytes_a_pass = 1;
    double repeated_bytes = 0;
    for (const ProcessIndex& index : indices) {
      passes = std::max(passes, index.passes);
      training_passes_ = std::max(training_passes_, index.training_passes);
      bytes_a_pass += index.bytes / static_cast<double>(std::max<int64_t>(index.passes, 1));
      repeated_bytes += index.bytes_outside_passes;
    }
    // Each part repeats the training, which should not become most of the work.
    fewest_in_part = std::min(fewest_in_part, std::max(part_bytes, repeated_bytes) / bytes_a_pass);
    keep_index(*run, std::move(indices));
  }
  passes_in_part_ = static_cast<int64_t>(std::ceil(fewest_in_part));
  count_ = std::max<int64_t>((passes - training_passes_ - 1) / passes_in_part_ + 1, 1);
}

void StepParts::keep_index(const Run& run, std::vector<ProcessIndex> indices) {
  Schedules& schedules = schedules_[&run];
  Passes first_anomaly;
  for (ProcessIndex& index : indices) {
    schedules.merge(index.schedules);
    if (index.first_anomaly.first < first_anomaly.first) first_anomaly = index.first_anomaly;
  }
  in_every_part_.push_back(first_anomaly);
  for (auto& [channel, schedule] : schedules) std::ranges::sort(schedule);
  for (size_t i = 0; i < indices.size(); ++i) {
    const trace::Process& process = run.process(run.processes()[i]);
    if (!ended_well(process) && last_step_of(process) == step_)
      in_every_part_.push_back({indices[i].last_pass - 1, indices[i].last_pass});
    for (Chunk& chunk : indices[i].chunks) {
      for (const auto& [channel, calls] : std::exchange(chunk.sequences, {})) {
        const Schedule& schedule = schedules[channel];
        chunk.passes.add(pass_at(schedule, calls.first));
        for (auto at = after(schedule, calls.first); at != after(schedule, calls.last); ++at)
          chunk.passes.add(at->second);
      }
    }
    chunks_[&process] = std::move(indices[i].chunks);
  }
}

void StepParts::read(const Run& run, size_t process, size_t part,
                     const trace::EncodedVisitor& visit) const {
  std::vector<Passes> wanted{{no_pass, training_passes_ - 1}};
  if (part != training) {
    const int64_t first = training_passes_ + static_cast<int64_t>(part) * passes_in_part_;
    wanted.push_back({first, first + passes_in_part_ - 1});
    wanted.insert(wanted.end(), in_every_part_.begin(), in_every_part_.end());
  }
  const auto is_wanted = [&](Passes passes) {
    return std::ranges::any_of(wanted, [&](Passes some) { return some.overlaps(passes); });
  };
  const auto read_chunk = [&](const Chunk& chunk, const auto& takes) {
    run.reader().read_encoded(
        process, {&chunk.number, 1}, [&](trace::ByteSpan bytes, uint32_t stream) {
          const trace::RecordHead head(bytes);
          return !head.malformed && (head.step != step_ || !takes(head) || visit(bytes, stream));
        });
  };
  const trace::Header& header = run.process(process).header;
  const std::vector<Chunk>& chunks = chunks_.at(&run.process(process));
  const Schedules& schedules = schedules_.at(&run);
  std::vector<uint64_t> ids;
  for (const Chunk& chunk : chunks) {
    if (!is_wanted(chunk.passes)) continue;
    int64_t latest = chunk.pass_before;
    read_chunk(chunk, [&](const trace::RecordHead& head) {
      if (is_sequel(head)) return false;
      int64_t pass = pass_of(head, latest);
      if (const auto key = key_of(head, header)) {
        const auto schedule = schedules.find(channel_of(*key));
        pass = schedule == schedules.end() ? no_pass : pass_at(schedule->second, key->sequence);
      }
      if (!is_wanted({pass, pass})) return false;
      ids.push_back(head.id);
      return true;
    });
  }
  std::ranges::sort(ids);
  for (const Chunk& chunk : chunks) {
    const auto first = std::ranges::lower_bound(ids, chunk.ends.first);
    if (first == ids.end() || *first > chunk.ends.last) continue;
    read_chunk(chunk, [&](const trace::RecordHead& head) {
      return is_sequel(head) && std::ranges::binary_search(ids, head.id);
    });
  }
}

}  // namespace rankscope::analysis
