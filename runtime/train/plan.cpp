#include "runtime/train/plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "formats/base/input_error.h"
#include "formats/base/selection.h"
#include "runtime/model/config.h"
#include "runtime/train/checkpoints.h"

namespace rankscope::runtime {
namespace {

namespace fs = std::filesystem;

std::optional<kernels::Target> choose_target(const Options& options) {
  if (options.target.empty()) return std::nullopt;
  const std::optional<kernels::Target> target = kernels::find_target(options.target);
  if (target && target->sm > 0) return target;
  std::vector<std::string_view> names;
  for (const kernels::Target& known : kernels::known_targets()) {
    if (known.sm > 0) names.push_back(known.name);
  }
  throw InputError(
      fmt::format("--target {} is unknown; it takes {}", options.target, fmt::join(names, ", ")));
}

// The recorder would refuse these too, but only after an old trace had been overwritten.
void check_filters(const TraceOptions& trace) {
  const NumberList steps("--trace-steps", trace.steps);
  const NumberList ranks("--trace-ranks", trace.ranks);
  const SitePatterns sites("--trace-sites", trace.sites);
  const SitePatterns projections("--row-projections", trace.row_projection_sites);
}

void open_checkpoint(Plan& plan, const fs::path& folder) {
  plan.resumed = checkpoint::read_trainer_state(folder);
  const Options& options = plan.options;
  if (!plan.resumed) {
    throw InputError(fmt::format(
        "--load {} holds no trainer state; to start from its weights, use --model instead",
        options.checkpoint.load));
  }
  check_optimizer_state(plan.optimizer_state.emplace(folder / checkpoint::optimizer_file),
                        plan.model.config);
  const checkpoint::TrainerState& state = *plan.resumed;
  const auto require_same = [](const char* flag, int64_t saved, int64_t given) {
    if (saved == given) return;
    throw InputError(fmt::format(
        "the checkpoint was trained with {} {}, not {}, so the data would not go on where it "
        "stopped; to start again from its weights, use --model instead of --load",
        flag, saved, given));
  };
  require_same("--seq-length", state.seq_length, options.seq_length);
  require_same("--global-batch-size", state.global_batch_size, options.global_batch_size);
  if (state.step > options.steps) {
    throw InputError(fmt::format(
        "the checkpoint has done {} steps, more than --train-iters {}, which counts from step 0",
        state.step, options.steps));
  }
}

void open_model(Plan& plan) {
  const std::string& load = plan.options.checkpoint.load;
  const fs::path folder = load.empty() ? fs::path() : checkpoint::find_checkpoint(load);
  if (!load.empty() && !fs::is_directory(folder)) {
    throw InputError(fmt::format("--load {} is not an existing folder", load));
  }
  plan.model = choose_model(plan.options.model, folder);
  // Without it, TP ranks would each send the same tokens to the experts.
  plan.layout.sequence_parallel |= has_experts(plan.model.config) && plan.layout.tp > 1;
  check_layout(plan.model.config, plan.layout);
  if (!plan.model.weights.empty()) plan.weights.emplace(plan.model.weights, plan.model.config);
  if (!load.empty()) open_checkpoint(plan, folder);
  // Throws for a mix of features that no family has.
  if (!plan.options.checkpoint.save.empty()) checkpoint::to_json(plan.model.config);
}

DataLoader open_data(const Plan& plan, int dp_rank) {
  const Layout& layout = plan.layout;
  return {open_training_data(plan.options.data_path),
          {.seq_length = plan.options.seq_length,
           .global_batch_size = plan.options.global_batch_size,
           .micro_batch_size = plan.options.micro_batch_size,
           .dp = layout.dp,
           .dp_rank = dp_rank,
           .split = {layout.cp, layout.coordinates(plan.rank).cp,
                     layout.sequence_parallel ? layout.tp : 1}}};
}

void plan_faults(Plan& plan) {
  const Options& options = plan.options;
  const OptimizerOptions& optimizer = options.optimizer;
  ModelConfig& config = plan.model.config;
  const std::vector<Site> sites = list_sites(config, plan.layout);
  const InjectionTargets targets{
      .sites = sites,
      .layout = plan.layout,
      .first_step = plan.first_step(),
      .end_step = options.steps,
      .microbatches = plan.data->microbatch_count(),
      .element_bits = static_cast<int>(8 * size_of(options.dtype)),
      .recompute = options.recompute,
      .micro_batch_size = options.micro_batch_size,
      .clipped = optimizer.clip > 0,
      .scheduled = optimizer.warmup_steps > 1 || optimizer.decay_style != "constant",
      .free_routing = config.num_experts > config.experts_per_token && !plan.route_like,
      .weights_like = plan.weights_like.has_value()};
  for (const std::string& text : options.injections) {
    const Fault fault = plan.injections.emplace_back(parse_injection(text, targets)).fault;
    if (fault == Fault::same_data) plan.first_replica_data.emplace(open_data(plan, 0));
    plan.untied |= fault == Fault::untie;
  }
  if (plan.untied) config.tied_embeddings = false;
}

void open_references(Plan& plan) {
  const Options& options = plan.options;
  const Share steps{plan.first_step(), options.steps - plan.first_step()};
  if (!options.route_like.empty()) {
    if (!has_experts(plan.model.config)) {
      throw InputError("--route-like needs a model with experts");
    }
    plan.route_like.emplace(Reference::Use::routing, options, plan.model.config, steps);
  }
  if (!options.weights_like.empty()) {
    plan.weights_like.emplace(Reference::Use::weights, options, plan.model.config, steps);
  }
}

}  // namespace

Plan make_plan(Options options, std::optional<int> world_size, int rank) {
  Plan plan{.options = std::move(options), .rank = rank};
  plan.target = choose_target(plan.options);
  plan.layout = Layout::resolve(plan.options.layout, world_size);
  check_filters(plan.options.trace);
  open_model(plan);
  plan.data.emplace(open_data(plan, plan.layout.coordinates(rank).dp));
  open_references(plan);
  plan_faults(plan);
  if (!plan.options.checkpoint.save_gradients.empty() && plan.first_step() == plan.options.steps) {
    throw InputError("--save-gradients needs at least one step");
  }
  return plan;
}

}  // namespace rankscope::runtime
