// Datasets for the tests of packing.
#pragma once

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "formats/dataset/dataset.h"

namespace rankscope::dataset {

// Each token says where it is: 1000 * (sequence + 1) + offset. A fine-tuning label is its token
// plus one million, or ignored at every third offset.
class Numbered final : public Dataset {
 public:
  Numbered(std::vector<std::vector<Document>> documents, bool labels)
      : documents_(std::move(documents)), labels_(labels) {}

  static int64_t token(int64_t sequence, int64_t offset) { return 1000 * (sequence + 1) + offset; }
  [[nodiscard]] int64_t label(int64_t sequence, int64_t offset) const {
    if (!labels_) return token(sequence, offset);
    return offset % 3 == 2 ? ignored_label : 1000000 + token(sequence, offset);
  }

  [[nodiscard]] std::string format() const override { return "numbered"; }
  [[nodiscard]] int64_t sequence_count() const override { return std::ssize(documents_); }
  [[nodiscard]] int64_t length(int64_t sequence) const override {
    const auto& all = documents_.at(sequence);
    return all.empty() ? 0 : all.back().offset + all.back().length;
  }
  [[nodiscard]] std::vector<Document> documents(int64_t sequence) const override {
    ++visits;
    return documents_.at(sequence);
  }
  [[nodiscard]] bool has_labels() const override { return labels_; }
  void read_tokens(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    EXPECT_LE(offset + std::ssize(out), length(sequence));
    std::iota(out.begin(), out.end(), token(sequence, offset));
  }
  void read_labels(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    EXPECT_LE(offset + std::ssize(out), length(sequence));
    for (int64_t& value : out) value = label(sequence, offset++);
  }

  mutable int64_t visits = 0;

 private:
  std::vector<std::vector<Document>> documents_;
  bool labels_;
};

inline std::unique_ptr<Numbered> of_lengths(const std::vector<int64_t>& lengths,
                                            bool labels = false) {
  std::vector<std::vector<Document>> documents;
  for (const int64_t length : lengths) {
    documents.emplace_back(length > 0 ? 1 : 0, Document{0, length});
  }
  return std::make_unique<Numbered>(documents, labels);
}

// Has empty sequences, several documents in one, and stored padding between them.
inline std::unique_ptr<Numbered> random_dataset(unsigned seed) {
  std::mt19937 random(seed);
  std::vector<std::vector<Document>> sequences(1 + random() % 60);
  for (auto& documents : sequences) {
    int64_t offset = 0;
    for (size_t left = random() % 3; left > 0; --left) {
      offset += static_cast<int64_t>(random() % 2);
      documents.push_back({offset, 1 + static_cast<int64_t>(random() % (left == 1 ? 70 : 4))});
      offset += documents.back().length;
    }
  }
  sequences[random() % sequences.size()] = {{0, 5}};
  return std::make_unique<Numbered>(sequences, seed % 2 == 0);
}

}  // namespace rankscope::dataset
