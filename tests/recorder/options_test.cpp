// Opening a recorder, and its filters.
#include "tests/recorder/fixture.h"

namespace rankscope::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

class Options : public RecorderTest {
 protected:
  // The status and the message, after one change to the options.
  template <typename Field, typename Value>
  std::string refusal(Field RankscopeOptions::* field, Value value) const {
    RankscopeOptions changed = options;
    changed.*field = value;
    try {
      const Recorder recorder(changed);
    } catch (const RecorderError& error) {
      return std::to_string(error.status()) + ": " + error.what();
    }
    return "(opened)";
  }

  static void record_one_of_each(const Recorder& recorder, const RankscopeWhere& where) {
    const Scope scope(recorder, where, "op");
    const Scope call(recorder, where, sized<RankscopeCollective>());
    const auto launch = sized<RankscopeLaunch>();
    const auto completion = sized<RankscopeCompletion>();
    const auto decision = sized<RankscopeDecision>();
    const auto check = sized<RankscopeFailedCheck>();
    const auto death = sized<RankscopeDeath>();
    const RankscopeId id = rankscope_launch(recorder.get(), &where, &launch);
    rankscope_complete(recorder.get(), &where, id, &completion);
    rankscope_decision(recorder.get(), &where, &decision);
    record_vector(recorder, where, std::vector{1.0F}, RANKSCOPE_DTYPE_F32);
    rankscope_failed_check(recorder.get(), &where, &check);
    rankscope_metric(recorder.get(), &where, "loss", 1);
    rankscope_death(recorder.get(), &where, &death);
  }

  [[nodiscard]] std::vector<Record::BodyCase> kinds() const {
    std::vector<Record::BodyCase> found;
    for (const Record& record : read().records) found.push_back(record.body_case());
    return found;
  }
};

