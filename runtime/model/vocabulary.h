// The two ends of the model, where each TP rank holds a share of the vocabulary.
#pragma once

#include "kernels/ops/cross_entropy.h"
#include "runtime/model/layers.h"

namespace rankscope::runtime {

struct Vocabulary {
  // `table` is the embedding or the output layer.
  Vocabulary(const Context& context, const Parameter& table);

  kernels::VocabularyShard shard;
  int64_t padded_size = 0;
};

class Embedding {
 public:
  // The row `padding_id`, if it is not negative, gets no gradient from the lookup.
  Embedding(Context& context, Parameter& table, int64_t padding_id);

  // Throws TrainingFailure for an id outside the vocabulary.
  [[nodiscard]] Value forward(const Batch& batch) const;
  void backward(const Batch& batch, const Value& grad) const;

 private:
  Context& context_;
  Parameter& table_;
  Vocabulary vocabulary_;
  int64_t padding_id_;
};

class CrossEntropy {
 public:
  struct Saved {
    Value logits;
    Tensor labels;
    Tensor max;
    Tensor sums;
    double token_weight = 0;
  };

  CrossEntropy(Context& context, const Parameter& output_layer);

  // Returns the microbatch's share of a step's loss, in which each counted token has
  // `token_weight`. Throws TrainingFailure for a label outside the vocabulary.
  Value forward(const Batch& batch, const Value& logits, double token_weight, Saved& saved) const;
  [[nodiscard]] Value backward(const Batch& batch, const Saved& saved) const;

 private:
  Context& context_;
  Vocabulary vocabulary_;
};

}  // namespace rankscope::runtime
