// Keeps the fuzz targets working between runs of ./dev fuzz.
#include <gtest/gtest.h>

#include "tests/fuzz/target.h"

namespace rankscope::fuzz {
namespace {

class Fuzz : public testing::TestWithParam<const Target*> {};

// A seed that is refused would keep the fuzzer out of most of the parser.
TEST_P(Fuzz, EverySeedIsRead) {
  const Inputs seeds = seeds_of(*GetParam());
  ASSERT_FALSE(seeds.empty());
  for (const std::string& seed : seeds) {
    EXPECT_EQ(refusal_of(*GetParam(), seed), "") << testing::PrintToString(seed.substr(0, 100));
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Fuzz,
                         testing::Values(&checkpoint_target, &container_target, &dataset_target,
                                         &logs_target, &pickle_target, &ring_target,
                                         &script_target),
                         [](const auto& each) { return each.param->name; });

}  // namespace
}  // namespace rankscope::fuzz
