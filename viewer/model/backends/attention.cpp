#include "viewer/model/backends/attention.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

namespace rankscope::backends {
namespace {

using absl::StrContains;

Version version(std::string_view text) { return *parse_version(text); }

// Collects one candidate's refusals.
class Refusals {
 public:
  Refusals(std::string name, const Problem& asked, const Platform& given)
      : problem(asked), platform(given), candidate_{.name = std::move(name)} {}

  void refuse_if(bool refused, std::string text, std::string fix,
                 Effort effort = Effort::training_change) {
    if (refused) candidate_.reasons.push_back({std::move(text), std::move(fix), effort});
  }

  void assume(std::string condition) {
    if (std::ranges::count(candidate_.conditions, condition) == 0)
      candidate_.conditions.push_back(std::move(condition));
  }

  void need_device(bool (*accepts)(int), std::string_view devices, std::string_view what) {
    if (!platform.sm) return assume(std::string(devices));
    refuse_if(!accepts(*platform.sm),
              fmt::format("{} needs {}, and this is sm{}", what, devices, *platform.sm),
              fmt::format("run on {}", devices), Effort::model_or_hardware);
  }

  // Of several upgrades, the fix names only the highest.
  void need_cudnn(std::string_view least, std::string_view what) {
    const Version needed = version(least);
    if (platform.cudnn && platform.cudnn->release >= needed.release) return;
    cudnn_ = std::max(cudnn_, needed);
    if (!platform.cudnn) return;
    refuse_if(true,
              fmt::format("{} needs cuDNN {}, and this is {}", what, least, platform.cudnn->text),
              upgrade(needed), Effort::library);
  }

  // An unknown TransformerEngine is judged as 2.8.
  [[nodiscard]] bool since(int major, int minor) const {
    return platform.transformer_engine.value_or(version("2.8")).at_least(major, minor);
  }

  Candidate finish() {
    if (!platform.cudnn && !cudnn_.text.empty())
      assume(fmt::format("cuDNN {} or later", cudnn_.text));
    std::vector<std::string> fixes;
    for (const Reason& reason : candidate_.reasons) {
      const std::string fix = reason.fix.starts_with(upgrade_words) ? upgrade(cudnn_) : reason.fix;
      if (std::ranges::count(fixes, fix) == 0) fixes.push_back(fix);
    }
    candidate_.fix = fmt::to_string(fmt::join(fixes, " and "));
    return std::move(candidate_);
  }

  const Problem& problem;
  const Platform& platform;

 private:
  static constexpr std::string_view upgrade_words = "upgrade cuDNN to";
  static std::string upgrade(const Version& to) {
    return fmt::format("{} {} or later", upgrade_words, to.text);
  }

