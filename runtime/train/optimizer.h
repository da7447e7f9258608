// Gradient reduction, clipping and AdamW, on fp32 master weights.
#pragma once

#include <functional>
#include <vector>

#include "kernels/ops/optimizer.h"
#include "runtime/model/parameter.h"
#include "runtime/op/operation.h"
#include "runtime/options.h"

namespace rankscope::runtime {

// The fp32 tensors that the optimizer has for each parameter.
enum class StateKind : uint8_t { weight, first_moment, second_moment, gradient };

// Returns a rank's whole piece of a parameter, row by row.
using PieceSource = std::function<std::vector<float>(const ParameterSpec&)>;

class Optimizer {
 public:
  // The moments start at zero. The weights must be loaded.
  Optimizer(Context& context, Parameters& parameters, const OptimizerOptions& options);

  void load(StateKind what, const PieceSource& source);
  // This rank's whole piece. With a distributed optimizer, this is collective over the parameter's
  // gradient group.
  [[nodiscard]] Tensor piece(StateKind what, const Parameter& parameter) const;

  // Collective over all ranks.
  [[nodiscard]] bool weights_are_finite() const;

  // The updates made so far, which Adam's bias correction counts.
  [[nodiscard]] int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

  // The norm to which this step's gradients are clipped; 0 if they are not.
  [[nodiscard]] double max_norm() const;

  // One step is these five, in order. The last is left out to skip a step.

  void plant_faults();
  void publish_weights();
  void reduce_gradients();
  // Over the whole model and without the loss scale; the same on all ranks.
  double gradient_norm();
  void update(double lr);

 private:
  static constexpr const char* site = "optimizer";

  // What this rank updates of a parameter: all of its piece, or a share with a distributed
  // optimizer.
  struct Slot {
    Parameter* parameter = nullptr;
    bool sharded = false;
    Share share;
    Placement placement;
    std::string gradient_name;
    std::string update_name;
    std::string first_moment_name;
    std::string second_moment_name;
    std::string master_name;
    kernels::AdamWState state;
    Value gradient;
    // What the current weight was computed from; nothing if it was loaded.
    Values origin;
  };

  [[nodiscard]] Slot make_slot(Parameter& parameter) const;
  static Tensor own_part(const Slot& slot, const Tensor& piece);
  static const Tensor& held(StateKind what, const Slot& slot);
  void update(Slot& slot, const kernels::AdamWOptions& options);
  // These two write the new weight to `rounded` too, if that is defined.
  void run_adamw(Slot& slot, const kernels::AdamWOptions& options, const Tensor& rounded);
  void leave_out(Slot& slot, const Tensor& rounded);
  static void publish_update(Operation& op, Slot& slot, const Tensor& change);

  [[nodiscard]] bool planted(Fault fault, const char* at = site) const;
  void round_master(const Slot& slot) const;

  Context& context_;
  OptimizerOptions options_;
  std::vector<Slot> slots_;
  int64_t updates_ = 0;
  Value norm_record_;
  double norm_ = 0;
};

}  // namespace rankscope::runtime
