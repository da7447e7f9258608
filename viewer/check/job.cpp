#include "viewer/check/job.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "formats/base/input_error.h"
#include "formats/base/mapped_file.h"
#include "viewer/check/model_files.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/backends/version.h"

namespace rankscope::check {
namespace {

namespace fs = std::filesystem;

Framework framework_of(const Launch& launch, const Flags& flags) {
  if (launch.program.starts_with("rankscope") || flags.text("model").starts_with("tiny-"))
    return Framework::rankscope;
  if (launch.program.starts_with("megatron ") ||
      flags.spelling("seq-length").starts_with("--max") ||
      flags.has_any({"packing", "padding-free", "train-type", "tuner-type"}) ||
      flags.text("sequence-parallel") == "true") {
    return Framework::swift;
  }
  if (launch.variables.contains("NPUS_PER_NODE") ||
      launch.variables.contains("ASCEND_RT_VISIBLE_DEVICES") ||
      flags.has_any({"context-parallel-algo", "noop-layers", "num-layer-list", "use-fused-rmsnorm",
                     "use-fused-swiglu", "use-fused-rotary-pos-emb", "is-instruction-dataset",
                     "moe-tp-extend-ep", "use-mc2"}) ||
      flags.text("tokenizer-type") == "PretrainedFromHF") {
    return flags.has("deepspeed") ? Framework::deepspeed : Framework::mindspeed;
  }
  return flags.find("deepspeed") != nullptr || flags.has("deepspeed-config") ? Framework::deepspeed
                                                                             : Framework::megatron;
}

void set_defaults(PlannedJob& job) {
  Flags& flags = job.flags;
  if (job.is(Framework::swift)) {
    flags.set_default("global-batch-size", "16");
    flags.set_default("use-distributed-optimizer", "true");
    flags.set_default("recompute-granularity", "selective");
    flags.set_default("moe-token-dispatcher-type", "alltoall");
    flags.set_default("padding-free", "true");
    flags.set_default("attention-backend", "flash");
    flags.set_default("calculate-per-token-loss", "true");
  }
  if (job.is(Framework::rankscope)) {
    flags.set_default("global-batch-size", "8");
    flags.set_default("calculate-per-token-loss", "true");
  }
  if (job.is(Framework::mindspeed)) flags.set_default("context-parallel-algo", "megatron_cp_algo");
  // The short spelling is that of `rankscope train`, whose experts are never split.
  if (job.is(Framework::swift) || job.is(Framework::rankscope) || job.is(Framework::deepspeed) ||
      flags.on("moe-tp-extend-ep") || flags.spelling("expert-model-parallel-size") == "--ep") {
    flags.set_default("expert-tensor-parallel-size", "1");
  }
}

// Reads the first file that one of the flags leads to. One that a script names may be of any kind,
// so only a fault in one that was typed is fatal.
template <typename Read>
auto read_first(const Flags& flags, std::initializer_list<std::string_view> names, const char* file,
                const Read& read, Findings& findings) -> std::optional<decltype(read(fs::path()))> {
  for (const std::string_view name : names) {
    const bool own = flags.typed(name) && (name == "config" || name == "tokenizer");
    const auto path = find_model_file(flags.text(name), file);
    if (!path && own)
      text::refuse(flags.text(name),
                   fmt::format("--{} needs a {}, or a folder that has one", name, file));
    if (!path ||
        (!own && path->filename() ==
                     (file == std::string_view("config.json") ? "tokenizer.json" : "config.json")))
      continue;
    try {
      return read(*path);
    } catch (const InputError& error) {
      if (own || (name == "model" && flags.typed(name))) throw;
      findings.warning(error.what());
    }
  }
  return {};
}

std::optional<ModelFile> find_model(const PlannedJob& job, Findings& findings) {
  const std::string preset = job.flags.text("model");
  if (job.is(Framework::rankscope) && (preset.empty() || preset.starts_with("tiny-"))) {
    ModelFile model{preset.empty() ? "tiny-dense" : preset};
    for (const auto& [flag, value] : {std::pair{"num-layers", 4},
                                      {"hidden-size", 128},
                                      {"num-attention-heads", 8},
                                      {"num-query-groups", 4},
                                      {"vocab-size", 256}}) {
      model.sizes[flag] = {flag, value};
    }
    if (preset == "tiny-moe") model.sizes["num-experts"] = {"num-experts", 8};
    return model;
  }
  // Megatron takes the model from its flags, whatever lies beside the tokenizer.
  return read_first(job.flags, {"config", "model"}, "config.json", read_config, findings);
}

Size from_file(const std::optional<ModelFile>& model, const char* flag) {
  if (!model || !model->sizes.contains(flag)) return {};
  const auto& [key, value] = model->sizes.at(flag);
  return {value, fmt::format("{} {} of {}", key, value, model->path.filename().string())};
}

void resolve_model(PlannedJob& job, const std::optional<ModelFile>& model, Findings& findings) {
  const Flags& flags = job.flags;
  const bool lacks_file = !model && !flags.has("num-attention-heads") &&
                          (job.is(Framework::swift) || flags.has("model"));
  const auto size = [&](const char* flag, bool required) {
    Size given = findings.size(flags, flag);
    if (!given.absent()) return given;
    if (Size stored = from_file(model, flag); stored.value) return stored;
    if (lacks_file) given.needs = {"the model's config.json (--config)"};
    if (!lacks_file && required && !job.data_only) given.needs = {given.label};
    return given;
  };
  job.layers = size(flags.has("encoder-num-layers") ? "encoder-num-layers" : "num-layers", true);
  job.hidden = size("hidden-size", false);
  job.heads = size("num-attention-heads", true);
  job.groups = size("num-query-groups", false);
  job.ffn = size("ffn-hidden-size", false);
  job.head_size = size("kv-channels", false);
  if (flags.text("num-experts") != "0") job.experts = size("num-experts", false);
  if (job.is(Framework::deepspeed) && job.experts.value == 1) job.experts = {};
  if (job.experts.value) job.top_k = size("moe-router-topk", false);
  if (job.experts.value) job.expert_ffn = size("moe-ffn-hidden-size", false);
  if (job.expert_ffn.absent() && job.experts.value) job.expert_ffn = job.ffn;
  job.latent_attention = flags.on("multi-latent-attention") ||
                         flags.on("multi-head-latent-attention") ||
                         (model && model->latent_attention);

  const bool needs_switch = job.from_script &&
                            (job.is(Framework::megatron) || job.is(Framework::mindspeed)) &&
                            !flags.typed("num-query-groups");
  if (needs_switch && flags.spelling("num-query-groups") == "--num-query-groups" &&
      job.groups.value && flags.has("num-query-groups") &&
      flags.find("group-query-attention") == nullptr) {
    if (job.heads.value && job.groups.value != job.heads.value && !job.latent_attention) {
      findings.warning(job.groups.label + " has no effect without --group-query-attention",
                       "Add that flag, or every head gets its own keys and values.");
    }
    job.groups = {};
  }
  if (job.head_size.absent() && job.heads.value && !job.latent_attention &&
      findings.divides(job.heads, job.hidden, "The head size is their quotient.",
                       "Set --kv-channels, or change either.") &&
      job.hidden.value) {
    job.head_size = {*job.hidden.value / *job.heads.value};
  }
}

void resolve_vocabulary(PlannedJob& job, const std::optional<ModelFile>& model,
                        Findings& findings) {
  const Flags& flags = job.flags;
  const auto read = [](const fs::path& path) {
    return Size{read_vocabulary_size(path), path.string()};
  };
  const auto tokenizer = read_first(
      flags, {"tokenizer", "tokenizer-model", "tokenizer-name-or-path", "model", "vocab-file"},
      "tokenizer.json", read, findings);
  const Size given = findings.size(flags, "vocab-size");
  Size rows = findings.size(flags, "padded-vocab-size");
  if (rows.absent() && given.absent()) rows = from_file(model, "vocab-size");

  Size& size = job.vocabulary.size;
  size = tokenizer && !flags.typed("vocab-size") ? *tokenizer : given.absent() ? rows : given;
  if (!size.value) return;
  // Until Megatron 0.15, this tokenizer put its end-of-document token after the vocabulary.
  if (flags.text("tokenizer-type") == "NullTokenizer") ++*size.value;
  *size.value += std::clamp<int64_t>(shell::to_integer(flags.text("vocab-extra-ids")).value_or(0),
                                     0, INT32_MAX);
  const int64_t tp = job.tp.value.value_or(1);
  const int64_t multiple =
      tp *
      findings.size(flags, "make-vocab-size-divisible-by", job.is(Framework::rankscope) ? 1 : 128)
          .value.value_or(1);
  const int64_t least = rows.value.value_or(*size.value);
  job.vocabulary.padded =
      flags.has("padded-vocab-size") ? least : (least + multiple - 1) / multiple * multiple;
  if (flags.has("padded-vocab-size"))
    findings.divides(job.tp, rows, "Each TP rank holds an equal part of the embedding.");
  if (size.above(job.vocabulary.padded) && tokenizer) {
    findings.warning(fmt::format("{} has {}, but the embedding has only {} rows ({})", size.label,
                                 analysis::counted(*size.value, "token"),
                                 analysis::with_commas(job.vocabulary.padded), rows.label),
                     "Check that the tokenizer is this model's.");
  }
  if (size.above(job.vocabulary.padded)) size = {job.vocabulary.padded, rows.label};
}

void resolve_world(PlannedJob& job, const Launch& launch, Findings& findings) {
  const Size model_ranks = job.tp * job.cp * job.pp;
  const Size dp = findings.size(job.flags, "data-parallel-size");
  job.world = findings.size(job.flags, "world-size");
  if (!job.flags.typed("world-size") && !launch.world.absent()) job.world = launch.world;
  if (job.world.absent() && (!dp.absent() || job.is(Framework::rankscope)))
    job.world = dp.absent() ? model_ranks : model_ranks * dp;
  if (job.world.absent() && job.data_only && job.global_batch.absent()) {
    const Size expert_ranks = job.ep * (job.ep.above(1) ? job.etp : Size{1}) * job.pp;
    if (model_ranks.value < INT32_MAX && expert_ranks.value < INT32_MAX) {
      job.world = {std::lcm(model_ranks.value.value_or(1), expert_ranks.value.value_or(1)),
                   "the least that fits"};
    }
  }
  if (job.world.absent()) job.world.needs = {"the world size (--world-size)"};
  if (dp.value && job.world.value && model_ranks.value &&
      (model_ranks * dp).value != job.world.value) {
    findings.error(fmt::format("{} needs {} ranks, but the world has {}", (model_ranks * dp).label,
                               *(model_ranks * dp).value, *job.world.value));
  }
}

}  // namespace

std::string_view name_of(Framework framework) {
  constexpr std::string_view names[] = {"Megatron-LM", "ms-swift", "MindSpeed-LLM",
                                        "Megatron-DeepSpeed", "Rankscope"};
  return names[static_cast<size_t>(framework)];
}

std::optional<bool> PlannedJob::megatron_at_least(int minor) const {
  const auto version = backends::parse_version(flags.text("megatron-version"));
  if (!version) return {};
  return version->at_least(0, minor);
}

PlannedJob resolve_job(const Launch& launch, const Words& typed, Findings& findings) {
  PlannedJob job{.variables = launch.variables, .from_script = !launch.place.empty()};
  Flags& flags = job.flags;
  flags.add(launch.arguments, false);
  flags.add(typed, true);
  job.framework = framework_of(launch, flags);
  job.data_only = !job.from_script &&
                  std::ranges::any_of(data_flags, [&](auto name) { return flags.has(name); });
  job.global_batch = findings.size(flags, "global-batch-size");
  set_defaults(job);

  job.tp = findings.size(flags, "tensor-model-parallel-size", 1);
  // MindSpeed's 2-D tensor parallelism has rules of its own, which are not known here.
  if (flags.on("tp-2d")) findings.unsettled("--tp-2d", {"rules for 2-D tensor parallelism"});
  job.cp = findings.size(flags, "context-parallel-size", 1);
  job.pp = findings.size(flags, "pipeline-model-parallel-size", 1);
  job.ep = findings.size(flags, "expert-model-parallel-size", 1);
  job.etp = findings.size(flags, "expert-tensor-parallel-size");
  if (job.etp.absent()) {
    job.etp = job.tp;
    if (job.tp.value) job.etp.label = fmt::format("expert TP {}", *job.tp.value);
  }
  job.length = findings.size(flags, "seq-length");
  job.micro_batch = findings.size(flags, "micro-batch-size", 1);
  resolve_world(job, launch, findings);
  if (job.global_batch.absent() && !job.data_only)
    job.global_batch = findings.size(flags, "global-batch-size");

  const std::optional<ModelFile> model = find_model(job, findings);
  resolve_model(job, model, findings);
  resolve_vocabulary(job, model, findings);

  job.sequence_parallel = job.tp.above(1) && (flags.on("sequence-parallel") ||
                                              (job.is(Framework::rankscope) && job.experts.value));
  job.ulysses = flags.text("cp-comm-type") == "a2a" ||
                flags.text("context-parallel-algo") == "ulysses_cp_algo";
  job.packed = flags.on("packing") || flags.on("padding-free") || flags.on("sft") ||
               job.is(Framework::rankscope);
  return job;
}

}  // namespace rankscope::check
