// One interface over the training data formats of docs/trainer.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rankscope::dataset {

// A label that takes no part in the loss.
inline constexpr int64_t ignored_label = -100;

// Tokens of one sequence that attend to each other.
struct Document {
  int64_t offset = 0;
  int64_t length = 0;
  bool operator==(const Document&) const = default;
};

struct IdRange {
  int64_t least = 0;
  int64_t most = 0;
};

// Sequences of token ids, numbered from 0 as the file stores them. Ids are returned as stored and
// never checked against a vocabulary: a bad id must reach the trainer, which records it.
// An object serves one thread at a time.
class Dataset {
 public:
  Dataset() = default;
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;
  virtual ~Dataset() = default;

  // Such as "Megatron indexed dataset (uint16)".
  [[nodiscard]] virtual std::string format() const = 0;

  [[nodiscard]] virtual int64_t sequence_count() const = 0;
  [[nodiscard]] virtual int64_t length(int64_t sequence) const = 0;

  // Not empty, and in order. What lies between or after them is padding that the file stores.
  // Only packed or padded formats give anything but the whole sequence.
  [[nodiscard]] virtual std::vector<Document> documents(int64_t sequence) const;

  // True for fine-tuning data. Without labels, each token is its own label.
  [[nodiscard]] virtual bool has_labels() const { return false; }

  // Both need offset + out.size() <= length(sequence). Labels are not shifted: label i belongs to
  // token i, and is predicted from the tokens before it.
  virtual void read_tokens(int64_t sequence, int64_t offset, std::span<int64_t> out) const = 0;
  virtual void read_labels(int64_t sequence, int64_t offset, std::span<int64_t> out) const {
    read_tokens(sequence, offset, out);
  }

  // Of `count` tokens, which must be at least one. Faster than reading them, where a format can be.
  [[nodiscard]] virtual IdRange token_range(int64_t sequence, int64_t offset, int64_t count) const;

  // A pass over a large file calls this now and then, so that its memory stays constant.
  virtual void release_pages() const {}

  // True if the file holds text, whose bytes stand in for tokens.
  [[nodiscard]] virtual bool is_text() const { return false; }

  // Where a person finds the sequence: "sequence 12", or "line 14" in a text format.
  [[nodiscard]] virtual std::string locate(int64_t sequence) const;
};

// Opens a .bin/.idx prefix, a multi-key prefix, JSON Lines, a JSON array or plain text, and checks
// its structure. Throws InputError, also for a file without tokens.
std::unique_ptr<Dataset> open_dataset(const std::filesystem::path& path);

// True if open_dataset() would take `path` for .bin/.idx files, and one of them exists.
bool is_indexed(const std::filesystem::path& path);

// The bytes of `text` as tokens, with documents split at blank lines. `text` must outlive it.
std::unique_ptr<Dataset> dataset_from_text(std::string_view text);

}  // namespace rankscope::dataset
