// Kills, threads, forks, full rings and failing disks.
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <latch>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "formats/trace/ring_format.h"
#include "tests/recorder/fixture.h"

namespace rankscope::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

// Checks that each counter rises, so that nothing came twice or out of order, and returns how many
// numbers each has.
std::map<std::string, uint64_t> tally(const Contents& contents) {
  std::map<std::string, uint64_t> counts;
  std::map<std::string, double> last;
  for (const Record& record : contents.records) {
    if (!record.has_metric()) continue;
    const trace::Metric& metric = record.metric();
    if (counts[metric.name()]++ > 0 && metric.value() <= last[metric.name()]) {
      ADD_FAILURE() << metric.value() << " came after " << last[metric.name()];
    }
    last[metric.name()] = metric.value();
  }
  return counts;
}

void limit_file_size(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_FSIZE, &limit);
}

class Survival : public RecorderTest {
 protected:
  Survival() { options.ring_bytes = small_ring; }

  // A killed process with five records in its segment, five in its ring, and three lost.
  void write_killed_trace() {
    const Child child([&] {
      const Recorder recorder = open();
      count(recorder, 0, 5);
      rankscope_flush(recorder.get());
      count(recorder, 5, 10);
      rankscope_count_lost(recorder.get(), 3);
      raise(SIGKILL);
    });
    ASSERT_EQ(child.wait().signal, SIGKILL);
  }
};

// RANKSCOPE_TEST_KILLS sets the number of rounds, for a longer run.
TEST_F(Survival, AfterSigkillEveryReturnedCallIsRecoveredOrCounted) {
  const char* wanted = std::getenv("RANKSCOPE_TEST_KILLS");
  const int rounds = wanted == nullptr ? 60 : std::stoi(wanted);
  void* shared = mmap(nullptr, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto& returned = *new (shared) std::atomic<uint64_t>;
  std::mt19937 random(4);
  options.segment_bytes = 32 << 10;
  for (int round = 0; round < rounds; ++round) {
    trace::prepare_trace_folder(folder.path(), true);
    options.when_full = round % 2 == 0 ? RANKSCOPE_WHEN_FULL_WAIT : RANKSCOPE_WHEN_FULL_DROP;
    returned = 0;
    const Child child([&] {
      const Recorder recorder = open();
      for (uint64_t n = 0;; ++n) {
        count(recorder, n, n + 1);
        returned = n + 1;
      }
    });
    while (returned == 0) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 15000));
    kill(child.pid(), SIGKILL);
    ASSERT_EQ(child.wait().signal, SIGKILL);

    const Contents contents = read();
    // The call that was under way may be there too.
    EXPECT_THAT(tally(contents)["n"] + contents.lost() - returned, testing::AnyOf(0, 1)) << round;
    if (options.when_full == RANKSCOPE_WHEN_FULL_WAIT) {
      EXPECT_EQ(contents.lost(), 0);
    }
    EXPECT_FALSE(contents.processes.at(0).close);
    EXPECT_NEAR(contents.processes[0].heartbeat_unix_ns / 1e9, time(nullptr), 600);
  }
  munmap(shared, 8);
}

TEST_F(Survival, ExitWithoutCloseLeavesEverythingReadable) {
  const Child child([&] {
    const Recorder recorder = open();
    const Scope scope(recorder, at(3, "loss"), "in flight");
    std::exit(7);
  });
  ASSERT_EQ(child.wait().exit_code, 7);
  EXPECT_EQ(read().records.at(0).scope_begin().name(), "in flight");
}

TEST_F(Survival, ATornChunkIsNoDamageWhileTheRingHoldsItsRecords) {
  // Keeps the rings as they were before a flush, and the segment as it was after.
  const TempFolder copy;
  Recorder recorder = open();
  count(recorder, 0, 10);
  const fs::path segment = trace::list_trace_files(folder.path()).segments.at(0);
  for (const fs::path& ring : trace::list_trace_files(folder.path()).rings) {
    fs::copy(ring, copy.path());
  }
  const uint64_t before = fs::file_size(segment);
  rankscope_flush(recorder.get());
  fs::copy(segment, copy.path());
  for (uint64_t size = fs::file_size(copy / segment.filename()); size >= before; --size) {
    fs::resize_file(copy / segment.filename(), size);
    const Contents contents(copy.path());
    EXPECT_THAT(contents.damage, IsEmpty()) << size;
    EXPECT_EQ(tally(contents)["n"], 10) << size;
  }
}

