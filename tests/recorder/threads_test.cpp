// Many threads, and forks.
#include <latch>
#include <set>
#include <thread>

#include "tests/recorder/fixture.h"

namespace rankscope::test {
namespace {

using testing::IsEmpty;

class Threads : public RecorderTest {
 protected:
  Threads() { options.ring_bytes = small_ring; }
};

TEST_F(Threads, ManyThreadsLoseNothingAndShareNoId) {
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

TEST_F(Threads, TheRingOfAnEndedThreadIsReused) {
  Recorder recorder = open();
  for (uint64_t n = 0; n < 300; ++n) std::thread([&] { count(recorder, n, n + 1); }).join();
  recorder.close(0);
  EXPECT_EQ(tally(read())["n"], 300);
  EXPECT_EQ(read().processes[0].close.value().streams_size(), 1);
}

TEST_F(Threads, ThreadsBeyondTheLimitAreCounted) {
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

TEST_F(Threads, OneThreadMayUseTwoRecordersInTurn) {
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

TEST_F(Threads, AForkedChildLeavesTheParentsTraceAlone) {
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

TEST_F(Threads, AForkedChildMayOpenItsOwnRecorder) {
  Recorder recorder = open();
  count(recorder, 0, 1);
  EXPECT_EQ(Child([&] { count(open(), 0, 2, "child"); }).wait().exit_code, 0);
  recorder.close(0);
  EXPECT_EQ(read().processes.size(), 2);
  EXPECT_EQ(tally(read())["child"], 2);
}

}  // namespace
}  // namespace rankscope::test