TEST_F(Options, BadOnesAreRefusedByNameAndLeaveNoFile) {
  using Struct = RankscopeOptions;
  const auto says = [](const char* text) { return AllOf(StartsWith("1: "), HasSubstr(text)); };
  EXPECT_THAT(refusal(&Struct::struct_size, 0), says("struct_size"));
  EXPECT_THAT(refusal(&Struct::directory, nullptr), says("directory"));
  EXPECT_THAT(refusal(&Struct::rank, 1), says("rank 1 is outside a world of 1"));
  EXPECT_THAT(refusal(&Struct::rank, -1), says("rank -1"));
  EXPECT_THAT(refusal(&Struct::world_size, -4), says("world_size -4"));
  EXPECT_THAT(refusal(&Struct::attempt, -1), says("attempt"));
  EXPECT_THAT(refusal(&Struct::level, 4), says("level 4"));
  EXPECT_THAT(refusal(&Struct::when_full, 3), says("when_full"));
  EXPECT_THAT(refusal(&Struct::ring_bytes, UINT64_MAX), says("ring_bytes"));
  for (const char* steps : {"x", "-1", "1-2-3", "1--2", "1,,2", "1,", "5-2", "1/2", "0-/0", "0-/",
                            "1 2", "1.5", "99999999999999999999", "1-99999999999999999999"}) {
    EXPECT_THAT(refusal(&Struct::steps, steps), AllOf(says("bad steps filter"), HasSubstr(steps)));
  }
  EXPECT_THAT(refusal(&Struct::ranks, "all"), says("bad ranks filter"));
  EXPECT_THAT(refusal(&Struct::sites, "layers.[0,3].*"), says("commas separate sites"));
  EXPECT_THAT(refusal(&Struct::sites, "^layers\\.0"), says("the wildcards are"));
  EXPECT_THAT(refusal(&Struct::row_projection_sites, "a,"), says("an item is empty"));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(Options, AFolderThatCannotBeMadeIsAnIoError) {
  write_file(folder / "file", "");
  EXPECT_THAT(refusal(&RankscopeOptions::directory, (folder / "file/trace").c_str()),
              AllOf(StartsWith("2: "), HasSubstr("file/trace")));
}

TEST_F(Options, AnotherRunIsNeverJoined) {
  options.world_size = 2;
  open().close(0);
  for (const char* other : {"other", ""}) {
    EXPECT_THAT(refusal(&RankscopeOptions::run_id, other),
                AllOf(StartsWith("3: "), HasSubstr("another run")));
  }
  EXPECT_EQ(refusal(&RankscopeOptions::rank, 1), "(opened)");
  EXPECT_EQ(refusal(&RankscopeOptions::attempt, 1), "(opened)");
  EXPECT_EQ(read().processes.size(), 3);
}

TEST_F(Options, WithoutARunIdARankMayComeOnlyOnce) {
  options.world_size = 2;
  options.run_id = nullptr;
  open().close(0);
  EXPECT_THAT(refusal(&RankscopeOptions::rank, 0), StartsWith("3: "));
  EXPECT_EQ(refusal(&RankscopeOptions::rank, 1), "(opened)");
}

TEST_F(Options, ANullRecorderDoesNothing) {
  Recorder recorder;
  record_one_of_each(recorder, at(0));
  EXPECT_EQ(rankscope_wants_tensors(nullptr, nullptr), 0);
  EXPECT_EQ(recorder.describe(0, {attribute("a", 1)}), RANKSCOPE_OK);
  EXPECT_EQ(recorder.declare_group("tp", std::array{0}), RANKSCOPE_OK);
  EXPECT_EQ(rankscope_flush(nullptr), RANKSCOPE_OK);
  EXPECT_EQ(rankscope_lost_records(nullptr), 0);
  EXPECT_EQ(recorder.close(0), RANKSCOPE_OK);
}

TEST_F(Options, StepFilterSelectsSteps) {
  options.steps = " 1, 3-4 ,10-16/3,18-\r\n";
  Recorder recorder = open();
  for (int step = -1; step < 20; ++step) const Scope scope(recorder, at(step), "step");
  recorder.close(0);
  std::vector<int64_t> steps;
  for (const Record& record : read().of(Record::kScopeBegin)) steps.push_back(record.step());
  EXPECT_THAT(steps, ElementsAre(-1, 1, 3, 4, 10, 13, 16, 18, 19));
}

TEST_F(Options, OutsideTheStepFilterOnlyOutcomesAreKept) {
  options.steps = "0";
  record_one_of_each(open(), at(1));
  EXPECT_THAT(kinds(), ElementsAre(Record::kFailedCheck, Record::kMetric, Record::kDeath));
  EXPECT_EQ(read().lost(), 0);
}

TEST_F(Options, OutsideTheRankFilterOnlyOutcomesAreKept) {
  options.ranks = "1-";
  record_one_of_each(open(), at(-1));
  EXPECT_THAT(kinds(), ElementsAre(Record::kFailedCheck, Record::kMetric, Record::kDeath));
}

TEST_F(Options, SiteFilterLimitsTensorsOnly) {
  options.sites = "layers.*.attn.*, loss,*a*b";
  Recorder recorder = open();
  const auto wanted = [&](const char* site) {
    const RankscopeWhere where = at(0, site);
    return rankscope_wants_tensors(recorder.get(), &where) != 0;
  };
  for (const char* site : {"layers.12.attn.qkv", "loss", "ab", "aabab"}) {
    EXPECT_TRUE(wanted(site)) << site;
  }
  for (const char* site : {"layers.1.attn", "layers.1.attn_norm", "losses", "los", "aba", ""}) {
    EXPECT_FALSE(wanted(site)) << site;
  }
  EXPECT_FALSE(wanted(nullptr));
  record_one_of_each(recorder, at(0, "embedding"));
  recorder.close(0);
  EXPECT_THAT(kinds(), AllOf(testing::SizeIs(10), testing::Each(testing::Ne(Record::kTensor))));
}

}  // namespace
}  // namespace rankscope::test
