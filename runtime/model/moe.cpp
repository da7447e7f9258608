#include "runtime/model/moe.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "formats/trace/conventions.h"
#include "kernels/ops/elementwise.h"
#include "kernels/ops/linear.h"

namespace rankscope::runtime {
namespace {

std::vector<Tensor> weights_of(const std::vector<Parameter*>& parameters) {
  std::vector<Tensor> tensors(parameters.size());
  std::ranges::transform(parameters, tensors.begin(),
                         [](const Parameter* each) { return each->weight().data; });
  return tensors;
}

void add_weight_gradients(const std::vector<Parameter*>& parameters, const Values& sources,
                          const std::vector<int64_t>& rows, const Tensor& x, const Tensor& grad) {
  std::vector<Tensor> gradients;
  auto write = kernels::Write::overwrite;
  for (size_t i = 0; i < parameters.size(); ++i) {
    gradients.push_back(parameters[i]->gradient());
    write = parameters[i]->add_term(sources, rows[i]);
  }
  kernels::grouped_linear_backward_weight(x, grad, rows, gradients, write);
}

// `counts` has the same number of entries for each member.
std::vector<int64_t> rows_per_member(const std::vector<int32_t>& counts, int members) {
  std::vector<int64_t> rows(members);
  for (size_t i = 0; i < counts.size(); ++i) rows[i / (counts.size() / members)] += counts[i];
  return rows;
}

Tensor group_by_expert(const Context& context, const Moe::Dispatch& dispatch, const Tensor& rows) {
  if (!dispatch.arrival.defined()) return rows;
  Tensor grouped = context.allocate_like(rows);
  kernels::gather_rows(rows, dispatch.arrival, grouped);
  return grouped;
}

Tensor group_by_sender(const Context& context, const Moe::Dispatch& dispatch, const Tensor& rows) {
  if (!dispatch.arrival.defined()) return rows;
  Tensor ungrouped = context.allocate_like(rows);
  kernels::scatter_rows(rows, dispatch.arrival, ungrouped);
  return ungrouped;
}

// A bias that no healthy logit overcomes.
Tensor favour_first(const Context& context, int64_t favoured, int64_t experts) {
  std::vector<float> bias(experts);
  std::fill_n(bias.begin(), favoured, 64.0F);
  return kernels::from_floats(context.device(), context.dtype(), 1, experts, bias);
}

}  // namespace

Moe::Moe(Context& context, const std::string& site, const ModelConfig& config,
         Parameters& parameters, const RoutingOptions& options)
    : context_(context),
      options_(options),
      site_(site),
      dispatch_site_(site + ".dispatch"),
      experts_site_(site + ".experts"),
      combine_site_(site + ".combine"),
      router_(parameters.at(site + ".router")),
      order_(config.norm_topk_prob ? kernels::RouterOrder::top_k_then_softmax
                                   : kernels::RouterOrder::softmax_then_top_k),
      expert_columns_(whole_axis(RANKSCOPE_AXIS_COLUMN, config.num_experts)),
      choice_columns_(whole_axis(RANKSCOPE_AXIS_COLUMN, config.experts_per_token)) {
  const Share own = share_of(config.num_experts, context.layout().ep, context.index(Group::ep));
  for (int64_t expert = own.start; expert < own.start + own.length; ++expert) {
    fc1_.push_back(&parameters.at(experts_site_, fmt::format("expert.{}.fc1.weight", expert)));
    fc2_.push_back(&parameters.at(experts_site_, fmt::format("expert.{}.fc2.weight", expert)));
  }
}

void Moe::route(Saved& saved) const {
  const Value& x = saved.input;
  const Value& weight = router_.weight();
  Operation op(context_, weight.site, {"route", RANKSCOPE_CLASS_SOFTMAX}, {x, weight},
               x.data.columns());
  kernels::Device& device = context_.device();
  const int64_t tokens = x.data.rows();
  const int64_t experts = expert_columns_->size;
  // Rounded to 16 bits, logits would often tie.
  saved.logits = device.allocate(DType::f32, tokens, experts);
  const Tensor bias = context_.planted(Fault::collapse_router)
                          ? favour_first(context_, choice_columns_->size, experts)
                          : Tensor();
  kernels::linear(x.data, weight.data, bias, saved.logits);

  const AxisRef& rows = x.placement.rows;
  const std::vector<int64_t> keys = rows->global_indices();
  std::vector<int32_t> real(keys.size());
  std::ranges::transform(keys, real.begin(), [](int64_t key) { return key >= 0 ? 1 : 0; });
  const Tensor forced = options_.forced_choices
                            ? upload(device, DType::i32, options_.forced_choices(weight.site, keys),
                                     choice_columns_->size)
                            : Tensor();
  const kernels::Routing routing{
      device.allocate(DType::i32, tokens, choice_columns_->size),
      device.allocate(DType::f32, tokens, experts), device.allocate(DType::f32, tokens, 1),
      options_.aux_loss_weight != 0 ? device.allocate(DType::f32, 2, experts) : Tensor()};
  kernels::route(saved.logits, order_, kernels::from_ints(device, real), forced, routing);

  saved.choices = op.output(trace::tensor_names::choices, routing.choices, {rows, choice_columns_},
                            {.role = RANKSCOPE_ROLE_CHOICE});
  op.output(trace::tensor_names::margin, routing.margins, {rows},
            {.row_projections = true, .by_product = true});
  saved.weights = op.output(trace::tensor_names::output, routing.weights, {rows, expert_columns_});
  if (routing.statistics.defined()) balance(op, routing.statistics, saved);
}

void Moe::balance(Operation& op, const Tensor& statistics, Saved& saved) const {
  kernels::Device& device = context_.device();
  const Tensor counts = device.allocate(DType::f32, 1, statistics.columns());
  device.copy(statistics.slice_rows(0, 1), counts);
  all_reduce(context_, counts, Group::tp_cp);
  const std::vector<float> chosen = kernels::to_floats(counts);
  const auto top_k = static_cast<double>(choice_columns_->size);
  const double tokens = std::max(std::accumulate(chosen.begin(), chosen.end(), 0.0) / top_k, 1.0);
  const double factor =
      options_.aux_loss_weight * static_cast<double>(chosen.size()) / (top_k * tokens * tokens);
  saved.auxiliary = {counts, static_cast<float>(factor)};
  const Tensor loss = device.allocate(DType::f32, 1, 1);
  kernels::auxiliary_loss(statistics, saved.auxiliary, loss);
  op.output("aux_loss", loss, {.partial_over = Group::tp_dp_cp}, {.by_product = true});
}

Moe::Dispatch Moe::plan_dispatch(const Value& choices) const {
  kernels::Device& device = context_.device();
  Dispatch plan{.slots = context_.allocate_like(choices.data)};
  const Tensor sources = device.allocate(DType::i32, choices.data.size(), 1);
  const Tensor counts = device.allocate(DType::i32, expert_columns_->size, 1);
  kernels::sort_by_expert(choices.data, plan.slots, sources, counts);

  const int members = context_.size(Group::ep);
  const std::vector<int32_t> sent = kernels::to_ints(counts);
  const std::vector<int32_t> received = kernels::to_ints(all_to_all(context_, counts, Group::ep));
  plan.routes = {rows_per_member(sent, members), rows_per_member(received, members)};

  // The keys travel with the rows, so that an expert's rank can say which tokens it holds.
  const Axis& rows = *choices.placement.rows;
  const std::vector<int64_t> token_keys = rows.global_indices();
  const std::vector<int32_t> tokens = kernels::to_ints(sources);
  std::vector<int64_t> keys;
  for (size_t expert = 0; expert < sent.size(); ++expert) {
    for (int32_t i = 0; i < sent[expert]; ++i) {
      keys.push_back(token_keys[tokens[keys.size()]] | RANKSCOPE_TOKEN_KEY(expert + 1, 0, 0));
    }
  }
  const Tensor arrived =
      all_to_all(context_, upload(device, DType::i64, keys), Group::ep, plan.routes);
  plan.sent_rows = indexed_axis(RANKSCOPE_AXIS_TOKEN, rows.extent, std::move(keys));
  plan.received_rows = indexed_axis(RANKSCOPE_AXIS_TOKEN, rows.extent, download<int64_t>(arrived));

  const size_t own_experts = fc1_.size();
  std::vector<int32_t> starts(received.size());
  std::exclusive_scan(received.begin(), received.end(), starts.begin(), 0);
  std::vector<int32_t> arrival;
  plan.rows_per_expert.resize(own_experts);
  for (size_t expert = 0; expert < own_experts; ++expert) {
    for (size_t run = expert; run < received.size(); run += own_experts) {
      for (int32_t i = 0; i < received[run]; ++i) arrival.push_back(starts[run] + i);
      plan.rows_per_expert[expert] += received[run];
    }
  }
  if (members > 1 && own_experts > 1) plan.arrival = kernels::from_ints(device, arrival);
  return plan;
}

Value Moe::dispatch(Saved& saved) const {
  const Value& x = saved.input;
  Operation op(context_, dispatch_site_.c_str(), "permute", {x, saved.choices});
  saved.dispatch = plan_dispatch(saved.choices);
  const AxisRef& rows = saved.dispatch.sent_rows;
  const Tensor permuted = context_.allocate(rows->size, x.data.columns());
  kernels::permute(x.data, saved.dispatch.slots, permuted);
  return op.output(trace::tensor_names::output, permuted, {rows, x.placement.columns},
                   {.row_projections = true});
}

Values Moe::with_expert_weights(Values inputs) const {
  for (size_t i = 0; i < fc1_.size(); ++i) {
    inputs.push_back(fc1_[i]->weight());
    inputs.push_back(fc2_[i]->weight());
  }
  return inputs;
}

Value Moe::run_experts(Saved& saved) const {
  const Value& x = saved.received;
  const int64_t width = fc2_.front()->weight().data.columns();
  Operation op(context_, experts_site_.c_str(), "experts", with_expert_weights({x, saved.choices}),
               x.data.columns() + width);
  const std::vector<int64_t>& counts = saved.dispatch.rows_per_expert;
  saved.grouped = group_by_expert(context_, saved.dispatch, x.data);
  saved.gate_up = context_.allocate(x.data.rows(), 2 * width);
  saved.activated = context_.allocate(x.data.rows(), width);
  const Tensor y = context_.allocate_like(x.data);
  kernels::grouped_linear(saved.grouped, counts, weights_of(fc1_), saved.gate_up);
  kernels::swiglu(saved.gate_up, saved.activated);
  kernels::grouped_linear(saved.activated, counts, weights_of(fc2_), y);
  return op.output(trace::tensor_names::output, group_by_sender(context_, saved.dispatch, y),
                   x.placement, {.row_projections = true});
}

Value Moe::forward(const Value& x, Saved& saved) const {
  saved.input = x;
  route(saved);
  const Value permuted = dispatch(saved);
  const Dispatch& plan = saved.dispatch;
  saved.received = all_to_all(context_, dispatch_site_.c_str(), permuted, Group::ep, plan.routes,
                              plan.received_rows);
  saved.returned = all_to_all(context_, combine_site_.c_str(), run_experts(saved), Group::ep,
                              plan.routes.reversed(), plan.sent_rows);

  Operation op(context_, combine_site_.c_str(), "unpermute",
               {saved.returned, saved.weights, saved.choices}, choice_columns_->size);
  const Tensor y = context_.allocate_like(x.data);
  kernels::unpermute(saved.returned.data, plan.slots, saved.choices.data, saved.weights.data, y);
  return op.output(trace::tensor_names::output, y, x.placement, {.row_projections = true});
}

Value Moe::experts_backward(const Saved& saved, const Value& grad) const {
  const Values sources = {saved.received, grad, saved.choices};
  Operation op(context_, experts_site_.c_str(), "experts_backward", with_expert_weights(sources),
               grad.data.columns() + saved.gate_up.columns());
  const std::vector<int64_t>& counts = saved.dispatch.rows_per_expert;
  const Tensor grad_y = group_by_expert(context_, saved.dispatch, grad.data);
  const Tensor grad_activated = context_.allocate_like(saved.activated);
  const Tensor grad_gate_up = context_.allocate_like(saved.gate_up);
  const Tensor grad_x = context_.allocate_like(grad.data);
  kernels::grouped_linear_backward_input(grad_y, counts, weights_of(fc2_), grad_activated);
  add_weight_gradients(fc2_, sources, counts, saved.activated, grad_y);
  kernels::swiglu_backward(saved.gate_up, grad_activated, grad_gate_up);
  kernels::grouped_linear_backward_input(grad_gate_up, counts, weights_of(fc1_), grad_x);
  add_weight_gradients(fc1_, sources, counts, saved.grouped, grad_gate_up);
  return op.output(trace::tensor_names::grad_input,
                   group_by_sender(context_, saved.dispatch, grad_x), grad.placement,
                   {.row_projections = true});
}

Value Moe::route_backward(const Saved& saved, const Value& grad_weights) const {
  const Value& x = saved.input;
  const Value& weight = router_.weight();
  kernels::AuxiliaryLoss auxiliary = saved.auxiliary;
  auxiliary.factor *= static_cast<float>(context_.loss_scale());
  const std::array attributes = {attribute("aux_loss_factor", auxiliary.factor)};
  Operation op(context_, weight.site, {"route_backward", RANKSCOPE_CLASS_SOFTMAX},
               {x, weight, saved.choices, grad_weights}, expert_columns_->size, attributes);
  const Tensor grad_logits = context_.allocate_like(saved.logits);
  kernels::route_backward(saved.logits, order_, saved.choices.data, grad_weights.data, auxiliary,
                          grad_logits);
  const Tensor grad_x = context_.allocate_like(x.data);
  kernels::linear_backward_input(grad_logits, weight.data, grad_x);
  kernels::linear_backward_weight(
      x.data, grad_logits, router_.gradient(), {},
      router_.add_term({x, weight, saved.choices, grad_weights}, x.data.rows()));
  return op.output(trace::tensor_names::grad_input, grad_x, x.placement);
}

Value Moe::backward(const Saved& saved, const Value& grad) const {
  const Dispatch& plan = saved.dispatch;
  Value rows;
  Value grad_weights;
  {
    Operation op(context_, combine_site_.c_str(), "unpermute_backward",
                 {saved.returned, saved.weights, saved.choices, grad}, grad.data.columns());
    const Tensor by_row = context_.allocate_like(saved.returned.data);
    const Tensor by_weight = context_.allocate_like(saved.weights.data);
    kernels::unpermute_backward(saved.returned.data, plan.slots, saved.choices.data,
                                saved.weights.data, grad.data, by_row, by_weight);
    rows = op.output(trace::tensor_names::grad_input, by_row, saved.returned.placement);
    grad_weights = op.output("grad_probabilities", by_weight, saved.weights.placement);
  }
  rows =
      all_to_all(context_, combine_site_.c_str(), rows, Group::ep, plan.routes, plan.received_rows);
  rows = all_to_all(context_, dispatch_site_.c_str(), experts_backward(saved, rows), Group::ep,
                    plan.routes.reversed(), plan.sent_rows);
  Value through_experts;
  {
    Operation op(context_, dispatch_site_.c_str(), "permute_backward", {rows, saved.choices},
                 choice_columns_->size);
    const Tensor grad_x = context_.allocate_like(saved.input.data);
    kernels::permute_backward(rows.data, plan.slots, grad_x);
    through_experts = op.output(trace::tensor_names::grad_input, grad_x, saved.input.placement,
                                {.row_projections = true});
  }
  return add(context_, site_.c_str(), through_experts, route_backward(saved, grad_weights));
}

}  // namespace rankscope::runtime
