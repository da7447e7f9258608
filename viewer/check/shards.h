// Lays samples out as a trainer would, to find CP shards without a counted token.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/dataset/packer.h"

namespace rankscope::check {

struct Sharding {
  int64_t length = 0;  // of a pack
  dataset::CpSplit split;
  // Documents are packed in order and split one by one, as docs/data.md describes. Otherwise each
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

}  // namespace rankscope::check
