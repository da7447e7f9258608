#include "tests/formats/dataset/dataset_helpers.h"

namespace rankscope::dataset {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

class TextFormatsTest : public testing::Test {
 protected:
  std::unique_ptr<Dataset> open(std::string_view content, const char* name = "in.jsonl") {
    std::filesystem::remove(folder / name);  // an earlier dataset may still map it
    return open_dataset(test::write_file(folder / name, content));
  }
  std::string problem(std::string_view content, const char* name = "in.jsonl") {
    return test::refusal([&] { open(content, name); });
  }
  std::string problem_in_line_3(const std::string& line) {
    const std::string fine = "{\"input_ids\": [1, 2]}\n";
    const std::string message = problem(fine + "\n" + line + "\n" + fine + fine);
    EXPECT_THAT(message, HasSubstr("in.jsonl: line 3: "));
    return message;
  }
  test::TempFolder folder;
};

TEST_F(TextFormatsTest, ReadsIdsAndLabelsAsStored) {
  const auto data = open(R"({"input_ids": [1, -2, 9223372036854775807], "labels": [-100, 5, -1]}

{"input_ids": [], "labels": []}
{"id": {"note": "} \" {"}, "label": 3, "input_ids": [7, 8], "labels": null})");
  EXPECT_EQ(data->format(), "JSON Lines (input_ids, with labels)");
  EXPECT_EQ(tokens_of(*data), (Sequences{{1, -2, INT64_MAX}, {}, {7, 8}}));
  EXPECT_EQ(labels_of(*data), (Sequences{{-100, 5, -1}, {}, {7, 8}}));
  EXPECT_EQ(data->documents(1), Documents{});
  EXPECT_EQ(data->locate(2), "line 4");
}

TEST_F(TextFormatsTest, ReadsEveryWayOfSavingJsonAlike) {
  for (const std::string& content : {
           "{\"input_ids\":[1,2]}\n{\"input_ids\":[3]}"s,
           "\xef\xbb\xbf{\"input_ids\":[1,2]} \r\n\r\n\xef\xbb\xbf{\"input_ids\":[3]}\r\n"s,
           test::utf16(u"\ufeff{\"input_ids\":[1,2]}\r\n{\"input_ids\":[3]}\r\n"),
           R"([{"input_ids":[1,2]},{"input_ids":[3]}])"s,
           "[\n {\n  \"input_ids\": [\n1,\n2]\n },\n {\"input_ids\": [3]}\n]\n"s,
           "{\n  \"input_ids\": [1, 2]\n}\n{\n  \"input_ids\": [3]\n}\n"s,
           "{\"input_ids\":[1.0,2e0]}\n{\"input_ids\":[[3]]}"s,
       }) {
    for (const char* name : {"in.jsonl", "in.txt", "in"}) {
      EXPECT_EQ(tokens_of(*open(content, name)), (Sequences{{1, 2}, {3}})) << content;
    }
  }
}

TEST_F(TextFormatsTest, MasksAndPositionsDivideARecord) {
  const auto data = open(R"({"input_ids": [0, 0, 3, 4], "attention_mask": [0, 0, 1, 1]}
{"input_ids": [1, 2, 3, 0], "attention_mask": [1, 2, 2, 0]}
{"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 2, 0]}
{"input_ids": [1, 2], "attention_mask": [true, false]})");
  EXPECT_EQ(data->documents(0), (Documents{{2, 2}}));
  EXPECT_EQ(data->documents(1), (Documents{{0, 1}, {1, 2}}));
  EXPECT_EQ(data->documents(2), (Documents{{0, 3}, {3, 1}}));
  EXPECT_EQ(data->documents(3), (Documents{{0, 1}}));
}

TEST_F(TextFormatsTest, ReadsTextRecordsAsBytes) {
  const auto data = open(R"({"text": "a\n\u00e9", "url": "x"})");
  EXPECT_EQ(data->format(), "JSON Lines (text, read as bytes)");
  EXPECT_EQ(tokens_of(*data), (Sequences{{'a', '\n', 0xc3, 0xa9}}));
  EXPECT_EQ(tokens_of(*open(R"({"text": "a", "input_ids": [5]})")), (Sequences{{5}}));
}

TEST_F(TextFormatsTest, NamesTheLineAndTheValue) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"input_ids": [1, "2"]})", R"(input_ids[1] is "2")"},
      {R"({"input_ids": [1.5]})", "input_ids[0] is 1.5"},
      {R"({"input_ids": [1], "labels": [null]})", "labels[0] is null"},
      {R"({"input_ids": [9223372036854775808]})", "is 9223372036854775808"},
      {R"({"input_ids": [99999999999999999999999]})", "99999999999999999999999"},
      {R"({"input_ids": [1, NaN]})", "`NaN` is not a JSON value"},
      {R"({"input_ids": [1 2]})", "invalid JSON"},
      {R"({"input_ids": "1 2"})", R"("input_ids" is "1 2", not a list)"},
      {R"({"input_ids": [1, 2], "labels": [1]})", R"("labels" has 1 entries)"},
      {R"({"input_ids": [1], "input_ids": [2]})", "appears twice"},
      {R"({"input_ids": [1], "Labels": [2]})", R"("Labels" must be spelt "labels")"},
      {R"({"input_ids": [1], "loss_mask": [0]})", R"("loss_mask" is not supported)"},
      {R"({"messages": [], "id": 1})", R"(but "messages", "id")"},
      {R"({"text": "a"})", R"(only "text")"},
      {R"({"input_ids": [1, 2,)", "truncated"},
      {R"({"input_i)", "truncated"},
      {"{'input_ids': [1]}", "json.dumps"},
      {"{\"text\": \"caf\xe9\"}", R"(invalid UTF-8 at `\xe9)"},
      {"[1, 2]", "found `[1, 2]`"},
      {"\x1b[2J", R"(found `\x1b[2J`)"},
  };
  for (const auto& [line, expected] : cases) {
    EXPECT_THAT(problem_in_line_3(line), HasSubstr(expected));
  }
}

