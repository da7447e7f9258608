#include <xxhash.h>

#include "runtime/inject/faults.h"

namespace rankscope::runtime {
namespace {

// The rank still believes that it holds its own samples.
void renumber_samples(Microbatch& batch, int64_t offset) {
  for (KeyRange& keys : batch.keys) {
    if (keys.start != padding_key) keys.start += token_key(offset, 0);
  }
  for (DocumentRow& document : batch.documents) document.sample += offset;
}

// The shapes stay, since the rest of the CP group relies on them.
void take_tokens(Microbatch& batch, const Microbatch& other) {
  const std::vector<int64_t> keys = expand_keys(batch.keys);
  for (int64_t row = 0; row < batch.rows(); ++row) {
    if (keys[row] == padding_key) continue;
    batch.tokens[row] = other.tokens[row % other.rows()];
    const int64_t label = other.labels[row % other.rows()];
    if (batch.loss_mask[row] != 0 && label != dataset::ignored_label) batch.labels[row] = label;
  }
}

// Right everywhere but at the end of a chunk, where the next token is another rank's.
void shift_locally(Microbatch& batch) {
  for (int64_t row = 0; row < batch.rows(); ++row) {
    if (batch.loss_mask[row] != 0) batch.labels[row] = batch.tokens[(row + 1) % batch.rows()];
  }
}

// Each label is still the next token, and every layout draws the same.
void scramble_sample(Microbatch& batch, int64_t sample, int64_t step, int64_t vocab_size) {
  const auto token_at = [&](int64_t key) {
    return static_cast<int64_t>(XXH3_64bits_withSeed(&key, sizeof(key), step) >> 1) % vocab_size;
  };
  const std::vector<int64_t> keys = expand_keys(batch.keys);
  for (int64_t row = 0; row < batch.rows(); ++row) {
    if (keys[row] == padding_key || sample_of_key(keys[row]) != sample) continue;
    batch.tokens[row] = token_at(keys[row]);
    if (batch.loss_mask[row] != 0) batch.labels[row] = token_at(keys[row] + 1);
  }
}

}  // namespace

int64_t data_step(const Faults& faults, int64_t step) {
  return faults.counted_step(Fault::replay_data, step, Phase::data, "batch");
}

Microbatch load_microbatch(const Faults& faults, const DataSources& sources, int64_t step,
                           int64_t index) {
  const auto planted = [&](Fault fault) {
    return faults.planted(fault, step, Phase::data, "batch");
  };
  const int64_t read = data_step(faults, step);
  const bool same = planted(Fault::same_data);
  Microbatch batch = (same ? *sources.first_replica : sources.own).microbatch(read, index);
  if (same) renumber_samples(batch, sources.samples_after_first_replica);
  if (planted(Fault::other_data)) take_tokens(batch, sources.own.microbatch(read + 1, index));
  for (const double sample : faults.values(Fault::bad_sample, step, Phase::data, "batch")) {
    scramble_sample(batch, static_cast<int64_t>(sample), step, sources.vocab_size);
  }
  if (planted(Fault::shift_labels)) shift_locally(batch);
  return batch;
}

}  // namespace rankscope::runtime
