// Megatron's two grids of ranks, and the sizes that they must divide.
#include <fmt/core.h>

#include <algorithm>

#include "viewer/check/rules.h"

namespace rankscope::check {
namespace {

constexpr int64_t largest_world = 1 << 20;

std::string nearest_multiples(const Size& divisor, const Size& total) {
  if (!divisor.value || !total.value || *divisor.value > INT32_MAX) return "";
  const int64_t below = *total.value / *divisor.value * *divisor.value;
  return below == 0
             ? fmt::format("The least that fits is {}.", *divisor.value)
             : fmt::format("The nearest that fit are {} and {}.", below, below + *divisor.value);
}

bool divides_freely(const Size& divisor, const Size& total, std::string_view why,
                    Findings& findings) {
  return findings.divides(divisor, total, why, nearest_multiples(divisor, total));
}

std::optional<Layout> check_world(const PlannedJob& job, Findings& findings) {
  Size world = job.world;
  if (world.above(largest_world)) world = {{}, "", {"a world of at most 1,048,576 ranks"}};
  world.label = world.value ? fmt::format("the world size {}", *world.value) : "the world size";
  const std::string source = fmt::format(" The world size comes from {}.", job.world.label);
  const Size dense = job.tp * job.cp * job.pp;
  if (!divides_freely(dense, world, "Each replica of the model takes TP x CP x PP ranks." + source,
                      findings) ||
      !world.value)
    return {};

  const bool has_experts = job.experts.value || job.ep.value != 1;
  const Size expert = has_experts ? job.etp * job.ep * job.pp : job.pp;
  const bool inherits_tp =
      job.flags.find("expert-tensor-parallel-size") == nullptr && job.tp.above(1);
  if (!findings.divides(
          expert, world,
          "Experts are shared out over each pipeline stage's ranks, in groups of expert TP x EP." +
              source,
          inherits_tp ? "Expert TP defaults to TP; set " +
                            job.flags.spelling("expert-tensor-parallel-size") + " 1, or lower EP."
                      : "Lower EP, or add ranks.")) {
    return {};
  }

  const int64_t pp = *job.pp.value;
  const int64_t stage = *world.value / pp;
  const bool pp_last = !job.flags.on("use-tp-pp-dp-mapping");
  const int64_t inner = *dense.value / pp;
  Layout layout{*world.value,
                {{"tp", *job.tp.value, 1},
                 {"cp", *job.cp.value, *job.tp.value},
                 {"dp", stage / inner, pp_last ? inner : inner * pp},
                 {"pp", pp, pp_last ? stage : inner}}};
  if (!has_experts) return layout;
  const int64_t expert_inner = *expert.value / pp;
  if (!pp_last && pp > 1 && expert_inner != inner) {
    findings.error(
        "with --use-tp-pp-dp-mapping, expert TP x EP must equal TP x CP, or the two grids have "
        "different pipeline groups");
    return {};
  }
  layout.axes.push_back({"etp", *job.etp.value, 1});
  layout.axes.push_back({"ep", *job.ep.value, *job.etp.value});
  layout.axes.push_back({"edp", stage / expert_inner, pp_last ? expert_inner : expert_inner * pp});
  return layout;
}

void check_groups(const PlannedJob& job, Findings& findings) {
  if (job.groups.absent() || job.latent_attention) return;
  if (job.groups.value && job.heads.value)
    findings.divides(job.groups, job.heads, "Each query group serves the same number of heads.");
  const bool repeats =
      job.groups.value && job.tp.above(*job.groups.value) && *job.tp.value % *job.groups.value == 0;
  const bool follows_megatron = job.is(Framework::megatron) || job.is(Framework::swift);
  if (!repeats || !follows_megatron || job.megatron_at_least(16) == false) {
    findings.divides(job.tp, job.groups, "Each TP rank holds whole query groups.", "Lower TP.");
  } else if (!job.megatron_at_least(16).has_value()) {
    findings.unsettled(fmt::format("whether {} may exceed {}, as it may from Megatron-Core 0.16",
                                   job.tp.label, job.groups.label),
                       {"Megatron-Core's version (--megatron-version)"});
  }
}

void check_context_heads(const PlannedJob& job, Findings& findings) {
  if (job.cp.value == 1) return;
  const Flags& flags = job.flags;
  Size degree = job.ulysses ? job.cp : Size{1};
  if (flags.text("context-parallel-algo").starts_with("hybrid")) {
    degree = findings.size(flags, "ulysses-degree-in-cp");
    if (degree.absent())
      findings.error(flags.text("context-parallel-algo") + " needs --ulysses-degree-in-cp");
    if (degree.absent() || !findings.divides(degree, job.cp, "The ring takes the rest of CP."))
      return;
  }
  if (const Flags::Flag* levels = flags.find("hierarchical-context-parallel-sizes");
      levels != nullptr && !levels->values.empty()) {
    Size product{1};
    for (const std::string& level : levels->values)
      product = product * Size{shell::to_integer(level), level};
    if (product.value && job.cp.value && product.value != job.cp.value) {
      findings.error(fmt::format("{} multiply to {}, not to {}", levels->spelling, *product.value,
                                 job.cp.label));
    } else if (product.above(0) && flags.text("cp-comm-type") == "a2a+p2p" &&
               shell::to_integer(levels->values[0]) > 0) {
      degree = {shell::to_integer(levels->values[0]), "the a2a level " + levels->values[0]};
    }
  }
  if (degree.value == 1) return;
  constexpr std::string_view why =
      "Ulysses (a2a) shares each TP rank's heads out over the CP group.";
  const char* advice = "Lower CP or TP, or use ring attention.";
  // MindSpeed repeats keys and values until there are enough.
  if (findings.divides(job.tp * degree, job.heads, why, advice) && !job.is(Framework::mindspeed) &&
      !job.latent_attention) {
    findings.divides(job.tp * degree, job.groups, why, advice);
  }
}

void check_model(const PlannedJob& job, Findings& findings) {
  if (findings.divides(job.tp, job.heads, "Each TP rank holds whole heads.",
                       "Choose a TP that divides the heads.")) {
    check_groups(job, findings);
    check_context_heads(job, findings);
  }
  if (!job.experts.value)
    findings.divides(job.tp, job.ffn, "Each TP rank holds an equal part of the MLP.");
  if (job.experts.absent()) {
    if (job.ep.above(1) && !job.data_only)
      findings.error(job.ep.label + " needs a model with experts",
                     "Set --num-experts, or remove it.");
    return;
  }
  // DeepSpeed lowers EP for a layer with fewer experts.
  if (job.is(Framework::deepspeed) && job.ep.above(job.experts.value.value_or(0))) return;
  const bool over_tp = job.flags.on("moe-tp-extend-ep");
  findings.divides(over_tp ? job.ep * job.tp : job.ep, job.experts,
                   "Each EP rank holds the same number of experts.");
  if (!job.experts.value) return;
  findings.divides(job.etp, job.expert_ffn,
                   "Each expert TP rank holds an equal part of an expert.");
  if (job.top_k.above(*job.experts.value))
    findings.error(fmt::format("{} is more than {}", job.top_k.label, job.experts.label));
  if (job.flags.on("moe-router-group-topk") && job.flags.on("moe-router-num-groups")) {
    const Size groups = findings.size(job.flags, "moe-router-num-groups");
    const Size chosen = findings.size(job.flags, "moe-router-group-topk");
    findings.divides(groups, job.experts, "The router's groups are of equal size.");
    if (groups.value && chosen.above(*groups.value))
      findings.error(fmt::format("{} is more than {}", chosen.label, groups.label));
  }
}

void check_length(const PlannedJob& job, Findings& findings) {
  // These pad each sample as the layout needs.
  if (job.is(Framework::swift) || job.is(Framework::rankscope) || job.data_only) return;
  const bool contiguous =
      job.is(Framework::deepspeed) || (job.is(Framework::mindspeed) && job.ulysses);
  const Size chunks = job.cp.value == 1 || contiguous ? job.cp : Size{2, "2"} * job.cp;
  if (!divides_freely(chunks, job.length,
                      contiguous ? "Each CP rank takes an equal part of a sequence."
                                 : "Each CP rank takes two of a sequence's 2 x CP equal chunks.",
                      findings))
    return;
  // With a decoder's length given, --seq-length is an encoder's.
  if (job.sequence_parallel && !job.flags.has("decoder-seq-length")) {
    divides_freely(job.tp * job.cp, job.length,
                   "Sequence parallelism splits each CP rank's tokens over TP.", findings);
  }
  const auto positions = shell::to_integer(job.flags.text("max-position-embeddings"));
  if (positions && job.length.above(*positions)) {
    findings.error(
        fmt::format("{} is more than --max-position-embeddings {}", job.length.label, *positions),
        "Raise --max-position-embeddings.");
  }
}

std::optional<int64_t> check_batch(const PlannedJob& job, const std::optional<Layout>& layout,
                                   Findings& findings) {
  if (job.flags.on("decrease-batch-size-if-needed")) return {};
  constexpr std::string_view why = "Each DP rank takes the same number of whole microbatches.";
  if (!layout) {
    if (!job.global_batch.absent())
      findings.unsettled("whether DP divides the global batch", job.world.needs);
    divides_freely(job.micro_batch, job.global_batch, why, findings);
    return {};
  }
  const Size step =
      job.micro_batch * Size{layout->size("dp"), fmt::format("DP {}", layout->size("dp"))};
  if (const Flags::Flag* ramp = job.flags.find("rampup-batch-size");
      ramp != nullptr && ramp->values.size() == 3) {
    const auto misfits = [&](const std::string& text) {
      return step.value && shell::to_integer(text).value_or(0) % *step.value != 0;
    };
    // A job that resumes after the ramp never meets these sizes.
    if (misfits(ramp->values[0]) || misfits(ramp->values[1])) {
      findings.add(
          job.flags.has("load") ? analysis::Severity::warning : analysis::Severity::error,
          fmt::format("{} does not divide the start and the increment of --rampup-batch-size",
                      step.label),
          "The job fails unless it resumes after the ramp.");
    }
  }
  if (job.global_batch.absent()) return job.from_script ? std::optional<int64_t>(1) : std::nullopt;
  if (!divides_freely(step, job.global_batch, why, findings) || !job.global_batch.value) return {};
  return *job.global_batch.value / *step.value;
}

}  // namespace

std::vector<std::vector<int64_t>> Axis::groups(int64_t world) const {
  std::vector<std::vector<int64_t>> all;
  for (int64_t first = 0; first < world; ++first) {
    if (coordinate(first) != 0) continue;
    std::vector<int64_t>& members = all.emplace_back();
    for (int64_t i = 0; i < size; ++i) members.push_back(first + i * stride);
  }
  return all;
}

int64_t Layout::size(std::string_view axis) const {
  const auto found = std::ranges::find(axes, axis, &Axis::name);
  return found == axes.end() ? 1 : found->size;
}

std::optional<Layout> check_layout(const PlannedJob& job, Findings& findings) {
  std::optional<Layout> layout = check_world(job, findings);
  check_model(job, findings);
  const std::optional<int64_t> microbatches = check_batch(job, layout, findings);
  const int64_t virtual_stages = check_pipeline(job, microbatches, findings);
  check_length(job, findings);
  if (layout) {
    layout->microbatches = microbatches;
    layout->virtual_stages = virtual_stages;
  }
  return layout;
}

}  // namespace rankscope::check
