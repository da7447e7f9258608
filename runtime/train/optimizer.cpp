#include "runtime/train/optimizer.h"

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "kernels/ops/elementwise.h"
#include "runtime/op/collectives.h"

namespace rankscope::runtime {
namespace {

namespace keys = trace::scope_keys;
namespace names = trace::tensor_names;

// Those who hold the same terms of a gradient's sum.
Group gradient_replicas(const ParameterSpec& spec) {
  return spec.placement.replicated_over == spec.gradient_group ? Group::self : Group::tp;
}

std::vector<RankscopeAttribute> describe_holder(const ParameterSpec& spec, const char* optimizer) {
  std::vector<RankscopeAttribute> attributes = {attribute(keys::optimizer, optimizer)};
  if (!spec.tied.empty()) attributes.push_back(attribute(keys::tied, spec.tied.c_str()));
  return attributes;
}

std::vector<RankscopeAttribute> describe_adamw(const ParameterSpec& spec,
                                               const kernels::AdamWOptions& options) {
  std::vector<RankscopeAttribute> attributes = describe_holder(spec, "AdamW");
  attributes.insert(
      attributes.end(),
      {attribute(keys::lr, options.lr), attribute(keys::beta1, options.beta1),
       attribute(keys::beta2, options.beta2), attribute(keys::epsilon, options.epsilon),
       attribute(keys::weight_decay, options.weight_decay),
       attribute(keys::update_number, options.step),
       attribute(keys::grad_factor, options.grad_factor)});
  return attributes;
}

}  // namespace

Optimizer::Optimizer(Context& context, Parameters& parameters, const OptimizerOptions& options)
    : context_(context), options_(options) {
  for (Parameter& parameter : parameters) slots_.push_back(make_slot(parameter));
}

Optimizer::Slot Optimizer::make_slot(Parameter& parameter) const {
  const ParameterSpec& spec = parameter.spec();
  const int members = context_.size(spec.gradient_group);
  Slot slot{.parameter = &parameter,
            .sharded = options_.distributed && members > 1,
            .placement = spec.placement,
            .gradient_name = spec.name + names::gradient_suffix,
            .update_name = spec.full_name() + names::update_suffix,
            .first_moment_name = spec.name + "." + names::first_moment,
            .second_moment_name = spec.name + "." + names::second_moment,
            .master_name = spec.name + "." + names::master};
  if (slot.sharded) {
    AxisRef& cut = spec.placement.row_count() == 1 ? slot.placement.columns : slot.placement.rows;
    slot.share = share_of(cut->size, members, context_.index(spec.gradient_group));
    cut = slice_axis(*cut, slot.share);
    slot.placement.replicated_over = gradient_replicas(spec);
  }
  const auto zeros = [&] {
    return context_.device().zeros(DType::f32, slot.placement.row_count(),
                                   slot.placement.column_count());
  };
  // In fp32 the model's weight is its own master.
  slot.state = {context_.dtype() == DType::f32 ? own_part(slot, parameter.weight().data) : zeros(),
                zeros(), zeros()};
  return slot;
}

Tensor Optimizer::own_part(const Slot& slot, const Tensor& piece) {
  if (!slot.sharded) return piece;
  return piece.rows() == 1 ? piece.slice_columns(slot.share.start, slot.share.length)
                           : piece.slice_rows(slot.share.start, slot.share.length);
}

const Tensor& Optimizer::held(StateKind what, const Slot& slot) {
  switch (what) {
    case StateKind::weight:
      return slot.state.weight;
    case StateKind::first_moment:
      return slot.state.first_moment;
    case StateKind::second_moment:
      return slot.state.second_moment;
    case StateKind::gradient:
      break;
  }
  return slot.gradient.data;
}

void Optimizer::load(StateKind what, const PieceSource& source) {
  kernels::Device& device = context_.device();
  for (Slot& slot : slots_) {
    const Tensor& weight = slot.parameter->weight().data;
    const Tensor piece =
        upload(device, DType::f32, source(slot.parameter->spec()), weight.columns());
    device.copy(own_part(slot, piece), held(what, slot));
    if (what != StateKind::weight) continue;
    kernels::cast(piece, weight);
    slot.origin.clear();
  }
}

Tensor Optimizer::piece(StateKind what, const Parameter& parameter) const {
  const Slot& slot = *std::ranges::find(slots_, &parameter, &Slot::parameter);
  if (!slot.sharded) return held(what, slot);
  Tensor whole = context_.allocate_like(parameter.gradient());
  all_gather(context_, held(what, slot), parameter.spec().gradient_group, whole);
  return whole;
}

bool Optimizer::weights_are_finite() const {
  const Tensor total = context_.device().zeros(DType::f64, 1, 1);
  for (const Slot& slot : slots_)
    kernels::sum_of_squares(slot.state.weight, total, kernels::Write::accumulate);
  all_reduce(context_, total, Group::world);
  return std::isfinite(download<double>(total).front());
}

void Optimizer::publish_weights() {
  for (Slot& slot : slots_) {
    const Value& weight = slot.parameter->weight();
    Operation op(context_, weight.site, slot.origin.empty() ? "load" : "apply_update", slot.origin);
    slot.parameter->set_record(
        op.output(weight.name, weight.data, weight.placement, {.role = RANKSCOPE_ROLE_PARAMETER})
            .id);
    slot.origin = {weight.reference()};
  }
}

void Optimizer::reduce_gradients() {
  ScopeGuard place(context_);
  place.phase(Phase::backward);
  for (Slot& slot : slots_) {
    const ParameterSpec& spec = slot.parameter->spec();
    Placement placement = spec.placement;
    placement.replicated_over = gradient_replicas(spec);
    placement.partial_over = spec.gradient_group;
    if (context_.faults().planted(Fault::no_gradient, context_.where().step, Phase::backward,
                                  spec.site.c_str())) {
      context_.unobserved([&] { context_.device().fill(slot.parameter->gradient(), 0); });
    }
    Value partial;
    {
      Parameter::Terms terms = slot.parameter->take_terms();
      Operation op(context_, spec.site.c_str(), "accumulate", std::move(terms.sources), terms.rows);
      // The embedding passes no gradient on, so this is all that its backward pass produces.
      partial = op.output(
          slot.gradient_name.c_str(), slot.parameter->gradient(), placement,
          {.role = RANKSCOPE_ROLE_PARAMETER_GRADIENT, .by_product = spec.site != "embedding"});
    }
    slot.gradient = slot.sharded ? reduce_scatter(context_, partial, slot.placement)
                                 : all_reduce(context_, partial, slot.placement.replicated_over);
  }
}

double Optimizer::gradient_norm() {
  Values gradients;
  for (const Slot& slot : slots_) gradients.push_back(slot.gradient.reference());
  ScopeGuard place(context_);
  place.phase(Phase::optimizer);
  Operation op(context_, site, "gradient_norm", std::move(gradients));

  kernels::Device& device = context_.device();
  const Tensor squares = device.allocate(DType::f64, std::ssize(slots_), 1);
  for (int64_t i = 0; i < squares.rows(); ++i) {
    kernels::sum_of_squares(slots_[i].gradient.data, squares.slice_rows(i, 1),
                            kernels::Write::overwrite);
  }
  // Each replica adds its fraction, so a NaN in any one of them shows.
  const std::vector<double> sums = download<double>(squares);
  double own = 0;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (planted(Fault::omit_from_norm, slots_[i].parameter->weight().site)) continue;
    own += sums[i] / context_.size(slots_[i].placement.replicated_over);
  }
  const Tensor total = upload(device, DType::f64, std::vector{own});
  all_reduce(context_, total, Group::world);

