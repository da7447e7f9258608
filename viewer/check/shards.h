// Lays samples out as a trainer would, to find CP shards without a counted token.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/dataset/dataset.h"

namespace rankscope::check {

struct Sharding {
  int64_t length = 0;  // of a pack
  int64_t cp = 1;
  int64_t multiple = 1;  // each sequence is padded to a multiple of this
  // Documents are packed in order and split one by one, as docs/data.md describes. Otherwise each
  // stored sequence is one sample, cut off at `length`, and split as a whole.
  bool packs = true;
  bool pads_to_length = true;
  bool zigzag = true;  // otherwise each rank takes one consecutive part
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
      : data_(data), sharding_(sharding), counted_(sharding.cp) {}

  // In order.
  void add(int64_t sequence);
  EmptyShards finish();

 private:
  struct Piece {
    int64_t sequence = 0;
    int64_t offset = 0;
    int64_t length = 0;
    int64_t predicted = 0;  // how many of its tokens have one after them
  };

  void add_piece(const Piece& piece);
  void place(const Piece& piece, int64_t least_rows);
  bool any_counted(int64_t sequence, int64_t first, int64_t end);
  void close_pack();

  const dataset::Dataset& data_;
  Sharding sharding_;
  EmptyShards result_;
  EmptyShards::Example pack_;
  std::vector<bool> counted_;  // for each CP rank
  int64_t rows_ = 0;
  std::optional<Piece> last_;  // not placed yet, since a pack's last piece takes its padding
  std::vector<int64_t> labels_;
};

}  // namespace rankscope::check
