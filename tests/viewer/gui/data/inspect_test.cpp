// What the inspector and the diff pane draw, on made-up jobs and without a window.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "tests/support/temp_folder.h"
#include "tests/viewer/fake_rank.h"
#include "viewer/diff/diff.h"
#include "viewer/gui/data/inspect/batch.h"
#include "viewer/gui/data/inspect/catalog.h"
#include "viewer/gui/data/inspect/errors.h"
#include "viewer/gui/data/inspect/tensor.h"
#include "viewer/model/whole_values.h"

namespace rankscope::inspect {
namespace {

using test::FakeRank;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr float nan = std::numeric_limits<float>::quiet_NaN();
constexpr double infinity = std::numeric_limits<double>::infinity();

// Some rows and columns of a matrix, with its values.
struct Cut {
  std::vector<int64_t> rows;
  std::vector<int64_t> columns{0};
  std::vector<float> values;
  int64_t height = 2;
  int64_t width = 1;
  int32_t row_role = RANKSCOPE_AXIS_ROW;
  const char* name = "output";
  const char* replicated_over = nullptr;
  const char* partial_over = nullptr;
  double scale = 0;
  uint32_t flags = RANKSCOPE_TENSOR_CAPTURE;
  bool columns_first = false;
};

void put(FakeRank& rank, const Cut& cut) {
  const auto rows = std::ssize(cut.rows);
  const auto columns = std::ssize(cut.columns);
  RankscopeAxis axes[] = {
      {sizeof(RankscopeAxis), cut.row_role, rows, columns, cut.height, nullptr, 0, cut.rows.data()},
      {sizeof(RankscopeAxis), RANKSCOPE_AXIS_COLUMN, columns, 1, cut.width, nullptr, 0,
       cut.columns.data()}};
  if (cut.columns_first) std::swap(axes[0], axes[1]);
  auto tensor = sized<RankscopeTensor>();
  tensor.flags = cut.flags;
  tensor.name = cut.name;
  tensor.data = cut.values.data();
  tensor.dtype = RANKSCOPE_DTYPE_F32;
  tensor.axes = axes;
  tensor.axis_count = 2;
  tensor.replicated_over = cut.replicated_over;
  tensor.partial_over = cut.partial_over;
  tensor.scale = cut.scale;
  const RankscopeWhere where = rank.at("site");
  ASSERT_NE(rankscope_tensor(rank.recorder().get(), &where, &tensor, nullptr), 0U);
}

class Inspect : public testing::Test {
 protected:
  template <typename Work>
  Source record(int32_t world, const Work& work) {
    const std::filesystem::path path = folder_ / std::to_string(runs_++);
    for (int32_t number = 0; number < world; ++number) {
      FakeRank rank(path, number, world);
      work(rank, number);
    }
    return {std::make_shared<const trace::Reader>(path)};
  }

  // One cut for each rank; those without values record nothing.
  Source record(const std::vector<Cut>& cuts) {
    return record(static_cast<int32_t>(cuts.size()), [&](FakeRank& rank, int32_t number) {
      if (!cuts[number].values.empty()) put(rank, cuts[number]);
    });
  }

  analysis::WholeValues whole(const std::vector<Cut>& cuts,
                              const analysis::ValueOptions& options = {}) {
    const Source source = record(cuts);
    const analysis::Step step = analysis::load_step(analysis::Run(*source.reader, 0), 0);
    const analysis::Assembly assembly(step);
    return analysis::whole_values(assembly.tensors().begin()->second, options);
  }

  const Query query{{analysis::Phase::forward, "site", "output"}};