  // Rounded, so that the order of the sum above does not reach the weights.
  const auto norm =
      static_cast<float>(std::sqrt(download<double>(total).front()) / context_.loss_scale());
  norm_record_ = op.output(names::grad_norm, upload(device, DType::f32, std::vector{norm}),
                           {.replicated_over = Group::world},
                           {.role = RANKSCOPE_ROLE_OPTIMIZER_STATE, .by_product = true});
  return norm_ = norm;
}

double Optimizer::max_norm() const { return planted(Fault::no_clip) ? 0 : options_.clip; }

void Optimizer::update(double lr) {
  ScopeGuard place(context_);
  place.phase(Phase::optimizer).site(site);
  const double limit = max_norm();
  const double clipping = limit > 0 ? std::min(1.0, limit / (norm_ + 1e-6)) : 1;
  kernels::AdamWOptions adam{.lr = lr,
                             .beta1 = options_.beta1,
                             .beta2 = options_.beta2,
                             .epsilon = options_.epsilon,
                             .step = ++updates_,
                             .grad_factor = static_cast<float>(clipping / context_.loss_scale())};
  for (Slot& slot : slots_) {
    // As in Megatron, norms and biases do not decay.
    adam.weight_decay = slot.placement.rows ? options_.weight_decay : 0;
    update(slot, adam);
  }
}