TEST_F(Survival, AKilledTraceCutAtAnyByteOfItsSegmentReportsTheLoss) {
  write_killed_trace();
  const auto whole = read().serialized();
  const fs::path segment = trace::list_trace_files(folder.path()).segments.at(0);
  for (uint64_t size = fs::file_size(segment); size-- > 0;) {
    fs::resize_file(segment, size);
    const Contents contents(folder.path());
    ASSERT_TRUE(is_subsequence(contents.serialized(), whole)) << size;
    ASSERT_FALSE(contents.damage.empty()) << size;
  }
}

TEST_F(Survival, ADamagedRingNeverYieldsWrongData) {
  write_killed_trace();
  const Contents whole = read();
  ASSERT_EQ(whole.records.size(), 10);
  ASSERT_EQ(whole.lost(), 3);
  const auto check = [&](size_t at, bool cut) {
    const Contents contents(folder.path());
    ASSERT_TRUE(is_subsequence(contents.serialized(), whole.serialized())) << at;
    ASSERT_THAT(contents.lost(), testing::AnyOf(0, 3)) << at;
    if (contents.records.size() < 10 || contents.lost() < 3) {
      ASSERT_FALSE(contents.damage.empty()) << at;
    }
    if (!cut && at >= offsetof(trace::RingHeader, head)) {
      ASSERT_GE(contents.records.size(), 9) << at;
    }
  };
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  for (const fs::path& ring : trace::list_trace_files(folder.path()).rings) {
    const std::string bytes = read_file(ring);
    for (size_t at = 0; at < page + 500; at = at == sizeof(trace::RingHeader) ? page : at + 1) {
      std::string changed = bytes;
      changed[at] = static_cast<char>(changed[at] ^ (1 << at % 8));
      write_file(ring, changed);
      check(at, false);
      write_file(ring, bytes.substr(0, at));
      check(at, true);
    }
    write_file(ring, bytes);
  }
}

TEST_F(Survival, MissingRingsAreReported) {
  write_killed_trace();
  const auto rings = trace::list_trace_files(folder.path()).rings;
  fs::remove(rings.at(0));
  EXPECT_THAT(Contents(folder.path()).damage, Contains(HasSubstr("ring of stream 1 is missing")));
  fs::remove(rings.at(1));
  EXPECT_THAT(Contents(folder.path()).damage, Contains(HasSubstr("its end is missing")));
}

TEST_F(Survival, ATraceOpensWhileItIsWritten) {
  options.when_full = RANKSCOPE_WHEN_FULL_WAIT;
  options.segment_bytes = 32 << 10;
  const Recorder recorder = open();
  std::atomic<uint64_t> returned = 0;
  std::atomic<uint64_t> goal = 0;
  constexpr uint64_t total = 100000;
  std::thread writer([&] {
    for (uint64_t n = 0; n < total; returned = ++n) {
      while (n >= goal) std::this_thread::yield();
      count(recorder, n, n + 1);
    }
  });
  while (returned < total) {
    const uint64_t before = returned;
    goal += 10000;
    const Contents contents = read();
    const uint64_t found = tally(contents)["n"];
    EXPECT_GE(found, before);
    if (found != 0) {
      EXPECT_EQ(contents.records.back().metric().value(), found - 1);
    }
  }
  writer.join();
}

