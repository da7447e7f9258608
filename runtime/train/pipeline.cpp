#include "runtime/train/pipeline.h"

#include <algorithm>
#include <deque>

#include "runtime/op/collectives.h"

namespace rankscope::runtime {
namespace {

using MaybeMessage = std::optional<Message>;

// Microbatches enter at the back of a queue, and leave at its front after their backward pass.
class Pipeline {
 public:
  Pipeline(Context& context, const Stage& stage, const StepData& data)
      : context_(context), stage_(stage), data_(data), index_(context.index(Group::pp)) {}

  Values run() && {
    const int64_t count = data_.sources.own.microbatch_count();
    const int64_t ahead = std::min<int64_t>(context_.layout().pp - index_ - 1, count);
    for (int64_t i = 0; i < ahead; ++i) exchange(forward(exchange({}, admit())), {});

    // Neighbours send to each other at the same time here, so each send goes with a receive.
    MaybeMessage gradient;
    for (int64_t i = ahead; i < count; ++i) {
      const MaybeMessage output = forward(exchange(std::exchange(gradient, {}), admit()));
      gradient = backward(exchange(output, expect_gradient()));
    }
    exchange(gradient, {});

    for (int64_t i = 0; i < ahead; ++i) exchange(backward(exchange({}, expect_gradient())), {});
    return std::move(losses_);
  }

 private:
  struct InFlight {
    int64_t number = 0;
    Batch batch;
    Stage::Saved saved;
  };

  Value exchange(const MaybeMessage& outgoing, const MaybeMessage& incoming) {
    return swap_with_stages(context_, outgoing, incoming);
  }

  // Loads the next microbatch, whose size says how much to receive.
  MaybeMessage admit() {
    const int64_t number = admitted_++;
    queue_.push_back(
        {number, Batch(load_microbatch(context_.faults(), data_.sources, data_.step, number),
                       data_.sources.own.data(), data_.seq_length, context_)});
    if (stage_.first()) return {};
    return Message{stage_.expect_input(queue_.back().batch), index_ - 1, number, Phase::forward};
  }

  MaybeMessage expect_gradient() {
    if (stage_.last()) return {};
    const InFlight& oldest = queue_.front();
    return Message{stage_.expect_gradient(oldest.batch), index_ + 1, oldest.number,
                   Phase::backward};
  }

  [[nodiscard]] double token_weight(const Batch& batch) const {
    if (!context_.faults().planted(Fault::local_mean, data_.step, Phase::forward, "loss")) {
      return data_.token_weight;
    }
    const int64_t means = data_.sources.own.microbatch_count() * context_.size(Group::dp_cp);
    return 1 / static_cast<double>(batch.host.counted_tokens * means);
  }

  MaybeMessage forward(Value input) {
    InFlight& newest = queue_.back();
    ScopeGuard place(context_);
    place.microbatch(newest.number).phase(Phase::forward);
    place.enter("forward", RANKSCOPE_SCOPE_MICROBATCH);
    newest.batch.publish(context_);
    Value output =
        stage_.forward(newest.batch, std::move(input), token_weight(newest.batch), newest.saved);
    if (!stage_.last())
      return Message{std::move(output), index_ + 1, newest.number, Phase::forward};
    losses_.push_back(std::move(output));
    return {};
  }

  MaybeMessage backward(Value grad) {
    InFlight oldest = std::move(queue_.front());
    queue_.pop_front();
    ScopeGuard place(context_);
    place.microbatch(oldest.number).phase(Phase::backward);
    place.enter("backward", RANKSCOPE_SCOPE_MICROBATCH);
    grad = stage_.backward(oldest.batch, std::move(oldest.saved), std::move(grad));
    if (stage_.first()) return {};
    return Message{std::move(grad), index_ - 1, oldest.number, Phase::backward};
  }

  Context& context_;
  const Stage& stage_;
  const StepData& data_;
  int index_;
  int64_t admitted_ = 0;
  std::deque<InFlight> queue_;
  Values losses_;
};

}  // namespace

Values run_microbatches(Context& context, const Stage& stage, const StepData& data) {
  return Pipeline(context, stage, data).run();
}

}  // namespace rankscope::runtime
