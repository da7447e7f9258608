#include "runtime/data/loader.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <tuple>

#include "tests/formats/base/file_helpers.h"

namespace rankscope::runtime {
namespace {

using dataset::Document;
using dataset::ignored_label;
using testing::HasSubstr;
using Ids = std::vector<int64_t>;
using Offsets = std::vector<int32_t>;
using Pieces = std::vector<Piece>;
using Keys = std::vector<KeyRange>;

// Each token says where it is: 1000 * (sequence + 1) + offset. A fine-tuning label is its token
// plus one million, or ignored at every third offset.
class Numbered final : public dataset::Dataset {
 public:
  Numbered(std::vector<std::vector<Document>> documents, bool labels)
      : documents_(std::move(documents)), labels_(labels) {}

  static int64_t token(int64_t sequence, int64_t offset) { return 1000 * (sequence + 1) + offset; }
  [[nodiscard]] int64_t label(int64_t sequence, int64_t offset) const {
    if (!labels_) return token(sequence, offset);
    return offset % 3 == 2 ? ignored_label : 1000000 + token(sequence, offset);
  }

  [[nodiscard]] std::string format() const override { return "numbered"; }
  [[nodiscard]] int64_t sequence_count() const override { return std::ssize(documents_); }
  [[nodiscard]] int64_t length(int64_t sequence) const override {
    const auto& all = documents_.at(sequence);
    return all.empty() ? 0 : all.back().offset + all.back().length;
  }
  [[nodiscard]] std::vector<Document> documents(int64_t sequence) const override {
    ++visits;
    return documents_.at(sequence);
  }
  [[nodiscard]] bool has_labels() const override { return labels_; }
  void read_tokens(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    EXPECT_LE(offset + std::ssize(out), length(sequence));
    std::iota(out.begin(), out.end(), token(sequence, offset));
  }
  void read_labels(int64_t sequence, int64_t offset, std::span<int64_t> out) const override {
    EXPECT_LE(offset + std::ssize(out), length(sequence));
    for (int64_t& value : out) value = label(sequence, offset++);
  }

  mutable int64_t visits = 0;