TEST_F(Survival, RecordsReachASegmentWithoutAFlush) {
  const Recorder recorder = open();
  const fs::path segment = trace::list_trace_files(folder.path()).segments.at(0);
  const uint64_t before = fs::file_size(segment);
  count(recorder, 0, 1);
  for (int i = 0; i < 3000 && fs::file_size(segment) == before; ++i) {
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_GT(fs::file_size(segment), before);
}

TEST_F(Survival, SegmentsRollOverAndEachDescribesItself) {
  options.when_full = RANKSCOPE_WHEN_FULL_WAIT;
  options.segment_bytes = 16 << 10;
  count(open(), 0, 30000);
  EXPECT_EQ(tally(read())["n"], 30000);
  const auto segments = trace::list_trace_files(folder.path()).segments;
  ASSERT_GT(segments.size(), 3);
  const TempFolder alone;
  fs::copy(segments[2], alone.path());
  const Contents contents(alone.path());
  EXPECT_EQ(contents.processes.at(0).header.run_id(), "run");
  EXPECT_FALSE(contents.records.empty());
}

TEST_F(Survival, ManyThreadsLoseNothingAndShareNoId) {
  options.when_full = RANKSCOPE_WHEN_FULL_WAIT;
  Recorder recorder = open();
  std::vector<std::thread> threads;
  threads.reserve(16);
  for (int number = 0; number < 16; ++number) {
    threads.emplace_back([&, name = std::to_string(number)] {
      for (uint64_t n = 0; n < 2000; ++n) {
        const Scope scope(recorder, at(0), "work");
        count(recorder, n, n + 1, name.c_str());
        if (n % 500 == 0) rankscope_flush(recorder.get());
      }
      recorder.describe(RANKSCOPE_SECTION_CONFIG, {attribute(name.c_str(), 1)});
    });
  }
  for (std::thread& thread : threads) thread.join();
  recorder.close(0);
  const Contents contents = read();
  EXPECT_THAT(tally(contents),
              testing::AllOf(testing::SizeIs(16), testing::Each(testing::Pair(testing::_, 2000))));
  std::set<uint64_t> ids;
  for (const Record& record : contents.of(Record::kScopeBegin)) ids.insert(record.id());
  EXPECT_EQ(ids.size(), 16 * 2000);
  EXPECT_EQ(contents.processes[0].header.config_size(), 16);
}

TEST_F(Survival, TheRingOfAnEndedThreadIsReused) {
  Recorder recorder = open();
  for (uint64_t n = 0; n < 300; ++n) std::thread([&] { count(recorder, n, n + 1); }).join();
  recorder.close(0);
  EXPECT_EQ(tally(read())["n"], 300);
  EXPECT_EQ(read().processes[0].close.value().streams_size(), 1);
}

TEST_F(Survival, ThreadsBeyondTheLimitAreCounted) {
  Recorder recorder = open();
  std::latch all_recorded(260);
  std::vector<std::thread> threads;
  threads.reserve(260);
  for (int i = 0; i < 260; ++i) {
    threads.emplace_back([&] {
      count(recorder, 0, 1);
      all_recorded.arrive_and_wait();
    });
  }
  for (std::thread& thread : threads) thread.join();
  recorder.close(0);
  EXPECT_EQ(read().records.size(), 256);
  EXPECT_EQ(read().lost(trace::LOSS_CAUSE_TOO_MANY_THREADS), 4);
}

TEST_F(Survival, OneThreadMayUseTwoRecordersInTurn) {
  options.world_size = 2;
  Recorder first = open();
  options.rank = 1;
  Recorder second = open();
  for (uint64_t n = 0; n < 10; ++n) {
    count(first, n, n + 1, "first");
    count(second, n, n + 1, "second");
  }
  first.close(0);
  count(second, 10, 11, "second");
  second.close(0);
  const Contents contents = read();
  EXPECT_EQ(tally(contents)["second"], 11);
  EXPECT_EQ(contents.records.at(9).metric().name(), "first");
}

TEST_F(Survival, AForkedChildLeavesTheParentsTraceAlone) {
  options.flags = RANKSCOPE_OPEN_CATCH_SIGNALS;
  Recorder recorder = open();
  count(recorder, 0, 5);
  const Child child([&] {
    count(recorder, 0, 100, "child");
    rankscope_count_lost(recorder.get(), 1);
    recorder.describe(RANKSCOPE_SECTION_CONFIG, {attribute("child", 1)});
    rankscope_flush(recorder.get());
    recorder.close(1);
    std::abort();
  });
  EXPECT_EQ(child.wait().signal, SIGABRT);
  count(recorder, 5, 10);
  const Contents contents = read();
  EXPECT_EQ(contents.records.size(), 10);
  EXPECT_EQ(tally(contents)["n"], 10);
  EXPECT_EQ(contents.lost(), 0);
  EXPECT_FALSE(contents.processes.at(0).close);
  EXPECT_THAT(contents.processes[0].header.config(), IsEmpty());
}

TEST_F(Survival, AForkedChildMayOpenItsOwnRecorder) {
  Recorder recorder = open();
  count(recorder, 0, 1);
  EXPECT_EQ(Child([&] { count(open(), 0, 2, "child"); }).wait().exit_code, 0);
  recorder.close(0);
  EXPECT_EQ(read().processes.size(), 2);
  EXPECT_EQ(tally(read())["child"], 2);
}

TEST_F(Survival, AFullRingCountsItsDropsAndStillTakesEndsAndFailures) {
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

TEST_F(Survival, ARecordLargerThanTheRingIsCountedAtOnce) {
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

TEST_F(Survival, AFailedWriteStopsTheRecordingWithOneWarning) {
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

TEST_F(Survival, NoRoomForARingFailsTheOpenOrStopsTheRecording) {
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
TEST_F(Survival, SigbusFromARingDoesNotEndTheJob) {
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
