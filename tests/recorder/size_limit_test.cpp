// `max_bytes`: what stays, what goes, and what a reader makes of it.
#include "formats/base/size_limit.h"

#include <cmath>
#include <latch>
#include <thread>

#include "formats/trace/discarded.h"
#include "tests/recorder/fixture.h"

namespace rankscope::test {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr uint64_t limit = 4 << 20;
constexpr int records_a_step = 16;

class SizeLimit : public RecorderTest {
 protected:
  SizeLimit() {
    options.max_bytes = limit;
    options.when_full = RANKSCOPE_WHEN_FULL_WAIT;
  }

  // A step takes about 50 KB. The folder's size is checked after each.
  void train(const Recorder& recorder, int64_t first, int64_t end, double value = 1,
             size_t record_bytes = 4000) {
    for (int64_t step = first; step < end; ++step) {
      for (int i = 0; i < records_a_step; ++i) {
        const RankscopeWhere where = at(step, noise_.text(record_bytes));
        rankscope_metric(recorder.get(), &where, "loss", value);
      }
      rankscope_flush(recorder.get());
      largest = std::max(largest, folder_bytes(folder.path()));
    }
  }

  // Checks that a process has all records of each step that it does not declare as discarded, and
  // returns those that it does.
  static trace::StepSpans check_steps(const trace::Reader& reader, size_t index, int64_t steps) {
    std::map<int64_t, int> counts;
    reader.read(index, {}, [&](const Record& record, uint32_t) { ++counts[record.step()]; });
    trace::StepSpans gone = trace::discarded_steps(reader.processes()[index]);
    for (int64_t step = 0; step < steps; ++step) {
      EXPECT_TRUE(gone.contains(step) || counts[step] == records_a_step) << step;
    }
    EXPECT_FALSE(gone.contains(0));
    EXPECT_FALSE(gone.contains(steps - 1));
    EXPECT_FALSE(reader.has_damage()) << reader.damage().front().message;
    return gone;
  }

  uint64_t largest = 0;