 private:
  std::vector<std::vector<Document>> documents_;
  bool labels_;
};

std::unique_ptr<Numbered> of_lengths(const Ids& lengths, bool labels = false) {
  std::vector<std::vector<Document>> documents;
  for (const int64_t length : lengths) {
    documents.emplace_back(length > 0 ? 1 : 0, Document{0, length});
  }
  return std::make_unique<Numbered>(documents, labels);
}

// Has empty sequences, several documents in one, and stored padding between them.
std::unique_ptr<Numbered> random_dataset(unsigned seed) {
  std::mt19937 random(seed);
  std::vector<std::vector<Document>> sequences(1 + random() % 60);
  for (auto& documents : sequences) {
    int64_t offset = 0;
    for (size_t left = random() % 3; left > 0; --left) {
      offset += static_cast<int64_t>(random() % 2);
      documents.push_back({offset, 1 + static_cast<int64_t>(random() % (left == 1 ? 70 : 4))});
      offset += documents.back().length;
    }
  }
  sequences[random() % sequences.size()] = {{0, 5}};
  return std::make_unique<Numbered>(sequences, seed % 2 == 0);
}

TEST(Packer, SplitsPretrainingDocumentsAfterShiftingTheirLabels) {
  const auto data = of_lengths({3, 0, 4});
  Packer packer(*data, 5);
  const Pack first = packer.pack(0);
  EXPECT_EQ(first.pieces, (Pieces{{0, 0, 3, true}, {2, 0, 2, false}}));
  EXPECT_EQ(first.tokens, (Ids{1000, 1001, 1002, 3000, 3001}));
  EXPECT_EQ(first.labels, (Ids{1001, 1002, -100, 3001, 3002}));
  EXPECT_EQ(packer.pack(1).tokens, (Ids{3002, 3003}));
  EXPECT_EQ(packer.pack(1).labels, (Ids{3003, -100}));
  EXPECT_EQ(packer.pack(2).tokens, first.tokens);
}

TEST(Packer, KeepsFineTuningSamplesWholeUnlessTooLong) {
  const auto data = of_lengths({3, 3, 7, 3, 1}, true);
  Packer packer(*data, 5);
  EXPECT_EQ(packer.pack(0).pieces, (Pieces{{0, 0, 3, true}}));
  EXPECT_EQ(packer.pack(0).labels, (Ids{1001001, -100, -100}));
  EXPECT_EQ(packer.pack(1).pieces, (Pieces{{1, 0, 3, true}}));
  EXPECT_EQ(packer.pack(2).pieces, (Pieces{{2, 0, 5, false}}));
  EXPECT_EQ(packer.pack(3).pieces, (Pieces{{2, 5, 2, true}, {3, 0, 3, true}}));
  EXPECT_EQ(packer.pack(4).pieces, (Pieces{{4, 0, 1, true}}));
}

TEST(Packer, AnEpochHoldsEveryTokenOnceInOrderAndAnyPackCanBeSought) {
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
    Packer in_order(*data, seq_length);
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
    Packer resumed(*data, seq_length);
    for (int trial = 0; trial < 30; ++trial) {
      const auto index = static_cast<int64_t>(random() % (trial == 9 ? INT64_MAX : epoch.size()));
      ASSERT_EQ(resumed.pack(index).pieces, epoch[index % epoch.size()].pieces) << index;
    }
  }
}

TEST(Packer, LooksOnlyAsFarAsItMust) {
  const auto data = of_lengths(Ids(100000, 4));
  Packer packer(*data, 8);
  packer.pack(0);
  EXPECT_LT(data->visits, 10);
  packer.pack(40000);
  data->visits = 0;
  packer.pack(20015);
  EXPECT_LT(data->visits, 100);
}

Keys whole_keys(Microbatch batch) {
  batch.split.cp = 1;
  return batch.keys_of_cp_rank(0);
}

TEST(Layout, PadsAndZigzagsEachSequence) {
  const auto data = of_lengths({5, 3});
  const Pack pack = Packer(*data, 8).pack(0);
  const Microbatch first = lay_out({&pack, 1}, 2, 8, {.cp = 2, .cp_rank = 0});
  const Microbatch second = lay_out({&pack, 1}, 2, 8, {.cp = 2, .cp_rank = 1});
  EXPECT_EQ(first.cu_seqlens, (Offsets{0, 5, 8}));
  EXPECT_EQ(first.cu_seqlens_padded, (Offsets{0, 8, 12}));
  EXPECT_EQ(first.max_seqlen_padded, 8);
  EXPECT_EQ(first.documents, (std::vector<DocumentRow>{{2, 0, 5, 0, 0}, {2, 5, 3, 1, 0}}));
  EXPECT_EQ(first.tokens, (Ids{1000, 1001, 0, 0, 2000, 0}));
  EXPECT_EQ(first.positions, (Offsets{0, 1, 6, 7, 0, 3}));
  EXPECT_EQ(second.tokens, (Ids{1002, 1003, 1004, 0, 2001, 2002}));
  EXPECT_EQ(second.labels, (Ids{1003, 1004, -100, -100, 2002, -100}));
  EXPECT_EQ(second.loss_mask, (std::vector<float>{1, 1, 0, 0, 1, 0}));
  const int64_t base = int64_t{2} << 28;
  EXPECT_EQ(second.keys, (Keys{{base + 2, 3}, {-1, 1}, {base + 6, 2}}));
  EXPECT_EQ(whole_keys(first), (Keys{{base, 5}, {-1, 3}, {base + 5, 3}, {-1, 1}}));
  EXPECT_THROW(std::ignore = first.token_origin(base + 8), std::out_of_range);
}

TEST(Layout, AMostlyPaddedPackLeavesAShardWithoutTokens) {
  DataLoader loader(of_lengths({3}, true), {16, 1, 1, 1, 0, {.cp = 2, .cp_rank = 1}});
  const Microbatch batch = loader.microbatch(0, 0);
  EXPECT_EQ(batch.cu_seqlens_padded, (Offsets{0, 16}));
  EXPECT_EQ(batch.keys, (Keys{{padding_key, 8}}));
  EXPECT_EQ(batch.counted_tokens, 0);
  EXPECT_EQ(loader.counted_tokens(0), 1);
}

TEST(Layout, AssignsSamplesAsMegatronDoes) {
  DataLoader loader(of_lengths(Ids(99, 4)), {4, 12, 2, 3, 1});
  ASSERT_EQ(loader.microbatch_count(), 2);
  EXPECT_EQ(loader.microbatch(1, 1).documents,
            (std::vector<DocumentRow>{{8, 0, 4, 20, 0}, {9, 0, 4, 21, 0}}));
}

void check_views_agree(const Microbatch& batch, const Numbered& data) {
  const TokenSplit& split = batch.split;
  const Ids keys = expand_keys(batch.keys);
  ASSERT_EQ(std::ssize(keys), batch.rows());
  ASSERT_EQ(batch.rows() * split.cp, batch.cu_seqlens_padded.back());
  Microbatch neighbour = batch;
  neighbour.split.cp_rank = 0;
  ASSERT_EQ(neighbour.keys_of_cp_rank(split.cp_rank), batch.keys);

  ASSERT_EQ(batch.rows() % split.sp, 0);

  const Ids whole = expand_keys(whole_keys(batch));
  const Offsets whole_rows = batch.whole_rows_of_cp_rank(split.cp_rank);
  for (int64_t row = 0; row < batch.rows(); ++row) {
    ASSERT_EQ(whole.at(whole_rows.at(row)), keys[row]);
    const auto next = std::ranges::upper_bound(batch.cu_seqlens_padded, whole_rows[row]);
    ASSERT_EQ(batch.positions[row], whole_rows[row] - next[-1]);
    ASSERT_LT(batch.positions[row], batch.max_seqlen_padded);
    ASSERT_EQ(batch.loss_mask[row], batch.labels[row] == ignored_label ? 0 : 1);
    if (keys[row] == padding_key) {
      ASSERT_EQ(batch.loss_mask[row], 0);
      continue;
    }
    const DatasetPosition token = batch.token_origin(keys[row]);
    ASSERT_EQ(batch.tokens[row], Numbered::token(token.sequence, token.offset));
    if (batch.loss_mask[row] == 0) continue;
    const DatasetPosition label = batch.label_origin(keys[row]);
    ASSERT_EQ(batch.labels[row], data.label(label.sequence, label.offset));
  }
}

// Token, label and position by key, over all ranks and microbatches.
using Rows = std::map<int64_t, std::tuple<int64_t, int64_t, int32_t>>;

Rows gather_step(unsigned seed, BatchPlan plan, int64_t step) {
  const auto data = random_dataset(seed);
  Rows rows;
  int64_t counted = 0;
  for (plan.dp_rank = 0; plan.dp_rank < plan.dp; ++plan.dp_rank) {
    for (plan.split.cp_rank = 0; plan.split.cp_rank < plan.split.cp; ++plan.split.cp_rank) {
      DataLoader loader(random_dataset(seed), plan);
      for (int64_t index = 0; index < loader.microbatch_count(); ++index) {
        const Microbatch batch = loader.microbatch(step, index);
        check_views_agree(batch, *data);
        counted += batch.counted_tokens;
        const Ids keys = expand_keys(batch.keys);
        for (int64_t row = 0; row < batch.rows(); ++row) {
          if (keys[row] == padding_key) continue;
          const auto value = std::tuple(batch.tokens[row], batch.labels[row], batch.positions[row]);
          EXPECT_TRUE(rows.emplace(keys[row], value).second) << "twice: " << keys[row];
        }
      }
    }
  }
  DataLoader whole(random_dataset(seed), {plan.seq_length, plan.global_batch_size});
  EXPECT_EQ(counted, whole.counted_tokens(step));
  return rows;
}

TEST(Layout, EveryTokenAppearsOnceAndAlikeInAnyLayout) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int highest) { return 1 + static_cast<int>(random() % highest); };
    BatchPlan plan{.seq_length = up_to(50), .micro_batch_size = up_to(3), .dp = up_to(3)};
    plan.global_batch_size = plan.micro_batch_size * plan.dp * up_to(3);
    plan.split = {.cp = up_to(4), .sp = up_to(4)};
    const int64_t step = up_to(40) - 1;

    Rows expected;
    const auto data = random_dataset(seed);
    Packer packer(*data, plan.seq_length);
    for (int64_t sample = 0; sample < plan.global_batch_size; ++sample) {
      const Pack pack = packer.pack(step * plan.global_batch_size + sample);
      int64_t at = 0;
      for (const Piece& piece : pack.pieces) {
        for (int32_t position = 0; position < piece.length; ++position, ++at) {
          expected[sample * (1 << 28) + at] = {pack.tokens[at], pack.labels[at], position};
        }
      }
    }
    ASSERT_EQ(gather_step(seed, plan, step), expected);
  }
}