  Candidate candidate_;
  Version cudnn_;
};

bool packed(const Problem& problem) { return problem.format == "thd"; }
bool windowed(const Problem& problem) {
  return problem.window_left != -1 || problem.window_right > 0;
}
bool latent(const Problem& problem) { return problem.head_size != problem.value_head_size; }

std::string head_text(const Problem& problem) {
  return latent(problem) ? fmt::format("head sizes {} (QK) and {} (V)", problem.head_size,
                                       problem.value_head_size)
                         : fmt::format("head size {}", problem.head_size);
}

void judge_switch(Refusals& judge, bool allowed, std::string_view variable) {
  judge.refuse_if(!allowed, fmt::format("switched off by {}=0 or --attention-backend", variable),
                  fmt::format("allow it (--attention-backend auto, and no {}=0)", variable),
                  Effort::setting);
}

void judge_any_kernel(Refusals& judge) {
  const Problem& p = judge.problem;
  judge.refuse_if(p.dtype != "bf16" && p.dtype != "fp16" && !p.fp8_attention,
                  fmt::format("it takes bf16 or fp16, not {}", p.dtype), "train with --bf16");
  judge.refuse_if(p.mask == "arbitrary", "it takes no arbitrary mask",
                  "use a causal or padding mask");
  if (!p.context_parallel) return;
  const auto refuse_with_cp = [&](bool refused, std::string_view what) {
    judge.refuse_if(refused, fmt::format("context parallelism does not go with {}", what),
                    "turn context parallelism off");
  };
  refuse_with_cp(StrContains(p.mask, "bottom_right"), "a bottom-right causal mask");
  refuse_with_cp(StrContains(p.mask, "causal") && p.query_length != p.key_length,
                 "causal cross-attention");
  refuse_with_cp(p.bias != "no_bias" && (packed(p) || p.bias != "post_scale_bias"), "this bias");
}

void judge_any_flash(Refusals& judge) {
  const Problem& p = judge.problem;
  judge_switch(judge, judge.platform.allow_flash, "NVTE_FLASH_ATTN");
  judge_any_kernel(judge);
  judge.refuse_if(packed(p) && p.padding_between_sequences,
                  "it takes no padding between packed sequences",
                  "pack without padding between sequences");
  judge.refuse_if(p.bias != "no_bias" && p.bias != "alibi", "it takes no explicit bias",
                  "drop the attention bias", Effort::model_or_hardware);
  judge.refuse_if(p.softmax != "vanilla", fmt::format("it has no {} softmax", p.softmax),
                  "use the plain softmax", Effort::model_or_hardware);
  judge.refuse_if(
      (p.mask == "causal" || p.mask == "padding_causal") && p.query_length != p.key_length,
      "its causal mask is aligned bottom right, and the lengths of Q and K differ",
      "use a causal_bottom_right mask");
}

void judge_flash_attn_package(Refusals& judge) {
  const Problem& p = judge.problem;
  auto [least, most] = accepted_flash_attn(judge.platform);
  if (windowed(p)) least = std::max(least, version("2.3"));
  if (p.bias == "alibi") least = std::max(least, version("2.4"));
  if (p.deterministic) least = std::max(least, version("2.4.1"));
  const std::string range = fmt::format("flash-attn {} to {}", least.text, most.text);
  const auto& found = judge.platform.flash_attn;
  if (found) {
    judge.refuse_if(
        *found < least || *found > most,
        fmt::format("flash-attn {} is outside {} to {}{}", found->text, least.text, most.text,
                    found->release == most.release ? " (its suffix counts)" : ""),
        "install " + range, Effort::package);
  } else if (judge.platform.flash_attn_missing) {
    judge.refuse_if(true, fmt::format("the process found no {}", range), "install " + range,
                    Effort::package);
  } else {
    judge.assume(range);
  }
}

Candidate judge_flash_2(Refusals judge) {
  const Problem& p = judge.problem;
  judge_flash_attn_package(judge);
  judge_any_flash(judge);
  judge.need_device([](int sm) { return sm >= 80; }, "sm80 or later", "it");
  judge.refuse_if(p.fp8_attention, "it has no FP8 attention", "turn FP8 attention off");
  judge.refuse_if(latent(p) && !judge.since(2, 18), fmt::format("it cannot mix {}", head_text(p)),
                  "pad V to the head size of QK");
  judge.refuse_if(p.head_size > 256 || p.head_size % 8 != 0,
                  fmt::format("head size {} is not a multiple of 8 up to 256", p.head_size),
                  "change the head size", Effort::model_or_hardware);
  if (p.head_size > 192 && p.head_size <= 256) {
    if (judge.since(2, 2)) {
      judge.need_device([](int sm) { return sm == 80 || sm == 90 || sm == 100 || sm == 120; },
                        "sm80, sm90, sm100 or sm120", head_text(p));
    } else {
      judge.need_device([](int sm) { return sm == 80 || sm == 90; }, "sm80 or sm90", head_text(p));
    }
  }
  return judge.finish();
}

Candidate judge_flash_3(Refusals judge) {
  const Problem& p = judge.problem;
  if (!judge.platform.flash_attn_3) judge.assume("flash-attn-3");
  judge.refuse_if(judge.platform.flash_attn_3 == false, "the process found no flash-attn-3",
                  "build flash-attn-3", Effort::library);
  judge_any_flash(judge);
  judge.need_device([](int sm) { return sm == 90; }, "sm90", "it");
  judge.refuse_if(p.fp8_attention && p.training, "it does not train in FP8",
                  "turn FP8 attention off");
  judge.refuse_if(p.dropout != 0, "it has no dropout", "set --attention-dropout 0");
  judge.refuse_if(p.bias == "alibi", "it has no ALiBi", "drop ALiBi", Effort::model_or_hardware);
  const int64_t qk = p.head_size;
  const int64_t v = p.value_head_size;
  const bool fits = latent(p)
                        ? (qk > 128 && qk <= 192 && v > 96 && v <= 128) || (qk <= 64 && v <= 512)
                        : qk <= 256;
  judge.refuse_if(!fits, fmt::format("it has no kernel for {}", head_text(p)),
                  "change the head size", Effort::model_or_hardware);
  judge.refuse_if(fits && (qk > 128 || latent(p)) && judge.since(2, 2) && !judge.since(2, 8),
                  fmt::format("TransformerEngine passes it {} only from 2.8", head_text(p)),
                  "upgrade TransformerEngine to 2.8 or later", Effort::library);
  return judge.finish();
}

void judge_fused_head_size(Refusals& judge) {
  const Problem& p = judge.problem;
  const auto& sm = judge.platform.sm;
  const int64_t largest = std::max(p.head_size, p.value_head_size);
  const std::string what =
      fmt::format("{} at {}", p.training ? "training" : "inference", head_text(p));
  const bool deepseek = p.head_size == 192 && p.value_head_size == 128;
  judge.refuse_if(p.head_size % 8 != 0 || p.value_head_size % 8 != 0,
                  fmt::format("it needs multiples of 8, not {}", head_text(p)),
                  "change the head size", Effort::model_or_hardware);
  if (largest <= 128) return;
  if (!p.training && judge.since(2, 5) && (largest > 256 || (sm && *sm != 90))) {
    judge.need_cudnn(sm >= 100 ? "9.9" : "9.10.2", what);
  } else if (largest > 256) {
    judge.refuse_if(true, fmt::format("it has no kernel for {}", what), "change the head size",
                    Effort::model_or_hardware);
  } else if (deepseek && sm >= 100 && sm < 120) {
    judge.need_cudnn("9.11", what);
    judge.refuse_if(!judge.since(2, 5), fmt::format("{} needs TransformerEngine 2.5 here", what),
                    "upgrade TransformerEngine to 2.5 or later", Effort::library);
  } else {
    judge.need_device([](int found) { return found == 90; }, "sm90", what);
    // Earlier releases let the call through, and cuDNN fails in the backward pass.
    judge.need_cudnn(p.training && judge.since(2, 5) ? "9.5" : "9.1", what);
  }
  judge.refuse_if(p.training && sm == 90 && latent(p) && !deepseek && judge.since(2, 6) &&
                      std::min(p.head_size, p.value_head_size) >= 128 && judge.platform.cudnn &&
                      judge.platform.cudnn->at_least(9, 11),
                  fmt::format("cuDNN 9.11 and later are barred from {}", what), "use cuDNN 9.10.2",
                  Effort::library);
}

void judge_fused_packing(Refusals& judge) {
  const Problem& p = judge.problem;
  const auto& cudnn = judge.platform.cudnn;
  judge.need_device([](int sm) { return sm >= 90; }, "sm90 or later", "packed (thd) input");
  if (p.heads == p.query_groups) {
    judge.need_cudnn("9.1", "packed (thd) input");
  } else {
    judge.need_cudnn(
        "9.6", fmt::format("packed (thd) input with grouped queries ({} heads, {} groups)", p.heads,
                           p.query_groups));
  }
  judge.refuse_if(
      !StrContains(p.mask, "padding") && p.mask != "arbitrary" && !(cudnn && cudnn->at_least(9, 7)),
      fmt::format("packed (thd) input needs a padding mask, not {}", p.mask),
      "use the padding_causal mask");
  if (judge.platform.sm == 120 && judge.since(2, 14)) {
    judge.need_cudnn("9.18.1", "packed (thd) input on sm120");
  } else {
    judge.refuse_if(judge.platform.sm == 120 && judge.since(2, 9),
                    "it takes no packed (thd) input on sm120", "train without packing");
  }
}

void judge_fused_variants(Refusals& judge) {
  const Problem& p = judge.problem;
  if (StrContains(p.mask, "bottom_right"))
    judge.need_cudnn(StrContains(p.mask, "padding") ? "9.6" : "9.3", "a bottom-right causal mask");
  if (p.bias != "no_bias") {
    judge.refuse_if(p.bias == "pre_scale_bias" || StrContains(p.mask, "padding"),
                    fmt::format("it takes no {} with a {} mask", p.bias, p.mask),
                    "drop the attention bias", Effort::model_or_hardware);
    if (p.bias == "alibi")
      judge.need_device([](int sm) { return sm >= 90; }, "sm90 or later", "ALiBi");
  }
  if (windowed(p)) {
    judge.need_cudnn(packed(p) || StrContains(p.mask, "padding") ? "9.6" : "9.2",
                     "a sliding window");
    judge.refuse_if(p.dropout != 0, "a sliding window does not go with dropout",
                    "set --attention-dropout 0");
    judge.refuse_if((p.window_right != 0 && !judge.since(2, 12)) || p.bias != "no_bias" ||
                        p.query_length > p.key_length,
                    "its sliding window only looks back, without a bias", "drop the sliding window",
                    Effort::model_or_hardware);
  }
  if (p.softmax != "vanilla") {
    judge.need_cudnn(packed(p) && judge.since(2, 12) ? "9.18" : "9.13.1", p.softmax + " softmax");
    judge.refuse_if(packed(p) && !judge.since(2, 12),
                    p.softmax + " softmax with packed (thd) input needs TransformerEngine 2.12",
                    "train without packing");
    judge.refuse_if(p.context_parallel && p.cp_comm_type != "a2a",
                    p.softmax + " softmax under context parallelism needs a2a",
                    "set --cp-comm-type a2a", Effort::setting);
  }
  if (p.deterministic && p.training && judge.platform.sm) {
    const int sm = *judge.platform.sm;
    if (sm >= 100 && judge.since(2, 12)) judge.need_cudnn("9.18.1", "deterministic training");
    judge.refuse_if(sm < 90 || (sm >= 100 && judge.since(2, 8) && !judge.since(2, 12)),
                    fmt::format("it does not train deterministically on sm{}", sm),
                    "turn deterministic mode off");
  }
}

Candidate judge_fused(Refusals judge) {
  const Problem& p = judge.problem;
  const auto& cudnn = judge.platform.cudnn;
  judge_switch(judge, judge.platform.allow_fused, "NVTE_FUSED_ATTN");
  judge_any_kernel(judge);
  judge.need_device([](int sm) { return sm >= 80; }, "sm80 or later", "it");
  if (judge.platform.sm >= 100) judge.need_cudnn("9.7", fmt::format("sm{}", *judge.platform.sm));
  judge_fused_head_size(judge);
  if (packed(p)) judge_fused_packing(judge);
  judge_fused_variants(judge);
  judge.refuse_if(
      p.context_parallel && latent(p) && !judge.since(2, 5),
      fmt::format("context parallelism with {} needs a later TransformerEngine", head_text(p)),
      "upgrade TransformerEngine to 2.5 or later", Effort::library);
  if (cudnn && cudnn->at_least(9, 10) && judge.since(2, 6))
    judge.need_cudnn("9.10.2", "avoiding the known bugs of 9.10.0 and 9.10.1");
  return judge.finish();
}

Candidate judge_unfused(Refusals judge) {
  const Problem& p = judge.problem;
  judge_switch(judge, judge.platform.allow_unfused, "NVTE_UNFUSED_ATTN");
  judge.refuse_if(packed(p) && !judge.since(2, 11), "it takes no packed (thd) input",
                  "train without packing");
  judge.refuse_if(p.context_parallel, "it has no context parallelism",
                  "turn context parallelism off");
  judge.refuse_if(p.fp8_attention, "it has no FP8 attention", "turn FP8 attention off");
  return judge.finish();
}

// Unfused attention needs memory quadratic in the length, so it loses ties.
auto cost_of(const Candidate& candidate) {
  Effort most = Effort::setting;
  for (const Reason& reason : candidate.reasons) most = std::max(most, reason.effort);
  return std::tuple(most, candidate.name.starts_with("Unfused"),
                    candidate.name == "FlashAttention 3", candidate.reasons.size());
}

std::string smallest_fix(std::vector<Candidate> candidates) {
  std::erase_if(candidates, [](const Candidate& candidate) { return !candidate.refused(); });
  std::ranges::stable_sort(candidates, {}, cost_of);
  const Candidate& best = candidates.front();
  std::string text = fmt::format("{} (for {})", best.fix, best.name);
  const Candidate& next = candidates[1];
  if (std::get<Effort>(cost_of(next)) != Effort::model_or_hardware && next.fix != best.fix)
    text += fmt::format(", or {} (for {})", next.fix, next.name);
  text[0] = absl::ascii_toupper(text[0]);
  return text + ".";
}

}  // namespace

std::vector<std::string> Candidate::reason_texts() const {
  std::vector<std::string> texts;
  texts.reserve(reasons.size());
  for (const Reason& reason : reasons) texts.push_back(reason.text);
  return texts;
}

VersionRange accepted_flash_attn(const Platform& platform) {
  const Version engine = platform.transformer_engine.value_or(version("2.8"));
  return {version(platform.sm >= 100 ? "2.7.3" : "2.1.1"),
          version(engine.at_least(2, 19)   ? "2.8.4"
                  : engine.at_least(2, 10) ? "2.8.3"
                  : engine.at_least(2, 6)  ? "2.8.1"
                  : engine.at_least(2, 1)  ? "2.7.4.post1"
                  : engine.at_least(2, 0)  ? "2.7.3"
                                           : "2.6.3")};
}

Selection select_attention(const Problem& problem, const Platform& platform) {
  Problem whole = problem;
  if (whole.value_head_size == 0) whole.value_head_size = whole.head_size;
  if (whole.key_length == 0) whole.key_length = whole.query_length;

  Selection selection;
  selection.candidates = {judge_flash_3({"FlashAttention 3", whole, platform}),
                          judge_flash_2({"FlashAttention 2", whole, platform}),
                          judge_fused({"FusedAttention", whole, platform}),
                          judge_unfused({"UnfusedDotProductAttention", whole, platform})};
  auto& candidates = selection.candidates;
  if (platform.sm >= 90)
    std::rotate(candidates.begin(), candidates.begin() + 2, candidates.begin() + 3);
  const auto chosen = std::ranges::find_if_not(candidates, &Candidate::refused);
  if (chosen != candidates.end()) selection.selected = chosen->name;
  if (chosen >= candidates.end() - 1) selection.smallest_fix = smallest_fix(candidates);
  const auto& engine = platform.transformer_engine;
  selection.checked =
      engine && engine->at_least(2, 0) && !engine->at_least(2, 13) && !problem.fp8_attention;
  return selection;
}

}  // namespace rankscope::backends
