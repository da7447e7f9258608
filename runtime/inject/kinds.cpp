#include "runtime/inject/kinds.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "formats/base/input_error.h"

namespace rankscope::runtime {
namespace {

const char* unless(bool met, const char* need) { return met ? nullptr : need; }

bool is_index_below(double value, int64_t end) {
  return value >= 0 && value < static_cast<double>(end) && value == std::floor(value);
}

int64_t last_step(const FaultRequest& it) {
  return it.injection.step.value_or(it.run.end_step - 1);
}

// Nothing if the fault is on every rank.
std::optional<Coordinates> aimed_at(const FaultRequest& it) {
  if (!it.injection.rank) return std::nullopt;
  return it.run.layout.coordinates(static_cast<int>(*it.injection.rank));
}

// The ranks of one replica must agree on the microbatch's shape.
bool hits_whole_replicas(const FaultRequest& it) {
  return !it.injection.rank || it.run.layout.dp == it.run.layout.world_size();
}

bool starts_with_the_run(const FaultRequest& it) {
  return it.injection.first_step() == it.run.first_step;
}

const char* needs_bit(const FaultRequest& it) {
  return unless(is_index_below(it.injection.value, it.run.element_bits),
                "a bit that the run's dtype has, counted from 0");
}

const char* needs_amount(const FaultRequest& it) {
  return unless(it.injection.value > 0 && it.injection.value <= 1e9,
                "a value above 0 and up to 1e9");
}

const char* needs_factor(const FaultRequest& it) {
  return unless(it.injection.value >= 0 && it.injection.value != 1,
                "a value that is neither negative nor 1");
}

const char* needs_time_to_grow(const FaultRequest& it) {
  return last_step(it) > it.injection.first_step() ? needs_factor(it) : "at least two steps";
}

const char* needs_padding(const FaultRequest& it) {
  return unless(it.site.name != "optimizer" && !it.site.name.ends_with("moe.experts"),
                "a site whose rows include padding");
}

const char* needs_kernel(const FaultRequest& it) {
  return unless(it.site.name != "batch", "a site that launches a kernel");
}

const char* needs_collective(const FaultRequest& it) {
  const bool backward = it.injection.phase == Phase::backward;
  return unless(backward ? it.site.backward_collective : it.site.forward_collective,
                "a site that makes a collective in this phase and layout");
}

const char* needs_cp(const FaultRequest& it) {
  return unless(it.run.layout.cp > 1, "--cp above 1");
}

const char* needs_cp_offset(const FaultRequest& it) {
  const std::optional<Coordinates> at = aimed_at(it);
  return unless(at ? at->cp > 0 : it.run.layout.cp > 1,
                "a rank that is not the first of its CP group");
}

const char* needs_replicas(const FaultRequest& it) {
  return unless(it.run.layout.dp > 1 && hits_whole_replicas(it),
                "--dp above 1, and no rank=R unless DP is the only parallelism");
}

const char* needs_sample(const FaultRequest& it) {
  const int dp = it.run.layout.dp;
  if (!is_index_below(it.injection.value, it.run.microbatches * it.run.micro_batch_size * dp)) {
    return "a sample of the global batch, counted from 0";
  }
  const int64_t reader = static_cast<int64_t>(it.injection.value) / it.run.micro_batch_size % dp;
  const std::optional<Coordinates> at = aimed_at(it);
  return unless(!at || at->dp == reader, "a rank that reads that sample");
}

const char* needs_late_start(const FaultRequest& it) {
  return unless(it.injection.first_step() > 0, "--load, or from=S after step 0");
}

const char* needs_data_to_repeat(const FaultRequest& it) {
  return hits_whole_replicas(it) ? needs_late_start(it)
                                 : "no rank=R unless DP is the only parallelism";
}

const char* needs_schedule(const FaultRequest& it) {
  return it.run.scheduled ? needs_late_start(it) : "a learning rate that warms up or decays";
}

const char* needs_parameters(const FaultRequest& it) {
  return unless(it.site.weights != Site::Weights::none, "a site with parameters");
}

const char* needs_accumulation(const FaultRequest& it) {
  return unless(it.site.weights != Site::Weights::none && it.run.microbatches > 1,
                "a site with parameters, and more than one microbatch on each rank");
}

const char* needs_earlier_gradients(const FaultRequest& it) {
  return unless(last_step(it) > it.run.first_step, "a step after the run's first");
}

const char* needs_earlier_updates(const FaultRequest& it) {
  return unless(last_step(it) > 0, "a step after step 0");
}

const char* needs_16_bits(const FaultRequest& it) {
  return unless(it.run.element_bits == 16, "--bf16 or --fp16");
}

const char* needs_clipping(const FaultRequest& it) {
  return unless(it.run.clipped, "--clip-grad above 0");
}

const char* needs_shards(const FaultRequest& it) {
  const std::optional<Coordinates> at = aimed_at(it);
  if (it.site.weights != Site::Weights::split || it.run.layout.tp == 1) {
    return "--tp above 1, and a site whose weight it splits";
  }
  if (at && at->tp == 0) return "a rank that is not the first of its TP group";
  return unless(starts_with_the_run(it) && !it.run.weights_like,
                "the run's first step, and no --weights-like");
}

const char* needs_tying(const FaultRequest& it) {
  if (it.site.weights != Site::Weights::none) return "a model with tied embeddings";
  return unless(
      !it.injection.rank && !it.injection.step && starts_with_the_run(it) && !it.run.weights_like,
      "every rank and step, and no --weights-like");
}

const char* needs_other_frequencies(const FaultRequest& it) {
  return it.injection.pass ? "every pass" : needs_factor(it);
}

const char* needs_free_routing(const FaultRequest& it) {
  return unless(it.run.free_routing, "more experts than a token takes, and no --route-like");
}

constexpr Phase data = Phase::data;
constexpr Phase forward = Phase::forward;
constexpr Phase backward = Phase::backward;
constexpr Phase optimizer = Phase::optimizer;

constexpr auto kinds = std::to_array<FaultKind>({
    {"nan", Fault::nan},
    {"inf", Fault::inf},
    {"scale", Fault::scale, {}, {}, {}, "a factor"},
    {"grow", Fault::grow, needs_time_to_grow, {}, {}, "a factor for each step"},
    {"bitflip", Fault::bitflip, needs_bit, {}, {}, "a bit number", 0},
    {"swap-rows", Fault::swap_rows},
    {"garbage", Fault::garbage},
    {"nan-padding", Fault::nan_padding, needs_padding},
    {"unwritten", Fault::unwritten},
    {"bad-grid", Fault::bad_grid, needs_kernel},
    {"segv", Fault::segv},
    {"kill", Fault::kill},
    {"hang", Fault::hang},
    {"delay", Fault::delay, needs_amount, {}, {}, "milliseconds", 100},
    {"oom", Fault::oom},
    {"leak", Fault::leak, needs_amount, {}, {}, "MiB", 1},
    {"skip-collective", Fault::skip_collective, needs_collective},
    {"double-collective", Fault::double_collective, needs_collective},
    {"short-collective", Fault::short_collective, needs_collective},
    {"local-boundaries", Fault::local_boundaries, needs_cp, "batch"},
    {"same-data", Fault::same_data, needs_replicas, "batch"},
    {"other-data", Fault::other_data, {}, "batch"},
    {"shift-labels", Fault::shift_labels, needs_cp, "batch"},
    {"bad-sample", Fault::bad_sample, needs_sample, "batch", data, "a sample's number"},
    {"replay-data", Fault::replay_data, needs_data_to_repeat, "batch"},
    {"merge-sequences", Fault::merge_sequences, {}, "attn.core", forward},
    {"local-positions", Fault::local_positions, needs_cp_offset, "attn.rope", forward},
    {"wrong-buffer", Fault::wrong_buffer, needs_other_frequencies, "attn.rope", forward, "a factor",
     0.5},
    {"collapse-router", Fault::collapse_router, needs_free_routing, "moe.router", forward},
    {"local-mean", Fault::local_mean, {}, "loss", forward},
    {"wipe-accumulation", Fault::wipe_accumulation, needs_accumulation, {}, backward},
    {"no-gradient", Fault::no_gradient, needs_parameters, {}, backward},
    {"omit-from-norm", Fault::omit_from_norm, needs_parameters, {}, optimizer},
    {"no-update", Fault::no_update, needs_parameters, {}, optimizer},
    {"inf-state", Fault::inf_state, needs_parameters, {}, optimizer},
    {"round-update", Fault::round_update, needs_16_bits, "optimizer"},
    {"keep-gradients", Fault::keep_gradients, needs_earlier_gradients, "optimizer"},
    {"scale-lr", Fault::scale_lr, needs_factor, "optimizer", optimizer, "a factor"},
    {"reset-schedule", Fault::reset_schedule, needs_schedule, "optimizer"},
    {"no-clip", Fault::no_clip, needs_clipping, "optimizer"},
    {"lose-state", Fault::lose_state, needs_earlier_updates, "optimizer"},
    {"equal-shards", Fault::equal_shards, needs_shards, {}, optimizer},
    {"untie", Fault::untie, needs_tying, "lm_head", optimizer},
});

}  // namespace

const FaultKind& find_fault_kind(std::string_view name) {
  const auto* kind = std::ranges::find(kinds, name, &FaultKind::name);
  if (kind != kinds.end()) return *kind;
  std::vector<std::string_view> names(kinds.size());
  std::ranges::transform(kinds, names.begin(), &FaultKind::name);
  throw InputError(
      fmt::format("the fault '{}' is unknown; the faults are {}", name, fmt::join(names, ", ")));
}

}  // namespace rankscope::runtime
