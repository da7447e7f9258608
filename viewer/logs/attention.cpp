// Replays TransformerEngine's choice of an attention back end from the configuration that it
// logged.
#include "viewer/model/backends/attention.h"

#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "viewer/logs/suspects.h"

namespace rankscope::logs {
namespace {

using namespace analysis;
using backends::parse_version;
using backends::Version;

// A Python dictionary as repr() prints it, perhaps cut short.
class Config {
 public:
  explicit Config(std::string_view text) : text_(text) {}

  [[nodiscard]] std::string_view from(std::string_view key) const {
    const size_t at = text_.find(fmt::format("'{}': ", key));
    return at == std::string_view::npos ? "" : text_.substr(at + key.size() + 4);
  }

  [[nodiscard]] std::string word(std::string_view key, std::string_view otherwise = "") const {
    std::string_view value = from(key);
    for (const char* wrapper : {"'", "tensor(", "("}) absl::ConsumePrefix(&value, wrapper);
    return std::string(value.empty() ? otherwise : value.substr(0, value.find_first_of("',)}")));
  }

  [[nodiscard]] int64_t number(std::string_view key, int64_t otherwise) const {
    return whole_number(word(key)).value_or(otherwise);
  }

 private:
  std::string_view text_;
};

backends::Problem problem_of(const Config& config) {
  backends::Problem problem;
  const std::string dtype = config.word("qkv_dtype", "torch.bfloat16");
  problem.dtype = dtype == "torch.bfloat16"  ? "bf16"
                  : dtype == "torch.float16" ? "fp16"
                  : dtype == "torch.float32" ? "fp32"
                                             : dtype;
  const std::string layout = config.word("qkv_layout", "sbhd");
  problem.format = layout.starts_with('t') ? "thd" : layout.starts_with('b') ? "bshd" : "sbhd";
  problem.mask =
      config.word("attn_mask_type", problem.format == "thd" ? "padding_causal" : "causal");
  problem.bias = config.word("core_attention_bias_type", "no_bias");
  problem.softmax = config.word("softmax_type", "vanilla");
  problem.heads = config.number("num_heads", problem.heads);
  problem.query_groups = config.number("num_gqa_groups", problem.heads);
  problem.head_size = config.number("head_dim_qk", config.number("head_dim", problem.head_size));
  problem.value_head_size = config.number("head_dim_v", 0);
  problem.query_length = config.number("max_seqlen_q", problem.query_length);
  problem.key_length = config.number("max_seqlen_kv", 0);
  problem.window_left = config.number("window_size", -1);
  if (const std::string_view window = config.from("window_size"); window.starts_with('('))
    problem.window_right =
        std::strtol(std::string(window.substr(window.find(',') + 1, 12)).c_str(), nullptr, 10);
  problem.dropout = std::strtod(config.word("attention_dropout").c_str(), nullptr);
  problem.padding_between_sequences = config.word("pad_between_seqs") == "True";
  problem.context_parallel = config.word("context_parallel") == "True";
  problem.cp_comm_type = config.word("cp_comm_type", "p2p");
  problem.deterministic = config.word("deterministic") == "True";
  problem.training = config.word("is_training") != "False";
  problem.fp8_attention =
      config.word("fp8") == "True" && StrContains(config.from("fp8_meta"), "fp8_dpa=True");
  return problem;
}

backends::Platform platform_of(const LoggedJob& job, const Config& config,
                               const Sightings& refusals) {
  backends::Platform platform;
  if (const std::string sm = config.word("compute_capability");
      sm.starts_with("sm") && sm.size() < 6)
    platform.sm = whole_number(sm.substr(2));
  platform.transformer_engine = parse_version(config.word("transformer_engine_version"));
  platform.cudnn = parse_version(config.word("cudnn_version"));
  platform.flash_attn = parse_version(config.word("flash_attn_version"));
  platform.flash_attn_missing = config.word("flash_attn_version") == "not installed";
  if (platform.flash_attn_missing && job.saw("flash-attn-version"))
    platform.flash_attn = parse_version(job.of("flash-attn-version").front()->field("found"));
  platform.flash_attn_3 = parse_version(config.word("flash_attn_3_version")).has_value();
  for (const Sighting* refusal : refusals) {
    const std::string_view reason = refusal->field("reason");
    if (StrContains(reason, "NVTE_FLASH_ATTN=0")) platform.allow_flash = false;
    if (StrContains(reason, "NVTE_FUSED_ATTN=0")) platform.allow_fused = false;
    if (StrContains(reason, "NVTE_UNFUSED_ATTN=0")) platform.allow_unfused = false;
  }
  return platform;
}

// A model may pose several problems. The one that failed is the last before the failure.
const Sighting* config_before(const LoggedJob& job, const Sighting& failure) {
  const auto fit = [&](const Sighting* config) {
    return std::tuple(config->first < failure.last, config->speaker == failure.speaker,
                      config->last < failure.last ? config->last : config->first);
  };
  const Sightings& configs = job.of("te-config");
  return configs.empty() ? nullptr : *std::ranges::max_element(configs, {}, fit);
}

void compare_packages(const LoggedJob& job, const backends::Platform& seen, Suspect& suspect) {
  std::vector<std::string> conflicts;
  std::set<char> done;
  for (const Sighting* package : job.of("package")) {
    const std::string_view name = package->field("name");
    const auto listed = parse_version(package->field("version"));
    const bool flash = name.starts_with("flash");
    const auto& loaded = flash                        ? seen.flash_attn
                         : StrContains(name, "cudnn") ? seen.cudnn
                                                      : seen.transformer_engine;
    if (!listed || listed->release[0] > 100 || (flash && listed->release[0] > 2) ||
        !done.insert(name[1]).second)
      continue;
    const auto [least, most] = backends::accepted_flash_attn(seen);
    std::string text;
    if (loaded && loaded->release != listed->release) {
      text = fmt::format("but the process loaded {}", loaded->text);
    } else if (flash && !loaded && seen.flash_attn_missing && (*listed < least || *listed > most)) {
      suspect.finding.details.push_back(fmt::format(
          "The listed flash-attn {} counts as not installed, because it is outside {} to {}.",
          listed->text, least.text, most.text));
    } else if (flash && !loaded && seen.flash_attn_missing) {
      text = "which would be accepted, but the process found none";
    }
    if (text.empty()) continue;
    conflicts.push_back(fmt::format("{} {}", name, listed->text));
    suspect.finding.details.push_back(fmt::format("The package list (line {}) shows {}, {}.",
                                                  package->quote.line, conflicts.back(), text));
  }
  if (conflicts.empty()) return;
  add_evidence(suspect, "contradicted_packages", conflicts);
  suspect.finding.details.emplace_back(
      "So the list is probably from another environment than the job's, or "
      "another copy comes first on the job's path.");
  suspect.finding.advice += " Install with the job's own interpreter: python -m pip.";
}

void list_logged(const Sightings& refusals, Suspect& suspect, std::string_view only = "") {
  std::set<std::string> lines;
  for (const Sighting* refusal : refusals) {
    const std::string_view backend = refusal->field("backend");
    std::string line = fmt::format("{}: logged as refused {}", backend, refusal->field("reason"));
    if ((only.starts_with(backend) || only.empty() || backend.starts_with("all")) &&
        lines.size() < 8 && lines.insert(line).second)
      suspect.finding.details.push_back(std::move(line));
  }
}

std::string text_of(const std::optional<Version>& version) {
  return version ? version->text : "none";
}

void describe_problem(const backends::Problem& p, const backends::Platform& seen,
                      Suspect& suspect) {
  suspect.finding.details.push_back(fmt::format(
      "Problem: {} {}, {} heads, {} query groups, head size {}{}, {} mask{}{}.", p.format, p.dtype,
      p.heads, p.query_groups, p.head_size,
      p.value_head_size != 0 && p.value_head_size != p.head_size
          ? fmt::format(" (V {})", p.value_head_size)
          : "",
      p.mask, p.context_parallel ? ", context parallel" : "", p.training ? ", training" : ""));
  suspect.finding.details.push_back(
      fmt::format("Inside the process: TransformerEngine {}, cuDNN {}, flash-attn {}{}.",
                  text_of(seen.transformer_engine), text_of(seen.cudnn), text_of(seen.flash_attn),
                  seen.sm ? fmt::format(", sm{}", *seen.sm) : ""));
  add_evidence(suspect, "transformer_engine", text_of(seen.transformer_engine));
  add_evidence(suspect, "cudnn", text_of(seen.cudnn));
  add_evidence(suspect, "flash_attn", text_of(seen.flash_attn));
}

void explain_without_config(const LoggedJob& job, Suspect& suspect) {
  list_logged(job.of("te-refusal"), suspect);
  Finding& finding = suspect.finding;
  if (job.saw("flash-attn-version")) {
    const Sighting& warning = *job.of("flash-attn-version").front();
    add_quote(job, suspect, warning.quote);
    finding.advice = job.fill(warning.rule->advice, &warning) + " ";
  }
  suspect.unknown = "The problem and the versions inside the process, and so every reason.";
  finding.advice += job.fill(
      "Rerun with NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 and explain that log, or without a GPU: {check}");
}

}  // namespace

void explain_attention(const LoggedJob& job, Suspect& suspect) {
  const Sighting& failure = *suspect.sightings.front();
  const Sighting* const logged = config_before(job, failure);
  if (logged == nullptr) return explain_without_config(job, suspect);
  Sightings refusals = job.of("te-refusal");
  std::erase_if(refusals, [&](const Sighting* s) {
    return s->last < logged->first && !StrContains(s->field("reason"), "NVTE_");
  });
  const Config config(logged->field("config"));
  const backends::Problem problem = problem_of(config);
  const backends::Platform platform = platform_of(job, config, refusals);
  const backends::Selection selection = backends::select_attention(problem, platform);

  Finding& finding = suspect.finding;
  finding.details.resize(std::min<size_t>(finding.details.size(), 2));
  add_evidence(suspect, "config_line", logged->quote.line);
  finding.details.push_back(fmt::format(
      "{}:{} has the configuration.", job.log.files[logged->quote.file].name, logged->quote.line));
  describe_problem(problem, platform, suspect);
  std::vector<std::string> reasons;
  bool all_explained = true;
  for (const backends::Candidate& candidate : selection.candidates) {
    const std::vector<std::string> texts = candidate.reason_texts();
    for (const std::string& text : texts) reasons.push_back(candidate.name + ": " + text);
    if (candidate.refused()) {
      finding.details.push_back(fmt::format("{}: {}.", candidate.name, absl::StrJoin(texts, "; ")));
    } else if (finding.kind == Kind::no_backend || !candidate.name.starts_with("Unfused")) {
      all_explained = false;
      finding.details.push_back(candidate.name + ": no known rule refuses it.");
      list_logged(refusals, suspect, candidate.name);
    }
  }
  add_evidence(suspect, "reasons", reasons);
  add_evidence(suspect, "checked_versions", std::string(backends::checked_versions));
  finding.advice = selection.smallest_fix;
  const bool whole = !config.word("is_training").empty();
  if (selection.checked && all_explained && whole) {
    finding.confidence = Confidence::proven;
  } else if (!whole) {
    suspect.unknown =
        "The rest of the configuration, whose line is cut short; usual values stand in for it.";
  } else {
    suspect.unknown = fmt::format(
        "Whether other rules apply. These were checked against {}, without FP8 attention.",
        backends::checked_versions);
  }
  if (!all_explained) {
    finding.advice +=
        std::string(finding.advice.empty() ? "" : " ") +
        "Check that NVTE_FLASH_ATTN, NVTE_FUSED_ATTN and --attention-backend allow what is left.";
  }
  compare_packages(job, platform, suspect);
}

}  // namespace rankscope::logs
