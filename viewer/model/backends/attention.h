// Which attention back ends TransformerEngine accepts for a problem, and why it refuses the others.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "viewer/model/backends/version.h"

namespace rankscope::backends {

// The releases of TransformerEngine whose source the rules were compared with.
inline constexpr std::string_view checked_versions = "TransformerEngine 2.0 to 2.12";

// One rank's call, in TransformerEngine's words. Heads are those left after tensor parallelism.
struct Problem {
  std::string dtype = "bf16";   // bf16, fp16 or fp32
  std::string format = "sbhd";  // sbhd, bshd, or thd for packed sequences
  std::string mask = "causal";  // with thd, usually padding_causal
  std::string bias = "no_bias";
  std::string softmax = "vanilla";
  int64_t heads = 16;
  int64_t query_groups = 16;
  int64_t head_size = 128;
  int64_t value_head_size = 0;  // 0: as head_size
  int64_t query_length = 4096;
  int64_t key_length = 0;    // 0: as query_length
  int64_t window_left = -1;  // -1: no sliding window
  int64_t window_right = 0;
  double dropout = 0;
  bool padding_between_sequences = false;
  bool context_parallel = false;
  std::string cp_comm_type = "p2p";
  bool training = true;
  bool deterministic = false;
  bool fp8_attention = false;
};

// What is unset is unknown: a rule that needs it gives a condition in place of a refusal.
struct Platform {
  std::optional<int> sm;  // 90 for sm90
  std::optional<Version> transformer_engine;
  std::optional<Version> cudnn;
  std::optional<Version> flash_attn;
  bool flash_attn_missing = false;   // known not to be installed
  std::optional<bool> flash_attn_3;  // whether it is installed
  // NVTE_FLASH_ATTN, NVTE_FUSED_ATTN and NVTE_UNFUSED_ATTN, which --attention-backend sets.
  bool allow_flash = true;
  bool allow_fused = true;
  bool allow_unfused = true;
};

// What a fix takes, least first.
enum class Effort { setting, package, library, training_change, model_or_hardware };

struct Reason {
  std::string text;  // "training at head size 256 needs cuDNN 9.5, and this is 9.1.0"
  std::string fix;   // "upgrade cuDNN to 9.5 or later"
  Effort effort = Effort::setting;
};

struct Candidate {
  // FlashAttention 2, FlashAttention 3, FusedAttention or UnfusedDotProductAttention.
  std::string name;
  std::vector<Reason> reasons;          // every one; empty if nothing known refuses it
  std::vector<std::string> conditions;  // what it needs of the unknowns: "cuDNN 9.6 or later"
  std::string fix;  // all that it would take, in one phrase; empty if not refused

  [[nodiscard]] bool refused() const { return !reasons.empty(); }
  [[nodiscard]] std::vector<std::string> reason_texts() const;
};

struct Selection {
  std::vector<Candidate> candidates;  // all four, in TransformerEngine's order of preference
  std::string selected;               // the first that is not refused; empty if all are
  // If no Flash or fused back end is left: the least change that brings one back, as a sentence
  // such as "Install flash-attn 2.1.1 to 2.8.1 (for FlashAttention 2), or upgrade ...".
  std::string smallest_fix;
  // False if the version is unknown or outside `checked_versions`, or the problem has features
  // that the rules leave out (FP8 attention). Confidence should drop then.
  bool checked = false;
};

Selection select_attention(const Problem& problem, const Platform& platform);

// The flash-attn releases that this TransformerEngine counts as installed, both ends included.
struct VersionRange {
  Version least;
  Version most;
};
VersionRange accepted_flash_attn(const Platform& platform);

}  // namespace rankscope::backends
