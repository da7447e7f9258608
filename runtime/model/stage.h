// The part of the model that one pipeline stage holds; without pipelining, all of it.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "runtime/model/attention.h"
#include "runtime/model/moe.h"
#include "runtime/model/vocabulary.h"

namespace rankscope::runtime {

struct StageOptions {
  Preference attention_backend;
  bool recompute = false;
  RoutingOptions routing;
};

class Block {
 public:
  struct Saved {
    Value input;
    Value attended;
    Attention::Saved attention;
    Mlp::Saved mlp;
    Moe::Saved moe;
  };

  Block(Context& context, int64_t layer, const ModelConfig& config, Parameters& parameters,
        RopeTable& rope, const StageOptions& options);

  void publish_buffers() const { attention_.publish_buffer(); }
  Value forward(const Batch& batch, const Value& x, Saved& saved) const;
  [[nodiscard]] Value backward(const Batch& batch, const Saved& saved, const Value& grad) const;

 private:
  Context& context_;
  std::string site_;
  std::string attention_site_;
  RmsNorm attention_norm_;
  Attention attention_;
  RmsNorm mlp_norm_;
  std::optional<Mlp> mlp_;
  std::optional<Moe> moe_;
};

class Stage {
 public:
  // What a microbatch keeps between its forward and its backward pass.
  struct Saved {
    std::vector<Block::Saved> blocks;
    Value final_input;
    Value head_input;
    CrossEntropy::Saved loss;
  };

  Stage(Context& context, const ModelConfig& config, Parameters& parameters, StageOptions options);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  void publish_buffers() const;

  [[nodiscard]] bool first() const { return embedding_.has_value(); }
  [[nodiscard]] bool last() const { return head_.has_value(); }

  // The first stage takes no `x`, and the last returns its share of the loss.
  Value forward(const Batch& batch, Value x, double token_weight, Saved& saved) const;
  // The last stage takes no `grad`, and the first returns nothing.
  [[nodiscard]] Value backward(const Batch& batch, Saved saved, Value grad) const;

  // Room for what the previous stage's forward pass, or the next stage's backward pass, returns.
  [[nodiscard]] Value expect_input(const Batch& batch) const;
  [[nodiscard]] Value expect_gradient(const Batch& batch) const;

 private:
  struct Head {
    RmsNorm norm;
    Linear projection;
    CrossEntropy loss;
  };

  Context& context_;
  StageOptions options_;
  RopeTable rope_;
  AxisRef hidden_;
  std::string site_before_;
  std::string site_after_;
  std::optional<Embedding> embedding_;
  std::deque<Block> blocks_;
  std::optional<Head> head_;
};

}  // namespace rankscope::runtime
