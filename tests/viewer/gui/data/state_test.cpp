// The viewer's state, without a window.
#include "viewer/gui/data/state.h"

#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <future>
#include <semaphore>
#include <set>
#include <thread>

#include "tests/support/temp_folder.h"
#include "viewer/gui/data/jobs.h"
#include "viewer/gui/data/loader.h"
#include "viewer/gui/data/rank_layout.h"
#include "viewer/gui/data/settings.h"
#include "viewer/gui/data/table.h"

namespace rankscope::gui {
namespace {

using analysis::Kind;
using testing::ElementsAre;

TEST(State, FindingsGoRoundAndChooseTheirRankAndTab) {
  const analysis::Report report{
      .findings = {{.kind = Kind::launch_config, .ranks = {3}, .victims = {1}},
                   {.kind = Kind::no_backend, .victims = {2}},
                   {.kind = Kind::damaged_trace}}};
  State state{.playing = true, .moves = {{}}};
  state.select_other_finding(report, true);
  EXPECT_EQ(std::tuple(state.selection.rank, state.tab), std::tuple(3, Tab::launches));
  EXPECT_TRUE(state.locate && !state.playing && state.moves.empty());

  state.select_rank(0);
  EXPECT_FALSE(state.selection.finding);
  state.select_other_finding(report, true);
  EXPECT_EQ(std::tuple(state.selection.rank, state.tab), std::tuple(2, Tab::backends));
  for (int i = 0; i < 2; ++i) state.select_other_finding(report, false);
  EXPECT_EQ(state.selection.finding, 2);
  EXPECT_FALSE(state.selection.rank);
}

TEST(Table, SortsNumbersAndNamesAsPeopleWould) {
  const Table table{{{"Site"}, {"Value"}},
                    {{{"layers.10"}, {"9", {}, 9}},
                     {{"layers.2"}, {"NaN", {}, NAN}},
                     {{"Embedding"}, {"10", {}, 10}},
                     {{"short row"}}}};
  EXPECT_THAT(arrange(table, {.column = 0}), ElementsAre(2, 1, 0, 3));
  EXPECT_THAT(arrange(table, {.column = 1, .descending = true}), ElementsAre(1, 2, 0, 3));
  EXPECT_THAT(arrange(table, {.filter = " nan LAYERS "}), ElementsAre(1));
}

TEST(Table, RebuildingOneChangesItsId) {
  Table table{{{"A"}}};
  const uint64_t before = table.id;
  table = {.columns = {{"A"}}};
  EXPECT_NE(table.id, before);
}

TEST(Table, CopiedTextStaysText) {
  const Table table{{{"A"}, {"B"}}, {{{"=SUM(1)"}, {"a\tb\n"}}, {{"-1.5"}, {"-1+cmd|x"}}}};
  EXPECT_EQ(table_text(table), "A\tB\n'=SUM(1)\ta\\tb\\n\n-1.5\t'-1+cmd|x\n");
}

// Ranks count through the dimensions, the first fastest. EP refolds each stage's ranks.
OpenRun run_with(const std::vector<Dimension>& dimensions, int64_t world) {
  OpenRun run{.dimensions = dimensions};
  for (int64_t rank = 0; rank < world; ++rank) {
    RankInfo& info = run.ranks.emplace_back();
    int64_t rest = rank;
    for (const auto& [name, size] : dimensions)
      info.coordinates.push_back(name == "ep" ? rank % size
                                              : std::exchange(rest, rest / size) % size);
  }
  return run;
}

void expect_each_rank_in_its_own_cell(const RankLayout& layout, size_t world) {
  std::set<int64_t> ranks;
  for (const RankBlock& block : layout.blocks) {
    std::set<std::pair<int, int>> cells;
    for (const RankCell& cell : block.cells) {
      EXPECT_TRUE(cells.emplace(cell.column, cell.row).second && ranks.insert(cell.rank).second);
      EXPECT_TRUE(cell.column < block.columns && cell.row < block.rows && block.columns <= 32);
    }
  }
  EXPECT_EQ(ranks.size(), world);
}

TEST(RankLayout, FollowsTheCoordinates) {
  OpenRun run = run_with({{"tp", 4}, {"cp", 2}, {"dp", 2}, {"pp", 4}, {"ep", 8}}, 64);
  const RankLayout dense = lay_out_ranks(run, false);
  expect_each_rank_in_its_own_cell(dense, 64);
  const RankCell& cell = dense.blocks.at(2).cells.at(5);
  EXPECT_EQ(std::tuple(dense.blocks[2].name, cell.rank, cell.column, cell.row),
            std::tuple("dp 0, pp 1", 21, 1, 1));

  const RankLayout experts = lay_out_ranks(run, true);
  expect_each_rank_in_its_own_cell(experts, 64);
  EXPECT_EQ(std::tuple(experts.blocks.size(), experts.blocks[0].columns, experts.blocks[0].rows),
            std::tuple(4U, 8, 2));

  run.ranks[7].coordinates[0] = -1;
  run.ranks[9].coordinates[1] = int64_t{1} << 40;
  expect_each_rank_in_its_own_cell(lay_out_ranks(run, false), 64);
  EXPECT_EQ(lay_out_ranks(run, false).blocks.back().cells.size(), 2U);
}

TEST(RankLayout, WrapsLongRows) {
  expect_each_rank_in_its_own_cell(lay_out_ranks(run_with({}, 1000), false), 1000);
  expect_each_rank_in_its_own_cell(lay_out_ranks(run_with({{"dp", 512}, {"pp", 2}}, 1024), false),
                                   1024);
}

class Background : public testing::Test {
 protected:
  std::counting_semaphore<> wakes{0};
  Jobs jobs{[this] { wakes.release(); }};
};

TEST_F(Background, KeysThatPassWhileAJobRunsCostNothing) {
  std::promise<void> gate;
  std::vector<std::string> asked;
  Lazy<std::string> lazy;
  const auto get = [&, open = gate.get_future().share()](const std::string& key) {
    return lazy.get(jobs, key, [&asked, open, key](Job& /*job*/) {
      open.wait();
      asked.push_back(key);
      if (key == "bad") throw std::runtime_error("no such thing");
      return key + "!";
    });
  };
  for (const char* key : {"a", "b", "c"}) EXPECT_EQ(get(key), nullptr);
  gate.set_value();
  wakes.acquire();
  EXPECT_EQ(get("c"), nullptr);
  EXPECT_EQ(*lazy.last(), "a!");
  wakes.acquire();
  EXPECT_EQ(*get("c"), "c!");

  get("bad");
  wakes.acquire();
  EXPECT_EQ(get("bad"), nullptr);
  EXPECT_EQ(lazy.error(), "no such thing");
  EXPECT_THAT(asked, ElementsAre("a", "c", "bad"));
}

TEST_F(Background, AskingAfreshCancelsTheWorkAndDropsTheValue) {
  Lazy<std::string> lazy;
  const auto get = [&](const std::string& key) {
    return lazy.get_afresh(jobs, key, [key](Job& job) {
      while (key == "endless" && !job.cancelled) std::this_thread::yield();
      return key + "!";
    });
  };
  get("a");
  wakes.acquire();
  EXPECT_EQ(*get("a"), "a!");
  EXPECT_EQ(get("endless"), nullptr);
  EXPECT_EQ(lazy.last(), nullptr);
  get("b");
  for (int i = 0; i < 2; ++i) ASSERT_TRUE(wakes.try_acquire_for(std::chrono::seconds(60)));
  EXPECT_EQ(*get("b"), "b!");
}

TEST_F(Background, ACancelledOpeningReportsNothing) {
  Loader loader(jobs);
  for (const bool cancel : {false, true}) {
    loader.open({.a = "/no/such/trace/"});
    EXPECT_EQ(loader.activity(), "Reading trace");
    if (cancel) loader.cancel();
    wakes.acquire();
    loader.poll();
    EXPECT_FALSE(loader.session() || loader.working());
    EXPECT_EQ(loader.error().empty(), cancel);
  }
}

TEST(Settings, ComeBackAsWrittenAndSurviveDamage) {
  const test::TempFolder folder;
  const auto file = folder.path() / "new" / "viewer.json";
  Settings settings{.width = 900, .left_split = 0.5F, .dark = false};
  for (int i = 0; i < 20; ++i) settings.remember({.a = "/runs/" + std::to_string(i % 15)});
  settings.remember({.a = "/运行", .ranks = {{0, 3}}});
  EXPECT_EQ(settings.recent.size(), 10U);
  write_settings(file, settings);
  EXPECT_TRUE(read_settings(file) == settings);

  std::ofstream(file) << R"({"width": 900, "recent": [)";
  EXPECT_TRUE(read_settings(file) == Settings());
}

}  // namespace
}  // namespace rankscope::gui
