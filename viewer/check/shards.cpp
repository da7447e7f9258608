#include <algorithm>

#include "viewer/check/scan.h"

namespace rankscope::check {
namespace {

constexpr size_t most_examples = 20;
constexpr int64_t labels_at_once = 1024;

}  // namespace

void ShardCounter::add(int64_t sequence) {
  if (sharding_.packs) {
    packer_.add(sequence, 0, [this](const dataset::DocumentPart& part, bool starts_pack) {
      add_part(part, starts_pack);
      return true;
    });
  } else if (const int64_t length = std::min(data_.length(sequence), sharding_.length);
             length > 0) {
    add_part({sequence, 0, length}, true);
    close_pack();
  }
}

void ShardCounter::add_part(const dataset::DocumentPart& part, bool starts_pack) {
  if (starts_pack) close_pack();
  if (last_) place(*last_, 0);
  if (!last_) pack_.sequence = part.sequence;
  last_ = part;
  pack_.tokens += part.length;
}

void ShardCounter::place(const dataset::DocumentPart& part, int64_t least_rows) {
  const dataset::CpSplit& split = sharding_.split;
  const int64_t rows = std::max(split.padded(part.length), least_rows);
  const int64_t size = rows / split.chunks();
  for (int64_t chunk = 0; chunk * size < part.predicted(); ++chunk) {
    const int64_t rank = split.rank_of(chunk);
    // A row counts if the token after it has a label.
    const int64_t first = part.offset + 1;
    counted_[rank] =
        counted_[rank] || any_counted(part.sequence, first + chunk * size,
                                      first + std::min((chunk + 1) * size, part.predicted()));
  }
  rows_ += rows;
}

bool ShardCounter::any_counted(int64_t sequence, int64_t first, int64_t end) {
  if (!data_.has_labels()) return true;
  for (; first < end; first += labels_at_once) {
    labels_.resize(std::min(labels_at_once, end - first));
    data_.read_labels(sequence, first, labels_);
    if (std::ranges::count(labels_, dataset::ignored_label) < std::ssize(labels_)) return true;
  }
  return false;
}

void ShardCounter::close_pack() {
  if (!last_) return;
  place(*last_, sharding_.pads_to_length ? sharding_.split.padded(sharding_.length) - rows_ : 0);
  for (int64_t rank = 0; rank < sharding_.split.cp; ++rank) {
    if (!counted_[rank]) pack_.cp_ranks.push_back(rank);
  }
  if (!pack_.cp_ranks.empty() && std::ssize(pack_.cp_ranks) < sharding_.split.cp) {
    ++result_.affected;
    if (result_.examples.size() < most_examples) result_.examples.push_back(pack_);
  }
  pack_ = {.pack = ++result_.packs};
  counted_.assign(sharding_.split.cp, false);
  rows_ = 0;
  last_.reset();
}

EmptyShards ShardCounter::finish() {
  close_pack();
  return result_;
}

}  // namespace rankscope::check
