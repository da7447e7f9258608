#include "runtime/train/checkpoints.h"

#include <algorithm>
#include <array>
#include <map>

#include "formats/base/input_error.h"
#include "formats/base/outputs.h"
#include "runtime/inject/corrupt.h"
#include "runtime/op/collectives.h"

namespace rankscope::runtime {
namespace {

using checkpoint::SafetensorsWriter;

// The names are those of torch.optim.AdamW.
constexpr std::array moments = {std::pair{StateKind::first_moment, ".exp_avg"},
                                std::pair{StateKind::second_moment, ".exp_avg_sq"}};

checkpoint::Slice slice_of(const ParameterPart& part) {
  return {part.rows.start, part.rows.length, part.columns.start, part.columns.length};
}

std::vector<checkpoint::TensorSpec> list_moments(const ModelConfig& config) {
  std::vector<checkpoint::TensorSpec> tensors;
  for (const checkpoint::TensorSpec& parameter : checkpoint::list_parameters(config)) {
    for (const auto& moment : moments) {
      tensors.push_back({parameter.name + moment.second, parameter.shape});
    }
  }
  return tensors;
}

struct Holding {
  int rank = 0;
  ParameterSpec spec;
};

// For each parameter, its distinct pieces and the lowest rank that holds each.
std::map<std::string, std::vector<Holding>> find_holders(const Plan& plan) {
  std::map<std::string, std::vector<Holding>> holders;
  for (int rank = 0; rank < plan.layout.world_size(); ++rank) {
    std::map<Group, bool> leads;
    for (ParameterSpec& spec :
         parameter_specs(plan.model.config, plan.options.model.vocab_multiple, plan.layout, rank)) {
      const Group group = spec.placement.replicated_over;
      if (!leads.contains(group)) leads[group] = plan.layout.members(group, rank).front() == rank;
      if (leads[group]) holders[spec.full_name()].push_back({rank, std::move(spec)});
    }
  }
  return holders;
}

// The Hugging Face tensors that make up one parameter, each with its number of columns.
using Assembly = std::map<std::string, std::pair<int64_t, std::vector<float>>>;

void add_piece(Assembly& assembly, const ParameterSpec& spec, const std::vector<float>& piece) {
  const int64_t stride = spec.placement.column_count();
  for (const ParameterPart& part : spec.parts) {
    auto& [columns, values] = assembly.at(part.tensor);
    for (int64_t row = 0; row < part.rows.length; ++row) {
      std::copy_n(piece.begin() + (part.local_row + row) * stride + part.local_column,
                  part.columns.length,
                  values.begin() + (part.rows.start + row) * columns + part.columns.start);
    }
  }
}

// Where the planted faults have a parameter's first values come from.
ParameterSpec source_of(ParameterSpec spec, const Plan& plan, const Faults& faults) {
  const auto planted = [&](Fault fault) {
    return faults.planted(fault, plan.first_step(), Phase::optimizer, spec.site.c_str());
  };
  for (ParameterPart& part : spec.parts) {
    if (planted(Fault::equal_shards)) part.rows.start = part.columns.start = 0;
    if (planted(Fault::untie)) part.tensor = "model.embed_tokens.weight";
  }
  return spec;
}

}  // namespace

void check_optimizer_state(const checkpoint::SafetensorsReader& file, const ModelConfig& config) {
  for (const checkpoint::TensorSpec& needed : list_moments(config)) {
    const checkpoint::TensorSpec* found = file.find(needed.name);
    if (found != nullptr && *found == needed) continue;
    throw InputError(file.path().string() + " does not belong to this model: " + needed.name +
                     (found == nullptr ? " is missing" : " has another shape or type"));
  }
}

std::vector<float> nudged_if_asked(const Plan& plan, const ParameterSpec& spec,
                                   std::vector<float> piece) {
  if (plan.options.nudge) {
    nudge(piece, spec.placement, plan.options.dtype, std::hash<std::string>()(spec.full_name()));
  }
  return piece;
}

void load_state(const Plan& plan, const Faults& faults, Optimizer& optimizer) {
  optimizer.load(StateKind::weight, [&](const ParameterSpec& spec) {
    const auto read = [&](const ParameterPart& part, std::span<float> out) {
      plan.weights->read(part.tensor, slice_of(part), out);
    };
    const ParameterSpec source = source_of(spec, plan, faults);
    return nudged_if_asked(
        plan, spec,
        plan.weights ? read_piece(source, read) : random_piece(source, plan.options.seed));
  });
  if (!plan.resumed) return;
  optimizer.set_updates(plan.resumed->optimizer_steps);
  for (const auto& moment : moments) {
    optimizer.load(moment.first, [&](const ParameterSpec& spec) {
      return read_piece(
          source_of(spec, plan, faults), [&](const ParameterPart& part, std::span<float> out) {
            plan.optimizer_state->read(part.tensor + moment.second, slice_of(part), out);
          });
    });
  }
}

// Every rank's parameters are in the order of the whole model's, so no send waits for a later one.
void Saver::gather(StateKind what, const Sink& sink) const {
  ScopeGuard place(context_);
  place.site("checkpoint");
  if (context_.rank() != 0) {
    for (const Parameter& parameter : parameters_) {
      const Tensor piece = optimizer_.piece(what, parameter);
      if (context_.index(parameter.spec().placement.replicated_over) == 0) send(context_, piece, 0);
    }
    return;
  }
  const auto holders = find_holders(plan_);
  for (const ParameterSpec& whole : parameter_specs(plan_.model.config, 1, Layout(), 0)) {
    Assembly assembly;
    for (const ParameterPart& part : whole.parts) {
      assembly[part.tensor] = {part.columns.length,
                               std::vector<float>(part.rows.length * part.columns.length)};
    }
    for (const auto& [rank, spec] : holders.at(whole.full_name())) {
      const Tensor piece = rank == 0 ? optimizer_.piece(what, parameters_.at(spec.site, spec.name))
                                     : context_.allocate(DType::f32, spec.placement);
      if (rank != 0) receive(context_, piece, rank);
      add_piece(assembly, spec, kernels::to_floats(piece));
    }
    for (auto& [name, tensor] : assembly) sink(name, tensor.second);
  }
}

void Saver::save_checkpoint(const checkpoint::TrainerState& state) const {
  if (context_.rank() != 0) {
    gather(StateKind::weight, {});
    for (const auto& moment : moments) gather(moment.first, {});
    return;
  }
  checkpoint::CheckpointWriter writer(plan_.options.checkpoint.save);
  ModelConfig config = plan_.model.config;
  // The master weights, so that resuming loses nothing.
  config.dtype = "float32";

  SafetensorsWriter weights(writer.staging() / checkpoint::weights_file,
                            checkpoint::list_parameters(config));
  gather(StateKind::weight,
         [&](const std::string& name, auto values) { weights.append(name, values); });
  weights.finish();

  SafetensorsWriter file(writer.staging() / checkpoint::optimizer_file, list_moments(config));
  for (const auto& moment : moments) {
    gather(moment.first, [&](const std::string& name, auto values) {
      file.append(name + moment.second, values);
    });
  }
  file.finish();
  writer.commit(config, state);
}

void Saver::save_gradients() const {
  if (context_.rank() != 0) {
    gather(StateKind::gradient, {});
    return;
  }
  write_whole(plan_.options.checkpoint.save_gradients, [&](const std::filesystem::path& draft) {
    SafetensorsWriter file(draft, checkpoint::list_parameters(plan_.model.config));
    gather(StateKind::gradient, [&](const std::string& name, std::span<float> values) {
      for (float& value : values) value = static_cast<float>(value / context_.loss_scale());
      file.append(name, values);
    });
    file.finish();
  });
}

}  // namespace rankscope::runtime
