// Options, layouts, schedules and injections: all that is decided before a run starts.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <iterator>
#include <sstream>

#include "formats/base/input_error.h"
#include "runtime/inject/injection.h"
#include "runtime/model/config.h"
#include "runtime/options.h"
#include "runtime/parallel/layout.h"
#include "runtime/parallel/placement.h"
#include "runtime/train/schedule.h"
#include "tests/formats/base/file_helpers.h"

namespace rankscope::runtime {
namespace {

using test::refusal;
using testing::ElementsAre;
using testing::HasSubstr;

Options parse(const std::string& line) {
  std::istringstream words(line);
  const std::vector<std::string> arguments{std::istream_iterator<std::string>(words), {}};
  return parse_options(arguments);
}

TEST(Options, TakeMegatronSpellingsWithDashesOrUnderscores) {
  const Options options = parse(
      "--tensor_model_parallel_size 2 --context-parallel-size=4 --pp 3 --sequence_parallel "
      "--cp_comm_type a2a --train_iters 7 --data_path=my_data --trace my_trace --bf16");
  EXPECT_EQ(options.layout.tp, 2);
  EXPECT_EQ(options.layout.cp, 4);
  EXPECT_EQ(options.layout.pp, 3);
  EXPECT_TRUE(options.layout.sequence_parallel);
  EXPECT_EQ(options.layout.cp_comm, CpComm::all_to_all);
  EXPECT_EQ(options.steps, 7);
  EXPECT_EQ(options.data_path, "my_data");
  EXPECT_EQ(options.trace.folder, "my_trace");
  EXPECT_EQ(options.dtype, kernels::DType::bf16);
}

TEST(Options, KeepTheLastValueButEveryInjection) {
  const Options options = parse("--steps 3 --inject nan@loss --steps 010 --inject inf@batch");
  EXPECT_EQ(options.steps, 10);
  EXPECT_THAT(options.injections, ElementsAre("nan@loss", "inf@batch"));
}

TEST(Options, OfferHelpAndVersion) {
  EXPECT_THAT(parse("--help").text_to_print, HasSubstr("--context-parallel-size"));
  EXPECT_THAT(parse("--version").text_to_print, HasSubstr(RANKSCOPE_VERSION));
  EXPECT_EQ(parse("").text_to_print, "");
}

TEST(Options, RefuseByName) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"--tp 0", "--tp needs a whole number from 1 to"},
      {"--tp 2.5", "not '2.5'"},
      {"--steps 99999999999999999999", "--train-iters needs a whole number"},
      {"--lr nan", "--lr needs a finite number of at least 0, not 'nan'"},
      {"--lr=-1", "--lr needs a finite number of at least 0, not '-1'"},
      {"--timeout 0", "--timeout needs a number from 0.001"},
      {"--tp", "--t"},
      {"--fp8-format hybrid", "unknown flag --fp8-format"},
      {"--steps 1 stray", "unexpected argument 'stray'"},
      {"--cp-comm-type all_gather", "--cp-comm-type all_gather is not implemented"},
      {"--recompute-granularity selective", "selective is not implemented; it takes full"},
      {"--bf16 --fp16", "exclude each other"},
      {"--level full", "--level needs --trace"},
      {"--loss-scale 8", "--loss-scale needs --fp16"},
      {"--min-lr 0.1", "--min-lr needs --lr-decay-style"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT(refusal([&] { parse(each.first); }), HasSubstr(each.second)) << each.first;
  }
}

TEST(Layout, HasMegatronsGroups) {
  const Layout layout = Layout::resolve({.tp = 4, .cp = 2, .pp = 4, .ep = 8}, 64);
  EXPECT_EQ(layout.dp, 2);
  const Coordinates at = layout.coordinates(29);
  EXPECT_THAT((std::array{at.tp, at.cp, at.dp, at.pp, at.ep, at.edp}),
              ElementsAre(1, 1, 1, 1, 5, 1));
  EXPECT_THAT(layout.members(Group::tp, 29), ElementsAre(28, 29, 30, 31));
  EXPECT_THAT(layout.members(Group::cp, 29), ElementsAre(25, 29));
  EXPECT_THAT(layout.members(Group::dp, 29), ElementsAre(21, 29));
  EXPECT_THAT(layout.members(Group::edp, 29), ElementsAre(21, 29));
  EXPECT_THAT(layout.members(Group::dp_cp, 29), ElementsAre(17, 21, 25, 29));
  EXPECT_THAT(layout.members(Group::pp, 29), ElementsAre(13, 29, 45, 61));
  EXPECT_THAT(layout.members(Group::ep, 29), ElementsAre(24, 25, 26, 27, 28, 29, 30, 31));
  EXPECT_EQ(layout.members(Group::tp_cp, 29), layout.members(Group::ep, 29));
  EXPECT_THAT(layout.members(Group::embedding_dp_cp, 29), ElementsAre(29));
  EXPECT_THAT(layout.members(Group::embedding_dp_cp, 1), ElementsAre(1, 5, 9, 13, 49, 53, 57, 61));
}

