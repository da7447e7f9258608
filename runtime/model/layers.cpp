#include "runtime/model/layers.h"

#include "formats/trace/conventions.h"
#include "kernels/ops/elementwise.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/norm.h"

namespace rankscope::runtime {

Value add(Context& context, const char* site, const Value& a, const Value& b,
          const OutputTraits& traits) {
  Operation op(context, site, "add", {a, b}, 2);
  const Tensor sum = context.allocate_like(a.data);
  kernels::add(a.data, b.data, sum);
  const bool backward = context.where().phase == RANKSCOPE_PHASE_BACKWARD;
  return op.output(backward ? trace::tensor_names::grad_input : trace::tensor_names::output, sum,
                   a.placement, traits);
}

RmsNorm::RmsNorm(Context& context, Parameter& weight, double epsilon)
    : context_(context), weight_(weight), epsilon_(static_cast<float>(epsilon)) {}

Value RmsNorm::forward(const Value& x) const {
  const Value& weight = weight_.weight();
  Operation op(context_, weight.site, "rms_norm", {x, weight}, weight.data.size());
  const Tensor y = context_.allocate_like(x.data);
  kernels::rms_norm(x.data, weight.data, epsilon_, y);
  return op.output(trace::tensor_names::output, y, x.placement);
}

Value RmsNorm::backward(const Value& x, const Value& grad, Tensor into) const {
  const Value& weight = weight_.weight();
  Operation op(context_, weight.site, "rms_norm_backward", {x, weight, grad}, weight.data.size());
  if (!into.defined()) into = context_.allocate_like(x.data);
  kernels::rms_norm_backward(x.data, weight.data, epsilon_, grad.data, into, weight_.gradient(),
                             weight_.add_term({x, grad}, x.data.size() / weight.data.size()));
  return op.output(trace::tensor_names::grad_input, into, x.placement);
}

Linear::Linear(Context& context, std::string site, Parameter& weight, Parameter* bias, Split split)
    : context_(context),
      site_(std::move(site)),
      weight_(weight),
      bias_(bias),
      split_(split),
      outputs_(with_role(*weight.spec().placement.rows, RANKSCOPE_AXIS_COLUMN)) {}

Linear::Linear(Context& context, const std::string& site, Parameters& parameters, Split split,
               int32_t operation_class)
    : Linear(context, site, parameters.at(site), parameters.find(site, trace::tensor_names::bias),
             split) {
  class_ = operation_class;
}

Value Linear::forward(const Value& x) const {
  const Value& weight = weight_.weight();
  // Of partial sums, only the first carries the bias.
  const bool biased =
      bias_ != nullptr && (split_ == Split::outputs || context_.index(Group::tp) == 0);
  const Value bias = biased ? bias_->weight() : Value();
  Operation op(context_, site_.c_str(), {"linear", class_}, {x, weight, bias}, x.data.columns());
  const Tensor y = context_.allocate(x.data.rows(), outputs_->size);
  kernels::linear(x.data, weight.data, bias.data, y);
  return op.output(trace::tensor_names::output, y,
                   {.rows = x.placement.rows,
                    .columns = outputs_,
                    .partial_over = split_ == Split::inputs ? Group::tp : Group::self});
}

Value Linear::backward(const Value& x, const Value& grad) const {
  return backward(x, grad.data, {grad});
}

Value Linear::backward(const Value& x, const Tensor& grad, const Values& grad_parts) const {
  Values sources = grad_parts;
  sources.push_back(x);
  Values inputs = sources;
  inputs.push_back(weight_.weight());
  Operation op(context_, site_.c_str(), {"linear_backward", class_}, std::move(inputs),
               grad.columns());
  const Tensor grad_x = context_.allocate_like(x.data);
  kernels::linear_backward_input(grad, weight_.weight().data, grad_x);
  if (bias_ != nullptr) bias_->add_term(grad_parts, grad.rows());
  kernels::linear_backward_weight(x.data, grad, weight_.gradient(),
                                  bias_ != nullptr ? bias_->gradient() : Tensor(),
                                  weight_.add_term(sources, grad.rows()));
  return op.output(trace::tensor_names::grad_input, grad_x,
                   {.rows = x.placement.rows,
                    .columns = x.placement.columns,
                    .partial_over = split_ == Split::outputs ? Group::tp : Group::self});
}

Mlp::Mlp(Context& context, const std::string& site, Parameters& parameters)
    : context_(context),
      act_site_(site + ".act"),
      fc1_(context, site + ".fc1", parameters, Split::outputs),
      fc2_(context, site + ".fc2", parameters, Split::inputs),
      columns_(parameters.at(site + ".fc2").spec().placement.columns) {}

Value Mlp::forward(const Batch& batch, const Value& x, Saved& saved) const {
  saved.input = enter_tp_region(context_, batch, x);
  saved.gate_up = fc1_.forward(saved.input);
  {
    Operation op(context_, act_site_.c_str(), "swiglu", {saved.gate_up});
    const Tensor y = context_.allocate(batch.rows->size, columns_->size);
    kernels::swiglu(saved.gate_up.data, y);
    saved.activated = op.output(trace::tensor_names::output, y, {batch.rows, columns_});
  }
  return leave_tp_region(context_, batch, fc2_.forward(saved.activated));
}

Value Mlp::backward(const Batch& batch, const Saved& saved, const Value& grad) const {
  Value flowing = fc2_.backward(saved.activated, enter_tp_region(context_, batch, grad));
  {
    Operation op(context_, act_site_.c_str(), "swiglu_backward", {saved.gate_up, flowing});
    const Tensor grad_gate_up = context_.allocate_like(saved.gate_up.data);
    kernels::swiglu_backward(saved.gate_up.data, flowing.data, grad_gate_up);
    flowing = op.output(trace::tensor_names::grad_input, grad_gate_up, saved.gate_up.placement);
  }
  return leave_tp_region(context_, batch, fc1_.backward(saved.input, flowing));
}

}  // namespace rankscope::runtime
