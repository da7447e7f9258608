#include "formats/dataset/packer.h"

#include <algorithm>
#include <span>
#include <stdexcept>

#include "formats/base/input_error.h"

namespace rankscope::dataset {
namespace {

constexpr int64_t packs_per_bookmark = 16;

}  // namespace

PackReader::PackReader(const Dataset& data, int64_t seq_length)
    : data_(&data), seq_length_(seq_length), bookmarks_(1) {
  if (seq_length < 1) throw InputError("--seq-length must be at least 1");
  if (Cursor start; take_pack(start).empty()) throw InputError("the dataset holds no tokens");
}

// Leaves the cursor on the next token, or past the last sequence.
std::vector<DocumentPart> PackReader::take_pack(Cursor& cursor) const {
  std::vector<DocumentPart> parts;
  const auto take = [&](const DocumentPart& part, bool starts_pack) {
    cursor.offset = part.offset;
    if (starts_pack && !parts.empty()) return false;
    parts.push_back(part);
    return true;
  };
  ++cursor.pack;
  Packer packer(*data_, seq_length_);
  for (; cursor.sequence < data_->sequence_count(); ++cursor.sequence, cursor.offset = 0) {
    if (!packer.add(cursor.sequence, cursor.offset, take)) break;
  }
  return parts;
}

PackReader::Cursor PackReader::seek(int64_t index) {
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

Pack PackReader::pack(int64_t index) {
  if (index < 0) throw std::out_of_range("a pack's index cannot be negative");
  Cursor cursor = seek(index);
  Pack pack{.parts = take_pack(cursor)};
  for (const DocumentPart& part : pack.parts) {
    const size_t start = pack.tokens.size();
    pack.tokens.resize(start + part.length);
    pack.labels.resize(start + part.length, ignored_label);
    data_->read_tokens(part.sequence, part.offset, std::span(pack.tokens).subspan(start));
    data_->read_labels(part.sequence, part.offset + 1,
                       std::span(pack.labels).subspan(start, part.predicted()));
  }
  return pack;
}

}  // namespace rankscope::dataset
