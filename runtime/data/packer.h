// Cuts a dataset into packs. Nothing here knows the parallel layout.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/dataset/dataset.h"

namespace rankscope::runtime {

// A document, or the part of one that lies in a pack. Attention and positions stay within it.
struct Piece {
  int64_t sequence = 0;  // in the dataset
  int64_t offset = 0;    // in that sequence
  int64_t length = 0;
  bool ends_document = true;
  bool operator==(const Piece&) const = default;
};

// One sample: between 1 and seq_length tokens, without padding.
struct Pack {
  std::vector<Piece> pieces;
  std::vector<int64_t> tokens;
  // Shifted: the label of the document's next token, even if that lies in the next pack.
  // A document's last token has dataset::ignored_label.
  std::vector<int64_t> labels;
};

// Fills packs in dataset order. Data without labels fills every pack but an epoch's last. A
// document with labels starts a new pack unless it fits whole, and is split only if it is longer
// than seq_length.
class Packer {
 public:
  // `data` must outlive this object. Throws InputError if it holds no token.
  Packer(const dataset::Dataset& data, int64_t seq_length);

  // Any index from 0, in any order; after an epoch's last pack comes the first again. Only the
  // part of the dataset up to `index` is looked at, and a bookmark is kept every few packs.
  Pack pack(int64_t index);

 private:
  // The next token to pack.
  struct Cursor {
    int64_t pack = 0;
    int64_t sequence = 0;
    int64_t offset = 0;
  };

  Cursor seek(int64_t index);
  std::vector<Piece> take_pack(Cursor& cursor) const;

  const dataset::Dataset* data_;
  int64_t seq_length_;
  std::vector<Cursor> bookmarks_;
  Cursor recent_;
  std::optional<int64_t> packs_per_epoch_;
};

}  // namespace rankscope::runtime
