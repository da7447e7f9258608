#include "viewer/gui/data/inspect/slices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "formats/trace/conventions.h"

namespace rankscope::inspect {
namespace {

using analysis::Run;
using trace::ChunkSummary;
using trace::Record;

constexpr uint64_t most_value_bytes = uint64_t{256} << 20;
// Above this size, of equal replicas only the first is read.
constexpr uint64_t large_value_bytes = uint64_t{1} << 20;

uint64_t size_of(const ChunkSummary& chunk) { return chunk.stream_end() - chunk.stream_begin(); }

bool meets(const ChunkSummary& chunk, int64_t first, int64_t last) {
  return chunk.first_step() <= last && first <= chunk.last_step();
}

// Records outside any step can share a chunk with the first step or the last.
bool holds_any(const Run& run, const ChunkSummary& chunk, std::span<const int64_t> steps) {
  if (steps.front() < 0 && (run.steps().empty() || chunk.first_step() <= run.steps().front() ||
                            chunk.last_step() >= run.steps().back())) {
    return true;
  }
  const auto next = std::ranges::lower_bound(steps, chunk.first_step());
  return next != steps.end() && *next <= chunk.last_step();
}

class SliceReader {
 public:
  SliceReader(const Run& run, std::span<const int64_t> steps, const Slice& slice,
              const Effort& effort)
      : run_(run), steps_(steps), slice_(slice), effort_(effort) {}

  std::vector<Record> read(size_t process) {
    std::vector<Record> records;
    awaited_.clear();
    visit(process, slice_.kinds, nullptr, [&](Record& record) {
      if (!slice_.keep(record)) return;
      if (record.has_tensor()) await(record);
      records.push_back(std::move(record));
    });
    if (!awaited_.empty()) read_late_records(process, records);
    return records;
  }

 private:
  struct Awaited {
    uint64_t time_ns = 0;
    uint64_t bytes = 0;
    bool pending = false;
  };

  void visit(size_t process, uint64_t kinds, const trace::ChunkFilter& also,
             const std::function<void(Record&)>& take) const {
    const auto filter = [&](const ChunkSummary& chunk) {
      const bool stopped = effort_.cancelled != nullptr && *effort_.cancelled;
      return !stopped && (chunk.kinds() & kinds) != 0 && holds_any(run_, chunk, steps_) &&
             (!also || also(chunk));
    };
    run_.reader().read(process, filter, [&](Record& record, uint32_t stream) {
      if (stream != 0 && std::ranges::binary_search(steps_, std::max<int64_t>(record.step(), -1))) {
        take(record);
      }
    });
    effort_.check();
  }

  void await(Record& record) {
    trace::Tensor& tensor = *record.mutable_tensor();
    const trace::Placement& placement = tensor.placement();
    if (slice_.values && tensor.value_bytes() > large_value_bytes &&
        !placement.replicated_over().empty() && placement.partial_over().empty() &&
        !replicas_
             .emplace(analysis::TensorKey::of(record), record.microbatch(),
                      tensor.fingerprint().hash(), placement.SerializeAsString())
             .second) {
      tensor.set_value_bytes(0);
    }
    const uint64_t bytes = slice_.values ? tensor.value_bytes() : 0;
    if (tensor.pending() || bytes > 0) {
      awaited_[record.id()] = {record.time_ns(), bytes, tensor.pending()};
    }
  }

  // A device's results can be in any stream, so they are sought once the tensors are known.
  void read_late_records(size_t process, std::vector<Record>& records) {
    const auto may_hold = [&](const ChunkSummary& chunk) {
      return std::ranges::any_of(awaited_, [&](const auto& entry) {
        return entry.second.time_ns <= chunk.last_time_ns();
      });
    };
    const uint64_t kinds = trace::kind_bit(Record::kTensorResult) |
                           (slice_.values ? trace::kind_bit(Record::kValues) : 0);
    visit(process, kinds, may_hold, [&](Record& record) {
      const auto entry = awaited_.find(record.id());
      if (entry == awaited_.end()) return;
      Awaited& left = entry->second;
      if (record.has_tensor_result()) {
        left.pending = false;
        left.bytes = slice_.values ? record.tensor_result().value_bytes() : 0;
      } else if (record.has_values() && slice_.values) {
        const uint64_t size = record.values().data().size();
        left.bytes -= std::min(left.bytes, size);
        value_bytes_ += size;
      } else {
        return;
      }
      if (!left.pending && left.bytes == 0) awaited_.erase(entry);
      if (!record.has_values() || value_bytes_ <= most_value_bytes) {
        records.push_back(std::move(record));
      }
    });
  }

