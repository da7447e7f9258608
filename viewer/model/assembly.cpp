#include "viewer/model/assembly.h"

#include <algorithm>
#include <array>
#include <deque>
#include <tuple>
#include <unordered_map>

#include "formats/trace/conventions.h"

namespace rankscope::analysis {
namespace {

// Most tensors of a step share a few placements, and expanding one costs a pass over its rows.
class FootprintCache {
 public:
  const Footprint& of(const trace::Placement& placement) {
    std::ignore = placement.SerializeToString(&key_);
    const auto [entry, added] = cache_.try_emplace(key_);
    if (added) entry->second = footprint_of(placement);
    return entry->second;
  }

 private:
  std::unordered_map<std::string, Footprint> cache_;
  std::string key_;
};

bool is_local(const trace::Tensor& tensor) {
  return tensor.role() == trace::TENSOR_ROLE_LOCAL || !is_placed(tensor.placement());
}

Shard shard_of(const Event& piece, FootprintCache& footprints) {
  const trace::Placement& placement = piece.placement();
  if (is_local(piece.tensor())) {
    int64_t owner = piece.rank();
    if (placement.replicated_over_size() == 1) {
      const trace::Group* group = find_group(piece.header(), placement.replicated_over(0));
      if (group != nullptr && !group->ranks().empty()) owner = group->ranks(0);
    }
    return {.region = {0, {piece.record->microbatch(), owner}}, .local = true};
  }
  const Footprint& footprint = footprints.of(placement);
  Shard shard{{footprint.signature}, footprint.samples};
  if (!has_tokens(placement) && piece.record->microbatch() >= 0) {
    shard.region.term.push_back(piece.record->microbatch());
  }
  for (const std::string& name : placement.partial_over()) {
    const trace::Group* group = find_group(piece.header(), name);
    if (group == nullptr) {
      shard.region.term.push_back(piece.rank());
    } else if (group->ranks_size() > 1) {
      shard.region.term.push_back(std::ranges::find(group->ranks(), piece.rank()) -
                                  group->ranks().begin());
      shard.terms *= group->ranks_size();
    }
  }
  return shard;
}

// These come from outside the model, so that having no inputs is their nature.
bool is_source(const trace::Tensor& tensor) {
  return tensor.role() == trace::TENSOR_ROLE_DATA || tensor.role() == trace::TENSOR_ROLE_LOCAL ||
         tensor.role() == trace::TENSOR_ROLE_PARAMETER ||
         tensor.role() == trace::TENSOR_ROLE_BUFFER;
}

// Collects the pieces of a step. Each record's key is looked up once, and from then on a number
// stands for it.
class Collector {
 public:
  void add(const RankStep& rank_step) {
    numbers_.assign(rank_step.records().size(), 0);
    for (const Record& record : rank_step.tensors())
      numbers_[rank_step.index_of(record)] = number_of(record);
    const Record* last = nullptr;
    for (const Record& record : rank_step.tensors()) {
      if (is_capture(record)) continue;
      add_piece({&rank_step, &record}, last);
      if (record.tensor().role() != trace::TENSOR_ROLE_BUFFER) last = &record;
    }
  }

  std::map<TensorKey, WholeTensor> finish() && {
    std::map<TensorKey, WholeTensor> tensors;
    for (Entry& entry : entries_) {
      if (entry.shards.empty()) continue;
      WholeTensor& tensor = tensors[entry.tensor.key] = entry.tensor;
      for (const uint32_t input : entry.inputs) tensor.inputs.insert(entries_[input].tensor.key);
      tensor.inputs.erase(tensor.key);
      for (auto& [region, shard] : entry.shards) tensor.shards.push_back(std::move(shard));
      std::ranges::sort(tensor.shards, {}, [](const Shard& shard) {
        return std::pair(shard.first().record->microbatch(), shard.first().rank());
      });
    }
    return tensors;
  }

 private:
  struct Entry {
    WholeTensor tensor;
    bool moved = false;
    std::map<Region, Shard> shards;
    std::set<uint32_t> inputs;
  };

