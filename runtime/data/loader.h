// What the trainer uses: this rank's microbatches of any step.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "formats/dataset/dataset.h"
#include "formats/dataset/packer.h"
#include "runtime/data/microbatch.h"

namespace rankscope::runtime {

// The dataset at `path`, or the built-in sample (bytes, so ids below 256) if `path` is empty.
std::unique_ptr<dataset::Dataset> open_training_data(const std::string& path);

struct BatchPlan {
  int64_t seq_length = 0;
  int64_t global_batch_size = 0;
  int64_t micro_batch_size = 1;
  int dp = 1;
  int dp_rank = 0;
  TokenSplit split;
};

// Sample s of step t is pack t * global_batch_size + s, in every layout.
class DataLoader {
 public:
  // Throws InputError for sizes that do not divide, or that token keys cannot hold.
  DataLoader(std::unique_ptr<dataset::Dataset> data, const BatchPlan& plan);

  [[nodiscard]] const dataset::Dataset& data() const { return *data_; }

  // On each rank, in each step.
  [[nodiscard]] int64_t microbatch_count() const;

  // As in Megatron, it starts at sample (index * dp + dp_rank) * micro_batch_size.
  Microbatch microbatch(int64_t step, int64_t index);

  // Over the whole global batch, without communication. May be 0.
  int64_t counted_tokens(int64_t step);

 private:
  std::unique_ptr<dataset::Dataset> data_;
  BatchPlan plan_;
  dataset::PackReader packs_;
};

}  // namespace rankscope::runtime
