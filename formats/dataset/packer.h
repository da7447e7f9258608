// Cuts a dataset into packs, and packs into CP chunks: for the trainer, and for `check`, which
// predicts it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "formats/dataset/dataset.h"

namespace rankscope::dataset {

// A document, or the part of one that lies in a pack. Attention and positions stay within it.
struct DocumentPart {
  int64_t sequence = 0;  // in the dataset
  int64_t offset = 0;    // in that sequence
  int64_t length = 0;
  bool ends_document = true;
  bool operator==(const DocumentPart&) const = default;

  // How many of its tokens have a next one in the document, and so a label.
  [[nodiscard]] int64_t predicted() const { return ends_document ? length - 1 : length; }
};

// Fills packs in dataset order. Data without labels fills every pack but an epoch's last. A
// document with labels starts a new pack unless it fits whole, and is split only if it is longer
// than seq_length.
class Packer {
 public:
  Packer(const Dataset& data, int64_t seq_length) : data_(data), seq_length_(seq_length) {}

  // Calls `take(part, starts_pack)` for the sequence's tokens from `offset` on. Stops, and
  // returns false, if that does.
  template <typename Take>
  bool add(int64_t sequence, int64_t offset, const Take& take) {
    for (const Document& document : data_.documents(sequence)) {
      offset = std::max(offset, document.offset);
      for (int64_t left = document.offset + document.length - offset; left > 0;) {
        const bool starts_pack = room_ == 0 || (left > room_ && data_.has_labels());
        if (starts_pack) room_ = seq_length_;
        const int64_t length = std::min(left, room_);
        if (!take(DocumentPart{sequence, offset, length, length == left}, starts_pack))
          return false;
        offset += length;
        left -= length;
        room_ -= length;
      }
    }
    return true;
  }

 private:
  const Dataset& data_;
  int64_t seq_length_;
  int64_t room_ = 0;  // in the open pack
};

// How context parallelism splits the rows of one part.
struct CpSplit {
  int64_t cp = 1;
  int64_t sp = 1;  // the TP size with sequence parallelism, else 1
  // Rank r holds chunks r and 2 * cp - 1 - r, which evens out causal attention. Otherwise only r.
  bool zigzag = true;

  [[nodiscard]] int64_t padded(int64_t rows) const {
    const int64_t multiple = sp * (cp > 1 ? 2 * cp : 1);
    return (rows + multiple - 1) / multiple * multiple;
  }
  [[nodiscard]] int64_t chunks() const { return zigzag && cp > 1 ? 2 * cp : cp; }
  [[nodiscard]] int64_t rank_of(int64_t chunk) const { return std::min(chunk, 2 * cp - 1 - chunk); }
};

// One sample: between 1 and seq_length tokens, without padding.
struct Pack {
  std::vector<DocumentPart> parts;
  std::vector<int64_t> tokens;
  // Shifted: the label of the document's next token, even if that lies in the next pack.
  // A document's last token has ignored_label.
  std::vector<int64_t> labels;
};

// Random access to the packs of a Packer.
class PackReader {
 public:
  // `data` must outlive this object. Throws InputError if it holds no token.
  PackReader(const Dataset& data, int64_t seq_length);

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
  std::vector<DocumentPart> take_pack(Cursor& cursor) const;

  const Dataset* data_;
  int64_t seq_length_;
  std::vector<Cursor> bookmarks_;
  Cursor recent_;
  std::optional<int64_t> packs_per_epoch_;
};

}  // namespace rankscope::dataset
