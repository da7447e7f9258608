#include <gmock/gmock.h>
#include <sys/stat.h>

#include <random>

#include "formats/base/terminal.h"
#include "formats/base/text_file.h"
#include "formats/base/utf8.h"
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
  for (const char32_t c : {0x202e, 0x2066, 0x2028, 0x200f}) {
    std::string text;
    append_utf8(c, text);
    EXPECT_THAT(printable(text), testing::MatchesRegex(R"(\\u20..)"));
  }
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

TEST(Utf8, RoundTripsEveryCodePoint) {
  for (char32_t c = 0; c <= 0x10ffff; c = c == 0xd7ff ? 0xe000 : c + 1) {
    std::string bytes;
    append_utf8(c, bytes);
    const CodePoint read = first_code_point(bytes);
    ASSERT_TRUE(read.value == c && read.bytes == bytes.size()) << static_cast<uint32_t>(c);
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
  std::string utf32;
  for (const char32_t c : std::u32string_view(U"\ufeffone é\n\ntwo 😀\n")) {
    utf32 += test::bytes_of(c);
  }
  for (const std::string& saved :
       {clean, "\xef\xbb\xbf" + clean, "one é\r\n\r\ntwo 😀\r\n"s, "one é\r\rtwo 😀\r"s,
        "one é\r\r\n\r\r\ntwo 😀\r\r\n"s, "\xef\xbb\xbfone é\r\n\ntwo 😀\n"s,
        utf16(u"\ufeffone é\r\n\r\ntwo 😀\r\n"), utf16(u"\ufeffone é\n\ntwo 😀\n", true),
        utf16(u"one é\n\ntwo 😀\n"), utf16(u"one é\n\ntwo 😀\n", true), utf32}) {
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
  EXPECT_EQ(decode("caf\xe9"), "caf\xe9");
  EXPECT_EQ(decode("\x1b[1mone\x1b[0m\0 two"s), "\x1b[1mone\x1b[0m\0 two"s);
}

TEST_F(TextFileTest, NamesWhatIsNotText) {
  EXPECT_THAT(problem("\x1f\x8b\x08"), HasSubstr("in.txt: this is gzip data"));
  EXPECT_THAT(problem("PAR1\x15\x04"), HasSubstr("Parquet"));
  EXPECT_THAT(problem("A\0\0\0B\0\0\0"s), HasSubstr("binary data, not text: 6 of its first 8"));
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