 private:
  Noise noise_{1};
};

TEST_F(SizeLimit, KeepsTheFirstStepsAndTheLatestAndNeverPassesTheLimit) {
  Recorder recorder = open();
  train(recorder, 0, 300);
  recorder.describe(RANKSCOPE_SECTION_CONFIG, {attribute("late", 1)});
  recorder.close(0);
  EXPECT_LE(largest, limit);
  EXPECT_GT(largest, limit * 9 / 10);
  const trace::StepSpans gone = check_steps(trace::Reader(folder.path()), 0, 300);
  ASSERT_EQ(gone.spans().size(), 1);
  EXPECT_NEAR(gone.spans()[0].first, 19, 4);
  EXPECT_NEAR(gone.spans()[0].last, 252, 8);
  const Contents contents = read();
  const trace::Header& header = contents.processes.at(0).header;
  EXPECT_EQ(header.max_bytes(), limit);
  EXPECT_EQ(header.config_size(), 1);
  EXPECT_EQ(header.discarded().anomalies(), 0);
  EXPECT_EQ(header.discarded().record_count() + contents.records.size(), 300 * records_a_step);
}

TEST_F(SizeLimit, ARunThatFitsLosesNothing) {
  train(open(), 0, 50);
  EXPECT_FALSE(read().processes.at(0).header.has_discarded());
  EXPECT_EQ(read().records.size(), 50 * records_a_step);
}

TEST_F(SizeLimit, DamageBesideTheGapIsStillReported) {
  train(open(), 0, 120);
  for (const fs::path& segment : trace::list_trace_files(folder.path()).segments) {
    fs::rename(segment, folder / "aside");
    EXPECT_THAT(Contents(folder.path()).damage, Contains(HasSubstr("rank 0"))) << segment;
    fs::rename(folder / "aside", segment);
  }
}

TEST_F(SizeLimit, SegmentsThatWereAnnouncedAndNotYetDeletedAreNoDamage) {
  const TempFolder early;
  Recorder recorder = open();
  train(recorder, 0, 50);
  fs::copy(folder.path(), early.path());
  train(recorder, 50, 120);
  recorder.close(0);
  const size_t before = read().records.size();
  const auto segments = trace::list_trace_files(early.path()).segments;
  fs::copy(segments.at(segments.size() - 3), folder.path());
  EXPECT_GT(read().records.size(), before);
  check_steps(trace::Reader(folder.path()), 0, 120);
}

TEST_F(SizeLimit, TheStepOfTheFirstNanIsSparedWithTheOneBefore) {
  Recorder recorder = open();
  train(recorder, 0, 100);
  train(recorder, 100, 250, NAN);
  recorder.close(0);
  EXPECT_LE(largest, limit);
  const trace::Reader reader(folder.path());
  const trace::StepSpans gone = check_steps(reader, 0, 250);
  ASSERT_EQ(gone.spans().size(), 2);
  EXPECT_EQ(gone.spans()[0].last, 98);
  EXPECT_EQ(gone.spans()[1].first, 101);
  EXPECT_GT(reader.processes()[0].header.discarded().first_anomalous_step(), 100);
}

TEST_F(SizeLimit, ANanInAStepTooLargeToSpareIsDeclared) {
  Recorder recorder = open();
  train(recorder, 0, 100);
  // One pass is about a fifth of the limit, which may just be spared.
  for (int pass = 0; pass < 2; ++pass) train(recorder, 100, 101, NAN, 64000);
  train(recorder, 101, 250);
  recorder.close(0);
  const trace::Reader reader(folder.path());
  EXPECT_EQ(check_steps(reader, 0, 250).spans().size(), 1);
  const trace::Discarded& discarded = reader.processes()[0].header.discarded();
  EXPECT_EQ(discarded.anomalies(), trace::ANOMALY_NON_FINITE);
  EXPECT_EQ(discarded.first_anomalous_step(), 100);
}

TEST_F(SizeLimit, TheRingsOfLateThreadsCount) {
  Recorder recorder = open();
  train(recorder, 0, 100);
  constexpr int threads = 40;
  std::latch all_recorded(threads);
  {
    std::vector<std::jthread> running(threads);
    for (std::jthread& thread : running) {
      thread = std::jthread([&] {
        count(recorder, 0, 1);
        all_recorded.arrive_and_wait();
      });
    }
  }
  rankscope_flush(recorder.get());
  EXPECT_LE(folder_bytes(folder.path()), limit);
  train(recorder, 100, 150);
  recorder.close(0);
  EXPECT_LE(largest, limit);
  check_steps(trace::Reader(folder.path()), 0, 150);
  // The total outlasts the segment that it was first written to.
  const int late_rings = read().processes.at(0).close.value().streams_size() - 1;
  EXPECT_LT(late_rings, threads);
  EXPECT_EQ(read().lost(trace::LOSS_CAUSE_TOO_MANY_THREADS), threads - late_rings);
}

TEST_F(SizeLimit, RestartsShareTheLimitAndKeepTheEndsOfTheFirstAndThePreviousAttempt) {
  for (options.attempt = 0; options.attempt < 4; ++options.attempt) {
    // The world is smaller after the first.
    options.world_size = options.attempt == 0 ? 2 : 1;
    options.max_bytes = 2 * limit;
    for (options.rank = 0; options.rank < options.world_size; ++options.rank) {
      const Child child([&] {
        const Recorder recorder = open();
        train(recorder, 0, 170);
        Child::require(largest <= options.max_bytes, "the folder stays under the limit");
        count(recorder, 0, 5, "only in the ring");
        raise(SIGKILL);
      });
      const Child::End end = child.wait();
      ASSERT_EQ(end.errors, "");
      ASSERT_EQ(end.signal, SIGKILL);
    }
  }
  const trace::Reader reader(folder.path());
  std::vector<uint32_t> attempts;
  for (size_t index = 0; index < reader.processes().size(); ++index) {
    attempts.push_back(reader.processes()[index].header.attempt());
    EXPECT_FALSE(check_steps(reader, index, 170).empty());
  }
  EXPECT_THAT(attempts, testing::ElementsAre(0, 0, 2, 3));
  const auto in_ring = [](const Record& record) { return record.step() < 0; };
  EXPECT_EQ(std::ranges::count_if(read().records, in_ring), 4 * 5);
}

TEST_F(SizeLimit, AnEarlierAttemptThatStillRunsIsLeftAlone) {
  Recorder training = open();
  train(training, 0, 100);
  options.attempt = 1;
  EXPECT_EQ(Child([&] { count(open(), 0, 1); }).wait().errors, "");
  train(training, 100, 110);
  EXPECT_EQ(training.close(0), RANKSCOPE_OK);
  EXPECT_LT(check_steps(trace::Reader(folder.path()), 0, 110).spans().at(0).last, 70);
}

TEST_F(SizeLimit, AShrunkAttemptKeepsItsCloseHoweverLittleRoomItGets) {
  options.max_bytes = 64 * limit;
  Recorder first = open();
  train(first, 0, 90);
  rankscope_count_lost(first.get(), 3);
  first.close(7);
  options.attempt = 1;
  options.world_size = 64;
  open().close(0);
  EXPECT_EQ(read().processes.at(0).close.value().exit_code(), 7);
  EXPECT_EQ(read().lost(), 3);
}

TEST_F(SizeLimit, AMetricThatIsInfiniteByDesignIsNoAlarm) {
  Recorder recorder = open();
  for (const char* name : {"best_loss", "grad_norm"})
    rankscope_metric(recorder.get(), nullptr, name, INFINITY);
  recorder.close(0);
  EXPECT_EQ(read().records.at(0).anomalies(), 0);
  EXPECT_EQ(read().records.at(1).anomalies(), trace::ANOMALY_NON_FINITE);
}

TEST_F(SizeLimit, SmallEarlierAttemptsAreLeftAlone) {
  for (options.attempt = 0; options.attempt < 4; ++options.attempt) train(open(), 0, 5);
  EXPECT_EQ(read().records.size(), 4 * 5 * records_a_step);
}

TEST_F(SizeLimit, AShareThatIsTooSmallFailsTheOpen) {
  options.world_size = 8;
  RankscopeRecorder* recorder = nullptr;
  EXPECT_EQ(rankscope_open(&options, &recorder), RANKSCOPE_ERROR_ARGUMENT);
  EXPECT_THAT(rankscope_last_error(), HasSubstr("8 ranks need 32M"));
  EXPECT_THAT(trace::list_trace_files(folder.path()).segments, IsEmpty());
}

TEST(MaxBytes, TakesTheUnitsOfGnuTools) {
  for (const auto& [text, bytes] : std::map<std::string, uint64_t>{{"5000000", 5000000},
                                                                   {"5000000B", 5000000},
                                                                   {"500M", 500 << 20},
                                                                   {"1.5g", 3 << 29},
                                                                   {"2GiB", uint64_t{2} << 30},
                                                                   {"2GB", 2'000'000'000},
                                                                   {"1T", uint64_t{1} << 40}}) {
    EXPECT_EQ(parse_max_bytes(text, 1), bytes) << text;
  }
  for (const char* text : {"", "G", "-1G", "2X", "2 G", "2GG", "2iB", "nan", "inf", "99999999T"}) {
    EXPECT_THAT(input_error_of([&] { parse_max_bytes(text, 1); }), HasSubstr("needs a size"))
        << text;
  }
  EXPECT_THAT(input_error_of([] { parse_max_bytes("0", 1); }), HasSubstr("at least 4M"));
}

}  // namespace
}  // namespace rankscope::test
