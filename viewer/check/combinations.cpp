#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "viewer/check/rules.h"
#include "viewer/check/shell/conditions.h"

namespace rankscope::check {
namespace {

using shell::Truth;

constexpr unsigned bit(Framework framework) { return 1U << static_cast<unsigned>(framework); }
constexpr unsigned megatron = bit(Framework::megatron);
constexpr unsigned mindspeed = bit(Framework::mindspeed);
constexpr unsigned core = megatron | bit(Framework::swift);
constexpr unsigned all = core | mindspeed;

// A rule is broken when all its terms hold. A term is FLAG (it is on), FLAG=A|B (it has one of
// these values), FLAG>1, or `experts`; ! before it turns it round.
struct FlagRule {
  unsigned frameworks;
  std::string_view terms;
  std::string_view message;
};

// From Megatron-LM's validate_args, TransformerConfig and MoELayer, and from MindSpeed-LLM's
// features.
constexpr FlagRule rules[] = {
    {all | bit(Framework::rankscope), "fp16 bf16", "--fp16 and --bf16 exclude each other"},
    {all, "experts tensor-model-parallel-size>1 !sequence-parallel",
     "training experts with TP above 1 needs --sequence-parallel"},
    {all, "tp-comm-overlap !sequence-parallel", "--tp-comm-overlap needs --sequence-parallel"},
    {all, "tp-comm-overlap sequence-parallel !tensor-model-parallel-size>1",
     "--tp-comm-overlap needs TP above 1, without which sequence parallelism is switched off"},
    {all, "overlap-param-gather !overlap-grad-reduce",
     "--overlap-param-gather needs --overlap-grad-reduce"},
    {all,
     "overlap-param-gather !use-distributed-optimizer !use-megatron-fsdp !use-custom-fsdp "
     "!optimizer=muon|dist_muon",
     "--overlap-param-gather needs --use-distributed-optimizer"},
    {all, "overlap-param-gather-with-optimizer-step !overlap-param-gather",
     "--overlap-param-gather-with-optimizer-step needs --overlap-param-gather"},
    {all, "recompute-granularity=full !recompute-activations !recompute-method",
     "--recompute-granularity full needs --recompute-method uniform or block"},
    {all,
     "recompute-granularity=full !recompute-activations recompute-method !recompute-num-layers",
     "--recompute-granularity full needs --recompute-num-layers"},
    {all, "recompute-granularity=selective recompute-method",
     "--recompute-method needs --recompute-granularity full"},
    {core, "recompute-granularity=selective !recompute-method recompute-num-layers",
     "--recompute-num-layers needs --recompute-granularity full"},
    {core, "moe-layer-recompute recompute-granularity=full",
     "--moe-layer-recompute and --recompute-granularity full exclude each other"},
    {all, "distribute-saved-activations !tensor-model-parallel-size>1",
     "--distribute-saved-activations needs TP above 1"},
    {all, "distribute-saved-activations !recompute-granularity=full",
     "--distribute-saved-activations needs --recompute-granularity full"},
    {all, "distribute-saved-activations sequence-parallel",
     "--distribute-saved-activations and --sequence-parallel exclude each other"},
    {all, "fp16-lm-cross-entropy !fp16", "--fp16-lm-cross-entropy needs --fp16"},
    {all, "train-iters train-samples", "--train-iters and --train-samples exclude each other"},
    {megatron | mindspeed, "lr-warmup-fraction lr-warmup-iters",
     "--lr-warmup-fraction and --lr-warmup-iters exclude each other"},
    {megatron, "mock-data data-path", "--mock-data and --data-path exclude each other"},

    {core, "context-parallel-size>1 transformer-impl=local",
     "context parallelism needs TransformerEngine's attention, not --transformer-impl local"},
    {megatron, "context-parallel-size>1 use-legacy-models",
     "context parallelism does not work with --use-legacy-models"},
    {core, "cp-comm-type=a2a+p2p !hierarchical-context-parallel-sizes",
     "--cp-comm-type a2a+p2p needs --hierarchical-context-parallel-sizes"},
    {mindspeed, "context-parallel-size>1 position-embedding-type=alibi",
     "context parallelism does not work with ALiBi"},
    {mindspeed, "num-layer-list num-layers-per-virtual-pipeline-stage",
     "--num-layer-list and virtual pipeline stages exclude each other"},
    {core, "num-layers-per-virtual-pipeline-stage num-virtual-stages-per-pipeline-rank",
     "virtual pipeline stages are set twice: by their layers and by their number"},
    {megatron, "pipeline-model-parallel-layout num-layers-per-virtual-pipeline-stage",
     "--pipeline-model-parallel-layout already sets the virtual stages"},
    {core, "num-layers-per-virtual-pipeline-stage decoder-first-pipeline-num-layers",
     "uneven stages need --num-virtual-stages-per-pipeline-rank in place of "
     "--num-layers-per-virtual-pipeline-stage"},
    {core,
     "num-layers-per-virtual-pipeline-stage decoder-last-pipeline-num-layers "
     "!decoder-first-pipeline-num-layers",
     "uneven stages need --num-virtual-stages-per-pipeline-rank in place of "
     "--num-layers-per-virtual-pipeline-stage"},
    {core, "use-torch-fsdp2 pipeline-model-parallel-size>1",
     "--use-torch-fsdp2 does not work with pipeline parallelism"},
    {core, "use-torch-fsdp2 expert-model-parallel-size>1",
     "--use-torch-fsdp2 does not work with expert parallelism"},
    {core, "use-torch-fsdp2 use-distributed-optimizer",
     "--use-torch-fsdp2 and --use-distributed-optimizer exclude each other"},
    {core, "defer-embedding-wgrad-compute !pipeline-model-parallel-size>1",
     "--defer-embedding-wgrad-compute needs PP above 1"},
    {megatron, "optimizer-cpu-offload !use-precision-aware-optimizer",
     "--optimizer-cpu-offload needs --use-precision-aware-optimizer"},
    {megatron, "multi-latent-attention group-query-attention",
     "--multi-latent-attention and --group-query-attention exclude each other"},
    {core, "moe-enable-deepep !moe-token-dispatcher-type=flex",
     "--moe-enable-deepep needs --moe-token-dispatcher-type flex"},
    {core, "moe-pad-expert-input-to-capacity !moe-expert-capacity-factor",
     "--moe-pad-expert-input-to-capacity needs --moe-expert-capacity-factor"},
    {megatron,
     "moe-shared-expert-overlap moe-shared-expert-intermediate-size "
     "!moe-token-dispatcher-type=alltoall|flex",
     "--moe-shared-expert-overlap needs --moe-token-dispatcher-type alltoall"},
    {megatron, "moe-router-enable-expert-bias !moe-router-score-function=sigmoid|sqrtsoftplus",
     "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"},
    {megatron,
     "experts moe-router-topk=1 !moe-router-pre-softmax "
     "!moe-router-score-function=sigmoid|sqrtsoftplus !moe-router-load-balancing-type=sinkhorn",
     "--moe-router-topk 1 needs --moe-router-pre-softmax: a softmax over one expert gives the "
     "router no gradient"},
    {core, "overlap-moe-expert-parallel-comm !expert-model-parallel-size>1",
     "--overlap-moe-expert-parallel-comm needs EP above 1"},
    {core, "overlap-moe-expert-parallel-comm recompute-granularity=full",
     "--overlap-moe-expert-parallel-comm and --recompute-granularity full exclude each other"},
    {core, "overlap-moe-expert-parallel-comm moe-shared-expert-overlap",
     "--overlap-moe-expert-parallel-comm and --moe-shared-expert-overlap exclude each other"},
};

Truth holds(const PlannedJob& job, std::string_view term) {
  if (term.starts_with('!')) return !holds(job, term.substr(1));
  if (term == "experts") {
    if (job.experts.needs.empty() || job.ep.above(1)) return {!job.experts.absent()};
    return {{}, {job.experts.needs}};
  }
  const size_t sign = std::min(term.find_first_of("=>"), term.size());
  const std::string_view name = term.substr(0, sign);
  if (Names needs = job.flags.needs(name); !needs.empty()) {
    // Only ms-swift switches a flag off by its value.
    if (sign == term.size() && job.flags.has(name) && !job.is(Framework::swift)) return {true};
    return {{}, {std::move(needs)}};
  }
  if (sign == term.size()) return {job.flags.on(name)};
  if (term[sign] == '>') return {shell::to_integer(job.flags.text(name)) > 1};
  const Words values = shell::split(term.substr(sign + 1), "|");
  return {std::ranges::find(values, job.flags.text(name)) != values.end()};
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best =
          std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// Unknown flags are passed over, so a slip in one that the checks rest on would go unnoticed.
void check_spelling(const Flags& flags, Findings& findings) {
  constexpr std::string_view names[] = {"tensor-model-parallel-size",
                                        "pipeline-model-parallel-size",
                                        "context-parallel-size",
                                        "expert-model-parallel-size",
                                        "expert-tensor-parallel-size",
                                        "num-layers-per-virtual-pipeline-stage",
                                        "num-attention-heads",
                                        "num-query-groups",
                                        "global-batch-size",
                                        "micro-batch-size",
                                        "sequence-parallel",
                                        "num-layers",
                                        "num-experts",
                                        "seq-length",
                                        "world-size",
                                        "vocab-size",
                                        "data-path"};
  for (const auto& [name, flag] : flags.all()) {
    for (const std::string_view meant : names) {
      const size_t allowed = meant.size() > 20 ? 2 : 1;
      if (name == meant || flags.has(meant) || name.size() > meant.size() + allowed ||
          edit_distance(name, meant) > allowed)
        continue;
      findings.unsettled("the job with that flag",
                         {fmt::format("whether {} means --{}", flags.spelling(name), meant)});
    }
  }
}

void check_connections(const PlannedJob& job, Findings& findings) {
  const auto set = job.variables.find("CUDA_DEVICE_MAX_CONNECTIONS");
  if (!job.is(Framework::megatron) || set == job.variables.end() ||
      shell::to_integer(set->second) <= 1 || !(job.tp * job.cp).above(1) ||
      job.flags.has_any(
          {"use-torch-fsdp2", "use-megatron-fsdp", "overlap-moe-expert-parallel-comm"})) {
    return;
  }
  findings.warning(
      "before sm100, Megatron refuses TP or CP unless CUDA_DEVICE_MAX_CONNECTIONS is 1, and the "
      "script sets it to " +
      set->second);
}

}  // namespace

void check_combinations(const PlannedJob& job, Findings& findings) {
  for (const FlagRule& rule : rules) {
    if ((rule.frameworks & bit(job.framework)) == 0) continue;
    Truth broken;
    for (const std::string& term : shell::split(rule.terms))
      broken = both(broken, holds(job, term));
    if (!broken.value)
      findings.unsettled(fmt::format("the rule that {}", rule.message), broken.cause.names);
    if (broken.value == true) {
      findings.error(std::string(rule.message))
          .details.push_back(
              fmt::format("{} stops with an error otherwise.", name_of(job.framework)));
    }
  }
  check_spelling(job.flags, findings);
  check_connections(job, findings);
}

}  // namespace rankscope::check
