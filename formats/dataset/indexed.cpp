// The three ways in which .bin/.idx pairs hold training data.
#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "formats/dataset/indexed_file.h"
#include "formats/dataset/readers.h"

namespace rankscope::dataset {
namespace {

namespace fs = std::filesystem;

// Pre-training data is the case with neither labels nor a mask.
class IndexedDataset final : public Dataset {
 public:
  explicit IndexedDataset(IndexedFile tokens, std::optional<IndexedFile> labels = {},
                          std::optional<IndexedFile> mask = {})
      : tokens_(std::move(tokens)), labels_(std::move(labels)), mask_(std::move(mask)) {
    if (labels_) check_parallel(*labels_);
    if (mask_) check_parallel(*mask_);
  }

  [[nodiscard]] std::string format() const override {
    return fmt::format("Megatron indexed dataset ({}{}{})", tokens_.describe(),
                       labels_ ? ", with labels" : "", mask_ ? ", with attention_mask" : "");
  }
  [[nodiscard]] int64_t sequence_count() const override { return tokens_.sequence_count(); }
  [[nodiscard]] int64_t length(int64_t sequence) const override { return tokens_.length(sequence); }
  [[nodiscard]] std::vector<Document> documents(int64_t sequence) const override {
    return mask_ ? documents_of_mask(mask_->read_all(sequence)) : Dataset::documents(sequence);
  }
  [[nodiscard]] bool has_labels() const override { return labels_.has_value(); }
  void read_tokens(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    tokens_.read(sequence, offset, out);
  }
  void read_labels(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    (labels_ ? *labels_ : tokens_).read(sequence, offset, out);
  }
  [[nodiscard]] IdRange token_range(int64_t sequence, int64_t offset,
                                    int64_t count) const override {
    return tokens_.range(sequence, offset, count);
  }
  void release_pages() const override {
    tokens_.release_pages();
    if (labels_) labels_->release_pages();
    if (mask_) mask_->release_pages();
  }

 private:
  void check_parallel(const IndexedFile& other) const {
    const std::string name = tokens_.index_path().filename();
    if (other.sequence_count() != tokens_.sequence_count()) {
      text::refuse(other.index_path(),
                   fmt::format("it has {} sequences, but {} has {}", other.sequence_count(), name,
                               tokens_.sequence_count()));
    }
    for (int64_t sequence = 0; sequence < tokens_.sequence_count(); ++sequence) {
      if (other.length(sequence) == tokens_.length(sequence)) continue;
      text::refuse(other.index_path(),
                   fmt::format("sequence {} has length {}, but {} in {}", sequence,
                               other.length(sequence), tokens_.length(sequence), name));
    }
  }

  IndexedFile tokens_;
  std::optional<IndexedFile> labels_;
  std::optional<IndexedFile> mask_;
};

// Pai-Megatron-Patch stores a pack's tokens, then its shifted labels. It marks the last token of
// each sample by storing -1 - id, and pads after the last sample.
int64_t unmarked(int64_t stored) { return stored < 0 ? -1 - stored : stored; }

// No flag names the format, but other data cannot have this structure by chance.
bool is_pai_record(std::span<const int64_t> record) {
  if (record.size() % 2 != 0) return false;
  const auto tokens = record.first(record.size() / 2);
  const auto labels = record.last(record.size() / 2);
  bool in_sample = false;
  for (size_t i = tokens.size(); i-- > 0;) {
    const bool has_next = in_sample && tokens[i] >= 0;
    if (labels[i] != ignored_label && !(has_next && labels[i] == unmarked(tokens[i + 1]))) {
      return false;
    }
    in_sample = in_sample || tokens[i] < 0;
  }
  return in_sample;
}

class PaiDataset final : public Dataset {
 public:
  explicit PaiDataset(IndexedFile file) : file_(std::move(file)) {
    for (int64_t sequence = 0; sequence < file_.sequence_count(); ++sequence) {
      if (file_.length(sequence) % 2 == 0) continue;
      text::refuse(file_.index_path(),
                   fmt::format("sequence 0 holds tokens and then labels, as Pai-Megatron-Patch "
                               "writes them, but sequence {} has the odd length {}",
                               sequence, file_.length(sequence)));
    }
  }

  [[nodiscard]] std::string format() const override {
    return fmt::format("Pai-Megatron-Patch fine-tuning dataset ({})", file_.describe());
  }
  [[nodiscard]] int64_t sequence_count() const override { return file_.sequence_count(); }
  [[nodiscard]] int64_t length(int64_t sequence) const override {
    return file_.length(sequence) / 2;
  }
  [[nodiscard]] std::vector<Document> documents(int64_t sequence) const override {
    std::vector<int64_t> stored(length(sequence));
    file_.read(sequence, 0, stored);
    std::vector<Document> found;
    int64_t start = 0;
    for (int64_t i = 0; i < std::ssize(stored); ++i) {
      if (stored[i] >= 0) continue;
      found.push_back({start, i + 1 - start});
      start = i + 1;
    }
    return found.empty() ? Dataset::documents(sequence) : found;
  }
  [[nodiscard]] bool has_labels() const override { return true; }
  void read_tokens(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    file_.read(sequence, offset, out);
    std::ranges::transform(out, out.begin(), unmarked);
  }
  void read_labels(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    if (out.empty()) return;
    file_.read(sequence, length(sequence) + offset - 1, out);
    if (offset == 0) out[0] = ignored_label;
  }
  void release_pages() const override { file_.release_pages(); }

 private:
  IndexedFile file_;
};

bool is_pai_file(const IndexedFile& file) {
  // A record is one pack. Pre-training data may have a first sequence too long to load.
  constexpr int64_t longest_record = int64_t{1} << 23;
  return file.sequence_count() > 0 && file.length(0) <= longest_record &&
         is_pai_record(file.read_all(0));
}

}  // namespace

std::unique_ptr<Dataset> open_indexed(const fs::path& prefix) {
  IndexedFile file(prefix);
  if (is_pai_file(file)) return std::make_unique<PaiDataset>(std::move(file));
  return std::make_unique<IndexedDataset>(std::move(file));
}

std::unique_ptr<Dataset> open_multi_key(const fs::path& prefix) {
  const auto open_if_present = [&](std::string_view key) -> std::optional<IndexedFile> {
    if (!has_indexed_file(multi_key_prefix(prefix, key))) return {};
    return IndexedFile(multi_key_prefix(prefix, key));
  };
  IndexedFile tokens(multi_key_prefix(prefix, "input_ids"));
  auto labels = open_if_present("labels");
  auto mask = open_if_present("attention_mask");
  return std::make_unique<IndexedDataset>(std::move(tokens), std::move(labels), std::move(mask));
}

fs::path multi_key_prefix(const fs::path& prefix, std::string_view key) {
  return fmt::format("{}_packed_{}_document", prefix.string(), key);
}

bool has_indexed_file(const fs::path& prefix) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(prefix.string() + ".idx", ignored)) ||
         fs::exists(fs::symlink_status(prefix.string() + ".bin", ignored));
}

}  // namespace rankscope::dataset
