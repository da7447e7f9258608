#include "viewer/diff/align/unknown_layout.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <map>

#include "formats/trace/conventions.h"
#include "formats/trace/values.h"
#include "viewer/diff/measure/step_pair.h"
#include "viewer/model/keys.h"

namespace rankscope::analysis {
namespace {

// No header declares it, so each rank counts as one term.
constexpr const char* all_ranks = "all ranks";

bool same_shape(const trace::Placement& piece, const trace::Placement& whole) {
  return std::ranges::equal(piece.axes(), whole.axes(), {}, &trace::Axis::size,
                            &trace::Axis::extent);
}

enum class Share { copy, term, unknown };

// `cut` says that its site has a weight of which the ranks hold different parts.
Share share_of(const WholeTensor& tensor, const WholeTensor& reference, bool cut) {
  const auto fits = [&](const Shard& shard) {
    return whole_columns(shard.first().placement()) == whole_columns(reference.placement());
  };
  if (reference.is_local() || !std::ranges::all_of(tensor.shards, fits)) return Share::unknown;
  Sketch whole;
  for (const Shard& shard : reference.shards) whole.add(Sketch(shard.first().tensor()));
  Sketch one;
  Sketch sum;
  bool equal = true;
  for (const Shard& shard : tensor.shards) {
    equal = equal && shard.copies_agree();
    one.add(Sketch(shard.first().tensor()));
    for (const Event& copy : shard.copies) sum.add(Sketch(copy.tensor()));
  }
  if (equal && tensor.key.phase != Phase::backward) return Share::copy;
  if (trace::is_integer(tensor.sample().dtype())) return Share::unknown;
  // Terms of a sum, if adding them up comes 5 times closer to the reference than one copy does.
  if (squared_norm(sum - whole) < squared_norm(one - whole) / 25) return Share::term;
  // A shard of an embedding returns arbitrary rows for ids that it lacks, and masks them later.
  return equal || !cut ? Share::copy : Share::unknown;
}

// If `other` has a weight that `own` lacks, and whose name differs from this one's only in its
// numbers, then ranks may be numbering their own layers or experts from 0.
bool may_be_numbered_locally(const TensorKey& weight, const Assembly& own, const Assembly& other) {
  const auto family_of = [](const TensorKey& key) {
    std::string family = key.site + "." + key.name;
    std::erase_if(family, absl::ascii_isdigit);
    return family;
  };
  return std::ranges::any_of(other.tensors(), [&](const auto& entry) {
    return entry.first.phase == weight.phase && own.find(entry.first) == nullptr &&
           family_of(entry.first) == family_of(weight);
  });
}

bool is_shaped_like_its_weight(const trace::Tensor& tensor) {
  using namespace trace::tensor_names;
  const std::string& name = tensor.name();
  if (tensor.role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT)
    return name.find('.') != std::string::npos && source_name(name) == name;
  const std::string kind = name.substr(name.rfind('.') + 1);
  return tensor.role() == trace::TENSOR_ROLE_OPTIMIZER_STATE && kind != name &&
         (kind == first_moment || kind == second_moment || kind == momentum_buffer);
}

}  // namespace

Weights find_whole_weights(const StepView& view, const Assembly& other, bool data_parallel) {
  Weights weights;
  for (const auto& [key, tensor] : view.assembly.tensors()) {
    const WholeTensor* reference = other.find(key);
    if (role_of(tensor) != trace::TENSOR_ROLE_PARAMETER || key.phase == Phase::optimizer ||
        !tensor.placement().unknown() || reference == nullptr) {
      continue;
    }
    const auto fits = [&](const Shard& shard) {
      return same_shape(shard.first().placement(), reference->placement());
    };
    if (!std::ranges::all_of(tensor.shards, fits)) continue;
    const bool everywhere = tensor.shards.size() == view.step.rank_steps.size();
    const bool equal =
        everywhere && std::ranges::all_of(tensor.shards, [&](const Shard& shard) {
          return shard.first().fingerprint().hash() == tensor.sample().fingerprint().hash();
        });
    if (!equal && !data_parallel) return {};
    if (equal || (everywhere && !may_be_numbered_locally(key, view.assembly, other)))
      weights.emplace(key.site, key.name);
  }
  return weights;
}

void place_weights(Step& step, const Weights& weights, bool with_terms) {
  edit_tensors(step, [&](const Event& piece, trace::Tensor& tensor) {
    std::string name = tensor.name();
    if (is_shaped_like_its_weight(tensor)) {
      name.resize(name.rfind('.'));
    } else if (tensor.role() != trace::TENSOR_ROLE_PARAMETER) {
      return;
    }
    const bool term = tensor.reduction() == trace::REDUCTION_BEFORE;
    if ((term && !with_terms) || !weights.contains({piece.record->site(), name})) return;
    tensor.mutable_placement()->set_unknown(false);
    if (term) tensor.mutable_placement()->add_partial_over(all_ranks);
  });
}

void unplace_tokens(Step& step) {
  edit_tensors(step, [](const Event&, trace::Tensor& tensor) {
    if (has_tokens(tensor.placement())) tensor.mutable_placement()->set_unknown(true);
  });
}

bool merge_samples_of_ranks(Step& step, int64_t ranks) {
  const auto batch_of = [](const RankStep& rank_step) {
    std::vector<float> batch;
    for (const Record& record : rank_step.records()) {
      const auto& projections = record.tensor().fingerprint().row_projections();
      if (record.phase() == trace::PHASE_DATA)
        batch.insert(batch.end(), projections.begin(), projections.end());
    }
    return batch;
  };
  const std::vector<float> batch = batch_of(step.rank_steps.front());
  if (batch.empty() || !std::ranges::all_of(step.rank_steps, [&](const RankStep& rank_step) {
        return batch_of(rank_step) == batch;
      })) {
    return false;
  }
  edit_tensors(step, [&](const Event&, trace::Tensor& tensor) {
    for (trace::Axis& axis : *tensor.mutable_placement()->mutable_axes()) {
      if (axis.role() != trace::AXIS_ROLE_SAMPLE) continue;
      for (int i = 0; i < axis.ranges_size(); i += 2) axis.set_ranges(i, axis.ranges(i) / ranks);
    }
  });
  return true;
}

void place_copies_and_terms(Step& step, const Step& reference) {
  const Assembly own(step);
  const Assembly other(reference);
  std::map<TensorKey, Share> shares;
  for (const auto& [key, tensor] : own.tensors()) {
    const WholeTensor* whole = counterpart(other, key);
    if (tensor.is_local() || !has_tokens(tensor.placement()) || whole == nullptr) continue;
    const bool cut =
        std::ranges::any_of(std::array{Phase::none, Phase::optimizer}, [&](Phase phase) {
          const WholeTensor* weight =
              own.find({phase, tensor.key.site, trace::tensor_names::weight});
          return weight != nullptr && weight->is_local();
        });
    shares[key] = share_of(tensor, *whole, cut);
  }
  edit_tensors(step, [&](const Event& piece, trace::Tensor& tensor) {
    const auto share = shares.find(TensorKey::of(*piece.record));
    if (share == shares.end()) return;
    if (share->second == Share::term) tensor.mutable_placement()->add_partial_over(all_ranks);
    if (share->second == Share::unknown) tensor.mutable_placement()->set_unknown(true);
  });
}

}  // namespace rankscope::analysis
