#include "runtime/train/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>

#include "formats/base/input_error.h"
#include "formats/trace/axis.h"
#include "formats/trace/reader.h"
#include "formats/trace/values.h"
#include "runtime/train/run_header.h"

namespace rankscope::runtime {
namespace {

// One recorded piece of a matrix or a vector, with the global index of each row and column.
struct RecordedShard {
  std::vector<int64_t> rows{0};
  std::vector<int64_t> columns{0};
  std::vector<float> values;
};

std::optional<RecordedShard> make_piece(const trace::Tensor& tensor,
                                        const trace::TensorValues& values) {
  RecordedShard piece;
  for (const trace::Axis& axis : tensor.placement().axes()) {
    (axis.role() == trace::AXIS_ROLE_COLUMN ? piece.columns : piece.rows) = indices_of(axis);
  }
  if (piece.rows.size() * piece.columns.size() != values.size()) return std::nullopt;
  const std::vector<double> numbers = values.as_doubles();
  piece.values.assign(numbers.begin(), numbers.end());
  return piece;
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

class Reference::State {
 public:
  State(Use use, const std::string& folder)
      : use_(use),
        name_(
            fmt::format("{} {}", use == Use::routing ? "--route-like" : "--weights-like", folder)),
        reader_(folder) {}

  void check(const Options& options, const ModelConfig& config, Share steps) {
    const auto processes = reader_.processes();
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
      if (pieces_.empty()) {
        fail(fmt::format("holds no {} of step {}", use_ == Use::routing ? "routing" : "weights",
                         step));
      }
    }
    top_k_ = config.experts_per_token;
  }

  [[nodiscard]] int64_t top_k() const { return top_k_; }

  // Copies what the trace has of these rows and columns. Throws unless it has all but the padding.
  std::vector<float> assemble(int64_t step, const std::string& name,
                              const std::vector<int64_t>& rows, const std::vector<int64_t>& columns,
                              float padding) {
    load(step);
    const auto local_rows = invert(rows);
    const auto local_columns = invert(columns);
    std::vector<float> result(rows.size() * columns.size(), padding);
    std::vector<bool> found(result.size());
    for (const RecordedShard& piece : pieces_[name]) {
      std::vector<std::pair<size_t, size_t>> shared;
      for (size_t from = 0; from < piece.columns.size(); ++from) {
        const auto to = local_columns.find(piece.columns[from]);
        if (to != local_columns.end()) shared.emplace_back(from, to->second);
      }
      for (size_t row = 0; row < piece.rows.size(); ++row) {
        const auto local = local_rows.find(piece.rows[row]);
        if (local == local_rows.end()) continue;
        for (const auto& [from, to] : shared) {
          const size_t at = local->second * columns.size() + to;
          if (!found[at]) result[at] = piece.values[row * piece.columns.size() + from];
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

 private:
  [[noreturn]] void fail(const std::string& reason) const {
    throw InputError(fmt::format("{} {}", name_, reason));
  }

  [[nodiscard]] bool wanted(const trace::Record& record) const {
    const auto role =
        use_ == Use::routing ? trace::TENSOR_ROLE_CHOICE : trace::TENSOR_ROLE_PARAMETER;
    return record.has_tensor() && record.tensor().role() == role &&
           record.tensor().value_bytes() > 0 && record.recompute_pass() == 0;
  }

  void load(int64_t step) {
    if (step == loaded_) return;
    loaded_ = step;
    pieces_.clear();
    for (size_t process = 0; process < reader_.processes().size(); ++process) {
      std::map<uint64_t, std::pair<trace::Record, trace::TensorValues>> open;
      const auto covers = [step](const trace::ChunkSummary& chunk) {
        return chunk.first_step() <= step && step <= chunk.last_step();
      };
      reader_.read(process, covers, [&](trace::Record& record, uint32_t) {
        if (record.step() == step && wanted(record)) {
          const trace::Tensor& tensor = record.tensor();
          open.try_emplace(record.id(), record,
                           trace::TensorValues(tensor.dtype(), tensor.value_bytes()));
        }
        const auto entry = record.has_values() ? open.find(record.id()) : open.end();
        if (entry == open.end()) return;
        auto& [owner, values] = entry->second;
        if (!values.add(record.values()) || !values.complete()) return;
        if (std::optional<RecordedShard> piece = make_piece(owner.tensor(), values)) {
          keep(owner.site() + "." + owner.tensor().name(), std::move(*piece));
        }
        open.erase(entry);
      });
    }
  }

  // Of a piece's replicas, the lowest rank's counts.
  void keep(const std::string& name, RecordedShard piece) {
    std::vector<RecordedShard>& pieces = pieces_[name];
    const bool known = std::ranges::any_of(pieces, [&](const RecordedShard& other) {
      return other.rows == piece.rows && other.columns == piece.columns;
    });
    if (!known) pieces.push_back(std::move(piece));
  }

  Use use_;
  std::string name_;
  trace::Reader reader_;
  int64_t top_k_ = 0;
  int64_t loaded_ = -1;
  std::map<std::string, std::vector<RecordedShard>> pieces_;
};

Reference::Reference(Use use, const Options& options, const ModelConfig& config, Share steps)
    : state_(std::make_unique<State>(
          use, use == Use::routing ? options.route_like : options.weights_like)) {
  state_->check(options, config, steps);
}

Reference::Reference(Reference&&) noexcept = default;
Reference& Reference::operator=(Reference&&) noexcept = default;
Reference::~Reference() = default;

std::vector<int32_t> Reference::choices(int64_t step, const std::string& site,
                                        const std::vector<int64_t>& keys) {
  const std::vector<float> experts =
      state_->assemble(step, site + ".choices", keys,
                       whole_axis(RANKSCOPE_AXIS_COLUMN, state_->top_k())->global_indices(), -1);
  return {experts.begin(), experts.end()};
}

std::vector<float> Reference::weight(int64_t step, const ParameterSpec& spec) {
  const Placement& placement = spec.placement;
  return state_->assemble(
      step, spec.full_name(),
      placement.rows ? placement.rows->global_indices() : std::vector<int64_t>{0},
      placement.columns->global_indices(), 0);
}

}  // namespace rankscope::runtime
