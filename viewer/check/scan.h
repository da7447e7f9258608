// One pass over a dataset, in constant memory.
#pragma once

#include <functional>

#include "formats/dataset/packer.h"

namespace rankscope::check {

struct Sharding {
  int64_t length = 0;  // of a pack
  dataset::CpSplit split;
  // Documents are packed in order and split one by one, as in docs/trainer.md. Otherwise each
  // stored sequence is one sample, cut off at `length`, and split as a whole.
  bool packs = true;
  bool pads_to_length = true;
};

struct EmptyShards {
  struct Example {
    int64_t pack = 0;
    int64_t sequence = 0;  // the pack's first
    int64_t tokens = 0;
    std::vector<int64_t> cp_ranks;
  };
  int64_t packs = 0;
  int64_t affected = 0;           // packs with a counted token on some ranks and none on others
  std::vector<Example> examples;  // the first few affected
};

// Lays samples out as a trainer would, to find CP shards without a counted token.
class ShardCounter {
 public:
  ShardCounter(const dataset::Dataset& data, const Sharding& sharding)
      : data_(data),
        sharding_(sharding),
        packer_(data, sharding.length),
        counted_(sharding.split.cp) {}

  // In order.
  void add(int64_t sequence);
  EmptyShards finish();

 private:
  void add_part(const dataset::DocumentPart& part, bool starts_pack);
  void place(const dataset::DocumentPart& part, int64_t least_rows);
  bool any_counted(int64_t sequence, int64_t first, int64_t end);
  void close_pack();

  const dataset::Dataset& data_;
  Sharding sharding_;
  dataset::Packer packer_;
  EmptyShards result_;
  EmptyShards::Example pack_;
  std::vector<bool> counted_;  // for each CP rank
  int64_t rows_ = 0;
  // Not placed yet, since a pack's last part takes its padding.
  std::optional<dataset::DocumentPart> last_;
  std::vector<int64_t> labels_;
};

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