 private:
  test::TempFolder folder_;
  int runs_ = 0;
};

TEST_F(Inspect, ShardsInAnyOrderMakeTheWholeWithoutPaddingOrScale) {
  const auto values =
      whole({{.rows = {1, -1, 0}, .columns = {2}, .values = {12, nan, 6}, .width = 3, .scale = 2},
             {.rows = {0, 1},
              .columns = {0, 1},
              .values = {1, 2, 4, 5},
              .width = 3,
              .columns_first = true}});
  EXPECT_THAT(values.shape, ElementsAre(2, 3));
  EXPECT_THAT(values.values, ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(values.missing_count(), 0U);
}

TEST_F(Inspect, TermsAddUpAndAnElementWithoutAllOfThemIsMissing) {
  const Cut term{.rows = {0, 1}, .values = {1, 2}, .partial_over = "world"};
  EXPECT_THAT(whole({term, term}).values, ElementsAre(2, 4));
  EXPECT_THAT(whole({term, {}}).missing, ElementsAre(true, true));
  EXPECT_THAT(whole({{.rows = {1}, .values = {7}}, {}}).missing, ElementsAre(true, false));
  EXPECT_THAT(
      whole({{.rows = {1}, .values = {7}}, {.rows = {0}, .values = {8}, .flags = 0}}).missing,
      ElementsAre(true, false));
}

TEST_F(Inspect, ReplicasCountOnceAndTheMajorityOrThePreferredRankIsTaken) {
  const Cut good{.rows = {0, 1}, .values = {1, 2}, .replicated_over = "world"};
  const Cut stray{.rows = {0, 1}, .values = {1, 9}, .replicated_over = "world"};
  const auto values = whole({stray, good, good});
  EXPECT_THAT(values.values, ElementsAre(1, 2));
  EXPECT_TRUE(values.replicas_differ);
  EXPECT_THAT(whole({stray, good, good}, {.preferred_rank = 0}).values, ElementsAre(1, 9));
  const TensorDetail detail = describe_tensor(record({stray, good, good}), query, {});
  ASSERT_EQ(detail.pieces.size(), 2U);
  EXPECT_FALSE(detail.pieces[0].is_outlier);
  EXPECT_TRUE(detail.pieces[1].is_outlier);
  EXPECT_THAT(detail.pieces[1].ranks, ElementsAre(0));
}

TEST_F(Inspect, SaysWhyThereAreNoValues) {
  const Cut row{.rows = {0}, .values = {1}, .height = int64_t{1} << 40};
  EXPECT_THAT(whole({row}).problem, HasSubstr("limit"));
  const Cut bare{.rows = {0, 1}, .values = {1, 2}, .flags = 0};
  EXPECT_THAT(whole({bare}).problem, HasSubstr("not captured"));
  EXPECT_EQ(load_values(record({bare}), query, true, {}).flags,
            "--level full --trace-steps 0 --trace-sites site");
}

TEST_F(Inspect, WithoutAPlacementOneRanksPieceIsShown) {
  const Source source = record(2, [](FakeRank& rank, int32_t number) {
    rank.tensor("site", "output",
                {.values = std::vector<float>(64, static_cast<float>(number)),
                 .flags = RANKSCOPE_TENSOR_CAPTURE | RANKSCOPE_TENSOR_PLACEMENT_UNKNOWN});
  });
  const Query second{query.tensor, 0, 1};
  const TensorDetail detail = describe_tensor(source, second, {});
  EXPECT_FALSE(detail.placed);
  EXPECT_THAT(detail.kind, HasSubstr("local shape [1, 4, 16]"));
  EXPECT_EQ(detail.statistics.mean, 0.5);
  const Values values = load_values(source, second, true, {});
  EXPECT_FALSE(values.whole);
  EXPECT_EQ(values.grid->cells, std::vector<double>(64, 1));
}

TEST_F(Inspect, StatisticsAreThoseOfTheSumAndKeepOneReplicasNan) {
  const Cut plus{.rows = {0, 1}, .values = {5, 7}, .partial_over = "world"};
  const Cut minus{.rows = {0, 1}, .values = {-4, -4}, .partial_over = "world"};
  const Statistics sum = describe_tensor(record({plus, minus}), query, {}).statistics;
  EXPECT_TRUE(sum.of_terms);
  EXPECT_EQ(sum.count, 2U);
  EXPECT_EQ(sum.mean, 2);

  const Cut good{.rows = {0, 1}, .values = {1, 2}, .replicated_over = "world"};
  const Cut bad{.rows = {0, 1}, .values = {1, nan}, .replicated_over = "world"};
  const TensorDetail detail = describe_tensor(record({good, good, bad}), query, {});
  EXPECT_EQ(detail.statistics.first_non_finite, "row 1 on rank 2");
  EXPECT_EQ(detail.rows.grid->non_finite, 1U);
}

TEST_F(Inspect, ASmallBudgetReadsTheSelectedRankAndThoseWithANanFirst) {
  const Source source = record(16, [](FakeRank& rank, int32_t number) {
    put(rank, {.rows = {number}, .values = {number == 13 ? nan : 1}, .height = 16});
  });
  const Effort small{.bytes = 8000};
  const Catalog catalog = list_tensors(source, 0, 2, small);
  EXPECT_FALSE(catalog.every_rank);
  EXPECT_THAT(catalog.ranks, testing::IsSupersetOf({2, 13}));
  EXPECT_TRUE(catalog.entries.at(0).non_finite);
  EXPECT_LT(describe_tensor(source, query, small).ranks_read, 16);
  EXPECT_EQ(describe_tensor(source, query, {}).statistics.count, 16U);
  const std::atomic<bool> cancelled = true;
  EXPECT_THROW(list_tensors(source, 0, 2, {.cancelled = &cancelled}), Cancelled);
}

TEST_F(Inspect, ASampledHistoryKeepsTheFirstNanAndTheStepsBeforeTheCursor) {
  const Source source = record(1, [](FakeRank& rank, int32_t) {
    for (int step = 0; step < 400; ++step) {
      rank.where().step = step;
      put(rank, {.rows = {0}, .values = {step == 137 ? nan : static_cast<float>(step)}});
      rankscope_flush(rank.recorder().get());
    }
  });
  const Effort small{.bytes = 80000};
  const History history = follow_tensor(source, {query.tensor, 301}, {0}, false, small);
  EXPECT_LT(history.points.size(), 100U);
  EXPECT_FALSE(history.every_step);
  EXPECT_THAT(history.steps_read, testing::IsSupersetOf({0, 137, 299, 300, 301, 399}));
  for (const auto& [step, statistics] : history.points) {
    EXPECT_TRUE(step == 137 ? statistics.nans == 1 : statistics.max == step) << step;
  }
  EXPECT_EQ(follow_tensor(source, query, {0}, true, small).points.size(), 400U);
}

TEST_F(Inspect, ASelectionMeansItsTensorOrTheLastBeforeIt) {
  RankscopeId later = 0;
  const Source source = record(1, [&](FakeRank& rank, int32_t) {
    const test::Piece ones{.values = std::vector<float>(64, 1)};
    const RankscopeId first = rank.operation("model.layers.0.mlp.up_proj", {}, ones);
    later = rank.all_reduce("elsewhere", first, 64).inside().scope;
    rank.operation("model.norm", {first}, ones);
  });
  const Catalog catalog = list_tensors(source, 0, 0, {});
  EXPECT_EQ(catalog.find({.site = "model.norm"}, 0, 0), 1U);
  EXPECT_EQ(catalog.find({.site = "model.layers.0"}, 0, 0), 0U);
  EXPECT_EQ(catalog.find({.site = "elsewhere"}, 0, later), 0U);
}

TEST(Titles, DropAPrefixOnlyIfAllLayersShareIt) {
  const TensorName decoder{.site = "model.decoder.layers.12.mlp", .name = "output"};
  EXPECT_THAT(short_titles({decoder, {.site = "lm_head", .name = "weight"}}),
              ElementsAre("layers.12.mlp output", "lm_head weight"));
  EXPECT_EQ(short_titles({decoder, {.site = "model.encoder.layers.0"}})[0], decoder.title());
}

TEST_F(Inspect, TheStripUndoesAZigzagSplit) {
  // Sequences of 3 and 4 tokens, the first padded to 4. The mask leaves out rank 1's tokens.
  const Source source = record(2, [](FakeRank& rank, int32_t number) {
    rank.recorder().declare_group("cp", std::array{0, 1});
    const std::vector<int64_t> keys[] = {{0, -1, 3, 6}, {1, 2, 4, 5}};
    const std::vector<float> positions[] = {{0, 0, 0, 3}, {1, 2, 1, 2}};
    Cut cut{.rows = keys[number], .height = 8, .row_role = RANKSCOPE_AXIS_TOKEN};
    cut.values = positions[number];
    for (const char* name : {"input_ids", "positions"}) {
      cut.name = name;
      put(rank, cut);
    }
    cut.name = "loss_mask";
    cut.values.assign(4, number == 0 ? 1 : 0);
    cut.flags = 0;
    put(rank, cut);
  });
  const BatchStrip strip = load_batch(source, 0, 1, 0, {});
  std::string ranks;
  for (const Slot& slot : strip.slots) ranks += slot.padding ? "p" : std::to_string(slot.rank);
  EXPECT_EQ(ranks, "011p0110");
  ASSERT_EQ(strip.lanes.size(), 3U);
  EXPECT_EQ(strip.lanes[0].summary, "2 sequences, 7 tokens and 1 of padding");
  EXPECT_EQ(strip.lanes[1].summary, "3 counted tokens");
  EXPECT_THAT(strip.lanes[2].summary, HasSubstr("no counted token on rank 1"));
}

TEST_F(Inspect, TwoLayoutsDifferInTheOneTokenThatWasChanged) {
  const auto tokens = [](const std::vector<int64_t>& keys, int64_t wrong) {
    Cut cut{.rows = keys, .height = 4, .row_role = RANKSCOPE_AXIS_TOKEN};
    cut.flags |= RANKSCOPE_TENSOR_ROW_PROJECTIONS;
    for (const int64_t key : keys)
      cut.values.push_back(key == wrong ? 50 : static_cast<float>(key));
    return cut;
  };
  const Pair pair{record({tokens({0, 1, 2, 3}, -1)}),
                  record({tokens({0, 3}, 2), tokens({1, 2}, 2)})};
  const analysis::Report report = analysis::diff(*pair.a.reader, *pair.b.reader, {});
  const StepErrors errors = compare_step(pair, report, 0, {});
  ASSERT_EQ(errors.tensors.size(), 1U);
  EXPECT_TRUE(errors.tensors[0].exceeds());
  EXPECT_THAT(errors.projected.grid->cells, ElementsAre(0, 0, testing::Gt(1), 0));
  EXPECT_THAT(load_side_by_side(pair, query, {}).difference->cells, ElementsAre(0, 0, 48, 0));

  const StepErrors hurried = compare_step(pair, report, 0, {.bytes = 1});
  EXPECT_TRUE(hurried.tensors.at(0).exceeds());
  EXPECT_FALSE(hurried.whole);
}

TEST(Grid, NoZoomHidesANanAnInfinityOrASpike) {
  for (const bool column_major : {false, true}) {
    Grid grid{.x = {.size = 1000}, .y = {.size = 301}, .column_major = column_major};
    grid.cells.assign(1000 * 301, 1);
    const size_t odd[] = {grid.index(999, 300), grid.index(0, 0), grid.index(501, 170)};
    grid.cells[odd[0]] = nan;
    grid.cells[odd[0] - 1] = infinity;
    grid.cells[odd[1]] = -infinity;
    grid.cells[odd[2]] = -90;
    for (const size_t bins : {3, 7, 64, 333, 2000}) {
      const Picture picture =
          reduce(grid, Bins::covering({}, 1000, bins), Bins::covering({}, 301, bins));
      EXPECT_LE(picture.x.size(), bins);
      for (const size_t cell : odd) EXPECT_THAT(picture.cells, Contains(cell));
    }
  }
}

TEST(Grid, ZoomKeepsItsAnchorAndStaysInside) {
  const Window closer = Window().zoomed(4, 0.75, 100);
  EXPECT_EQ(closer.begin + 0.75 * closer.length(), 75);
  EXPECT_EQ(closer.moved(1000, 100).end, 100);
  EXPECT_EQ(closer.zoomed(0.01, 0, 100).length(), 100);
  EXPECT_EQ(Bins::covering(Window().zoomed(9, 1, 1), 1, 50).count, 1U);
}

TEST(Grid, AHistogramCountsTheFiniteCellsOfAnyRange) {
  constexpr double huge = std::numeric_limits<double>::max();
  Grid grid{.x = {.size = 5}, .cells = {-huge, huge, 1, nan, infinity}};
  grid.measure();
  EXPECT_THAT(histogram_of(grid, 3).counts, ElementsAre(1, 1, 1));
  grid.cells = {2, 2, 2, 2, 2};
  grid.measure();
  EXPECT_THAT(histogram_of(grid, 3).counts, ElementsAre(0, 5, 0));
}

TEST(Grid, TokensThatOneSideLacksHaveNoDifference) {
  Grid a{.x = {.size = 2, .keys = {1, 2}, .tokens = true}, .cells = {10, 20}};
  Grid b{.x = {.size = 2, .keys = {2, 3}, .tokens = true}, .cells = {21, 30}};
  const Grid difference = *subtract(a, b);
  EXPECT_THAT(difference.missing, ElementsAre(true, false, true));
  EXPECT_EQ(difference.cells[1], 1);
}

}  // namespace
}  // namespace rankscope::inspect
