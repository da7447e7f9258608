#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "viewer/report/html.h"
#include "viewer/report/json.h"
#include "viewer/report/junit.h"
#include "viewer/report/markup.h"
#include "viewer/report/plots.h"
#include "viewer/report/text.h"

namespace rankscope::report {
namespace {

using namespace analysis;
using testing::HasSubstr;
using testing::Not;

const std::string hostile =
    std::string("<script>\"'&]]>{}\x1b[2J\r\n\xff\xef\xbf\xbf\xc2\x9b") + '\0' + "end";

size_t count(std::string_view text, std::string_view part) {
  size_t found = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string_view::npos; ++at) ++found;
  return found;
}

// Every string in it is hostile.
Report hostile_report() {
  const Place place{1, 0, Phase::forward, hostile, hostile};
  const Finding finding{.ranks = {0},
                        .victims = {1},
                        .place = place,
                        .message = hostile,
                        .details = {hostile},
                        .evidence = {{hostile, hostile}, {"list", std::vector{hostile}}},
                        .advice = hostile};
  return {.verdict = Verdict::diverged,
          .summary = hostile,
          .findings = {finding, finding},
          .agreement = Agreement{.steps = {{0, 1, hostile, 1}, {1, 1, hostile, 1}},
                                 .tensors = {{place, 1, 0.1}}},
          .series = {{"loss" + hostile, {0, 1}, {1, NAN}}, {"loss B", {0}, {1}}}};
}

profile::Result hostile_profile(size_t runs) {
  const std::vector<profile::Entry> entries{{hostile, 1, {1, 1, 1, 0}}};
  const profile::RankProfile rank{.name = hostile, .times = {1, 1, 1, 1}};
  const profile::Profile run{.trace = hostile,
                             .layout = hostile,
                             .steps = 1,
                             .times = rank.times,
                             .ranks = {rank, rank},
                             .phases = entries,
                             .sites = entries,
                             .site_families = entries,
                             .kernels = entries,
                             .collectives = entries,
                             .experts = {{hostile, {1, 2}}}};
  return {hostile_report(), std::vector(runs, run), {{hostile, 1, 2}}};
}

void expect_plain_ascii(const std::string& text) {
  EXPECT_THAT(text, HasSubstr("end"));
  EXPECT_TRUE(std::ranges::all_of(text, [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); }))
      << text;
}

TEST(HostileText, CannotActOnATerminal) {
  for (const bool verbose : {false, true}) {
    for (const std::string& text : {to_text(hostile_report(), {.verbose = verbose}),
                                    to_text(hostile_profile(1), {.verbose = verbose}),
                                    to_text(hostile_profile(2), {.verbose = verbose})}) {
      EXPECT_THAT(text, HasSubstr("\\x1b[2J\\r\\n"));
      EXPECT_EQ(text.find_first_of(std::string("\x1b\r\xff\x9b\0", 5)), std::string::npos) << text;
    }
  }
}

TEST(HostileText, StaysTextInJson) {
  for (const std::string& json : {to_json(hostile_report()), to_json(hostile_profile(2))}) {
    expect_plain_ascii(json);
    EXPECT_THAT(json, HasSubstr(R"(<script>\"'&]]>{}\u001b[2J\r\n\ufffd\uffff\u009b\u0000end)"));
  }
}

TEST(HostileText, StaysTextInHtmlAndXml) {
  const Subject subject{hostile, {{0, hostile}, {1, hostile}}};
  for (const std::string& markup :
       {to_html(hostile_report(), subject), to_html(hostile_profile(1), subject),
        to_html(hostile_profile(2), subject), to_junit(hostile_report(), hostile)}) {
    expect_plain_ascii(markup);
    EXPECT_THAT(markup, HasSubstr("&lt;script&gt;&quot;&#39;&amp;]]&gt;{}\\x1b"));
    EXPECT_THAT(markup, Not(HasSubstr("<script")));
  }
  EXPECT_EQ(escaped("层.0 é"), "层.0 é");
}

TEST(Junit, TellsFailureFromError) {
  EXPECT_THAT(to_junit({.verdict = Verdict::ok}, "a"), HasSubstr(R"(failures="0" errors="0")"));
  EXPECT_THAT(to_junit({.verdict = Verdict::diverged}, "a"), HasSubstr("<failure "));
  EXPECT_THAT(to_junit({.verdict = Verdict::inconclusive}, "a"), HasSubstr("<error "));
}

TEST(Text, FoldsLaterFindingsAtTheSiteOfTheFirst) {
  const auto at = [](const char* site, const char* message, int64_t rank) {
    return Finding{
        .kind = Kind::non_finite, .ranks = {rank}, .place = {.site = site}, .message = message};
  };
  const Report report{.findings = {at("loss", "first", 0), at("loss", "echo", 1),
                                   at("batch", "apart", 0), at("loss", "echo", 2)}};
  const std::string text = to_text(report, {});
  EXPECT_THAT(text, HasSubstr("2 more at this site (--verbose): non-finite on ranks 1, 2\n"));
  EXPECT_THAT(text, HasSubstr("apart"));
  EXPECT_EQ(count(text, "echo"), 0);
  EXPECT_EQ(count(to_text(report, {.verbose = true}), "echo"), 2);
}

TEST(Plots, KeepOneSpikeAndOneNanAmongManySteps) {
  Series line{"loss"};
  for (int64_t step = 0; step < 100'000; ++step) {
    line.steps.push_back(step);
    line.values.push_back(step == 54'321 ? 10 : step == 7'777 ? NAN : 1);
  }
  const std::string plot = line_plot({line}, {});
  EXPECT_LT(plot.size(), 20'000);
  EXPECT_THAT(plot, HasSubstr("loss, step 7777: nan"));
  // A stroke up to the highest tick, which is 10.
  EXPECT_THAT(plot, HasSubstr(">10</text>"));
  EXPECT_EQ(count(plot, "V28.0"), 1);
}

TEST(Plots, KeepOneSmallBreachAmongLargerErrors) {
  std::vector<TensorAgreement> tensors(100'000, {{.site = "fine"}, 1e-3, 1e-2});
  tensors[54'321] = {{.site = "breach"}, 1e-5, 1e-6};
  tensors[77'777] = {{.site = "broken"}, NAN, 1e-6};
  const std::string plot = error_plot(tensors, nullptr);
  EXPECT_LT(plot.size(), 200'000);
  EXPECT_THAT(plot, HasSubstr("breach: 1.00e-05"));
  EXPECT_THAT(plot, HasSubstr("broken: nan"));
}

TEST(Plots, PlaceAnyValue) {
  for (const std::vector<double>& values : std::vector<std::vector<double>>{
           {0}, {NAN}, {3, 3}, {-1.7e308, 1.7e308}, {5e-324, 1.7e308}, {0, HUGE_VAL}}) {
    Series line{"x", {0, 1}, values};
    line.steps.resize(values.size());
    for (const bool logarithmic : {false, true}) {
      EXPECT_THAT(line_plot({line}, {.logarithmic = logarithmic}),
                  Not(testing::ContainsRegex("=\"[^\"]*(nan|inf)")));
    }
  }
}

}  // namespace
}  // namespace rankscope::report
