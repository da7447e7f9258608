#include "runtime/train/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/trace/axis.h"
#include "formats/trace/reader.h"
#include "formats/trace/values.h"
#include "runtime/train/run_header.h"

namespace rankscope::runtime {
namespace {

// Of a shard's replicas, the first counts, which is the lowest rank's.
void add_shard(std::vector<RecordedShard>& shards, const trace::Tensor& tensor,
               const trace::TensorValues& values) {
  RecordedShard shard;
  for (const trace::Axis& axis : tensor.placement().axes()) {
    (axis.role() == trace::AXIS_ROLE_COLUMN ? shard.columns : shard.rows) = indices_of(axis);
  }
  const bool known = std::ranges::any_of(shards, [&](const RecordedShard& other) {
    return other.rows == shard.rows && other.columns == shard.columns;
  });
  if (known || shard.rows.size() * shard.columns.size() != values.size()) return;
  const std::vector<double> numbers = values.as_doubles();
  shard.values.assign(numbers.begin(), numbers.end());
  shards.push_back(std::move(shard));
}

// From a global index to a local one.
std::unordered_map<int64_t, size_t> invert(const std::vector<int64_t>& indices) {
  std::unordered_map<int64_t, size_t> local;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] >= 0) local.emplace(indices[i], i);
  }
  return local;
}

}  // namespace

Reference::Reference(Use use, const Options& options, const ModelConfig& config, Share steps)
    : use_(use),
      folder_(use == Use::routing ? options.route_like : options.weights_like),
      reader_(std::make_shared<trace::Reader>(folder_)),
      top_k_(config.experts_per_token) {
  const auto processes = reader_->processes();
  const auto described = std::ranges::find(processes, true, &trace::Process::has_header);
  if (described == processes.end()) fail("has no run header");
  const trace::Header& header = described->header;
  if (use_ == Use::weights && header.level() != trace::LEVEL_FULL) {
    fail("holds no weights; record it with --level full");
  }
  if (header.level() == trace::LEVEL_EVENTS) {
    fail("holds no routing choices; record it with --level fingerprint or full");
  }
  std::vector<RankscopeAttribute> needed = describe_shape(config);
  if (use_ == Use::routing) {
    needed.push_back(attribute("seq_length", options.seq_length));
    needed.push_back(attribute("global_batch_size", options.global_batch_size));
  }
  for (const RankscopeAttribute& own : needed) {
    const auto theirs = std::ranges::find_if(
        header.config(), [&](const trace::Attribute& each) { return each.key() == own.key; });
    const int64_t value = theirs == header.config().end() ? 0 : theirs->integer();
    if (value != own.integer) {
      fail(fmt::format("has {} {}, but this run has {}", own.key, value, own.integer));
    }
  }
  if (steps.length == 0) return;
  for (const int64_t step : {steps.start + steps.length - 1, steps.start}) {
    load(step);
    if (std::ranges::all_of(shards_, [](const auto& entry) { return entry.second.empty(); })) {
      fail(fmt::format("holds no {} of step {}", use_ == Use::routing ? "routing" : "weights",
                       step));
    }
  }
}

std::vector<int32_t> Reference::choices(int64_t step, const std::string& site,
                                        const std::vector<int64_t>& keys) {
  const std::vector<float> experts = assemble(
      step, site + ".choices", keys, global_indices(whole_axis(RANKSCOPE_AXIS_COLUMN, top_k_)), -1);
  return {experts.begin(), experts.end()};
}

std::vector<float> Reference::weight(int64_t step, const ParameterSpec& spec) {
  return assemble(step, spec.full_name(), global_indices(spec.placement.rows),
                  global_indices(spec.placement.columns), 0);
}

// Copies what the trace has of these rows and columns. Throws unless it has all but the padding.
std::vector<float> Reference::assemble(int64_t step, const std::string& name,
                                       const std::vector<int64_t>& rows,
                                       const std::vector<int64_t>& columns, float padding) {
  load(step);
  const auto local_rows = invert(rows);
  const auto local_columns = invert(columns);
  std::vector<float> result(rows.size() * columns.size(), padding);
  std::vector<bool> found(result.size());
  for (const RecordedShard& shard : shards_[name]) {
    std::vector<std::pair<size_t, size_t>> shared;
    for (size_t from = 0; from < shard.columns.size(); ++from) {
      const auto to = local_columns.find(shard.columns[from]);
      if (to != local_columns.end()) shared.emplace_back(from, to->second);
    }
    for (size_t row = 0; row < shard.rows.size(); ++row) {
      const auto local = local_rows.find(shard.rows[row]);
      if (local == local_rows.end()) continue;
      for (const auto& [from, to] : shared) {
        const size_t at = local->second * columns.size() + to;
        if (!found[at]) result[at] = shard.values[row * shard.columns.size() + from];
        found[at] = true;
      }
    }
  }
  if (static_cast<size_t>(std::count(found.begin(), found.end(), true)) !=
      local_rows.size() * local_columns.size()) {
    fail(
        fmt::format("lacks some values of {} at step {}; record all ranks and sites with "
                    "--level full, on the same data",
                    name, step));
  }
  return result;
}

void Reference::fail(const std::string& reason) const {
  throw InputError(fmt::format("{} {} {}", use_ == Use::routing ? "--route-like" : "--weights-like",
                               folder_, reason));
}

void Reference::load(int64_t step) {
  if (std::exchange(loaded_, step) == step) return;
  shards_.clear();
  const auto role = use_ == Use::routing ? trace::TENSOR_ROLE_CHOICE : trace::TENSOR_ROLE_PARAMETER;
  const auto covers = [step](const trace::ChunkSummary& chunk) {
    return chunk.first_step() <= step && step <= chunk.last_step();
  };
  for (size_t process = 0; process < reader_->processes().size(); ++process) {
    std::map<uint64_t, std::pair<trace::Record, trace::TensorValues>> open;
    reader_->read(process, covers, [&](trace::Record& record, uint32_t) {
      const trace::Tensor& tensor = record.tensor();
      if (record.step() == step && record.recompute_pass() == 0 && tensor.role() == role &&
          tensor.value_bytes() > 0) {
        open.try_emplace(record.id(), record,
                         trace::TensorValues(tensor.dtype(), tensor.value_bytes()));
      }
      const auto entry = record.has_values() ? open.find(record.id()) : open.end();
      if (entry == open.end()) return;
      auto& [owner, values] = entry->second;
      if (!values.add(record.values()) || !values.complete()) return;
      add_shard(shards_[owner.site() + "." + owner.tensor().name()], owner.tensor(), values);
      open.erase(entry);
    });
  }
}

}  // namespace rankscope::runtime
