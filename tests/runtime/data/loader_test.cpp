#include "runtime/data/loader.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <random>
#include <tuple>

#include "tests/formats/base/file_helpers.h"
#include "tests/formats/dataset/numbered.h"

namespace rankscope::runtime {
namespace {

using namespace dataset;
using testing::HasSubstr;
using Ids = std::vector<int64_t>;
using Offsets = std::vector<int32_t>;
using Keys = std::vector<KeyRange>;

Keys whole_keys(Microbatch batch) {
  batch.split.cp = 1;
  return batch.keys_of_cp_rank(0);
}

TEST(Layout, PadsAndZigzagsEachSequence) {
  const auto data = of_lengths({5, 3});
  const Pack pack = PackReader(*data, 8).pack(0);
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
    PackReader packer(*data, plan.seq_length);
    for (int64_t sample = 0; sample < plan.global_batch_size; ++sample) {
      const Pack pack = packer.pack(step * plan.global_batch_size + sample);
      int64_t at = 0;
      for (const DocumentPart& part : pack.parts) {
        for (int32_t position = 0; position < part.length; ++position, ++at) {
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
  const Pack all = PackReader(*data, 1 << 20).pack(0);
  EXPECT_GT(all.tokens.size(), 4000);
  EXPECT_LT(std::ranges::max(all.tokens), 256);
  PackReader packer(*data, 128);
  for (int64_t i = 0; i < 40; ++i) EXPECT_GE(std::ranges::max(packer.pack(i).tokens), 192) << i;
}

}  // namespace
}  // namespace rankscope::runtime
