// Training data. One file is text or JSON. Two are a .idx and its .bin, and four a set with labels
// and a mask, whose pairs share the index.
#include "formats/dataset/dataset.h"

#include <algorithm>

#include "formats/dataset/readers.h"
#include "tests/fuzz/target.h"
#include "tests/support/files.h"

namespace rankscope::fuzz {
namespace {

namespace fs = std::filesystem;
using test::bytes_of;

void read_sequence(const dataset::Dataset& data, int64_t sequence) {
  const int64_t length = data.length(sequence);
  int64_t end = 0;
  for (const dataset::Document& document : data.documents(sequence)) {
    require(document.offset >= end && document.length > 0, "documents are in order and not empty");
    end = document.offset + document.length;
  }
  require(end <= length, "documents lie inside their sequence");
  require(!data.locate(sequence).empty(), "a sequence can be found");
  if (length == 0) return;
  std::vector<int64_t> ids(length);
  data.read_labels(sequence, 0, ids);
  data.read_labels(sequence, length / 2, std::span(ids).subspan(length / 2));
  data.read_tokens(sequence, 0, ids);
  const dataset::IdRange range = data.token_range(sequence, 0, length);
  require(range.least == std::ranges::min(ids) && range.most == std::ranges::max(ids),
          "the range is that of the tokens");
}

void read(std::string_view input, const fs::path& folder) {
  const Inputs files = split_files(input);
  const fs::path prefix = folder / "data";
  constexpr const char* keys[] = {"input_ids", "labels", "attention_mask"};
  if (files.size() == 1) test::write_file(prefix, files[0]);
  for (size_t i = 1; i < files.size(); ++i) {
    const std::string pair =
        files.size() == 2 ? prefix : dataset::multi_key_prefix(prefix, keys[i - 1]);
    test::write_file(pair + ".idx", files[0]);
    test::write_file(pair + ".bin", files[i]);
  }
  const auto data = dataset::open_dataset(prefix);
  require(!data->format().empty(), "a format has a name");
  for (int64_t i = 0; i < data->sequence_count(); ++i) read_sequence(*data, i);
}

// Two sequences, each of `ids`.
template <typename T>
std::string indexed(uint8_t dtype_code, const std::vector<T>& ids, int pairs = 1) {
  std::string data;
  for (const T id : ids) data += bytes_of(id);
  const std::string length = bytes_of(static_cast<int32_t>(ids.size()));
  std::string seed = std::string("MMIDIDX\0\0", 9) + bytes_of(uint64_t{1}) + bytes_of(dtype_code) +
                     bytes_of(std::array<uint64_t, 2>{2, 3}) + length + length +
                     bytes_of(std::array<uint64_t, 5>{0, data.size(), 0, 1, 2});
  for (int i = 0; i < pairs; ++i) seed.append(next_file).append(data).append(data);
  return seed;
}

Inputs make_seeds(const fs::path& /*folder*/) {
  const std::vector<int32_t> pai_record = {5, 6, -8, 0, 6, 7, -100, -100};
  return {indexed<uint16_t>(8, {1, 2, 3, 4, 5, 6, 7, 8, 9}), indexed<float>(7, {1, 2, 3}),
          indexed<int64_t>(5, {1, 1, 2, 0}, 3), indexed(4, pai_record),
          std::string("\xff\xfe"
                      "a\0\r\0\n\0\x3d\xd8\0\xde",
                      12)};
}

}  // namespace

const Target dataset_target{"dataset", read, make_seeds};

}  // namespace rankscope::fuzz
