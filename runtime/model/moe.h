#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/ops/moe.h"
#include "runtime/model/layers.h"
#include "runtime/op/collectives.h"

namespace rankscope::runtime {

struct RoutingOptions {
  // The load-balancing loss's coefficient, divided by the microbatches of a step on all DP ranks.
  double aux_loss_weight = 0;
  // If set, it chooses the experts of a router's tokens, top-k for each key. -1 leaves it open.
  std::function<std::vector<int32_t>(const std::string& site, const std::vector<int64_t>& keys)>
      forced_choices;
};

// A mixture of SwiGLU experts, spread over the EP group. It takes and returns values of the
// residual stream. Padding goes to no expert.
class Moe {
 public:
  // The way of this rank's tokens to their experts.
  struct Dispatch {
    Tensor slots;
    RowRoutes routes;
    AxisRef sent_rows;
    AxisRef received_rows;
    // Rows arrive by sender, then by expert. For each row in order of experts, where it arrived;
    // undefined if the two orders are the same.
    Tensor arrival;
    std::vector<int64_t> rows_per_expert;
  };

  struct Saved {
    Value input;
    Tensor logits;
    Value choices;
    Value weights;
    kernels::AuxiliaryLoss auxiliary;
    Dispatch dispatch;
    Value received;
    Tensor grouped;
    Tensor gate_up;
    Tensor activated;
    Value returned;
  };

  Moe(Context& context, const std::string& site, const ModelConfig& config, Parameters& parameters,
      const RoutingOptions& options);

  Value forward(const Value& x, Saved& saved) const;
  [[nodiscard]] Value backward(const Saved& saved, const Value& grad) const;

 private:
  void route(Saved& saved) const;
  void balance(Operation& op, const Tensor& statistics, Saved& saved) const;
  [[nodiscard]] Dispatch plan_dispatch(const Value& choices) const;
  Value dispatch(Saved& saved) const;
  Value run_experts(Saved& saved) const;
  [[nodiscard]] Value experts_backward(const Saved& saved, const Value& grad) const;
  [[nodiscard]] Value route_backward(const Saved& saved, const Value& grad_weights) const;
  [[nodiscard]] Values with_expert_weights(Values inputs) const;

  Context& context_;
  const RoutingOptions& options_;
  std::string site_;
  std::string dispatch_site_;
  std::string experts_site_;
  std::string combine_site_;
  Parameter& router_;
  std::vector<Parameter*> fc1_;
  std::vector<Parameter*> fc2_;
  kernels::RouterOrder order_;
  AxisRef expert_columns_;
  AxisRef choice_columns_;
};

}  // namespace rankscope::runtime
