#include <algorithm>
#include <cmath>

#include "tests/formats/dataset/dataset_helpers.h"

namespace rankscope::dataset {
namespace {

namespace fs = std::filesystem;
using test::bytes_of;
using test::write_file;
using testing::AllOf;
using testing::HasSubstr;

struct Pair {
  std::string index;
  std::string data;

  template <typename T>
  [[nodiscard]] Pair with(size_t index_byte, T value) const {
    return {std::string(index).replace(index_byte, sizeof value, bytes_of(value)), data};
  }
};

template <typename T = int32_t>
Pair encode(const Sequences& sequences, uint8_t code = 4) {
  const auto count = std::ssize(sequences);
  Pair pair{std::string("MMIDIDX\0\0", 9) + bytes_of(int64_t{1}) + bytes_of(code) +
            bytes_of(count) + bytes_of(count + 1)};
  std::string offsets;
  for (const Ids& ids : sequences) {
    pair.index += bytes_of(static_cast<int32_t>(ids.size()));
    offsets += bytes_of(std::ssize(pair.data));
    for (const int64_t id : ids) pair.data += bytes_of(static_cast<T>(id));
  }
  pair.index += offsets;
  for (int64_t i = 0; i <= count; ++i) pair.index += bytes_of(i);
  return pair;
}

class IndexedTest : public testing::Test {
 protected:
  fs::path save(const Pair& pair, const std::string& name = "data") {
    write_file(folder / (name + ".idx"), pair.index);
    write_file(folder / (name + ".bin"), pair.data);
    return folder / name;
  }
  void save_key(const std::string& key, const Sequences& content) {
    save(encode(content), "sft_packed_" + key + "_document");
  }
  std::string problem(const Pair& pair) { return problem_with(save(pair)); }

  template <typename T>
  void expect_round_trip(uint8_t code, int64_t lowest, int64_t highest) {
    const Sequences content = {{1, lowest, 3}, {}, {highest}};
    EXPECT_EQ(tokens_of(*open_dataset(save(encode<T>(content, code)))), content) << int{code};
  }

