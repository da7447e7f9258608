#include "runtime/train/trainer.h"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <fstream>
#include <optional>

#include "formats/trace/conventions.h"
#include "runtime/launch/launcher.h"
#include "runtime/op/collectives.h"
#include "runtime/train/checkpoints.h"
#include "runtime/train/pipeline.h"
#include "runtime/train/schedule.h"

namespace rankscope::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// Resident, without mapped files, the trace's ring among them.
std::optional<double> host_bytes() {
  int64_t size = 0;
  int64_t resident = 0;
  int64_t shared = 0;
  if (!(std::ifstream("/proc/self/statm") >> size >> resident >> shared)) return std::nullopt;
  return static_cast<double>((resident - shared) * sysconf(_SC_PAGESIZE));
}

StageOptions stage_options(Plan& plan, const Context& context) {
  const Options& options = plan.options;
  StageOptions stage{.recompute = options.recompute};
  if (options.attention_backend != "auto") {
    stage.attention_backend = {options.attention_backend, options.attention_fallback};
  }
  stage.routing.aux_loss_weight = options.model.aux_loss_coefficient.value_or(0) *
                                  options.micro_batch_size / options.global_batch_size;
  if (plan.route_like) {
    stage.routing.forced_choices = [&](const std::string& site, const std::vector<int64_t>& keys) {
      return plan.route_like->choices(context.where().step, site, keys);
    };
  }
  return stage;
}

class Trainer {
 public:
  Trainer(Context& context, Plan& plan, Progress& progress)
      : context_(context),
        plan_(plan),
        options_(plan.options),
        progress_(progress),
        parameters_(parameter_specs(plan.model.config, options_.model.vocab_multiple, plan.layout,
                                    plan.rank),
                    context),
        stage_(context, plan.model.config, parameters_, stage_options(plan, context)),
        optimizer_(context, parameters_, options_.optimizer),
        scaler_(options_.loss_scale, options_.dtype),
        saver_(context, plan, parameters_, optimizer_) {
    load_state(plan, context.faults(), optimizer_);
    // A run in another precision saves a scale of 1, which says nothing.
    if (plan.resumed && plan.resumed->loss_scale != 1) {
      scaler_.resume(plan.resumed->loss_scale, plan.resumed->steps_since_overflow);
    }
  }

  Ending run() {
    progress_.begin();
    const CheckpointOptions& checkpoint = options_.checkpoint;
    int64_t step = plan_.first_step();
    while (step < options_.steps && !stopping_) {
      const StepResult result = run_step(step++);
      progress_.step(result);
      if (!std::isfinite(result.loss)) return failure("loss", result.loss, result.step);
      if (!std::isfinite(result.grad_norm) && !result.skipped) {
        return failure("gradient norm", result.grad_norm, result.step);
      }
      const bool more = step < options_.steps && !stopping_;
      if (more && checkpoint.interval > 0 && step % checkpoint.interval == 0 && !save(step)) {
        return unsaved(step);
      }
    }
    if (!checkpoint.save_gradients.empty()) saver_.save_gradients();
    if (!checkpoint.save.empty() && !save(step)) return unsaved(step);
    const bool interrupted = step < options_.steps;
    if (interrupted) progress_.say(fmt::format("Interrupted after step {}", step - 1));
    return {.interrupted = interrupted};
  }

 private:
  static Ending failure(const char* what, double value, int64_t step) {
    return {.failure = fmt::format("the {} is {} at step {}", what,
                                   std::isnan(value) ? "NaN" : "infinite", step)};
  }

  static Ending unsaved(int64_t next_step) {
    return {.failure = fmt::format(
                "the weights are not finite {}, so they were not saved",
                next_step == 0 ? "as loaded" : fmt::format("after step {}", next_step - 1))};
  }

  [[nodiscard]] double rate_of(int64_t step) const {
    const Faults& faults = context_.faults();
    const int64_t counted =
        faults.counted_step(Fault::reset_schedule, step, Phase::optimizer, "optimizer");
    return learning_rate(options_.optimizer, counted, options_.steps) *
           faults.factor(Fault::scale_lr, step, Phase::optimizer, "optimizer");
  }