  uint32_t number_of(const Record& record) {
    const std::array<uint32_t, 5> fields = {static_cast<uint32_t>(phase_of(record)), record.call(),
                                            record.recompute_pass(),
                                            static_cast<uint32_t>(record.tensor().reduction()),
                                            static_cast<uint32_t>(record.site().size())};
    text_.assign(reinterpret_cast<const char*>(fields.data()), sizeof fields)
        .append(record.site())
        .append(record.tensor().name());
    const auto [known, added] = known_.try_emplace(text_, entries_.size());
    if (added) {
      const std::string& name = record.tensor().name();
      entries_.push_back({{TensorKey::of(record)}, source_name(name) != name});
    }
    return known->second;
  }

  void add_piece(const Event& piece, const Record* last) {
    const RankStep& rank_step = *piece.rank_step;
    Entry& entry = entries_[numbers_[piece.index()]];
    WholeTensor& tensor = entry.tensor;
    tensor.pending = tensor.pending || !piece.tensor().has_fingerprint();
    const Record* operation = rank_step.operation_of(*piece.record);
    Shard shard = shard_of(piece, footprints_);
    shard.operation = operation;
    auto same = entry.shards.find(shard.region);
    if (same == entry.shards.end())
      same = entry.shards.emplace(Region(shard.region), std::move(shard)).first;
    same->second.copies.push_back(piece);

    if (operation != nullptr) {
      for (const uint64_t id : inputs_of(*operation)) {
        if (const Record* input = rank_step.find(id); input != nullptr && input->has_tensor()) {
          entry.inputs.insert(numbers_[rank_step.index_of(*input)]);
        } else if (const TensorKey* earlier = rank_step.find_earlier(id)) {
          tensor.earlier_inputs.insert(*earlier);
        }
      }
    }
    if ((operation == nullptr || inputs_of(*operation).empty()) && !is_source(piece.tensor()) &&
        !entry.moved) {
      tensor.inputs_guessed = true;
      if (last != nullptr) entry.inputs.insert(numbers_[rank_step.index_of(*last)]);
    }
  }

