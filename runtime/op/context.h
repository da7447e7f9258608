// What a rank computes with, and where in the run it is.
#pragma once

#include <exception>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/core/device.h"
#include "rankscope/rankscope.hpp"
#include "runtime/comm/communicator.h"
#include "runtime/inject/faults.h"
#include "runtime/op/value.h"

namespace rankscope::runtime {

// Training cannot go on, and the trace already says why.
class TrainingFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// For people: "rank 1, step 3, layers.0.attn.core (forward)".
std::string describe_place(int rank, const RankscopeWhere& where);

struct ContextOptions {
  Layout layout;
  int rank = 0;
  DType dtype = DType::f32;  // of activations and of the weights that operations read
  std::optional<kernels::Target> target;
  std::vector<Injection> injections;
  bool poison = false;  // new memory holds bytes of 0xff
  bool nudge = false;
};

class Context final : private kernels::LaunchObserver {
 public:
  Context(ContextOptions options, kernels::Device& device, Communicator& communicator,
          const Recorder& recorder);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() override;

  [[nodiscard]] kernels::Device& device() const { return device_; }
  [[nodiscard]] Communicator& communicator() const { return communicator_; }
  [[nodiscard]] const Recorder& recorder() const { return recorder_; }
  [[nodiscard]] const Layout& layout() const { return options_.layout; }
  [[nodiscard]] int rank() const { return options_.rank; }
  [[nodiscard]] DType dtype() const { return options_.dtype; }
  [[nodiscard]] const std::optional<kernels::Target>& target() const { return options_.target; }
  [[nodiscard]] int size(Group group) const { return communicator_.size(group); }
  [[nodiscard]] int index(Group group) const { return communicator_.index(group); }

  [[nodiscard]] Tensor allocate(int64_t rows, int64_t columns) const {
    return device_.allocate(dtype(), rows, columns);
  }
  [[nodiscard]] Tensor allocate(DType type, const Placement& placement) const {
    return device_.allocate(type, placement.row_count(), placement.column_count());
  }
  [[nodiscard]] Tensor allocate_like(const Tensor& other) const {
    return device_.allocate(other.dtype(), other.rows(), other.columns());
  }

  [[nodiscard]] const RankscopeWhere& where() const { return where_; }
  // The innermost place that an exception left.
  [[nodiscard]] RankscopeWhere failure_place() const;

  // Gradients are this factor times the true ones.
  [[nodiscard]] double loss_scale() const { return loss_scale_; }
  void set_loss_scale(double scale) { loss_scale_ = scale; }

  // Whether anything looks at the tensors between kernels here. If not, they need not exist.
  [[nodiscard]] bool observed() const;

  [[nodiscard]] const Faults& faults() const { return faults_; }
  // Whether the fault is planted at the current place.
  [[nodiscard]] bool planted(Fault fault) const { return faults_.planted(fault, where_); }

  // A fault's own kernels must leave no launch in the trace.
  template <typename Action>
  void unobserved(const Action& action) {
    device_.observe_launches(nullptr);
    action();
    device_.observe_launches(this, options_.target);
  }

  void metric(const char* name, double value) const;
  // At the value's site. No operation makes a buffer.
  void record_buffer(const Value& buffer);

  // The non-finite values so far were expected, so the next one counts as the first again.
  void forget_non_finite() { seen_non_finite_ = false; }

  // The rest is for Operation and the collectives.

  struct Recorded {
    RankscopeId id = 0;
    bool first_non_finite = false;
  };
  Recorded record(const RankscopeWhere& where, const Value& value, const char* name,
                  int32_t reduction, uint32_t flags = 0);
  [[nodiscard]] bool poisoned() const { return options_.poison; }
  void inject_at_start() { faults_.on_operation(where_, device_); }
  void inject_input(const Value& value);
  void inject_output(const Value& value);

 private:
  friend class ScopeGuard;

  void on_launch(const kernels::LaunchPlan& intended, const kernels::Target& target,
                 bool planned) override;

  ContextOptions options_;
  Faults faults_;
  kernels::Device& device_;
  Communicator& communicator_;
  const Recorder& recorder_;
  RankscopeWhere where_ = nowhere();
  std::optional<RankscopeWhere> failure_place_;
  std::string failure_site_;
  double loss_scale_ = 1;
  bool seen_non_finite_ = false;
};

// Moves the context to another place, until the end of the block.
class ScopeGuard {
 public:
  explicit ScopeGuard(Context& context) : context_(context), outer_(context.where_) {}
  ~ScopeGuard();

  ScopeGuard& step(int64_t step);
  ScopeGuard& microbatch(int64_t index);
  ScopeGuard& phase(Phase phase);
  ScopeGuard& site(const char* site);
  ScopeGuard& recomputation();
  // Opens a scope at the place so far. Records go inside it.
  ScopeGuard& enter(const RankscopeScope& scope);
  ScopeGuard& enter(const char* name, int32_t kind);

 private:
  Context& context_;
  RankscopeWhere outer_;
  std::optional<Scope> scope_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace rankscope::runtime
