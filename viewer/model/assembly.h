// Gathers the pieces that ranks and microbatches recorded into whole tensors, with their dataflow.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "viewer/model/placement.h"
#include "viewer/model/step.h"

namespace rankscope::analysis {

// Tells apart the distinct pieces of a tensor. Equal for replicas.
struct Region {
  uint64_t signature = 0;
  // For a term of a sum: its microbatch if it has no tokens, and its rank's place in each group.
  // For a piece without a placement: its microbatch, and its rank or that of its first replica.
  std::vector<int64_t> term;
  auto operator<=>(const Region&) const = default;
};

struct Shard {
  Region region;
  std::vector<int64_t> samples;
  // The number of ranks whose terms add up to these elements.
  uint64_t terms = 1;
  std::vector<Event> copies;  // by rank
  // Of the first copy. Kept here because the records of a large step lie far apart in memory.
  bool local = false;
  const Record* operation = nullptr;

  [[nodiscard]] const Event& first() const { return copies.front(); }
  // In every bit.
  [[nodiscard]] bool copies_agree() const;
};

struct WholeTensor {
  TensorKey key;
  std::vector<Shard> shards;
  // What its operations read, in this step and in the one before.
  std::set<TensorKey> inputs;
  std::set<TensorKey> earlier_inputs;
  // The longest chain of recorded tensors that leads to it. Orders tensors across ranks.
  int depth = 0;
  // No operation says what it was made from, so the tensor recorded before it stands in.
  bool inputs_guessed = false;
  // A device has not delivered some fingerprint.
  bool pending = false;

  // Any piece, for what they all share.
  [[nodiscard]] const Event& first() const { return shards.front().first(); }
  [[nodiscard]] const trace::Tensor& sample() const { return first().tensor(); }
  [[nodiscard]] const trace::Placement& placement() const { return first().placement(); }
  // Every copy of every shard.
  [[nodiscard]] auto copies() const {
    return std::views::join(std::views::transform(shards, &Shard::copies));
  }
  // Its pieces can be related only to those of the same rank in the same layout.
  [[nodiscard]] bool is_local() const;
  // Some of its shards are terms of a sum.
  [[nodiscard]] bool has_terms() const;
  // The ranks that recorded some of it.
  [[nodiscard]] Ranks holders() const;
};

inline trace::TensorRole role_of(const WholeTensor& tensor) { return tensor.sample().role(); }

// An activation or its gradient.
inline bool is_activation(const WholeTensor& tensor) {
  return role_of(tensor) == trace::TENSOR_ROLE_ACTIVATION ||
         role_of(tensor) == trace::TENSOR_ROLE_ACTIVATION_GRADIENT;
}

inline bool has_no_inputs(const WholeTensor& tensor) {
  return tensor.inputs.empty() && tensor.earlier_inputs.empty();
}

class Assembly {
 public:
  // The step must outlive this.
  explicit Assembly(const Step& step);

  // Some of the dataflow was inferred from hashes, and not from the records' structure alone.
  [[nodiscard]] bool rests_on_values() const { return rests_on_values_; }

  [[nodiscard]] const std::map<TensorKey, WholeTensor>& tensors() const { return tensors_; }
  [[nodiscard]] const WholeTensor* find(const TensorKey& key) const;

  // Inputs come before what is made from them.
  [[nodiscard]] std::vector<const WholeTensor*> in_execution_order() const;

 private:
  void link_moved_tensors();
  void link_pipeline_stages();
  void measure_depths();

  std::map<TensorKey, WholeTensor> tensors_;
  bool rests_on_values_ = false;
};

// `output` for `output:gathered`: a tensor that only moved is named after its source.
std::string source_name(const std::string& name);

// Copies with equal bits, the largest group first.
std::vector<std::vector<Event>> variants_of(const Shard& shard);

Place place_of(const TensorKey& key, int64_t step);

}  // namespace rankscope::analysis