  test::TempFolder folder;
  const Sequences sequences = {{1, 2, 3}, {4, 5}, {6, 7, 8, 9}};
  const Pair good = encode(sequences);
  static constexpr size_t lengths_at = 34;
  static constexpr size_t offsets_at = 46;
  static constexpr size_t boundaries_at = 70;
};

TEST_F(IndexedTest, ReadsEveryDtypeWithoutClamping) {
  expect_round_trip<uint8_t>(1, 0, 255);
  expect_round_trip<int8_t>(2, -128, 127);
  expect_round_trip<int16_t>(3, -32768, 32767);
  expect_round_trip<int32_t>(4, INT32_MIN, INT32_MAX);
  expect_round_trip<int64_t>(5, INT64_MIN, INT64_MAX);
  expect_round_trip<double>(6, -5, int64_t{1} << 40);
  expect_round_trip<float>(7, -5, 1 << 24);
  expect_round_trip<uint16_t>(8, 0, 65535);
}

TEST_F(IndexedTest, TakesThePrefixOrEitherFile) {
  for (const std::string name : {"data", "v1.5", "corpus.bin"}) {
    save(good, name);
    for (const char* suffix : {"", ".bin", ".idx"}) {
      EXPECT_EQ(tokens_of(*open_dataset(folder / (name + suffix))), sequences);
    }
  }
}

TEST_F(IndexedTest, ReadsPartsOfSequences) {
  const auto data = open_dataset(save(good));
  Ids part(2);
  data->read_labels(2, 1, part);
  EXPECT_EQ(part, (Ids{7, 8}));
  EXPECT_FALSE(data->has_labels());
  EXPECT_EQ(data->documents(2), (Documents{{0, 4}}));
}

TEST_F(IndexedTest, AcceptsAndMentionsModesAndUnusedData) {
  const auto data = open_dataset(save({good.index + std::string(3, '\0'), good.data + "1234"}));
  EXPECT_EQ(tokens_of(*data), sequences);
  EXPECT_THAT(data->format(), HasSubstr("int32, with multimodal modes, last 4 bytes unused"));
}

TEST_F(IndexedTest, RefusesEitherFileCutAtAnyByte) {
  for (size_t size = 0; size < good.index.size(); ++size) {
    EXPECT_THAT(problem({good.index.substr(0, size), good.data}),
                AllOf(HasSubstr("data.idx: truncated"), HasSubstr("has " + std::to_string(size))));
  }
  for (size_t size = 0; size < good.data.size(); ++size) {
    EXPECT_THAT(
        problem({good.index, good.data.substr(0, size)}),
        AllOf(HasSubstr("data.bin: truncated"), HasSubstr(std::to_string(size) + " bytes of 36")));
  }
}

TEST_F(IndexedTest, NamesEachKindOfDamage) {
  EXPECT_THAT(problem(good.with(0, 'X')), HasSubstr("bad magic \"XMIDIDX"));
  EXPECT_THAT(problem({"TNTIDX", ""}), HasSubstr("--dataset-impl mmap"));
  EXPECT_THAT(problem(good.with(9, int64_t{2})), HasSubstr("version 2"));
  EXPECT_THAT(problem(good.with(17, uint8_t{9})), HasSubstr("dtype code 9"));
  EXPECT_THAT(problem(good.with(18, int64_t{5000000000})), HasSubstr("5000000000 sequences"));
  // 12 times this count overflows to 12 times the true one.
  EXPECT_THAT(problem(good.with(18, (int64_t{1} << 62) + 3)), HasSubstr("damaged: its header"));
  EXPECT_THAT(problem({good.index + "x", good.data}), HasSubstr("102 bytes (105 with multimodal"));
  EXPECT_THAT(problem(good.with(lengths_at + 4, -2)), HasSubstr("sequence 1 has length -2"));
  EXPECT_THAT(problem(good.with(lengths_at, 1000)), HasSubstr("sequence 0 is out of range"));
  EXPECT_THAT(problem(good.with(offsets_at, int64_t{-4})), HasSubstr("byte offset -4"));
  EXPECT_THAT(problem(good.with(offsets_at, int64_t{2})), HasSubstr("byte offset 2"));
  EXPECT_THAT(problem(good.with(offsets_at, INT64_MAX - 3)), HasSubstr("out of range"));
  EXPECT_THAT(problem(good.with(boundaries_at + 8, int64_t{9})), HasSubstr("boundary 1 is 9"));
  EXPECT_THAT(problem(good.with(boundaries_at + 24, int64_t{2})), HasSubstr("end at sequence 2"));
  EXPECT_THAT(problem({encode<float>({{1}}, 7).index, bytes_of(0.5F)}), HasSubstr("holds 0.5"));
  EXPECT_THAT(problem({encode<float>({{1}}, 7).index, bytes_of(NAN)}), HasSubstr("holds nan"));
  EXPECT_THAT(problem({good.index, std::string(test::lfs_pointer)}),
              HasSubstr("data.bin: this is a Git LFS pointer"));
  EXPECT_THAT(problem(encode({})), HasSubstr("it is empty"));
  EXPECT_THAT(problem(encode({{}, {}})), HasSubstr("2 sequences are all empty"));
}

TEST_F(IndexedTest, NoFlippedBitLeadsOutsideTheData) {
  for (size_t bit = 0; bit < 8 * good.index.size(); ++bit) {
    Pair flipped = good;
    flipped.index[bit / 8] ^= static_cast<char>(1 << (bit % 8));
    if (problem(flipped) != "accepted" || bit / 8 == 17) continue;
    for (const Ids& ids : tokens_of(*open_dataset(folder / "data"))) {
      EXPECT_THAT(ids, testing::Each(AllOf(testing::Ge(1), testing::Le(9)))) << bit;
    }
  }
}

TEST_F(IndexedTest, HelpsWithAWrongPath) {
  const std::string prefix = save(good, "wiki_text_document");
  EXPECT_THAT(problem_with(folder / "wiki"), HasSubstr("did you mean " + prefix + "?"));
  EXPECT_THAT(problem_with(folder.path()), AllOf(HasSubstr("a folder"), HasSubstr(prefix)));
  EXPECT_THAT(problem_with(folder / "no/where"), HasSubstr("no/where: no such file"));
  fs::remove(prefix + ".idx");
  EXPECT_THAT(problem_with(prefix + ".bin"), HasSubstr("document.idx: No such file"));
}

TEST_F(IndexedTest, ReadsAMultiKeySetUnderAnyOfItsNames) {
  const Sequences labels = {{-100, 2, -100, 4, 5, -100}, {-100, 7}};
  save_key("input_ids", {{1, 2, 3, 4, 5, 0}, {6, 7}});
  save_key("labels", labels);
  save_key("attention_mask", {{1, 1, 2, 2, 2, 0}, {1, 1}});
  for (const char* name :
       {"sft", "sft_packed_input_ids_document", "sft_packed_labels_document.idx"}) {
    const auto data = open_dataset(folder / name);
    EXPECT_TRUE(data->has_labels());
    EXPECT_EQ(tokens_of(*data), (Sequences{{1, 2, 3, 4, 5, 0}, {6, 7}}));
    EXPECT_EQ(labels_of(*data), labels);
    EXPECT_EQ(data->documents(0), (Documents{{0, 2}, {2, 3}}));
    EXPECT_EQ(data->documents(1), (Documents{{0, 2}}));
  }
}

TEST_F(IndexedTest, RefusesAMultiKeySetThatDisagrees) {
  save_key("labels", {{1, 2}});
  EXPECT_THAT(problem_with(folder / "sft"), HasSubstr("input_ids_document.idx: No such file"));
  save_key("input_ids", {{1, 2}, {3}});
  EXPECT_THAT(problem_with(folder / "sft"), HasSubstr("labels_document.idx: it has 1 sequences"));
  save_key("labels", {{1, 2}, {3, 4}});
  EXPECT_THAT(problem_with(folder / "sft"), HasSubstr("sequence 1 has length 2, but 1 in"));
  fs::remove(folder / "sft_packed_labels_document.idx");
  EXPECT_THAT(problem_with(folder / "sft"), HasSubstr("labels_document.idx: No such file"));
}

TEST_F(IndexedTest, RecognisesPaiRecords) {
  // Samples (5 6 7) and (8 0), then one pad token.
  const Ids record = {5, 6, -8, 8, -1, 99, -100, 7, -100, 0, -100, -100};
  const auto data = open_dataset(save(encode({record})));
  EXPECT_THAT(data->format(), HasSubstr("Pai"));
  EXPECT_EQ(tokens_of(*data), (Sequences{{5, 6, 7, 8, 0, 99}}));
  EXPECT_EQ(labels_of(*data), (Sequences{{-100, -100, 7, -100, 0, -100}}));
  EXPECT_EQ(data->documents(0), (Documents{{0, 3}, {3, 2}}));
  EXPECT_THAT(problem_with(save(encode({record, {1, 2, 3}}), "odd")), HasSubstr("odd length 3"));
}

TEST_F(IndexedTest, LeavesOtherNegativeIdsForTheTrainerToFind) {
  const Sequences content = {{5, -7, 6, 8}};
  EXPECT_EQ(tokens_of(*open_dataset(save(encode(content)))), content);
}

TEST(RealIndexedFiles, GiveTheirKnownAnswers) {
  const fs::path folder = RANKSCOPE_SHARED_DIR "/data/indexed";
  if (!fs::exists(folder)) GTEST_SKIP() << folder << " is missing";
  const auto joined = [](const Dataset& data) {
    Ids all;
    for (const Ids& ids : tokens_of(data)) all.insert(all.end(), ids.begin(), ids.end());
    return all;
  };
  const auto web = open_dataset(folder / "meg-gpt2-openwebtext_text_document");
  EXPECT_EQ(web->format(), "Megatron indexed dataset (uint16)");
  EXPECT_EQ(web->sequence_count(), 1000);
  EXPECT_EQ(joined(*web).size(), 1361845);
  EXPECT_EQ(std::ranges::max(joined(*web)), 4999);

  const auto news = open_dataset(folder / "ag_news_prompt_inputs_document");
  EXPECT_EQ(news->format(), "Megatron indexed dataset (int32)");
  EXPECT_EQ(news->sequence_count(), 100);
  EXPECT_EQ(std::ranges::max(joined(*news)), 250627);
}

}  // namespace
}  // namespace rankscope::dataset