TEST(Layout, MembersOfAGroupAgreeOnIt) {
  const Layout layout = Layout::resolve({.tp = 2, .cp = 3, .pp = 3, .ep = 4, .dp = 2}, {});
  for (size_t index = 0; index < group_count; ++index) {
    const auto group = static_cast<Group>(index);
    for (int rank = 0; rank < layout.world_size(); ++rank) {
      const std::vector<int> members = layout.members(group, rank);
      for (const int member : members) EXPECT_EQ(layout.members(group, member), members);
    }
  }
}

TEST(Layout, RefusesWhatTheWorldCannotHold) {
  EXPECT_THAT(refusal([] { Layout::resolve({.tp = 4}, 6); }), HasSubstr("a multiple of 4 ranks"));
  EXPECT_THAT(refusal([] { Layout::resolve({.tp = 2, .dp = 2}, 8); }),
              HasSubstr("needs 4 ranks, but the launcher started 8"));

  EXPECT_THAT(refusal([] { Layout::resolve({.tp = 1 << 20, .cp = 1 << 20, .pp = 1 << 20}, {}); }),
              HasSubstr("limit"));
}

TEST(Axis, SlicesKeepGlobalIndicesAndPadding) {
  const AxisRef axis = ranged_axis(RANKSCOPE_AXIS_ROW, 40, {{10, 2}, {12, 1}, {-1, 2}, {30, 3}});
  EXPECT_EQ(axis->ranges.size(), 3);
  EXPECT_THAT(slice_axis(*axis, {1, 5})->global_indices(), ElementsAre(11, 12, -1, -1, 30));
  EXPECT_THAT(slice_axis(*axis, {4, 0})->global_indices(), ElementsAre());
  EXPECT_THAT(column_share(5, 3, 3)->global_indices(), ElementsAre(3, 4, -1));
  EXPECT_THAT(column_share(5, 6, 2)->global_indices(), ElementsAre(-1, -1));
}

TEST(Model, OverridesDeriveTheHeadSize) {
  const auto model = [](const char* line) { return choose_model(parse(line).model, {}).config; };
  EXPECT_EQ(model("--hidden-size 512").head_dim, 64);
  EXPECT_EQ(model("--hidden-size 512 --kv-channels 32").head_dim, 32);
  EXPECT_EQ(model("--num-experts 4 --ffn-hidden-size 40").expert_ffn_hidden_size, 40);
  EXPECT_THAT(refusal([&] { model("--hidden-size 100"); }), HasSubstr("set --kv-channels"));
  EXPECT_THAT(refusal([&] { model("--kv-channels 7"); }), HasSubstr("even head size"));
  EXPECT_THAT(refusal([&] { model("--num-query-groups 3"); }), HasSubstr("does not divide"));
  EXPECT_THAT(refusal([&] { model("--moe-router-topk 1"); }), HasSubstr("--num-experts"));
  EXPECT_THAT(refusal([&] { model("--model tiny-moe --moe-router-topk 9"); }),
              HasSubstr("more than --num-experts 8"));
}

TEST(Schedule, WarmsUpThenDecays) {
  const OptimizerOptions options{
      .lr = 1, .min_lr = 0.2, .warmup_steps = 2, .decay_style = "linear", .decay_steps = 6};
  std::vector<double> rates(8);
  for (int step = 0; step < 8; ++step) rates[step] = learning_rate(options, step, 100);
  EXPECT_THAT(rates,
              testing::Pointwise(testing::DoubleEq(), {0.5, 1.0, 1.0, 0.8, 0.6, 0.4, 0.2, 0.2}));
}

TEST(Schedule, LossScaleStopsAtItsMinimum) {
  LossScaler scaler({.initial = 4, .minimum = 2, .window = 2}, kernels::DType::f16);
  scaler.count_good_step();
  EXPECT_TRUE(scaler.back_off());
  EXPECT_FALSE(scaler.back_off());
  scaler.count_good_step();
  EXPECT_EQ(scaler.scale(), 2);
  scaler.count_good_step();
  EXPECT_EQ(scaler.scale(), 4);
  EXPECT_FALSE(LossScaler({}, kernels::DType::bf16).back_off());
}

Injection inject(const std::string& text) {
  const Layout layout{.tp = 2, .pp = 2};
  const std::vector<Site> sites = list_sites(choose_model({}, {}).config, layout);
  return parse_injection(text, {sites, layout, 2, 5});
}