  FootprintCache footprints_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string, uint32_t> known_;
  std::string text_;
  std::vector<uint32_t> numbers_;  // of the current rank's records
};

}  // namespace

bool Shard::copies_agree() const {
  return std::all_of(copies.begin() + 1, copies.end(), [&](const Event& copy) {
    return copy.fingerprint().hash() == first().fingerprint().hash();
  });
}

bool WholeTensor::is_local() const { return std::ranges::any_of(shards, &Shard::local); }

bool WholeTensor::has_terms() const {
  return std::ranges::any_of(shards, [](const Shard& shard) { return !shard.region.term.empty(); });
}

Ranks WholeTensor::holders() const {
  Ranks ranks;
  for (const Event& copy : copies()) add_rank(ranks, copy.rank());
  return ranks;
}

Assembly::Assembly(const Step& step) {
  Collector collector;
  for (const RankStep& rank_step : step.rank_steps) collector.add(rank_step);
  tensors_ = std::move(collector).finish();
  link_moved_tensors();
  const bool has_stages = std::ranges::any_of(step.rank_steps, [](const RankStep& rank_step) {
    return std::ranges::any_of(rank_step.records(), [](const Record& record) {
      return record.collective().kind() == trace::COLLECTIVE_KIND_RECEIVE;
    });
  });
  if (has_stages) link_pipeline_stages();
  measure_depths();
}

// A receive names no input, since the tensor that was sent lives on another rank.
void Assembly::link_moved_tensors() {
  for (auto& [key, tensor] : tensors_) {
    TensorKey source = key;
    source.name = source_name(key.name);
    if (source.name == key.name || !tensor.inputs.empty()) continue;
    for (const auto side : {trace::REDUCTION_AFTER, trace::REDUCTION_NONE}) {
      source.reduction = side;
      if (tensors_.contains(source)) tensor.inputs.insert(source);
    }
  }
}

// Hooks see what a stage received only as a module's input, and what it sent as a module's output;
// the reverse for gradients. Both ends have the same hash, on different ranks.
void Assembly::link_pipeline_stages() {
  const auto is_sent = [](const TensorKey& key) {
    return key.name.starts_with(key.phase == Phase::forward ? trace::tensor_names::output
                                                            : trace::tensor_names::grad_input);
  };
  const auto is_received = [](const TensorKey& key) {
    return key.name.starts_with(key.phase == Phase::forward ? trace::tensor_names::input
                                                            : trace::tensor_names::grad_output);
  };
  if (std::ranges::none_of(tensors_, [&](const auto& entry) { return is_received(entry.first); }))
    return;
  rests_on_values_ = true;
  std::map<std::pair<Phase, uint64_t>, std::vector<const WholeTensor*>> sent;
  for (const auto& [key, tensor] : tensors_) {
    if (!is_sent(key) || key.recompute_pass != 0) continue;
    for (const Shard& shard : tensor.shards)
      sent[{key.phase, shard.first().fingerprint().hash()}].push_back(&tensor);
  }
  for (auto& [key, tensor] : tensors_) {
    if (!is_received(key)) continue;
    const Ranks own = tensor.holders();
    for (const Shard& shard : tensor.shards) {
      const uint64_t hash = shard.first().fingerprint().hash();
      const auto same = hash == 0 ? sent.end() : sent.find({key.phase, hash});
      if (same == sent.end()) continue;
      for (const WholeTensor* source : same->second) {
        if (!tensor.inputs.contains(source->key) && without(own, source->holders()) == own)
          tensor.inputs.insert(source->key);
      }
    }
  }
}

void Assembly::measure_depths() {
  std::map<TensorKey, std::vector<WholeTensor*>> readers;
  std::map<const WholeTensor*, size_t> waiting;
  std::deque<WholeTensor*> ready;
  for (auto& [key, tensor] : tensors_) {
    std::erase_if(tensor.inputs, [&](const TensorKey& input) { return !tensors_.contains(input); });
    for (const TensorKey& input : tensor.inputs) readers[input].push_back(&tensor);
    if (tensor.inputs.empty()) {
      ready.push_back(&tensor);
    } else {
      waiting[&tensor] = tensor.inputs.size();
    }
  }
  while (!ready.empty() || !waiting.empty()) {
    if (ready.empty()) {
      // Guessed inputs can form a loop. It is cut at the tensor that was recorded first.
      const auto first = std::ranges::min_element(waiting, {}, [](const auto& entry) {
        return std::pair(entry.first->first().index(), entry.first->key);
      });
      ready.push_back(&tensors_.at(first->first->key));
      waiting.erase(first);
    }
    const WholeTensor* tensor = ready.front();
    ready.pop_front();
    for (WholeTensor* reader : readers[tensor->key]) {
      const auto left = waiting.find(reader);
      if (left == waiting.end()) continue;
      reader->depth = std::max(reader->depth, tensor->depth + 1);
      if (--left->second > 0) continue;
      waiting.erase(left);
      ready.push_back(reader);
    }
  }
}

const WholeTensor* Assembly::find(const TensorKey& key) const {
  const auto at = tensors_.find(key);
  return at == tensors_.end() ? nullptr : &at->second;
}

std::vector<const WholeTensor*> Assembly::in_execution_order() const {
  std::vector<const WholeTensor*> order;
  for (const auto& [key, tensor] : tensors_) order.push_back(&tensor);
  std::ranges::stable_sort(order, {}, [](const WholeTensor* tensor) {
    // Data ahead of the weights: if both differ, other data is the likelier mistake.
    return std::tuple(tensor->depth, tensor->key.phase != Phase::data, tensor->first().index());
  });
  return order;
}

std::string source_name(const std::string& name) {
  return name.substr(0, name.find(trace::tensor_names::moved_separator));
}

std::vector<std::vector<Event>> variants_of(const Shard& shard) {
  std::vector<std::vector<Event>> variants;
  for (const Event& copy : shard.copies) {
    auto same = std::ranges::find(variants, copy.fingerprint().hash(), [](const auto& variant) {
      return variant.front().fingerprint().hash();
    });
    if (same == variants.end()) same = variants.emplace(same);
    same->push_back(copy);
  }
  std::ranges::stable_sort(variants, std::greater(), &std::vector<Event>::size);
  return variants;
}

Place place_of(const TensorKey& key, int64_t step) {
  Place place{.phase = key.phase, .site = key.site, .tensor = key.name};
  if (step >= 0) place.step = step;
  return place;
}

}  // namespace rankscope::analysis
