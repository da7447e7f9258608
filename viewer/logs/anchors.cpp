#include "viewer/logs/anchors.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <stdexcept>
#include <string>

namespace rankscope::logs {
namespace {

// Typical log text. A literal is looked up by its rarest part, to keep false hits few.
constexpr std::string_view common_text =
    "[rank0]:   File \"/usr/local/lib/python3.10/site-packages/torch/nn/modules/module.py\", line "
    "1, in "
    "_wrapped_call_impl return self.forward(*args, **kwargs) megatron/core/transformer_engine/"
    "distributed/pipeline_parallel/tensor_parallel/training backward attention output "
    "hidden_states "
    "iteration | consumed samples: elapsed time per iteration (ms): throughput per GPU "
    "(TFLOP/s/GPU): "
    "learning rate: global batch size: loss scale: number of skipped iterations: 'learning_rate': "
    "'epoch': NCCL INFO Channel WARNING ProcessGroupNCCL.cpp Traceback (most recent call last): "
    "RuntimeError: CUDA error: block: thread: Assertion failed. (WorkerDict pid= the of to and is "
    "not with for process timeout operation collective memory checkpoint function frame c10d::";

int commonness(std::string_view window) {
  int score = 0;
  for (size_t i = 0; i < 2; ++i)
    score += absl::StrContains(common_text, window.substr(i, 4)) ? 20 : 0;
  for (const char c : window) {
    score += absl::StrContains(" etaoinsr", c) ? 2 : absl::ascii_islower(c) ? 1 : 0;
  }
  return score;
}

}  // namespace

Anchors::Anchors(std::vector<std::string_view> literals)
    : literals_(std::move(literals)), first_(1 << 16), chain_(1 << 16), entries_(1) {
  for (size_t index = 0; index < literals_.size(); ++index) {
    const std::string_view literal = literals_[index];
    if (literal.size() < shortest || literal.size() > longest)
      throw std::logic_error("an anchor needs 5 to 64 bytes: " + std::string(literal));
    size_t best = 0;
    int least = commonness(literal.substr(0, shortest));
    for (size_t at = 1; at + shortest <= literal.size(); ++at) {
      if (const int score = commonness(literal.substr(at, shortest)); score < least) {
        least = score;
        best = at;
      }
    }
    for (const size_t offset : {best, best + 1}) {
      const uint32_t place = slot(literal.data() + offset);
      entries_.push_back(
          {static_cast<uint16_t>(index), static_cast<uint16_t>(offset), chain_[place]});
      chain_[place] = static_cast<uint16_t>(entries_.size() - 1);
      first_[place] = 1;
    }
  }
}

}  // namespace rankscope::logs
