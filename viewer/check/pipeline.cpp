#include <fmt/core.h>

#include <algorithm>

#include "viewer/check/rules.h"
#include "viewer/findings/phrases.h"

namespace rankscope::check {
namespace {

constexpr const char* first_stage = "decoder-first-pipeline-num-layers";
constexpr const char* last_stage = "decoder-last-pipeline-num-layers";
constexpr const char* layers_per_chunk = "num-layers-per-virtual-pipeline-stage";
constexpr const char* chunks_per_rank = "num-virtual-stages-per-pipeline-rank";
constexpr const char* layout_flag = "pipeline-model-parallel-layout";
constexpr std::string_view chunks_why =
    "Each virtual stage of a rank holds the same number of layers.";

// Writes out the repeats in a layout such as "Et*3|(tt|)*29,m|L". Nothing if it is malformed.
std::optional<std::string> write_out(std::string_view layout) {
  constexpr size_t longest = 1 << 16;
  std::string out;
  size_t group = 0;  // where the open parenthesis was
  size_t unit = 0;   // where what a star repeats begins
  for (size_t at = 0; at < layout.size(); ++at) {
    const char c = layout[at];
    if (c == '*') {
      const size_t end = std::min(layout.find_first_not_of("0123456789", at + 1), layout.size());
      const auto times = shell::to_integer(layout.substr(at + 1, end - at - 1));
      const std::string repeated = out.substr(std::min(unit, out.size()));
      if (!times || *times > int64_t{longest} || out.size() + *times * repeated.size() > longest)
        return {};
      out.resize(out.size() - repeated.size());
      for (int64_t i = 0; i < *times; ++i) out += repeated;
      at = end - 1;
    } else if (c == '(') {
      group = out.size();
    } else if (c == ')') {
      unit = group;
    } else if (std::string_view("EtmL|").find(c) != std::string_view::npos) {
      unit = out.size();
      out += c;
    } else if (std::string_view(",\\\"' ").find(c) == std::string_view::npos) {
      return {};
    }
  }
  return out;
}

void check_total(const PlannedJob& job, const std::string& flag, int64_t layers,
                 Findings& findings) {
  findings.unsettled("whether " + flag + " holds every layer", job.layers.needs);
  if (job.layers.value && job.layers.value != layers) {
    findings.error(fmt::format("{} holds {}, but the model has {}", flag,
                               analysis::counted(layers, "layer"), job.layers.label));
  }
}

int64_t check_written_layout(const PlannedJob& job, Findings& findings) {
  const std::string flag = job.flags.spelling(layout_flag);
  const auto layout = write_out(job.flags.text(layout_flag));
  if (!layout || layout->empty()) {
    findings.unsettled("the pipeline's layout", {"a " + flag + " of the letters E, t, m and L"});
    return 1;
  }
  check_total(job, flag, std::ranges::count(*layout, 't'), findings);
  const int64_t stages = std::ranges::count(*layout, '|') + 1;
  if (!findings.divides(job.pp, {stages, fmt::format("the {} stages of {}", stages, flag)},
                        "Each rank holds the same number of virtual stages."))
    return 1;
  return stages / *job.pp.value;
}

void check_layer_list(const PlannedJob& job, Findings& findings) {
  const Words stages = shell::split(job.flags.text("num-layer-list"), ", ");
  int64_t layers = 0;
  for (const std::string& stage : stages)
    layers += std::clamp<int64_t>(shell::to_integer(stage).value_or(0), 0, INT32_MAX);
  if (std::ssize(stages) != job.pp.value) {
    findings.error(fmt::format("--num-layer-list has {}, but {}",
                               analysis::counted(std::ssize(stages), "stage"), job.pp.label));
  }
  check_total(job, "--num-layer-list", layers, findings);
}

void check_uneven(const PlannedJob& job, const Size& chunks, Findings& findings) {
  int64_t stages = *job.pp.value;
  int64_t layers = job.layers.value.value_or(0);
  for (const char* flag : {first_stage, last_stage}) {
    const Size end = findings.size(job.flags, flag);
    if (!end.value) continue;
    findings.divides(chunks, end, chunks_why);
    --stages;
    layers -= *end.value;
  }
  findings.unsettled("whether the middle stages get equal numbers of layers", job.layers.needs);
  if (!job.layers.value) return;
  if (layers < 0 || stages < 0 || (layers == 0) != (stages == 0)) {
    findings.error(fmt::format("the first and last stages leave {} of {} for the other {} stages",
                               layers, job.layers.label, stages));
  } else if (stages > 0 &&
             findings.divides(
                 {stages, fmt::format("the number of other stages, {},", stages)},
                 {layers, fmt::format("the {} layers that the first and last leave of {}", layers,
                                      job.layers.label)},
                 "Those stages hold equal numbers of layers.")) {
    findings.divides(chunks,
                     {layers / stages, fmt::format("a middle stage's {} layers", layers / stages)},
                     chunks_why);
  }
}

int64_t check_even(const PlannedJob& job, const Size& chunks, Findings& findings) {
  Size layers = job.layers;
  for (const char* flag :
       {"account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split"}) {
    if (!job.flags.on(flag) || !layers.value) continue;
    ++*layers.value;
    layers.label += " + 1 for " + job.flags.spelling(flag);
  }
  const char* advice =
      job.is(Framework::mindspeed)
          ? "Change PP, or even the stages out with --noop-layers or --num-layer-list."
          : "Change PP, or set --decoder-first-pipeline-num-layers or "
            "--decoder-last-pipeline-num-layers.";
  const Size each = findings.size(job.flags, layers_per_chunk);
  if (!findings.divides(job.pp, layers, "Each stage holds the same number of layers.", advice) ||
      !findings.divides(job.pp * (each.absent() ? chunks : each), layers, chunks_why)) {
    return 1;
  }
  return each.value && layers.value ? *layers.value / *job.pp.value / *each.value
                                    : chunks.value.value_or(1);
}

void check_interleaving(const PlannedJob& job, std::optional<int64_t> microbatches,
                        Findings& findings) {
  const int64_t pp = *job.pp.value;
  if (pp == 1) {
    findings.error("virtual pipeline stages need more than one pipeline stage",
                   "Raise PP, or remove the virtual stages.");
    return;
  }
  if (pp == 2 && job.flags.on("no-overlap-p2p-communication")) {
    findings.error("virtual pipeline stages with --no-overlap-p2p-communication need PP above 2");
  }
  Size group = findings.size(job.flags, "microbatch-group-size-per-virtual-pipeline-stage");
  if (group.absent()) group = findings.size(job.flags, "microbatch-group-size-per-vp-stage", pp);
  if (!microbatches || !group.value) return;
  const int64_t rest = *microbatches % *group.value;
  if (*group.value < pp || *group.value > *microbatches || (rest > 0 && rest < pp)) {
    findings.error(
        fmt::format(
            "the interleaved schedule runs microbatches in groups of {} at {}, but a step has {}",
            *group.value, job.pp.label, *microbatches),
        "Make the global batch a multiple of microbatch size x DP x PP.");
  }
}

}  // namespace

int64_t check_pipeline(const PlannedJob& job, std::optional<int64_t> microbatches,
                       Findings& findings) {
  const Flags& flags = job.flags;
  bool known = job.pp.value.has_value();
  findings.unsettled("the pipeline's stages", job.pp.needs);
  for (const char* flag :
       {first_stage, last_stage, layers_per_chunk, chunks_per_rank, layout_flag, "num-layer-list",
        "account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split"}) {
    findings.unsettled("the pipeline's stages", flags.needs(flag));
    known = known && flags.needs(flag).empty();
  }
  if (!known) return 1;
  // These place layers by rules of their own.
  for (const char* flag : {"hybrid-layer-pattern", "encoder-pipeline-model-parallel-size",
                           "pipeline-model-parallel-split-rank", "pp-partition-method",
                           "standalone-embedding-stage"}) {
    if (!flags.on(flag)) continue;
    if (job.pp.above(1))
      findings.add(analysis::Severity::note,
                   "the stages' layers are not checked under " + flags.spelling(flag));
    return 1;
  }

  const Size chunks = findings.size(flags, chunks_per_rank, 1);
  int64_t virtual_stages = chunks.value.value_or(1);
  if (flags.on(layout_flag)) {
    virtual_stages = check_written_layout(job, findings);
  } else if (flags.has("num-layer-list")) {
    check_layer_list(job, findings);
  } else if (flags.on(first_stage) || flags.on(last_stage)) {
    check_uneven(job, chunks, findings);
  } else {
    virtual_stages = check_even(job, chunks, findings);
  }
  if (virtual_stages > 1) {
    check_interleaving(job, microbatches, findings);
  } else if (microbatches && job.pp.above(*microbatches)) {
    findings.add(analysis::Severity::note,
                 fmt::format("with {} a step on {} stages, each stage idles {}% of the time",
                             analysis::counted(*microbatches, "microbatch"), *job.pp.value,
                             100 * (*job.pp.value - 1) / (*microbatches + *job.pp.value - 1)),
                 "Raise the global batch, or lower PP.");
  }
  return virtual_stages;
}

}  // namespace rankscope::check
