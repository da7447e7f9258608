#include <gmock/gmock.h>
#include <sys/stat.h>

#include <random>

#include "formats/base/decoder.h"
#include "formats/base/terminal.h"
#include "formats/base/text_file.h"
#include "tests/formats/base/file_helpers.h"
#include "tests/support/temp_folder.h"

namespace rankscope::text {
namespace {

using namespace std::string_literals;
using test::refusal;
using test::utf16;
using testing::HasSubstr;

TEST(Printable, KeepsEveryScript) {
  const std::string text = "layers.0 C:\\data Größe 数据 مرحبا 👩\u200d🔬";
  EXPECT_EQ(printable(text), text);
}

TEST(Printable, EscapesWhatActsOnATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\r\n\t\x7f\0"s), R"(a\x1b[2J\r\n\t\x7f\x00)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\u009b)");
  for (const char last : {'\xae', '\xa8', '\x8f'}) {
    EXPECT_THAT(printable("\xe2\x80"s + last), testing::MatchesRegex(R"(\\u20..)"));
  }
  EXPECT_EQ(printable("\xe2\x81"s + '\xa6'), R"(\u2066)");
}

TEST(Printable, EscapesInvalidUtf8ByteByByte) {
  EXPECT_EQ(printable("\x9b"), R"(\x9b)");
  EXPECT_EQ(printable("\xc0\x9b"), R"(\xc0\x9b)");                  // overlong ESC
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // surrogate
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // above U+10FFFF
  EXPECT_EQ(printable("\xe6\x95 ok"), R"(\xe6\x95 ok)");
}

TEST(Printable, IsIdempotentOnRandomBytes) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string bytes(random() % 24, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    const std::string once = printable(bytes);
    ASSERT_EQ(printable(once), once);
  }
}

TEST(Excerpt, CutsBetweenCharacters) {
  EXPECT_EQ(excerpt("数据集", 7), "数据...");
  EXPECT_EQ(excerpt("数据集", 9), "数据集");
}

std::string utf32(std::u32string_view text, bool big_endian = false) {
  std::string bytes;
  for (const char32_t c : text) bytes += test::bytes_of(big_endian ? __builtin_bswap32(c) : c);
  return bytes;
}

TEST(Decoder, GivesTheSameWhereverABlockEnds) {
  for (const bool big_endian : {false, true}) {
    for (const std::string& saved : {utf16(u"\ufeffaé😀\xdc00数\xd800", big_endian),
                                     utf32(U"\ufeffaé😀\xdc00数\x110000", big_endian)}) {
      for (size_t cut = 4; cut < saved.size(); ++cut) {
        Decoder decoder;
        std::string text;
        for (const std::string& block : {saved.substr(0, cut), saved.substr(cut), ""s})
          text += decoder.decode(block);
        EXPECT_EQ(text, "aé😀\ufffd数\ufffd") << printable(saved) << " at " << cut;
        EXPECT_THAT(decoder.problem(), HasSubstr("invalid character"));
      }
    }
  }
}

TEST(Classify, TellsTextFromBinaryDataAndFromUtf16WithoutAMark) {
  EXPECT_EQ(classify("step 1\n" + std::string(5001, '\0') + "step 2\n"), Content::text);
  EXPECT_EQ(classify("\x1b[1m50%\b\b\b60%\r caf\xe9"), Content::text);
  EXPECT_EQ(classify(std::string(100, '\0')), Content::binary);
  EXPECT_EQ(classify("\1\0\0\0\2\0\0\0"s), Content::binary);
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(classify(utf16(u"step 1\n", big_endian)), Content::lacks_mark);
    EXPECT_EQ(classify(utf32(U"step 1\n", big_endian)), Content::lacks_mark);
  }
}

class TextFileTest : public testing::Test {
 protected:
  std::string decode(std::string_view bytes, size_t memory_limit = 1 << 20) {
    return std::string(TextFile(test::write_file(folder / "in.txt", bytes), memory_limit).text());
  }
  std::string problem(std::string_view bytes) {
    return refusal([&] { decode(bytes); });
  }
  test::TempFolder folder;
};