  StepResult run_step(int64_t step) {
    const auto start = Clock::now();
    ScopeGuard place(context_);
    place.step(step).enter("step", RANKSCOPE_SCOPE_STEP);
    StepResult result{.step = step,
                      .lr = rate_of(step),
                      .tokens = plan_.data->counted_tokens(data_step(context_.faults(), step)),
                      .loss_scale = scaler_.scale()};
    context_.set_loss_scale(result.loss_scale);
    if (plan_.weights_like) {
      optimizer_.load(StateKind::weight, [&](const ParameterSpec& spec) {
        return nudged_if_asked(plan_, spec, plan_.weights_like->weight(step, spec));
      });
    }
    optimizer_.plant_faults();
    optimizer_.publish_weights();
    stage_.publish_buffers();

    const DataSources sources{*plan_.data,
                              plan_.first_replica_data ? &*plan_.first_replica_data : nullptr,
                              int64_t{context_.index(Group::dp)} * options_.micro_batch_size,
                              plan_.model.config.vocab_size};
    const double token_weight = result.tokens > 0 ? 1 / static_cast<double>(result.tokens) : 0;
    result.loss = total_loss(
        run_microbatches(context_, stage_, {sources, options_.seq_length, step, token_weight}));
    optimizer_.reduce_gradients();
    result.grad_norm = optimizer_.gradient_norm();
    if (std::isfinite(result.loss) && std::isfinite(result.grad_norm)) {
      optimizer_.update(result.lr);
      scaler_.count_good_step();
    } else if (std::isfinite(result.loss) && scaler_.back_off()) {
      result.skipped = true;
      context_.forget_non_finite();
    }
    context_.device().synchronize();
    result.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    record_metrics(result);
    return result;
  }

  // The same collective settles whether to stop, so that all ranks stop after the same step.
  double total_loss(const Values& shares) {
    ScopeGuard place(context_);
    place.phase(Phase::forward);
    Operation op(context_, "loss", {"sum", RANKSCOPE_CLASS_SOFTMAX}, shares, std::ssize(shares));
    double own = 0;
    for (const Value& share : shares) own += kernels::to_floats(share.data).front();
    kernels::Device& device = context_.device();
    const Tensor sums = upload(device, DType::f64,
                               std::vector{own / plan_.layout.tp, stop_requested() ? 1.0 : 0.0});
    all_reduce(context_, sums, Group::world);
    const std::vector<double> totals = download<double>(sums);
    stopping_ = totals[1] > 0;
    const auto loss = static_cast<float>(totals[0]);
    op.output("total", upload(device, DType::f32, std::vector{loss}),
              {.replicated_over = Group::world}, {.by_product = true});
    return loss;
  }

  void record_metrics(const StepResult& result) const {
    namespace names = trace::metric_names;
    if (!context_.recorder()) return;
    context_.metric(names::loss, result.loss);
    context_.metric(names::grad_norm, result.grad_norm);
    context_.metric(names::lr, result.lr);
    context_.metric(names::tokens, static_cast<double>(result.tokens));
    context_.metric(names::seconds, result.seconds);
    context_.metric(names::live_bytes, static_cast<double>(context_.device().live_bytes()));
    context_.metric(names::peak_bytes, static_cast<double>(context_.device().peak_bytes()));
    if (const auto bytes = host_bytes()) context_.metric(names::host_bytes, *bytes);
    if (const double limit = optimizer_.max_norm(); limit > 0)
      context_.metric(names::max_grad_norm, limit);
    if (options_.dtype != DType::f16) return;
    context_.metric(names::loss_scale, result.loss_scale);
    context_.metric(names::skipped, result.skipped ? 1 : 0);
  }

  // Returns false rather than replace a good checkpoint with a useless one.
  [[nodiscard]] bool save(int64_t next_step) const {
    ScopeGuard place(context_);
    place.site("checkpoint");
    if (!optimizer_.weights_are_finite()) return false;
    saver_.save_checkpoint({.step = next_step,
                            .optimizer_steps = optimizer_.updates(),
                            .loss_scale = scaler_.scale(),
                            .steps_since_overflow = scaler_.good_steps(),
                            .seq_length = options_.seq_length,
                            .global_batch_size = options_.global_batch_size,
                            .data_path = options_.data_path,
                            .seed = options_.seed});
    progress_.say(
        fmt::format("Saved {}; the next step is {}", options_.checkpoint.save, next_step));
    return true;
  }

  Context& context_;
  Plan& plan_;
  const Options& options_;
  Progress& progress_;
  Parameters parameters_;
  Stage stage_;
  Optimizer optimizer_;
  LossScaler scaler_;
  Saver saver_;
  bool stopping_ = false;
};

}  // namespace

Ending train(Context& context, Plan& plan, Progress& progress) {
  return Trainer(context, plan, progress).run();
}

}  // namespace rankscope::runtime