  const Run& run_;
  std::span<const int64_t> steps_;
  const Slice& slice_;
  const Effort& effort_;
  std::map<uint64_t, Awaited> awaited_;
  std::set<std::tuple<analysis::TensorKey, int32_t, uint64_t, std::string>> replicas_;
  uint64_t value_bytes_ = 0;
};

}  // namespace

std::string TensorName::title() const {
  std::vector<std::string> remarks;
  if (reduction == trace::REDUCTION_BEFORE) remarks.emplace_back("unreduced");
  if (reduction == trace::REDUCTION_AFTER) remarks.emplace_back("reduced");
  if (call > 0) remarks.push_back(fmt::format("call {}", call));
  if (recompute_pass > 0) remarks.emplace_back("recomputed");
  const std::string text = site.empty() ? name : site + " " + name;
  return remarks.empty() ? text : fmt::format("{} ({})", text, fmt::join(remarks, ", "));
}

bool TensorName::is_at(const analysis::Place& place) const {
  if (phase != place.phase) return false;
  // A finding names the module that made a tensor, which may have been recorded at another.
  const std::string path = site + "." + name;
  return path == place.site + "." + place.tensor || path == place.tensor;
}

std::vector<std::string> short_titles(const std::vector<TensorName>& tensors) {
  std::set<std::string> prefixes;
  for (const TensorName& tensor : tensors) {
    const size_t number = analysis::site_family(tensor.site).find(".*");
    if (number == std::string::npos || number == 0) continue;
    prefixes.insert(tensor.site.substr(0, tensor.site.rfind('.', number - 1) + 1));
  }
  std::vector<std::string> titles;
  for (const TensorName& tensor : tensors) {
    const bool shared = prefixes.size() == 1 && tensor.site.starts_with(*prefixes.begin());
    titles.push_back(tensor.title().substr(shared ? prefixes.begin()->size() : 0));
  }
  return titles;
}

analysis::TensorKey key_of(const TensorName& name) {
  return {name.phase, name.site,           name.name,
          name.call,  name.recompute_pass, static_cast<trace::Reduction>(name.reduction)};
}

TensorName name_of(const analysis::TensorKey& key) {
  return {key.phase, key.site, key.name, key.call, key.recompute_pass, key.reduction};
}

uint64_t cost_of(const trace::Process& process, uint64_t kinds, int64_t first, int64_t last) {
  uint64_t bytes = 0;
  for (const ChunkSummary& chunk : process.chunks) {
    if ((chunk.kinds() & kinds) == 0 || !meets(chunk, first, last)) continue;
    // Values are only copied, and a small record takes longer than its size says.
    const bool bulky = (chunk.kinds() & trace::kind_bit(Record::kValues)) != 0 &&
                       size_of(chunk) > 4096 * chunk.record_count();
    bytes += std::max(size_of(chunk) / (bulky ? 4 : 1), 128 * chunk.record_count());
  }
  return bytes;
}

uint64_t bytes_of(const Run& run, int64_t first, int64_t last) {
  uint64_t bytes = 0;
  for (const size_t index : run.processes()) {
    for (const ChunkSummary& chunk : run.process(index).chunks) {
      if (meets(chunk, first, last)) bytes += size_of(chunk) + 256 * chunk.record_count();
    }
  }
  return bytes;
}

std::vector<size_t> affordable_processes(const Run& run, int64_t step, std::optional<int64_t> rank,
                                         uint64_t bytes) {
  const auto stage_of = [](const trace::Header* header) {
    return header == nullptr
               ? 0
               : analysis::find_integer(header->coordinates(), trace::dimensions::pp).value_or(0);
  };
  const int64_t centre = rank.value_or(0);
  const int64_t own_stage = stage_of(run.header_of(centre));
  std::set<int64_t> stages;
  if (rank) stages.insert(own_stage);
  std::vector<std::tuple<int, int64_t, size_t>> order;
  for (const size_t index : run.processes()) {
    const trace::Process& process = run.process(index);
    const int64_t stage = stage_of(&process.header);
    const bool anomalous = std::ranges::any_of(process.chunks, [&](const ChunkSummary& chunk) {
      return chunk.anomalies() != 0 && meets(chunk, step, step);
    });
    int priority = stage == own_stage ? 3 : 4;
    if (anomalous) --priority;
    if (stages.insert(stage).second) priority = 1;
    if (process.header.rank() == rank) priority = 0;
    order.emplace_back(priority, std::abs(int64_t{process.header.rank()} - centre), index);
  }
  std::ranges::sort(order);
  std::vector<size_t> chosen;
  uint64_t spent = 0;
  for (const auto& [priority, distance, index] : order) {
    spent += cost_of(run.process(index), tensor_kind, step, step);
    if (spent > bytes && !chosen.empty()) break;
    chosen.push_back(index);
  }
  return chosen;
}

std::vector<size_t> processes_of(const Run& run, std::span<const int64_t> ranks) {
  std::vector<size_t> chosen;
  const auto rank_of = [&](size_t index) { return int64_t{run.process(index).header.rank()}; };
  for (const int64_t rank : ranks) {
    std::ranges::copy(std::ranges::equal_range(run.processes(), rank, {}, rank_of),
                      std::back_inserter(chosen));
  }
  return chosen;
}

std::vector<analysis::Step> load_slices(const Run& run, std::span<const size_t> processes,
                                        std::span<const int64_t> steps, const Slice& slice,
                                        const Effort& effort) {
  if (steps.empty()) return {};
  SliceReader reader(run, steps, slice, effort);
  std::map<size_t, std::vector<Record>> read;
  for (const size_t process : processes) {
    effort.report(read.size(), processes.size());
    read[process] = reader.read(process);
  }
  std::vector<analysis::Step> slices(steps.size());
  for (auto& [process, records] : read) {
    std::vector<std::vector<Record>> by_step(steps.size());
    for (Record& record : records) {
      const auto at = std::ranges::lower_bound(steps, std::max<int64_t>(record.step(), -1));
      by_step[at - steps.begin()].push_back(std::move(record));
    }
    for (size_t i = 0; i < steps.size(); ++i) {
      if (by_step[i].empty()) continue;
      slices[i].rank_steps.emplace_back(run.process(process), steps[i], std::move(by_step[i]));
    }
  }
  for (size_t i = 0; i < steps.size(); ++i) slices[i].number = steps[i];
  return slices;
}

analysis::Step load_slice(const Run& run, std::span<const size_t> processes, int64_t step,
                          const Slice& slice, const Effort& effort) {
  return std::move(load_slices(run, processes, {&step, 1}, slice, effort).front());
}

Slice slice_of(const TensorName& tensor, bool values) {
  const auto keep = [key = key_of(tensor)](const Record& record) {
    return record.has_tensor() && record.site() == key.site &&
           analysis::TensorKey::of(record) == key;
  };
  return {.keep = keep, .values = values};
}

analysis::WholeTensor only_tensor(const analysis::Step& step) {
  const analysis::Assembly assembly(step);
  if (!assembly.tensors().empty()) return assembly.tensors().begin()->second;
  // An assembly leaves out the inputs that were captured for a replay.
  analysis::WholeTensor captured;
  for (const analysis::RankStep& rank_step : step.rank_steps) {
    for (const Record& record : rank_step.records()) {
      if (!record.has_tensor()) continue;
      captured.key = analysis::TensorKey::of(record);
      captured.shards.push_back({.copies = {{&rank_step, &record}}, .local = true});
    }
  }
  return captured;
}

analysis::Event nearest_piece(const analysis::WholeTensor& tensor, const Query& query) {
  const auto distance = [&](const analysis::Event& piece) {
    return std::tuple(query.rank && piece.rank() != *query.rank,
                      query.microbatch && piece.record->microbatch() != *query.microbatch,
                      analysis::count_non_finite(piece.tensor()) == 0,
                      piece.fingerprint().padding_non_finite_count() == 0);
  };
  analysis::Event nearest;
  for (const analysis::Shard& shard : tensor.shards) {
    for (const analysis::Event& copy : shard.copies) {
      if (!nearest || distance(copy) < distance(nearest)) nearest = copy;
    }
  }
  return nearest;
}

}  // namespace rankscope::inspect
