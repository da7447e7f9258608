#include "runtime/replay/recorded.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/trace/axis.h"
#include "formats/trace/conventions.h"
#include "formats/trace/reader.h"
#include "formats/trace/upgrade.h"
#include "formats/trace/values.h"
#include "formats/trace/wall_clock.h"

namespace rankscope::replay {
namespace {

using Attributes = google::protobuf::RepeatedPtrField<trace::Attribute>;

using Visit = std::function<bool(RecordedOperation&)>;

void add_numbers(std::map<std::string, double>& numbers, const Attributes& attributes,
                 const char* suffix = "") {
  for (const trace::Attribute& each : attributes) {
    if (each.has_text()) continue;
    numbers[each.key() + suffix] =
        each.has_real() ? each.real() : static_cast<double>(each.integer());
  }
}

// As long as the axis says it is, even if its ranges fall short.
std::vector<int64_t> global_indices(const trace::Axis& axis) {
  const size_t size = std::min(axis.size(), trace::max_axis_size);
  std::vector<int64_t> indices = indices_of(axis);
  while (indices.size() < size) indices.push_back(std::ssize(indices));
  return indices;
}

// Replay carries moments of its own, which a wrong update cannot have spoilt.
bool is_weights_state(const trace::Tensor& tensor) {
  return tensor.role() == trace::TENSOR_ROLE_OPTIMIZER_STATE &&
         tensor.name() != trace::tensor_names::grad_norm;
}

struct StoredTensor {
  trace::Record record;
  trace::TensorValues values;

  [[nodiscard]] RecordedTensor decode() const {
    const trace::Tensor& tensor = record.tensor();
    RecordedTensor result{record.site(), tensor.name(),
                          static_cast<kernels::DType>(tensor.dtype())};
    for (const trace::Axis& axis : tensor.placement().axes()) {
      (axis.role() == trace::AXIS_ROLE_COLUMN ? result.columns : result.rows) =
          global_indices(axis);
    }
    if (values.size() == result.rows.size() * result.columns.size()) {
      Matrix& matrix = result.values.emplace();
      matrix.rows = std::ssize(result.rows);
      matrix.columns = std::ssize(result.columns);
      matrix.values = values.as_doubles();
    }
    if (tensor.has_fingerprint()) {
      const trace::Fingerprint& print = tensor.fingerprint();
      result.summary = {print.nan_count() + print.positive_inf_count() + print.negative_inf_count(),
                        std::sqrt(print.sum_of_squares())};
    }
    return result;
  }
};

// One rank's records, in order.
class Walk {
 public:
  Walk(const trace::Header& header, const Selection& selection, Visit visit, bool only_joint)
      : header_(header), selection_(selection), visit_(std::move(visit)), only_joint_(only_joint) {}

  [[nodiscard]] bool stopped() const { return stopped_; }

  void take(trace::Record& record) {
    if (stopped_) return;
    if (record.has_scope_begin()) {
      begin(record);
    } else if (record.has_tensor() && !is_weights_state(record.tensor())) {
      trace::TensorValues values(record.tensor().dtype(), record.tensor().value_bytes());
      const uint64_t id = record.id();
      tensors_.try_emplace(id, StoredTensor{std::move(record), std::move(values)});
    } else if (record.has_values() && tensors_.contains(record.id())) {
      tensors_.at(record.id()).values.add(record.values());
    } else if (!record.launch().error().empty()) {
      launch_error_ = record.launch().error();
    } else if (record.has_decision()) {
      backend_ = record.decision().chosen();
    } else if (record.has_scope_end() && open_ && open_->id() == record.id()) {
      finish(/*unfinished=*/record.scope_end().outcome() == trace::OUTCOME_FAILED);
    }
  }

  void finish(bool unfinished) {
    if (!open_ || stopped_) return;
    const trace::Record& scope = *open_;
    RecordedOperation op{.name = scope.scope_begin().name(),
                         .site = scope.site(),
                         .phase = phase_name(scope.phase()),
                         .rank = header_.rank(),
                         .step = scope.step(),
                         .microbatch = scope.microbatch(),
                         .unix_ns = unix_ns_of(header_, scope.time_ns()),
                         .recompute_pass = scope.recompute_pass(),
                         .reduction_length = scope.scope_begin().reduction_length(),
                         .backend = backend_,
                         .unfinished = unfinished,
                         .launch_error = launch_error_};
    add_numbers(op.numbers, header_.config());
    add_numbers(op.numbers, header_.layout());
    add_numbers(op.numbers, header_.coordinates(), "_rank");
    add_numbers(op.numbers, scope.scope_begin().attributes());
    if (only_joint_ && op.group().empty()) {
      open_.reset();
      return;
    }

    std::vector<RecordedTensor> inputs;
    for (auto each = tensors_.upper_bound(scope.id()); each != tensors_.end(); ++each) {
      if (each->second.record.scope() != scope.id()) continue;
      RecordedTensor tensor = each->second.decode();
      if (tensor.name.starts_with(trace::tensor_names::captured)) {
        op.captured = true;
        inputs.push_back(std::move(tensor));
      } else {
        op.inside[tensor.name] = std::move(tensor);
      }
    }
    if (!op.captured || !have_values(inputs)) inputs = recorded_inputs();
    if (have_values(inputs)) op.inputs = std::move(inputs);
    open_.reset();
    stopped_ = !visit_(op);
  }

 private:
  static bool have_values(const std::vector<RecordedTensor>& tensors) {
    return !tensors.empty() && std::ranges::all_of(tensors, [](const RecordedTensor& each) {
      return each.values.has_value();
    });
  }

