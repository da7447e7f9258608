#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/model/attention_core.h"
#include "runtime/model/layers.h"

namespace rankscope::runtime {

// The cosines and sines of all layers. It grows when padding makes a sequence longer than any yet.
class RopeTable {
 public:
  RopeTable(kernels::Device& device, std::vector<float> frequencies);

  // One fp32 row, in radians per position.
  [[nodiscard]] const Tensor& frequencies() const { return buffer_; }
  // The table of these frequencies times `factor`, which is this one for 1.
  RopeTable& scaled(double factor);

  // Exactly `positions` rows, since the number of rows decides a GPU's grid.
  Tensor first_rows(int64_t positions);

 private:
  kernels::Device& device_;
  std::vector<float> frequencies_;
  Tensor buffer_;
  Tensor table_;
  std::map<double, std::unique_ptr<RopeTable>> scaled_;
};

// Grouped-query attention. It takes and returns values of the residual stream.
class Attention {
 public:
  struct Saved {
    Value input;
    Value projected_query;
    Value projected_key;
    Value query;
    Value key;
    Value value;
    Value mixed;
    Boundaries boundaries;
    CoreState core;
  };

  Attention(Context& context, const std::string& site, const ModelConfig& config,
            Parameters& parameters, RopeTable& rope, Preference backend);

  // Records the rotary frequencies that this step uses.
  void publish_buffer() const;

  Value forward(const Batch& batch, const Value& x, Saved& saved) const;
  [[nodiscard]] Value backward(const Batch& batch, const Saved& saved, const Value& grad) const;

 private:
  struct QueryAndKey {
    Value query;
    Value key;
  };

  [[nodiscard]] kernels::AttentionBackend choose_backend(const Operation& op,
                                                         const Batch& batch) const;
  [[nodiscard]] RopeTable& rope() const;
  [[nodiscard]] QueryAndKey rotate(const Batch& batch, const QueryAndKey& x) const;
  [[nodiscard]] QueryAndKey rotate_back(const Batch& batch, const QueryAndKey& grad,
                                        const Tensor& query_into, const Tensor& key_into) const;

  Context& context_;
  std::string rope_site_;
  std::string core_site_;
  Linear qkv_;
  Linear proj_;
  std::optional<RmsNorm> query_norm_;
  std::optional<RmsNorm> key_norm_;
  RopeTable& rope_;
  Preference requested_backend_;
  int64_t head_size_;
  AxisRef query_columns_;
  AxisRef key_columns_;
};

}  // namespace rankscope::runtime
