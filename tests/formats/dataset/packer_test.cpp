#include "formats/dataset/packer.h"

#include "tests/formats/dataset/numbered.h"

namespace rankscope::dataset {
namespace {

using Ids = std::vector<int64_t>;
using Parts = std::vector<DocumentPart>;

TEST(PackReader, SplitsPretrainingDocumentsAfterShiftingTheirLabels) {
  const auto data = of_lengths({3, 0, 4});
  PackReader packer(*data, 5);
  const Pack first = packer.pack(0);
  EXPECT_EQ(first.parts, (Parts{{0, 0, 3, true}, {2, 0, 2, false}}));
  EXPECT_EQ(first.tokens, (Ids{1000, 1001, 1002, 3000, 3001}));
  EXPECT_EQ(first.labels, (Ids{1001, 1002, -100, 3001, 3002}));
  EXPECT_EQ(packer.pack(1).tokens, (Ids{3002, 3003}));
  EXPECT_EQ(packer.pack(1).labels, (Ids{3003, -100}));
  EXPECT_EQ(packer.pack(2).tokens, first.tokens);
}

TEST(PackReader, KeepsFineTuningSamplesWholeUnlessTooLong) {
  const auto data = of_lengths({3, 3, 7, 3, 1}, true);
  PackReader packer(*data, 5);
  EXPECT_EQ(packer.pack(0).parts, (Parts{{0, 0, 3, true}}));
  EXPECT_EQ(packer.pack(0).labels, (Ids{1001001, -100, -100}));
  EXPECT_EQ(packer.pack(1).parts, (Parts{{1, 0, 3, true}}));
  EXPECT_EQ(packer.pack(2).parts, (Parts{{2, 0, 5, false}}));
  EXPECT_EQ(packer.pack(3).parts, (Parts{{2, 5, 2, true}, {3, 0, 3, true}}));
  EXPECT_EQ(packer.pack(4).parts, (Parts{{4, 0, 1, true}}));
}

TEST(PackReader, AnEpochHoldsEveryTokenOnceInOrderAndAnyPackCanBeSought) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const auto data = random_dataset(seed);
    Pack expected;
    for (int64_t sequence = 0; sequence < data->sequence_count(); ++sequence) {
      for (const auto [offset, length] : data->documents(sequence)) {
        for (int64_t i = offset; i < offset + length; ++i) {
          expected.tokens.push_back(Numbered::token(sequence, i));
          expected.labels.push_back(i + 1 < offset + length ? data->label(sequence, i + 1) : -100);
        }
      }
    }
    const int64_t seq_length = 1 + seed % 37;
    PackReader in_order(*data, seq_length);
    std::vector<Pack> epoch;
    Pack joined;
    while (joined.tokens.size() < expected.tokens.size()) {
      const Pack& pack = epoch.emplace_back(in_order.pack(std::ssize(epoch)));
      ASSERT_THAT(pack.tokens.size(), testing::AllOf(testing::Ge(1), testing::Le(seq_length)));
      joined.tokens.insert(joined.tokens.end(), pack.tokens.begin(), pack.tokens.end());
      joined.labels.insert(joined.labels.end(), pack.labels.begin(), pack.labels.end());
    }
    ASSERT_EQ(joined.tokens, expected.tokens);
    ASSERT_EQ(joined.labels, expected.labels);

    std::mt19937_64 random(seed);
    PackReader resumed(*data, seq_length);
    for (int trial = 0; trial < 30; ++trial) {
      const auto index = static_cast<int64_t>(random() % (trial == 9 ? INT64_MAX : epoch.size()));
      ASSERT_EQ(resumed.pack(index).parts, epoch[index % epoch.size()].parts) << index;
    }
  }
}

TEST(PackReader, LooksOnlyAsFarAsItMust) {
  const auto data = of_lengths(Ids(100000, 4));
  PackReader packer(*data, 8);
  packer.pack(0);
  EXPECT_LT(data->visits, 10);
  packer.pack(40000);
  data->visits = 0;
  packer.pack(20015);
  EXPECT_LT(data->visits, 100);
}

// `check` takes all packs in one pass, and the trainer each on its own.
TEST(Packer, GivesInOnePassThePacksThatTheReaderSeeks) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const auto data = random_dataset(seed);
    const int64_t seq_length = 1 + seed % 37;
    std::vector<Parts> packs;
    Packer packer(*data, seq_length);
    for (int64_t sequence = 0; sequence < data->sequence_count(); ++sequence) {
      packer.add(sequence, 0, [&](const DocumentPart& part, bool starts_pack) {
        (starts_pack ? packs.emplace_back() : packs.back()).push_back(part);
        return true;
      });
    }
    PackReader reader(*data, seq_length);
    for (int64_t i = 0; i <= std::ssize(packs); ++i)
      ASSERT_EQ(reader.pack(i).parts, packs[i % std::ssize(packs)]) << seed << ", pack " << i;
  }
}

}  // namespace
}  // namespace rankscope::dataset
