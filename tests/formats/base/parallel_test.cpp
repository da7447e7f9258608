#include "formats/base/parallel.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace rankscope {
namespace {

TEST(Parallel, NestedLoopsVisitEachIndexOnce) {
  constexpr size_t side = 100;
  std::vector<int> visits(side * side);
  in_background([&] {
    parallel_for(side, [&](size_t row) {
      parallel_for(side, [&](size_t column) { ++visits[row * side + column]; });
    });
  });
  EXPECT_THAT(visits, testing::Each(1));
}

TEST(Parallel, TheLowestIndexsExceptionWinsThoughItComesLast) {
  const auto work = [](size_t i) {
    if (i == 3) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    if (i >= 3) throw std::runtime_error(std::to_string(i));
  };
  EXPECT_THAT([&] { parallel_for(1000, work); },
              testing::ThrowsMessage<std::runtime_error>(testing::StrEq("3")));
}

TEST(Parallel, ReadsOverlapHoweverFewTheCores) {
  constexpr int wanted = 8;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  std::atomic<int> started = 0;
  std::atomic<int> met = 0;
  parallel_for_reads(wanted, [&](size_t) {
    ++started;
    while (started < wanted && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    met += started == wanted ? 1 : 0;
  });
  EXPECT_EQ(met, wanted);
}

}  // namespace
}  // namespace rankscope