TEST(Loader, NamesSizesThatCannotWork) {
  const auto problem = [](const BatchPlan& plan, const Ids& lengths = {4}) {
    return test::refusal([&] { return DataLoader(of_lengths(lengths), plan); });
  };
  EXPECT_THAT(problem({8, 8, 3, 2}), HasSubstr("8 is not a multiple of --micro-batch-size 3"));
  EXPECT_THAT(problem({0, 8}), HasSubstr("--seq-length is 0"));
  EXPECT_THAT(problem({1 << 28, 8}), HasSubstr("--seq-length is 268435456"));
  EXPECT_THAT(problem({8, -1}), HasSubstr("--global-batch-size is -1"));
  EXPECT_THAT(problem({1 << 27, 16, 16}), HasSubstr("--micro-batch-size is 16"));
  EXPECT_THAT(problem({8, 8}, {0, 0}), HasSubstr("no tokens"));
}

TEST(Loader, TheBuiltInSampleHasShortAndLongDocumentsAndHighBytesInEveryPack) {
  const auto data = open_training_data("");
  Ids lengths;
  for (int64_t i = 0; i < data->sequence_count(); ++i) lengths.push_back(data->length(i));
  EXPECT_LT(std::ranges::min(lengths), 32);
  EXPECT_GT(std::ranges::max(lengths), 512);
  const Pack all = Packer(*data, 1 << 20).pack(0);
  EXPECT_GT(all.tokens.size(), 4000);
  EXPECT_LT(std::ranges::max(all.tokens), 256);
  Packer packer(*data, 128);
  for (int64_t i = 0; i < 40; ++i) EXPECT_GE(std::ranges::max(packer.pack(i).tokens), 192) << i;
}

}  // namespace
}  // namespace rankscope::runtime
