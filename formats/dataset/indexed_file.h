#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "formats/base/mapped_file.h"
#include "formats/dataset/dataset.h"

namespace rankscope::dataset {

// One .bin/.idx pair. The constructor checks every entry of the index, and throws InputError.
class IndexedFile {
 public:
  explicit IndexedFile(const std::filesystem::path& prefix);

  [[nodiscard]] const std::filesystem::path& index_path() const { return index_path_; }

  // The element type, and anything unusual about the files.
  [[nodiscard]] std::string describe() const;

  [[nodiscard]] int64_t sequence_count() const { return sequence_count_; }
  [[nodiscard]] int64_t length(int64_t sequence) const;
  void read(int64_t sequence, int64_t offset, std::span<int64_t> out) const;
  [[nodiscard]] std::vector<int64_t> read_all(int64_t sequence) const;
  [[nodiscard]] IdRange range(int64_t sequence, int64_t offset, int64_t count) const;
  void release_pages() const;

 private:
  struct ElementType;

  void read_header();
  void check_sequences();
  void check_document_boundaries() const;
  void check_whole_numbers() const;
  [[nodiscard]] int64_t byte_offset(int64_t sequence) const;

  std::filesystem::path index_path_;
  std::filesystem::path data_path_;
  text::MappedFile index_;
  text::MappedFile data_;
  const ElementType* type_ = nullptr;
  int64_t sequence_count_ = 0;
  int64_t boundary_count_ = 0;
  bool multimodal_ = false;
  uint64_t unused_bytes_ = 0;
};

}  // namespace rankscope::dataset
