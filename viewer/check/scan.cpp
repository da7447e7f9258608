#include "viewer/check/scan.h"

#include <algorithm>

namespace rankscope::check {
namespace {

constexpr int64_t tokens_at_once = 1 << 16;
constexpr int64_t tokens_between_releases = 1 << 22;
// An index entry takes about as much memory as this many tokens.
constexpr int64_t weight_of_sequence = 8;

class Scanner {
 public:
  Scanner(const dataset::Dataset& data, const ScanSettings& settings)
      : data_(data), settings_(settings) {}

  void check_tokens(int64_t sequence, int64_t offset, int64_t count) {
    const dataset::IdRange range = data_.token_range(sequence, offset, count);
    result.tokens += count;
    result.largest_id = std::max(result.largest_id, range.most);
    if (range.least >= 0 && range.most < settings_.vocabulary) return;
    values_.resize(count);
    data_.read_tokens(sequence, offset, values_);
    for (int64_t i = 0; i < count; ++i) classify(result.ids, sequence, offset + i, values_[i]);
  }

  // Returns the position of the first label that counts. A sequence's first is never predicted.
  std::optional<int64_t> check_labels(int64_t sequence, int64_t offset, int64_t count) {
    values_.resize(count);
    data_.read_labels(sequence, offset, values_);
    std::optional<int64_t> first;
    for (int64_t i = 0; i < count; ++i) {
      if (values_[i] == dataset::ignored_label) continue;
      if (!first && offset + i > 0) first = offset + i;
      classify(result.labels, sequence, offset + i, values_[i]);
    }
    return first;
  }

  Scan result;

 private:
  void classify(BadIds& bad_ids, int64_t sequence, int64_t position, int64_t value) const {
    if (value >= 0 && value < settings_.vocabulary) return;
    const bool in_padding = value >= 0 && value < settings_.padded_vocabulary;
    (in_padding ? bad_ids.in_padding : bad_ids.outside).add(sequence, position, value);
  }

  const dataset::Dataset& data_;
  const ScanSettings& settings_;
  std::vector<int64_t> values_;
};

}  // namespace

void Occurrences::add(int64_t in_sequence, int64_t at, int64_t found) {
  if (count++ == 0) {
    sequence = in_sequence;
    position = at;
    value = found;
  }
  if (in_sequence != latest_sequence_) ++sequences;
  latest_sequence_ = in_sequence;
}

Scan scan(const dataset::Dataset& data, const ScanSettings& settings,
          const std::function<void(double)>& progress) {
  Scanner scanner(data, settings);
  Scan& result = scanner.result;
  std::optional<ShardCounter> shards;
  if (settings.sharding) shards.emplace(data, *settings.sharding);
  const int64_t sequences = data.sequence_count();
  const bool has_labels = data.has_labels();
  int64_t held = 0;
  const auto account = [&](int64_t tokens, double position) {
    held += tokens;
    if (held < tokens_between_releases) return;
    held = 0;
    data.release_pages();
    progress(position / static_cast<double>(sequences));
  };
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const int64_t length = data.length(sequence);
    std::optional<int64_t> first_counted;
    for (int64_t offset = 0; offset < length; offset += tokens_at_once) {
      const int64_t count = std::min(tokens_at_once, length - offset);
      scanner.check_tokens(sequence, offset, count);
      if (has_labels) {
        const auto first = scanner.check_labels(sequence, offset, count);
        if (!first_counted) first_counted = first;
      }
      account(count, static_cast<double>(sequence) +
                         static_cast<double>(offset) / static_cast<double>(length));
    }
    if (length == 0) {
      result.empty.add(sequence, 0, 0);
    } else if (has_labels && !first_counted) {
      result.uncounted.add(sequence, 0, 0);
    } else if (first_counted >= settings.length) {
      result.cut_off.add(sequence, *first_counted, 0);
    }
    if (shards) shards->add(sequence);
    account(weight_of_sequence, static_cast<double>(sequence));
  }
  if (shards) result.shards = shards->finish();
  return result;
}

}  // namespace rankscope::check