TEST(Injection, FiresOnlyWhereItSays) {
  const Injection fault =
      inject("scale@layers.2.attn.rope,value=1.01,rank=3,step=4,phase=backward");
  EXPECT_EQ(fault.fault, Fault::scale);
  EXPECT_EQ(fault.value, 1.01);
  EXPECT_TRUE(fault.fires(3, 4, Phase::backward, "layers.2.attn.rope"));
  EXPECT_FALSE(fault.fires(2, 4, Phase::backward, "layers.2.attn.rope"));
  EXPECT_FALSE(fault.fires(3, 3, Phase::backward, "layers.2.attn.rope"));
  EXPECT_FALSE(fault.fires(3, 4, Phase::forward, "layers.2.attn.rope"));
  EXPECT_FALSE(fault.fires(3, 4, Phase::backward, "layers.2.attn"));
}

TEST(Injection, DefaultsToEveryRankAndStepAndTheSitesOwnPhase) {
  EXPECT_TRUE(inject("nan@lm_head").fires(2, 3, Phase::forward, "lm_head"));
  EXPECT_EQ(inject("inf@batch").phase, Phase::data);
  EXPECT_EQ(inject("nan@optimizer,rank=0").phase, Phase::optimizer);
}

TEST(Injection, FiresFromAStepOn) {
  const Injection fault = inject("nan@lm_head,from=3");
  EXPECT_FALSE(fault.fires(2, 2, Phase::forward, "lm_head"));
  EXPECT_TRUE(fault.fires(2, 3, Phase::forward, "lm_head"));
  EXPECT_TRUE(fault.fires(2, 4, Phase::forward, "lm_head"));
}

TEST(Injection, RefusesWhatCouldNeverFire) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"nan", "the form is KIND@SITE"},
      {"typo@loss", "'typo' is unknown"},
      {"bitflip@loss,value=32", "a bit that the run's dtype has"},
      {"delay@loss,value=-1", "a value above 0"},
      {"bad-grid@batch", "a site that launches a kernel"},
      {"skip-collective@layers.0.attn.rope", "a site that makes a collective"},
      {"local-boundaries@loss", "acts only at batch"},
      {"local-boundaries@batch", "--cp above 1"},
      {"local-mean@loss,phase=backward", "local-mean runs only in phase forward"},
      {"same-data@batch", "--dp above 1"},
      {"omit-from-norm@loss", "a site with parameters"},
      {"nan@layers.0.mlp.act,pass=1", "--recompute-granularity full"},
      {"nan@layers.4.mlp.act", "with N from 0 to 3"},
      {"nan@layers.0.moe.router", "no site 'layers.0.moe.router'"},
      {"nan@loss,rank=4", "there is no rank 4"},
      {"nan@loss,rank=-1", "there is no rank -1"},
      {"nan@loss,rank=1", "rank 1 never runs loss, which is on stage 1 (ranks 2 to 3)"},
      {"nan@loss,step=1", "the run has steps 2 to 4"},
      {"nan@loss,step=5", "there is no step 5"},
      {"nan@loss,from=5", "there is no step 5"},
      {"nan@loss,step=3,from=2", "give step=S for one step"},
      {"grow@loss,from=4,value=2", "at least two steps"},
      {"grow@loss,step=3,value=2", "at least two steps"},
      {"scale-lr@optimizer,value=1", "neither negative nor 1"},
      {"no-update@layers.0.mlp.act", "a site with parameters"},
      {"round-update@optimizer", "--bf16 or --fp16"},
      {"keep-gradients@optimizer,step=2", "a step after the run's first"},
      {"equal-shards@final_norm", "a site whose weight it splits"},
      {"equal-shards@embedding,rank=0", "not the first of its TP group"},
      {"equal-shards@embedding,step=3", "the run's first step"},
      {"untie@lm_head", "tied embeddings"},
      {"wrong-buffer@layers.0.attn.rope,pass=0", "every pass"},
      {"replay-data@batch,rank=1", "no rank=R"},
      {"nan@loss,step=x", "step needs a whole number"},
      {"nan@loss,step=2,step=3", "step is given twice"},
      {"nan@loss,layer=1", "'layer=1' is not one of"},
      {"nan@loss,", "'' is not one of"},
      {"nan@batch,phase=backward", "batch runs only in phase data"},
      {"nan@loss,value=2", "nan takes no value"},
      {"scale@loss", "scale needs value"},
      {"scale@loss,value=inf", "value needs a finite number"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT(refusal([&] { inject(each.first); }), HasSubstr(each.second)) << each.first;
  }
}

}  // namespace
}  // namespace rankscope::runtime