  [[nodiscard]] std::vector<RecordedTensor> recorded_inputs() const {
    if (open_->scope_begin().unrecorded_inputs() > 0) return {};
    std::vector<RecordedTensor> inputs;
    for (const uint64_t id : open_->scope_begin().inputs()) {
      const auto found = tensors_.find(id);
      if (found == tensors_.end()) return {};
      if (!inputs.emplace_back(found->second.decode()).values) return {};
    }
    return inputs;
  }

  void begin(trace::Record& record) {
    const trace::ScopeKind kind = record.scope_begin().kind();
    if (kind == trace::SCOPE_KIND_STEP) tensors_.clear();
    const bool selected =
        (selection_.site.empty() || record.site() == selection_.site) &&
        (selection_.phase.empty() || selection_.phase == phase_name(record.phase())) &&
        selection_.step.value_or(record.step()) == record.step();
    if (kind != trace::SCOPE_KIND_OPERATION || !selected) return;
    open_ = std::move(record);
    trace::upgrade(*open_);
    backend_.clear();
    launch_error_.clear();
  }

  const trace::Header& header_;
  const Selection& selection_;
  Visit visit_;
  bool only_joint_;
  std::map<uint64_t, StoredTensor> tensors_;
  std::optional<trace::Record> open_;
  std::string backend_;
  std::string launch_error_;
  bool stopped_ = false;
};

void walk_process(const trace::Reader& reader, size_t index, const Selection& selection,
                  Visit visit, bool only_joint) {
  Walk walk(reader.processes()[index].header, selection, std::move(visit), only_joint);
  const auto needed = [&](const trace::ChunkSummary& chunk) {
    const auto step = selection.step;
    return !walk.stopped() &&
           (!step || (chunk.first_step() <= *step && *step <= chunk.last_step()));
  };
  reader.read(index, needed, [&](trace::Record& record, uint32_t) { walk.take(record); });
  walk.finish(/*unfinished=*/true);
}

// The other ranks' part in one rank's operations, a step at a time.
class Peers {
 public:
  Peers(const trace::Reader& reader, const trace::Header& header, Selection selection)
      : reader_(reader), header_(header), selection_(std::move(selection)) {}

  std::vector<RecordedOperation> members_of(const RecordedOperation& op) {
    const auto group = std::ranges::find(header_.groups(), op.group(), &trace::Group::name);
    if (group == header_.groups().end()) return {};
    if (std::exchange(selection_.step, op.step) != op.step) known_.clear();
    std::vector<RecordedOperation> members;
    for (const int64_t rank : group->ranks()) {
      const std::vector<RecordedOperation>& theirs = operations_of(rank);
      const auto same = std::ranges::find_if(theirs, [&](const RecordedOperation& other) {
        return other.name == op.name && other.site == op.site &&
               other.microbatch == op.microbatch && other.recompute_pass == op.recompute_pass;
      });
      if (same == theirs.end() || !same->inputs) return {};
      members.push_back(*same);
    }
    return members;
  }

 private:
  const std::vector<RecordedOperation>& operations_of(int64_t rank) {
    const auto [entry, added] = known_.try_emplace(rank);
    std::vector<RecordedOperation>& operations = entry->second;
    const auto keep = [&](RecordedOperation& op) {
      operations.push_back(std::move(op));
      return true;
    };
    for (size_t index = 0; added && index < reader_.processes().size(); ++index) {
      const trace::Header& other = reader_.processes()[index].header;
      if (other.rank() == rank && other.attempt() == header_.attempt())
        walk_process(reader_, index, selection_, keep, /*only_joint=*/true);
    }
    return operations;
  }

  const trace::Reader& reader_;
  const trace::Header& header_;
  Selection selection_;
  std::map<int64_t, std::vector<RecordedOperation>> known_;
};

bool recorded_by_trainer(const trace::Process& process) {
  return std::ranges::any_of(process.header.libraries(), [](const trace::Attribute& each) {
    return each.key() == "rankscope-train";
  });
}

}  // namespace

std::string RecordedOperation::group() const {
  if (name.starts_with("attention") && integer("cp") > 1) return "cp";
  if (name.starts_with("cross_entropy") && integer("tp") > 1) return "tp";
  const bool balances = name == "route_backward" && real("aux_loss_factor") != 0;
  return balances && integer("tp") * integer("cp") > 1 ? "tp-cp" : "";
}

double RecordedOperation::real(const std::string& key) const {
  const auto found = numbers.find(key);
  return found == numbers.end() ? 0 : found->second;
}

int64_t RecordedOperation::integer(const std::string& key) const { return std::llround(real(key)); }

std::vector<std::string> visit_operations(
    const std::filesystem::path& folder, const Selection& selection,
    const std::function<bool(const RecordedOperation&)>& visit) {
  const trace::Reader reader(folder);
  const auto processes = reader.processes();
  if (std::ranges::none_of(processes, recorded_by_trainer)) {
    throw InputError(folder.string() +
                     " was not recorded by `rankscope train`, whose operations are the only ones "
                     "that can be replayed");
  }
  for (size_t index = 0; index < processes.size(); ++index) {
    const trace::Header& header = processes[index].header;
    if (!recorded_by_trainer(processes[index])) continue;
    if (selection.rank.value_or(header.rank()) != header.rank()) continue;
    Peers peers(reader, header, selection);
    const auto complete = [&](RecordedOperation& op) {
      if (op.inputs) op.members = peers.members_of(op);
      return visit(op);
    };
    walk_process(reader, index, selection, complete, /*only_joint=*/false);
  }
  std::vector<std::string> damage;
  for (const trace::Damage& each : reader.damage()) damage.push_back(each.message);
  return damage;
}

}  // namespace rankscope::replay
