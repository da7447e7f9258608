#include "viewer/check/shards.h"

#include <algorithm>

namespace rankscope::check {
namespace {

constexpr size_t most_examples = 20;
constexpr int64_t labels_at_once = 1024;

int64_t round_up(int64_t count, int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

}  // namespace

void ShardCounter::add(int64_t sequence) {
  if (!sharding_.packs) {
    const int64_t length = std::min(data_.length(sequence), sharding_.length);
    if (length > 0) add_piece({sequence, 0, length, length - 1});
    close_pack();
    return;
  }
  for (const dataset::Document& document : data_.documents(sequence)) {
    for (int64_t done = 0; done < document.length;) {
      const int64_t left = document.length - done;
      const int64_t room = sharding_.length - pack_.tokens;
      if (room == 0 || (left > room && data_.has_labels())) close_pack();
      const int64_t length = std::min(left, sharding_.length - pack_.tokens);
      add_piece({sequence, document.offset + done, length, length == left ? length - 1 : length});
      done += length;
    }
  }
}

void ShardCounter::add_piece(const Piece& piece) {
  if (last_) place(*last_, 0);
  if (!last_) pack_.sequence = piece.sequence;
  last_ = piece;
  pack_.tokens += piece.length;
}

void ShardCounter::place(const Piece& piece, int64_t least_rows) {
  const int64_t rows = std::max(round_up(piece.length, sharding_.multiple), least_rows);
  const int64_t chunks = sharding_.zigzag ? 2 * sharding_.cp : sharding_.cp;
  const int64_t size = rows / chunks;
  for (int64_t chunk = 0; chunk < chunks && chunk * size < piece.predicted; ++chunk) {
    const int64_t rank = chunk < sharding_.cp ? chunk : chunks - 1 - chunk;
    // A row counts if the token after it has a label.
    const int64_t first = piece.offset + 1;
    counted_[rank] =
        counted_[rank] || any_counted(piece.sequence, first + chunk * size,
                                      first + std::min((chunk + 1) * size, piece.predicted));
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
  place(*last_,
        sharding_.pads_to_length ? round_up(sharding_.length, sharding_.multiple) - rows_ : 0);
  for (int64_t rank = 0; rank < sharding_.cp; ++rank) {
    if (!counted_[rank]) pack_.cp_ranks.push_back(rank);
  }
  if (!pack_.cp_ranks.empty() && std::ssize(pack_.cp_ranks) < sharding_.cp) {
    ++result_.affected;
    if (result_.examples.size() < most_examples) result_.examples.push_back(pack_);
  }
  pack_ = {.pack = ++result_.packs};
  counted_.assign(sharding_.cp, false);
  rows_ = 0;
  last_.reset();
}

EmptyShards ShardCounter::finish() {
  close_pack();
  return result_;
}

}  // namespace rankscope::check
