#include "runtime/data/packer.h"

#include <algorithm>
#include <span>
#include <stdexcept>

#include "formats/base/input_error.h"

namespace rankscope::runtime {
namespace {

constexpr int64_t packs_per_bookmark = 16;

}  // namespace

Packer::Packer(const dataset::Dataset& data, int64_t seq_length)
    : data_(&data), seq_length_(seq_length), bookmarks_(1) {
  if (seq_length < 1) throw InputError("--seq-length must be at least 1");
  if (Cursor start; take_pack(start).empty()) throw InputError("the dataset holds no tokens");
}

// Leaves the cursor on the next token, or past the last sequence.
std::vector<Piece> Packer::take_pack(Cursor& cursor) const {
  std::vector<Piece> pieces;
  int64_t room = seq_length_;
  ++cursor.pack;
  for (; cursor.sequence < data_->sequence_count(); ++cursor.sequence, cursor.offset = 0) {
    for (const dataset::Document& document : data_->documents(cursor.sequence)) {
      const int64_t end = document.offset + document.length;
      cursor.offset = std::max(cursor.offset, document.offset);
      while (cursor.offset < end) {
        const int64_t left = end - cursor.offset;
        if (room == 0 || (left > room && data_->has_labels() && !pieces.empty())) return pieces;
        const int64_t length = std::min(left, room);
        pieces.push_back({cursor.sequence, cursor.offset, length, length == left});
        cursor.offset += length;
        room -= length;
      }
    }
  }
  return pieces;
}

Packer::Cursor Packer::seek(int64_t index) {
  if (packs_per_epoch_) index %= *packs_per_epoch_;
  Cursor cursor = bookmarks_[std::min(index / packs_per_bookmark, std::ssize(bookmarks_) - 1)];
  if (recent_.pack > cursor.pack && recent_.pack <= index) cursor = recent_;
  while (cursor.pack < index) {
    take_pack(cursor);
    if (cursor.sequence == data_->sequence_count()) {
      packs_per_epoch_ = cursor.pack;
      return seek(index);
    }
    if (cursor.pack == std::ssize(bookmarks_) * packs_per_bookmark) bookmarks_.push_back(cursor);
  }
  recent_ = cursor;
  return cursor;
}

Pack Packer::pack(int64_t index) {
  if (index < 0) throw std::out_of_range("a pack's index cannot be negative");
  Cursor cursor = seek(index);
  Pack pack{.pieces = take_pack(cursor)};
  for (const Piece& piece : pack.pieces) {
    const size_t start = pack.tokens.size();
    pack.tokens.resize(start + piece.length);
    pack.labels.resize(start + piece.length, dataset::ignored_label);
    data_->read_tokens(piece.sequence, piece.offset, std::span(pack.tokens).subspan(start));
    const int64_t predicted = piece.ends_document ? piece.length - 1 : piece.length;
    data_->read_labels(piece.sequence, piece.offset + 1,
                       std::span(pack.labels).subspan(start, predicted));
  }
  return pack;
}

}  // namespace rankscope::runtime