TEST_F(TextFormatsTest, RefusesAnArrayCutAtAnyByte) {
  const std::string array = R"([{"input_ids": [1], "s": "\"]"}, {"input_ids": [2]}])";
  for (size_t size = 1; size < array.size(); ++size) {
    EXPECT_THAT(problem(array.substr(0, size)), HasSubstr("truncated")) << size;
  }
  EXPECT_THAT(problem(array + " x"), HasSubstr("`x` follows"));
  EXPECT_THAT(problem(R"([{"input_ids": [1]}, {}])"), HasSubstr("line 1, element 1"));
}

TEST_F(TextFormatsTest, RefusesLabelsThatAreShiftedAlready) {
  EXPECT_THAT(problem(R"({"input_ids": [1,2,3,4,5,6,7,8,9], "labels": [2,3,4,5,6,7,8,9,-100]})"),
              HasSubstr("shifted already"));
  EXPECT_EQ(problem(R"({"input_ids": [1,1,1,1,1,1,1,1,1], "labels": [1,1,1,1,1,1,1,1,1]})"),
            "accepted");
}

TEST_F(TextFormatsTest, NoticesAFileThatChangesUnderIt) {
  const auto data = open("{\"input_ids\": [1,2]}\n{\"input_ids\": [3]}");
  std::fstream(folder / "in.jsonl") << "{\"input_ids\": [123]}";
  EXPECT_THAT(test::refusal([&] { tokens_of(*data); }), HasSubstr("line 1 has changed"));
}

TEST_F(TextFormatsTest, SplitsPlainTextAtBlankLines) {
  for (const std::string& content : {"[a\nb\n\né"s, "\n[a\r\nb\r\n \t\r\n\r\né\r\n\r\n"s,
                                     test::utf16(u"\ufeff[a\r\nb\r\n\r\né\r\n")}) {
    const auto data = open(content, "in.txt");
    EXPECT_EQ(tokens_of(*data), (Sequences{{'[', 'a', '\n', 'b'}, {0xc3, 0xa9}}));
    EXPECT_FALSE(data->has_labels());
  }
  EXPECT_EQ(open("a\n\n\nb", "in.txt")->locate(1), "line 4");
}

TEST_F(TextFormatsTest, RefusesWhatIsNotTrainingText) {
  EXPECT_THAT(problem("", "in.txt"), HasSubstr("it is empty"));
  EXPECT_THAT(problem("\n \n"), HasSubstr("it is empty"));
  EXPECT_THAT(problem(R"({"input_ids": [1], "attention_mask": [0]})"), HasSubstr("masked out"));
  EXPECT_THAT(problem("\x1f\x8b\x08", "in.jsonl.gz"), HasSubstr("gzip"));
  EXPECT_THAT(problem("a,b\n1,2\n", "in.CSV"), HasSubstr("tables are not supported"));
}

}  // namespace
}  // namespace rankscope::dataset
