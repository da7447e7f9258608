#pragma once

#include <vector>

#include "formats/dataset/dataset.h"
#include "tests/formats/base/file_helpers.h"
#include "tests/support/temp_folder.h"

namespace rankscope::dataset {

using Ids = std::vector<int64_t>;
using Sequences = std::vector<Ids>;
using Documents = std::vector<Document>;

inline Sequences read_all(const Dataset& data,
                          void (Dataset::*read)(int64_t, int64_t, std::span<int64_t>) const) {
  Sequences sequences;
  for (int64_t i = 0; i < data.sequence_count(); ++i) {
    (data.*read)(i, 0, sequences.emplace_back(data.length(i)));
  }
  return sequences;
}
inline Sequences tokens_of(const Dataset& data) { return read_all(data, &Dataset::read_tokens); }
inline Sequences labels_of(const Dataset& data) { return read_all(data, &Dataset::read_labels); }

inline std::string problem_with(const std::filesystem::path& path) {
  return test::refusal([&] { open_dataset(path); });
}

}  // namespace rankscope::dataset
