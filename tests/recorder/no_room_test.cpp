// Full rings and failing disks.
#include "tests/recorder/fixture.h"

namespace rankscope::test {
namespace {

namespace fs = std::filesystem;
using testing::IsEmpty;

void limit_file_size(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_FSIZE, &limit);
}

class NoRoom : public RecorderTest {
 protected:
  NoRoom() { options.ring_bytes = small_ring; }
};

TEST_F(NoRoom, AFullRingCountsItsDropsAndStillTakesEndsAndFailures) {
  Recorder recorder = open();
  Scope scope(recorder, at(0), "step");
  uint64_t calls = 0;
  for (; rankscope_lost_records(recorder.get()) == 0; calls += 1000) {
    count(recorder, calls, calls + 1000);
  }
  const auto check = sized<RankscopeFailedCheck>();
  rankscope_failed_check(recorder.get(), nullptr, &check);
  scope.end(RANKSCOPE_OUTCOME_FAILED);
  const uint64_t lost = rankscope_lost_records(recorder.get());
  recorder.close(0);
  const Contents contents = read();
  EXPECT_EQ(contents.lost(trace::LOSS_CAUSE_RING_FULL), lost);
  EXPECT_EQ(tally(contents)["n"] + lost, calls);
  EXPECT_EQ(contents.of(Record::kFailedCheck).size(), 1);
  EXPECT_EQ(contents.of(Record::kScopeEnd).size(), 1);
}

TEST_F(NoRoom, ARecordLargerThanTheRingIsCountedAtOnce) {
  options.when_full = RANKSCOPE_WHEN_FULL_WAIT;
  Recorder recorder = open();
  const std::string text(100000, 'x');
  const RankscopeWhere where = at(0, text.c_str());
  rankscope_metric(recorder.get(), &where, text.c_str(), 0);
  count(recorder, 0, 1);
  recorder.close(0);
  EXPECT_EQ(read().records.size(), 1);
  EXPECT_EQ(read().lost(trace::LOSS_CAUSE_TOO_LARGE), 1);
}

TEST_F(NoRoom, AFailedWriteStopsTheRecordingWithOneWarning) {
  options.when_full = RANKSCOPE_WHEN_FULL_WAIT;
  const Child child([&] {
    Recorder recorder = open();
    count(recorder, 0, 1);
    limit_file_size(20000);
    count(recorder, 1, 100000);
    const auto check = sized<RankscopeFailedCheck>();
    rankscope_failed_check(recorder.get(), nullptr, &check);
    Child::require(rankscope_flush(recorder.get()) == RANKSCOPE_ERROR_IO, "flush fails");
    Child::require(recorder.close(5) == RANKSCOPE_ERROR_IO, "close fails");
  });
  const Child::End end = child.wait();
  EXPECT_EQ(end.exit_code, 0);
  EXPECT_THAT(end.errors, testing::MatchesRegex(
                              "rankscope: rank 0: recording has stopped[^\n]*File too large\n"));
  const Contents contents = read();
  EXPECT_GT(contents.lost(), 0);
  EXPECT_EQ(tally(contents)["n"] + contents.lost(trace::LOSS_CAUSE_WRITE_FAILED), 100000);
  EXPECT_EQ(contents.of(Record::kFailedCheck).size(), 1);
  EXPECT_EQ(contents.processes[0].close.value().exit_code(), 5);
}

TEST_F(NoRoom, NoRoomForARingFailsTheOpenOrStopsTheRecording) {
  const Child child([&] {
    Recorder recorder = open();
    limit_file_size(20000);
    count(recorder, 0, 10);
    Child::require(recorder.close(0) == RANKSCOPE_ERROR_IO, "close fails");
    RankscopeRecorder* second = nullptr;
    Child::require(rankscope_open(&options, &second) == RANKSCOPE_ERROR_IO, "open fails");
  });
  const Child::End end = child.wait();
  EXPECT_EQ(end.exit_code, 0) << end.errors;
  EXPECT_EQ(read().processes.size(), 1);
  EXPECT_EQ(read().lost(trace::LOSS_CAUSE_WRITE_FAILED), 10);
  EXPECT_THAT(trace::list_trace_files(folder.path()).rings, IsEmpty());
}

// Truncating a mapped file raises SIGBUS just as a full copy-on-write disk does.
TEST_F(NoRoom, SigbusFromARingDoesNotEndTheJob) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "TSan holds a lock during an atomic store, and hangs if that store faults";
#endif
  const Child child([&] {
    Recorder recorder = open();
    count(recorder, 0, 5);
    rankscope_flush(recorder.get());
    for (const fs::path& ring : trace::list_trace_files(folder.path()).rings) {
      fs::resize_file(ring, 0);
    }
    count(recorder, 5, 100);
    recorder.close(0);
  });
  const Child::End end = child.wait();
  EXPECT_EQ(end.exit_code, 0);
  EXPECT_THAT(end.errors, testing::MatchesRegex("[^\n]*recording has stopped[^\n]*\n"));
  const Contents contents(folder.path());
  EXPECT_EQ(tally(contents)["n"], 5);
  EXPECT_EQ(contents.lost(trace::LOSS_CAUSE_WRITE_FAILED), 95);
}

}  // namespace
}  // namespace rankscope::test
