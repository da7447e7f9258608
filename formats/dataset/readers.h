// The formats behind open_dataset().
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "formats/base/text_file.h"
#include "formats/dataset/dataset.h"

namespace rankscope::dataset {

// PREFIX.bin and PREFIX.idx, as Megatron or Pai-Megatron-Patch writes them.
std::unique_ptr<Dataset> open_indexed(const std::filesystem::path& prefix);

// The pairs at multi_key_prefix(prefix, KEY) for input_ids, and for labels and attention_mask if
// they exist.
std::unique_ptr<Dataset> open_multi_key(const std::filesystem::path& prefix);
std::filesystem::path multi_key_prefix(const std::filesystem::path& prefix, std::string_view key);

// True if PREFIX.bin or PREFIX.idx exists, if only as a broken link.
bool has_indexed_file(const std::filesystem::path& prefix);

std::unique_ptr<Dataset> open_json(const std::filesystem::path& path, text::TextFile file);
std::unique_ptr<Dataset> open_plain_text(text::TextFile file);

// Each run of one value other than 0 is a document. So a mask of 0 and 1 only drops the padding,
// and segment numbers also separate packed samples.
std::vector<Document> documents_of_mask(std::span<const int64_t> mask);

}  // namespace rankscope::dataset
