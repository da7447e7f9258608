#include <gmock/gmock.h>

#include <fstream>

#include "tests/viewer/gui/data/lockstep_job.h"
#include "viewer/explain/explain.h"
#include "viewer/gui/data/timeline/picture.h"

namespace rankscope::timeline {
namespace {

using analysis::Phase;
using test::LockstepJob;
using test::microsecond;
using test::millisecond;
using testing::ElementsAre;
using Call = LockstepJob::Call;
using Quirk = LockstepJob::Quirk;

constexpr Time turn = LockstepJob::compute + LockstepJob::transfer;
constexpr Time step_length = turn * LockstepJob::layers * LockstepJob::microbatches;

auto only(Call where, Quirk quirk) {
  return [=](Call call) { return call == where ? quirk : Quirk{}; };
}

Target target_of(Call call, const std::string& tensor = "") {
  return {
      {call.step, call.microbatch, Phase::forward, "layers." + std::to_string(call.layer), tensor},
      {call.rank}};
}

// A picture asks for what it lacks, and that may show more to be lacking.
template <typename Ask>
auto settled(const Model& model, const Ask& ask) {
  for (model.wait(); ask(), model.status().busy;) model.wait();
  return ask();
}

std::vector<Health> states_at(const Model& model, Time time) {
  std::vector<Health> states;
  for (const RankState& moment : settled(model, [&] { return model.states_at(time); }))
    states.push_back(moment.health);
  return states;
}

TEST(Timeline, SplitsWaitingFromTransferOnAlignedClocks) {
  for (const int64_t skew : {int64_t{0}, 3 * millisecond, -60'000 * millisecond}) {
    LockstepJob job(2, skew);
    job.quirks = only({1, 1, 0, 2}, {.delay = 700 * microsecond});
    job.run(3);
    const Model model(job.close());
    Target target = target_of({0, 1, 0, 2});
    target.kind = ItemKind::collective;
    const std::vector<Item> members = model.members_of(model.locate(target).value());
    ASSERT_EQ(members.size(), 2) << skew;
    EXPECT_EQ(members[0].waited, 700 * microsecond);
    EXPECT_EQ(members[0].waited_for, 1);
    EXPECT_EQ(members[1].waited, 0);
    EXPECT_EQ(members[0].time.end, members[1].time.end);
    EXPECT_EQ(model.find_step(1)->time.length(), step_length + 700 * microsecond);
    EXPECT_THAT(states_at(model, members[0].time.begin + 1),
                ElementsAre(Health::waiting, Health::healthy));
    EXPECT_THAT(states_at(model, members[1].time.begin + 1),
                ElementsAre(Health::healthy, Health::healthy));
  }
}

TEST(Timeline, FollowsANaNFromItsOrigin) {
  LockstepJob job(4);
  job.quirks = only({3, 2, 1, 1}, {.nan = true});
  job.run(4);
  const Model model(job.close());
  const Item origin = model.locate(target_of({3, 2, 1, 1}, "output")).value();
  EXPECT_EQ(origin.kind, ItemKind::tensor);
  EXPECT_EQ(origin.time.begin, 2 * step_length + 5 * turn + LockstepJob::compute);
  using enum Health;
  EXPECT_THAT(states_at(model, origin.time.begin - 1), testing::Each(healthy));
  EXPECT_THAT(states_at(model, origin.time.begin),
              ElementsAre(healthy, healthy, healthy, non_finite));
  EXPECT_THAT(states_at(model, origin.time.begin + turn),
              ElementsAre(healthy, healthy, non_finite, non_finite));
  EXPECT_THAT(states_at(model, 3 * step_length + 1), testing::Each(healthy));
  EXPECT_EQ(model.first_marked(0, 4, model.range())->id, origin.id);
  EXPECT_EQ(model.search("NaN", {3, 0}, true)->id, origin.id);
}

TEST(Timeline, NoZoomHidesANaNOrASpike) {
  LockstepJob job(16);
  const Call nan{13, 41, 1, 3};
  const Call slow{2, 17, 0, 1};
  const Call large{7, 70, 1, 0};
  job.quirks = [&](Call call) {
    return Quirk{.delay = call == slow ? 20 * millisecond : 0,
                 .peak = call == large ? 500.0 : 1,
                 .nan = call == nan};
  };
  job.run(100);
  // With room for no detail and for one bin a page, and with room for everything.
  for (const auto reader = job.close(); const size_t room : {size_t{1}, size_t{64} << 20}) {
    const Model model(reader, {.detail_bytes = room, .overview_bytes = room});
    for (const auto& [call, mark] :
         {std::pair(nan, mark_non_finite), {slow, mark_slow}, {large, mark_large}}) {
      const Time time = model.locate(target_of(call, "output"))->time.begin;
      for (Time length = 2 * model.range().length(); length > 100; length /= 7) {
        for (const int64_t ranks_a_band : {1, 16}) {
          const View view{{time - length / 2, time + length / 2}, 41};
          const auto bands =
              settled(model, [&] { return picture_bands(model, view, 0, 16, ranks_a_band); });
          const auto at_centre = [&, wanted = mark](const MarkedColumns& marked) {
            return (marked.marks & wanted) != 0 && marked.first <= 20 && 20 < marked.end;
          };
          EXPECT_TRUE(std::ranges::any_of(bands[call.rank / ranks_a_band].marks, at_centre))
              << room << " " << int{mark} << " " << length;
          if (ranks_a_band == 1) {
            EXPECT_TRUE(bands[0].marks.empty());
          }
        }
      }
    }
  }
}

TEST(Timeline, ScopesThatAreFoldedTogetherKeepTheirNaN) {
  LockstepJob job(2);
  const Call nan{1, 7, 1, 3};
  job.quirks = [&](Call call) { return Quirk{.nan = call == nan}; };
  job.run(8);
  const Model model(job.close());
  const Item origin = *model.locate(target_of(nan, "output"));
  const View view{model.range(), 16};
  const auto flames = settled(model, [&] { return picture_flames(model, view, 0, 2, true); });
  const auto is_origin = [&](const Box& box) { return box.span->id == origin.id; };
  const Flame::Row& tensors = flames[1].rows.back();
  EXPECT_TRUE(std::ranges::none_of(tensors.boxes, is_origin));
  EXPECT_TRUE(std::ranges::any_of(tensors.marked, is_origin));
}

TEST(Timeline, MarksATensorThatGrowsOnAllRanksAtOnce) {
  LockstepJob job(2);
  job.quirks = [](Call call) { return Quirk{.peak = call.step >= 32 ? 1000.0 : 1}; };
  job.run(64);
  const Model model(job.close());
  const auto bands =
      settled(model, [&] { return picture_bands(model, {model.range(), 64}, 0, 2, 2); });
  ASSERT_EQ(bands[0].marks.size(), 1);
  EXPECT_EQ(bands[0].marks[0].first, 32);
}

TEST(Timeline, PicturesFollowTheColumnsAndKeepTheShares) {
  LockstepJob job(2);
  job.run(160);
  const Model model(job.close());
  const View coarse{model.range(), 20};
  const auto bands = settled(model, [&] { return picture_bands(model, coarse, 0, 2, 1); });
  ASSERT_EQ(bands[1].patches.size(), 1);
  EXPECT_THAT(bands[1].patches[0].shares, ElementsAre(7, 0, 1));

  const View fine{model.range(), 400};
  const Flame flame = settled(model, [&] { return picture_flames(model, fine, 1, 1, true); })[0];
  ASSERT_EQ(flame.rows.size(), 2);
  for (const Flame::Row& row : flame.rows) {
    size_t count = 0;
    for (const Box& box : row.boxes) count += box.count;
    EXPECT_EQ(count, 160 * 16);
    EXPECT_LE(row.boxes.size(), fine.columns);
  }
}

TEST(Timeline, KeepsToItsMemoryBudget) {
  LockstepJob job(8);
  job.run(200);
  constexpr size_t budget = 500'000;
  const Model model(job.close(), {.detail_bytes = budget});
  for (int step = 0; step < 200; step += 9) {
    EXPECT_EQ(model.locate(target_of({step % 8, step, 0, 0}))->time.begin, step * step_length);
    EXPECT_LE(model.status().detail_bytes, budget);
  }
  EXPECT_GT(model.status().detail_bytes, budget / 2);
}

TEST(Timeline, StepsEitherWayOverEveryOperation) {
  LockstepJob job(2);
  job.run(40);
  const Model model(job.close());
  for (const auto& [stride, a_step] :
       {std::pair(Stride::operation, 16), {Stride::microbatch, 2}, {Stride::step, 1}}) {
    std::vector<Item> visited{model.operation_at(1, 0).value()};
    const auto from = [](const Item& item) { return Position{1, item.time.begin, item.id}; };
    while (const auto next = model.advance(from(visited.back()), stride, true))
      visited.push_back(*next);
    ASSERT_EQ(visited.size(), 40 * a_step);
    for (size_t i = 1; i < visited.size(); ++i)
      EXPECT_EQ(model.advance(from(visited[i]), stride, false)->id, visited[i - 1].id);
    EXPECT_FALSE(model.advance(from(visited[0]), stride, false));
  }
}

TEST(Timeline, SearchGoesRound) {
  LockstepJob job(2);
  job.run(40);
  const Model model(job.close());
  const Item first = model.search("LAYERS.3", {1, 0}, true).value();
  EXPECT_EQ(first.time.begin, 3 * turn);
  const Item last = model.search("layers.3", {1, first.time.begin, first.id}, false).value();
  EXPECT_EQ(last.place.step, 39);
  EXPECT_EQ(model.search("layers.3", {1, last.time.begin, last.id}, true)->id, first.id);
  EXPECT_FALSE(model.search("no such site", {1, 0}, true));
}

TEST(Timeline, ShowsAHang) {
  LockstepJob job(2);
  job.quirks = only({1, 2, 0, 1}, {.hangs = true});
  job.run(3);
  const Model model(job.close());
  const Item stuck = model.locate(target_of({1, 2, 0, 1})).value();
  EXPECT_EQ(stuck.marks, mark_open);
  const Time middle = stuck.time.begin + stuck.time.length() / 2;
  EXPECT_THAT(states_at(model, middle), ElementsAre(Health::waiting, Health::healthy));
  EXPECT_EQ(model.states_at(middle)[0].doing, "all-reduce tp at layers.1, for rank 1");
  EXPECT_THAT(states_at(model, stuck.time.end), testing::Each(Health::dead));
}

TEST(Timeline, ShowsThreadsAndDeviceStreamsWithoutSteps) {
  LockstepJob job(1);
  const uint64_t outer = job.begin(0, 0, -1, "outer");
  const uint64_t other = job.begin(0, 10, -1, "backward", 2);
  job.end(0, 50, -1, job.begin(0, 20, -1, "inner"));
  for (const int stream : {7, 20}) {
    const uint64_t kernel = job.add(0, 60, -1, [&](trace::Record& record) {
      record.mutable_launch()->set_kernel("gemm");
      record.mutable_launch()->mutable_device()->set_kind(trace::DEVICE_KIND_CUDA);
      record.mutable_launch()->mutable_device()->set_stream(stream);
    });
    const auto complete = [&](trace::Record& record) {
      record.mutable_completion()->set_device_start_ns(5'000'100);
      record.mutable_completion()->set_device_end_ns(5'000'300 + stream);
    };
    job.add(0, stream == 7 ? 307 : 900, -1, complete, kernel, 3);
  }
  job.flush();
  job.end(0, 1000, -1, outer);
  job.end(0, 1200, -1, other, trace::OUTCOME_DONE, 2);
  const Model model(job.close());
  EXPECT_TRUE(model.steps()->empty());
  const Flame flame =
      settled(model, [&] { return picture_flames(model, {model.range(), 1200}, 0, 1, true); })[0];
  std::vector<std::tuple<std::string, Time, Time>> rows;
  for (const Flame::Row& row : flame.rows)
    rows.emplace_back(row.boxes.at(0).span->label->caption(), row.boxes[0].time.begin,
                      row.boxes[0].time.end);
  EXPECT_EQ(rows, (decltype(rows){{"outer", 0, 1000},
                                  {"inner", 20, 50},
                                  {"backward", 10, 1200},
                                  {"gemm", 100, 307},
                                  {"gemm", 100, 320}}));
}

TEST(Timeline, KeepsWorkBetweenStepsOnce) {
  for (int steps = 14; steps < 19; ++steps) {
    LockstepJob job(2);
    job.run(steps);
    const Time start = job.now();
    const uint64_t saving = job.begin(0, start, -1, "checkpoint");
    job.flush();
    job.pause(50 * millisecond);
    job.end(0, job.now(), -1, saving);
    job.run(40 - steps);
    const Model model(job.close());
    const Item found = model.search("checkpoint", {0, 0}, true).value();
    EXPECT_EQ(found.time, (Interval{start, start + 50 * millisecond})) << steps;
    EXPECT_EQ(model.search("checkpoint", {0, found.time.end}, true)->id, found.id);
  }
}

TEST(Timeline, FollowsAGrowingTraceWithoutReadingItAgain) {
  LockstepJob job(2);
  job.run(50);
  const Model early(job.open());
  early.wait();
  job.run(30);
  const auto reader = job.close();
  const Model fresh(reader);
  fresh.wait();
  // Now only what it inherits can show the early steps.
  for (const auto& entry : std::filesystem::directory_iterator(job.folder())) {
    std::fstream(entry.path(), std::ios::in | std::ios::out | std::ios::binary)
        << std::string(std::filesystem::file_size(entry.path()) / 4, '\0');
  }
  const Model grown(reader, {}, &early);
  grown.wait();
  EXPECT_FALSE(reader->has_damage());
  EXPECT_EQ(grown.steps()->size(), 80);
  for (const int step : {0, 49, 79})
    EXPECT_EQ(grown.locate(target_of({1, step, 1, 2}))->time,
              fresh.locate(target_of({1, step, 1, 2}))->time);
}

TEST(Timeline, ShowsAMissingRankAndSurvivesWildTimes) {
  LockstepJob job(4);
  job.run(2);
  job.end(0, INT64_MIN / 2, 1, job.begin(0, INT64_MAX / 2, 1, "wild"));
  job.close();
  for (const auto& entry : std::filesystem::directory_iterator(job.folder())) {
    if (entry.path().filename().string().starts_with("rank2."))
      std::filesystem::remove(entry.path());
  }
  const Model model(job.open());
  const auto bands =
      settled(model, [&] { return picture_bands(model, {model.range(), 100}, 0, 4, 1); });
  EXPECT_TRUE(bands[2].absent);
  EXPECT_EQ(states_at(model, 0)[2], Health::unrecorded);
  EXPECT_NE(model.locate(target_of({2, 0, 0, 0}))->rank, 2);
}

// Room for about four of the 32 ranks, and for all.
constexpr uint64_t budgets[] = {200, 100'000};

TEST(FirstLook, NamesTheCauseOnlyProvisionally) {
  for (const Quirk quirk : {Quirk{.nan = true}, Quirk{.hangs = true}}) {
    LockstepJob job(32);
    job.quirks = only({21, 4, 1, 2}, quirk);
    job.run(6);
    const auto reader = job.close();
    const analysis::Finding cause = analysis::explain(*reader).findings.at(0);
    ASSERT_THAT(cause.ranks, ElementsAre(21));
    for (const uint64_t budget : budgets) {
      const analysis::Report guess = analysis::first_look(*reader, budget).value();
      EXPECT_EQ(guess.verdict, analysis::Verdict::inconclusive);
      EXPECT_THAT(guess.summary, testing::StartsWith("Provisional"));
      EXPECT_EQ(guess.findings.at(0).confidence, analysis::Confidence::likely);
      EXPECT_EQ(guess.findings[0].message, cause.message);
    }
  }
}

TEST(FirstLook, LeavesASilentEarlierFaultToTheFullExamination) {
  LockstepJob job(32);
  job.quirks = [](Call call) {
    return Quirk{.nan = call == Call{21, 4, 1, 2}, .wrong_replica = call == Call{6, 1, 0, 0}};
  };
  job.run(6);
  const auto reader = job.close();
  EXPECT_EQ(analysis::first_look(*reader)->findings.at(0).place.step, 4);
  EXPECT_NE(analysis::first_look(*reader)->findings[0].confidence, analysis::Confidence::proven);
  EXPECT_EQ(analysis::explain(*reader).findings.at(0).place.step, 1);
}

TEST(FirstLook, HasNothingToSayOfAHealthyRun) {
  LockstepJob job(32);
  job.run(3);
  const auto reader = job.close();
  for (const uint64_t budget : budgets) EXPECT_FALSE(analysis::first_look(*reader, budget));
}

TEST(Explain, ReportsProgressAndCanBeCancelled) {
  LockstepJob job(2);
  job.run(20);
  const auto reader = job.close();
  std::vector<double> shares;
  const auto until = [&](double limit) {
    shares.clear();
    return analysis::explain(*reader,
                             [&](double share) { return shares.emplace_back(share) < limit; });
  };
  EXPECT_EQ(until(1)->verdict, analysis::Verdict::ok);
  EXPECT_TRUE(std::ranges::is_sorted(shares));
  EXPECT_GT(shares.back(), 0.9);
  EXPECT_FALSE(until(0.5));
  EXPECT_LT(shares.back(), 0.6);
}

}  // namespace
}  // namespace rankscope::timeline