void Optimizer::update(Slot& slot, const kernels::AdamWOptions& options) {
  const Value& weight = slot.parameter->weight();
  // A share is gathered from a tensor of its own; and without rounding, there is nothing to write.
  Tensor rounded;
  if (slot.sharded) {
    rounded = context_.allocate(context_.dtype(), slot.placement);
  } else if (context_.dtype() != DType::f32) {
    rounded = weight.data;
  }
  if (planted(Fault::no_update, weight.site)) {
    leave_out(slot, rounded);
  } else {
    run_adamw(slot, options, rounded);
  }
  if (slot.sharded) {
    all_gather(context_, rounded, slot.parameter->spec().gradient_group, weight.data);
  }
  if (planted(Fault::round_update)) context_.unobserved([&] { round_master(slot); });
}

void Optimizer::run_adamw(Slot& slot, const kernels::AdamWOptions& options, const Tensor& rounded) {
  const Value& weight = slot.parameter->weight();
  const auto attributes = describe_adamw(slot.parameter->spec(), options);
  Operation op(context_, site, "adamw", {slot.gradient, norm_record_, weight}, 0, attributes);
  const auto publish_state = [&](const std::string& name, const Tensor& state) {
    op.output(name.c_str(), state, slot.placement,
              {.role = RANKSCOPE_ROLE_OPTIMIZER_STATE, .by_product = true, .site = weight.site});
  };
  Tensor change;
  if (context_.observed()) {
    change = context_.allocate_like(slot.gradient.data);
    kernels::adamw_update(slot.gradient.data, options, slot.state, change);
    publish_update(op, slot, change);
  } else {
    kernels::adamw_step(slot.gradient.data, options, slot.state, rounded);
  }
  // Before the weight changes, since a non-finite moment has the inputs captured.
  publish_state(slot.first_moment_name, slot.state.first_moment);
  publish_state(slot.second_moment_name, slot.state.second_moment);
  if (change.defined()) kernels::apply_update(change, slot.state.weight, rounded);
  if (context_.dtype() != DType::f32 && !planted(Fault::round_update)) {
    publish_state(slot.master_name, slot.state.weight);
  }
}

void Optimizer::leave_out(Slot& slot, const Tensor& rounded) {
  const auto attributes = describe_holder(slot.parameter->spec(), keys::no_optimizer);
  Operation op(context_, site, "no_update", {slot.gradient, slot.parameter->weight()}, 0,
               attributes);
  const Tensor change = context_.device().zeros(DType::f32, slot.placement.row_count(),
                                                slot.placement.column_count());
  publish_update(op, slot, change);
  kernels::apply_update(change, slot.state.weight, rounded);
}

void Optimizer::publish_update(Operation& op, Slot& slot, const Tensor& change) {
  slot.origin.push_back(
      op.output(slot.update_name.c_str(), change, slot.placement, {.role = RANKSCOPE_ROLE_UPDATE})
          .reference());
}

}  // namespace rankscope::runtime
