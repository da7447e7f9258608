// What a launch amounts to, once each framework's defaults and the model's files are applied.
#pragma once

#include "viewer/check/launch.h"

namespace rankscope::check {

enum class Framework : uint8_t { megatron, swift, mindspeed, deepspeed, rankscope };

std::string_view name_of(Framework framework);

inline constexpr std::string_view data_flags[] = {"data-path",       "train-data-path",
                                                  "valid-data-path", "test-data-path",
                                                  "data-args-path",  "dataset"};

struct Vocabulary {
  Size size;           // ids below this are tokens
  int64_t padded = 0;  // rows of the embedding; 0 if unknown
};

struct PlannedJob {
  Framework framework = Framework::megatron;
  Flags flags;
  shell::Environment variables;
  bool from_script = false;
  // Data was named on the command line, and no script: absent sizes are then not asked for.
  bool data_only = false;

  Size world, tp, cp, pp, ep, etp;
  Size layers, hidden, ffn, heads, groups, head_size, experts, top_k, expert_ffn;
  Size length, micro_batch, global_batch;
  Vocabulary vocabulary;
  bool latent_attention = false;
  bool sequence_parallel = false;
  bool ulysses = false;  // CP trades tokens for heads
  bool packed = false;   // attention sees thd input

  [[nodiscard]] bool is(Framework other) const { return framework == other; }
  // Of --megatron-version; nothing if it is not given.
  [[nodiscard]] std::optional<bool> megatron_at_least(int minor) const;
};

// `typed` are the flags of check's own command line, which replace the launch's.
PlannedJob resolve_job(const Launch& launch, const Words& typed, Findings& findings);

}  // namespace rankscope::check
