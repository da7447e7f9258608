// One pass over a dataset, in constant memory.
#pragma once

#include <functional>

#include "viewer/check/shards.h"

namespace rankscope::check {

// Values of one kind, such as ids beyond the embedding.
struct Occurrences {
  int64_t count = 0;
  int64_t sequences = 0;
  // Of the first.
  int64_t sequence = 0;
  int64_t position = 0;
  int64_t value = 0;

  void add(int64_t in_sequence, int64_t at, int64_t found);

 private:
  int64_t latest_sequence_ = -1;
};

struct BadIds {
  Occurrences outside;  // negative, or beyond the padded vocabulary
  Occurrences in_padding;
};

struct Scan {
  int64_t tokens = 0;
  int64_t largest_id = 0;
  BadIds ids;
  BadIds labels;
  Occurrences empty;      // sequences of no tokens
  Occurrences uncounted;  // sequences whose labels are all ignored
  Occurrences cut_off;    // sequences whose first counted label lies beyond the length
  std::optional<EmptyShards> shards;
};

struct ScanSettings {
  int64_t vocabulary = INT64_MAX;
  int64_t padded_vocabulary = INT64_MAX;
  int64_t length = INT64_MAX;  // at which samples are cut off
  std::optional<Sharding> sharding;
};

// Calls `progress` now and then with the part that is done, from 0 to 1.
Scan scan(const dataset::Dataset& data, const ScanSettings& settings,
          const std::function<void(double)>& progress);

}  // namespace rankscope::check
