#include "formats/trace/wire.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <string>

#include "formats/trace/fields.h"
#include "formats/trace/ring_format.h"
#include "formats/trace/trace.pb.h"

namespace rankscope::trace {
namespace {

std::string round_trip(const std::string& text) {
  const Bytes bytes = encode_to_bytes([&](Encoder& out) { out.text(field::metric::name, text); });
  Metric metric;
  EXPECT_TRUE(metric.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())));
  return metric.name();
}

TEST(Wire, KeepsValidTextOfEveryLength) {
  std::string text;
  for (int length = 0; length < 40; ++length) {
    EXPECT_EQ(round_trip(text), text);
    EXPECT_EQ(round_trip(text + "é层😀\xf4\x8f\xbf\xbf"), text + "é层😀\xf4\x8f\xbf\xbf");
    EXPECT_EQ(round_trip(text + "\xff" + text), text + "?" + text);
    text += static_cast<char>('a' + length % 26);
  }
}

TEST(Wire, RepairsInvalidUtf8) {
  EXPECT_EQ(round_trip("\xc0\x80"), "??");            // overlong
  EXPECT_EQ(round_trip("\xed\xa0\x80"), "???");       // surrogate
  EXPECT_EQ(round_trip("\xf4\x90\x80\x80"), "????");  // past the last code point
  EXPECT_EQ(round_trip("x\xe5\xb1"), "x??");          // cut short
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    std::string text(random() % 12, '\0');
    for (char& c : text) c = static_cast<char>(random() | 0x80);
    EXPECT_EQ(round_trip(text).size(), text.size());
  }
}

TEST(Wire, CutsLongTextWithoutBreakingACharacter) {
  const std::string start(max_text_bytes - 1, 'x');
  EXPECT_EQ(round_trip(start + "层 and more"), start + "?");
}

TEST(Wire, CountsExactlyAndStaysInsideAnyBuffer) {
  const auto body = [](Encoder& out) {
    out.number(field::record::id, UINT64_MAX);
    out.signed_number(field::record::step, INT64_MIN);
    out.nested(field::record::metric, [&] {
      out.text(field::metric::name, std::string(200, 'n'));
      out.real(field::metric::value, -2.5);
    });
  };
  const Bytes whole = encode_to_bytes(body);
  Record record;
  ASSERT_TRUE(record.ParseFromArray(whole.data(), static_cast<int>(whole.size())));
  EXPECT_EQ(record.id(), UINT64_MAX);
  EXPECT_EQ(record.step(), INT64_MIN);
  EXPECT_EQ(record.metric().value(), -2.5);

  for (size_t room = 0; room <= whole.size(); ++room) {
    Bytes buffer(whole.size() + 16, 0xee);
    Encoder out({buffer.data(), room});
    body(out);
    EXPECT_EQ(out.size(), whole.size());
    EXPECT_EQ(out.overflowed(), room < whole.size());
    EXPECT_THAT(ByteSpan(buffer).subspan(room), testing::Each(0xee));
  }
}

TEST(Wire, NumbersOfEveryWidthSurvive) {
  for (int bits = 0; bits < 64; ++bits) {
    for (const uint64_t value :
         {uint64_t{1} << bits, UINT64_MAX >> bits, 0x9e3779b97f4a7c15 >> bits}) {
      // The second is at the end of the buffer, where room is counted exactly.
      const Bytes bytes = encode_to_bytes([&](Encoder& out) {
        out.number(field::record::id, value);
        out.text(field::record::site, "eight or more bytes");
        out.number(field::record::scope, value);
      });
      Record record;
      ASSERT_TRUE(record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())));
      EXPECT_EQ(record.id(), value);
      EXPECT_EQ(record.scope(), value);
      EXPECT_EQ(Decoder(bytes).next()->value, value);
    }
  }
}

TEST(Wire, DecoderFailsOnAFieldCutShort) {
  const Bytes bytes = encode_to_bytes([](Encoder& out) { out.text(300, "some text"); });
  for (size_t size = 1; size < bytes.size(); ++size) {
    Decoder decoder({bytes.data(), size});
    EXPECT_FALSE(decoder.next());
    EXPECT_TRUE(decoder.failed());
  }
  EXPECT_EQ(Decoder(bytes).next()->number, 300);
}

TEST(RingFormat, GuardCatchesEveryChangeOfOneByte) {
  EXPECT_FALSE(unguard(0));
  for (const uint64_t value : {uint64_t{0}, uint64_t{4096}, (uint64_t{1} << 56) - 1}) {
    EXPECT_EQ(unguard(guard(value)), value);
    for (int byte = 0; byte < 8; ++byte) {
      for (uint64_t change = 1; change < 256; ++change) {
        EXPECT_FALSE(unguard(guard(value) ^ change << (8 * byte)));
      }
    }
  }
}

TEST(RingFormat, AFrameCountsOnlyAtItsOwnPosition) {
  Bytes frame(16, 7);
  const uint64_t word = commit_word(64, ByteSpan(frame).subspan(8, 5));
  std::memcpy(frame.data(), &word, sizeof word);
  EXPECT_EQ(committed_record(frame, 64).size(), 5);
  EXPECT_TRUE(committed_record(frame, 64 + 65536).empty());
}

}  // namespace
}  // namespace rankscope::trace
