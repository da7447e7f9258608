#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"
#include "viewer/check/rules.h"
#include "viewer/findings/phrases.h"

namespace rankscope::check {
namespace {

std::optional<backends::Version> version_of(const Flags& flags, const char* name) {
  if (!flags.typed(name)) return {};
  auto version = backends::parse_version(flags.text(name));
  if (!version)
    throw InputError(fmt::format("--{} needs a version such as 2.8.1, not '{}'", name,
                                 text::excerpt(flags.text(name))));
  return version;
}

backends::Platform platform_of(const Flags& flags) {
  backends::Platform platform;
  version_of(flags, "megatron-version");
  platform.transformer_engine = version_of(flags, "te-version");
  platform.cudnn = version_of(flags, "cudnn-version");
  platform.flash_attn_missing = flags.text("flash-attn-version") == "none";
  if (!platform.flash_attn_missing) platform.flash_attn = version_of(flags, "flash-attn-version");
  if (flags.typed("flash-attn-version") || flags.typed("flash-attn-3"))
    platform.flash_attn_3 = flags.on("flash-attn-3");
  if (flags.typed("target")) {
    const std::string target = flags.text("target");
    const Words digits = shell::split(target, "sm_af");
    const auto sm = digits.size() == 1 ? shell::to_integer(digits[0]) : std::nullopt;
    if (!sm || *sm < 50 || *sm > 999)
      throw InputError(
          fmt::format("--target needs a GPU such as sm_90, not '{}'", text::excerpt(target)));
    platform.sm = static_cast<int>(*sm);
  }
  return platform;
}

// Megatron sets TransformerEngine's three variables from its flag, and asserts on any that differs.
void apply_choice(const PlannedJob& job, backends::Platform& platform, Findings& findings) {
  const std::string chosen = job.flags.text("attention-backend");
  const bool automatic = chosen.empty() || chosen == "auto";
  for (const auto& [name, variable, allowed] :
       {std::tuple{"flash", "NVTE_FLASH_ATTN", &platform.allow_flash},
        {"fused", "NVTE_FUSED_ATTN", &platform.allow_fused},
        {"unfused", "NVTE_UNFUSED_ATTN", &platform.allow_unfused}}) {
    *allowed = automatic || chosen.starts_with(name);
    const auto set = job.variables.find(variable);
    if (set == job.variables.end() || set->second != (*allowed ? "0" : "1") ||
        !job.flags.needs("attention-backend").empty())
      continue;
    const std::string advice =
        fmt::format("Unset {}, and choose with --attention-backend.", variable);
    if (chosen.empty()) {
      *allowed = false;
      findings.warning(
          fmt::format(
              "from Megatron-Core 0.10, {}=0 contradicts the default of --attention-backend, auto",
              variable),
          advice);
    } else {
      findings.error(
          fmt::format("{}={} contradicts --attention-backend {}", variable, set->second, chosen),
          advice);
    }
  }
}

backends::Problem problem_of(const PlannedJob& job) {
  const Flags& flags = job.flags;
  backends::Problem problem;
  // Only a whole Megatron command means fp32 by naming no type.
  const bool is_fp32 = job.from_script && job.is(Framework::megatron) &&
                       flags.find("bf16") == nullptr && flags.find("fp16") == nullptr &&
                       flags.loose().empty();
  problem.dtype = flags.on("fp16")                                    ? "fp16"
                  : is_fp32 || flags.text("torch-dtype") == "float32" ? "fp32"
                                                                      : "bf16";
  if (job.packed) {
    problem.format = "thd";
    problem.mask = "padding_causal";
  }
  problem.heads = *job.heads.value / *job.tp.value;
  problem.query_groups =
      std::max<int64_t>(job.groups.value.value_or(*job.heads.value) / *job.tp.value, 1);
  problem.head_size = *job.head_size.value;
  problem.query_length = job.length.value.value_or(problem.query_length);
  problem.context_parallel = job.cp.above(1);
  if (!flags.text("cp-comm-type").empty()) problem.cp_comm_type = flags.text("cp-comm-type");
  problem.dropout = flags.has("attention-dropout")
                        ? std::strtod(flags.text("attention-dropout").c_str(), nullptr)
                    : job.from_script && job.is(Framework::megatron) ? 0.1
                                                                     : 0;
  problem.deterministic = flags.on("deterministic-mode");
  return problem;
}

}  // namespace

std::string describe(const backends::Candidate& candidate) {
  if (candidate.refused()) return "refused: " + shell::join(candidate.reason_texts(), "; ");
  return candidate.conditions.empty() ? "available"
                                      : "needs " + shell::join(candidate.conditions, "; ");
}

std::optional<Attention> check_attention(const PlannedJob& job, Findings& findings) {
  backends::Platform platform = platform_of(job.flags);
  const Flags& flags = job.flags;
  if ((!job.is(Framework::megatron) && !job.is(Framework::swift)) ||
      flags.text("transformer-impl") == "local" || flags.text("attention-backend") == "local" ||
      flags.on("use-legacy-models")) {
    return {};
  }
  apply_choice(job, platform, findings);
  if (job.latent_attention) return {};
  findings.unsettled("the attention back end", flags.needs("attention-backend"));
  if (!job.heads.value || !job.head_size.value || !job.tp.value ||
      *job.heads.value % *job.tp.value != 0) {
    if ((platform.sm || platform.cudnn) && (!job.heads.value || !job.head_size.value)) {
      findings.unsettled("the attention back end",
                         {"the heads and their size (--num-attention-heads, --kv-channels)"});
    }
    return {};
  }

  const backends::Problem problem = problem_of(job);
  Attention attention{
      fmt::format("{}, {}, {} of size {} in {} on each rank", problem.dtype, problem.format,
                  analysis::counted(problem.heads, "head"), problem.head_size,
                  analysis::counted(problem.query_groups, "group")),
      backends::select_attention(problem, platform)};
  const backends::Selection& selection = attention.selection;
  const bool none = selection.selected.empty();
  const bool falls_back =
      selection.selected.starts_with("Unfused") && (platform.allow_flash || platform.allow_fused);
  if (!none && !falls_back) return attention;
  analysis::Finding& finding =
      none ? findings.error("no attention back end accepts " + attention.problem,
                            selection.smallest_fix)
           : findings.warning(
                 "attention falls back to the unfused back end, whose memory grows with the square "
                 "of the length",
                 selection.smallest_fix);
  finding.kind = none ? analysis::Kind::no_backend : analysis::Kind::backend_fallback;
  if (!selection.checked) finding.confidence = analysis::Confidence::likely;
  for (const backends::Candidate& candidate : selection.candidates) {
    if (candidate.refused())
      finding.details.push_back(candidate.name + " is " + describe(candidate) + ".");
  }
  return attention;
}

}  // namespace rankscope::check
