// Moves the ranks' pieces to and from whole tensors under their Hugging Face names, so that what is
// saved does not depend on the layout.
#pragma once

#include "runtime/train/optimizer.h"
#include "runtime/train/plan.h"

namespace rankscope::runtime {

// Throws InputError unless the file has both moments of every parameter.
void check_optimizer_state(const checkpoint::SafetensorsReader& file, const ModelConfig& config);

// Applies --nudge to a piece of a weight.
std::vector<float> nudged_if_asked(const Plan& plan, const ParameterSpec& spec,
                                   std::vector<float> piece);

// Each rank reads only its own pieces. Without a model folder, the weights are random.
void load_state(const Plan& plan, const Faults& faults, Optimizer& optimizer);

// Both are collective over all ranks. Rank 0 writes, holding one parameter at a time.
class Saver {
 public:
  Saver(Context& context, const Plan& plan, Parameters& parameters, const Optimizer& optimizer)
      : context_(context), plan_(plan), parameters_(parameters), optimizer_(optimizer) {}

  void save_checkpoint(const checkpoint::TrainerState& state) const;
  // Reduced over all ranks, without the loss scale, and not clipped.
  void save_gradients() const;

 private:
  using Sink = std::function<void(const std::string& tensor, std::span<float> values)>;

  // Calls `sink` on rank 0 with each whole tensor.
  void gather(StateKind what, const Sink& sink) const;

  Context& context_;
  const Plan& plan_;
  Parameters& parameters_;
  const Optimizer& optimizer_;
};

}  // namespace rankscope::runtime
