// What planted faults do to the optimizer's own tensors.
#include <cstddef>

#include "kernels/ops/elementwise.h"
#include "runtime/inject/corrupt.h"
#include "runtime/train/optimizer.h"

namespace rankscope::runtime {

bool Optimizer::planted(Fault fault, const char* at) const {
  return context_.faults().planted(fault, context_.where().step, Phase::optimizer, at);
}

void Optimizer::round_master(const Slot& slot) const {
  kernels::cast(own_part(slot, slot.parameter->weight().data), slot.state.weight);
}

void Optimizer::plant_faults() {
  if (!context_.faults().any()) return;
  const bool forgets = planted(Fault::lose_state);
  if (forgets) updates_ = 0;
  context_.unobserved([&] {
    for (Slot& slot : slots_) {
      Parameter& parameter = *slot.parameter;
      if (forgets) {
        context_.device().fill(slot.state.first_moment, 0);
        context_.device().fill(slot.state.second_moment, 0);
      }
      if (planted(Fault::inf_state, parameter.weight().site)) {
        corrupt({.fault = Fault::inf}, slot.state.second_moment, slot.placement, std::byte{0});
      }
      if (planted(Fault::round_update)) round_master(slot);
      if (planted(Fault::keep_gradients) && slot.gradient.defined()) {
        // An all-reduce has left the whole sum on every rank, and it must count only once.
        const int copies = slot.sharded ? 1 : context_.size(parameter.spec().gradient_group);
        kernels::scale(parameter.gradient(), 1 / static_cast<float>(copies), parameter.gradient());
        parameter.keep_gradient(slot.gradient);
      }
    }
  });
}

}  // namespace rankscope::runtime