TEST_F(TextFileTest, ReadsEverySavedFormAlike) {
  const std::string clean = "one é\n\ntwo 😀\n";
  for (const std::string& saved :
       {clean, "\xef\xbb\xbf" + clean, "one é\r\n\r\ntwo 😀\r\n"s, "one é\r\rtwo 😀\r"s,
        "one é\r\r\n\r\r\ntwo 😀\r\r\n"s, "\xef\xbb\xbfone é\r\n\ntwo 😀\n"s,
        utf16(u"\ufeffone é\r\n\r\ntwo 😀\r\n"), utf16(u"\ufeffone é\n\ntwo 😀\n", true),
        utf32(U"\ufeffone é\n\ntwo 😀\n"), utf32(U"\ufeffone é\n\ntwo 😀\n", true)}) {
    EXPECT_EQ(decode(saved), clean) << printable(saved);
    EXPECT_EQ(decode(saved, 0), clean) << "on disk: " << printable(saved);
  }
}

TEST_F(TextFileTest, ConvertsAcrossBlocks) {
  std::string saved;
  std::string clean;
  for (int line = 0; line < 50000; ++line) {
    saved += std::to_string(line) + "\r\n";
    clean += std::to_string(line) + "\n";
  }
  EXPECT_TRUE(decode(saved, 1000) == clean);
}

TEST_F(TextFileTest, PassesOddButReadableTextThrough) {
  EXPECT_EQ(decode(""), "");
  EXPECT_EQ(decode("\xef\xbb\xbf"), "");
  // A character lies across the end of a 16 MiB block.
  const std::string large = std::string((16 << 20) - 1, 'a') + "数";
  EXPECT_TRUE(decode(large) == large);
  EXPECT_EQ(decode("\x1b[1mone\x1b[0m\0 two"s), "\x1b[1mone\x1b[0m\0 two"s);
}

TEST_F(TextFileTest, NamesWhatIsNotText) {
  EXPECT_THAT(problem("\x1f\x8b\x08"), HasSubstr("in.txt: this is gzip data"));
  EXPECT_THAT(problem("PAR1\x15\x04"), HasSubstr("Parquet"));
  EXPECT_THAT(problem("\1\0\0\0\2\0\0\0"s), HasSubstr("binary data, not text"));
  EXPECT_THAT(problem(utf16(u"one é\n")), HasSubstr("no byte order mark; save it as UTF-8"));
  EXPECT_THAT(problem("one\ncaf\xe9"), HasSubstr(R"(line 2: invalid UTF-8 at `\xe9`; save)"));
  EXPECT_THAT(problem(test::lfs_pointer), HasSubstr("git lfs pull"));
  EXPECT_THAT(problem(utf16(u"\ufeffab") + "c"), HasSubstr("ends within a character"));
  EXPECT_THAT(problem(utf16(u"\ufeffa\xd800z")), HasSubstr("invalid character at byte 4"));
}

TEST_F(TextFileTest, NamesWhatIsNotAFile) {
  const auto open = [](const std::filesystem::path& path) {
    return refusal([&] { return TextFile(path); });
  };
  EXPECT_THAT(open(folder / "gone\x1b"), HasSubstr("gone\\x1b: No such file"));
  EXPECT_THAT(open(folder.path()), HasSubstr("a folder"));
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(open(folder / "pipe"), HasSubstr("a pipe"));
  std::filesystem::create_symlink("elsewhere", folder / "link");
  EXPECT_THAT(open(folder / "link"), HasSubstr("a link to elsewhere"));
}

TEST(ShellWord, QuotesAllButPlainText) {
  EXPECT_EQ(shell_word("layers.0"), "layers.0");
  EXPECT_EQ(shell_word("a'; b*"), "'a'\\''; b*'");
  EXPECT_EQ(shell_word(""), "''");
}

}  // namespace
}  // namespace rankscope::text
