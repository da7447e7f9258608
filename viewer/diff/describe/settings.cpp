#include "viewer/diff/describe/settings.h"

#include <absl/strings/match.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/start_up.h"

namespace rankscope::analysis {
namespace {

struct Difference {
  std::string key;
  std::optional<Value> a;
  std::optional<Value> b;

  [[nodiscard]] std::string text() const {
    return fmt::format("{} is {} in A and {} in B", key, a ? text_of(*a) : "not set",
                       b ? text_of(*b) : "not set");
  }
};

std::vector<Difference> differences(const Attributes& a, const Attributes& b) {
  std::map<std::string, Difference> all;
  for (const auto& attribute : a) all[attribute.key()].a = value_of(attribute);
  for (const auto& attribute : b) all[attribute.key()].b = value_of(attribute);
  std::vector<Difference> result;
  for (auto& [key, difference] : all) {
    difference.key = key;
    if (difference.a != difference.b) result.push_back(difference);
  }
  return result;
}

Finding finding_of(std::string_view opening, const std::vector<Difference>& differing) {
  std::vector<std::string> keys;
  Finding finding{.kind = Kind::config, .severity = Severity::note};
  for (const Difference& difference : differing) {
    keys.push_back(difference.key);
    finding.details.push_back(difference.text());
  }
  finding.evidence = {{"settings", keys}, {"differences", finding.details}};
  finding.message = fmt::format(
      "{}: {}", opening,
      differing.size() == 1 ? finding.details[0] : fmt::to_string(fmt::join(keys, ", ")));
  if (differing.size() == 1) finding.details.clear();
  return finding;
}

// Launchers set these to describe the layout, the host or the moment.
bool describes_launch(const std::string& variable) {
  constexpr std::string_view marks[] = {"RANK",    "WORLD",   "SLURM",   "OMPI_",       "PMI",
                                        "MASTER_", "ELASTIC", "VISIBLE", "_NUM_THREADS"};
  return std::ranges::any_of(
      marks, [&](std::string_view mark) { return absl::StrContains(variable, mark); });
}

// The attributes that decide which rank computes what, in which microbatch.
bool cuts_the_work(const Difference& difference) {
  using namespace trace::dimensions;
  static const std::set<std::string_view> keys = {
      tp, cp, dp, pp, ep, sp, "cp_comm_type", "micro_batch_size", "distributed_optimizer"};
  return keys.contains(difference.key);
}

// A header holds only its own rank's groups, and either trace may lack a rank.
bool same_groups(const Run& a, const Run& b) {
  const Ranks both = without(a.ranks(), without(a.ranks(), b.ranks()));
  const auto groups = [&](const Run& run) -> const auto& {
    return (both.empty() ? run.header() : *run.header_of(both.front())).groups();
  };
  return std::ranges::equal(groups(a), groups(b), [](const auto& one, const auto& other) {
    return one.name() == other.name() && std::ranges::equal(one.ranks(), other.ranks());
  });
}

// Each rank draws masks for its own pieces, so only runs that are cut alike can draw the same.
std::optional<Finding> describe_dropout(const trace::Header& a, const trace::Header& b,
                                        bool same_layout) {
  const auto in_a = find_value(a.layout(), trace::layout_keys::dropout);
  const auto in_b = find_value(b.layout(), trace::layout_keys::dropout);
  if (!in_a && !in_b) return std::nullopt;
  const bool turned_off =
      find_integer((in_a ? b : a).layout(), trace::layout_keys::no_dropout) == 1;
  if (same_layout && !turned_off) return std::nullopt;
  const std::string site = text_of(in_b ? *in_b : *in_a);
  const char* runs = in_a && in_b ? "both runs" : in_a ? "A" : "B";
  return Finding{.kind = Kind::config,
                 .severity = Severity::note,
                 .confidence = Confidence::likely,
                 .message = fmt::format("Dropout is active in {}, first in {}, and {}", runs, site,
                                        turned_off ? "was turned off in the other run"
                                                   : "another layout draws other masks"),
                 .evidence = {{"dropout", site}},
                 .advice = "Record both runs with --no-dropout."};
}

}  // namespace

SettingsComparison compare_settings(const Run& run_a, const Run& run_b) {
  const trace::Header& a = run_a.header();
  const trace::Header& b = run_b.header();
  SettingsComparison result;
  result.comparable = a.sketch().SerializeAsString() == b.sketch().SerializeAsString();

  std::vector<Difference> config = differences(a.config(), b.config());
  // A resumed run names its checkpoint as the source of its weights, which are compared anyway.
  if (stated_first_step(run_a) != stated_first_step(run_b))
    std::erase_if(config, [](const Difference& one) { return one.key == "weights"; });
  // A damaged trace may hold only an early revision of its header.
  std::erase_if(config, [&](const Difference& one) {
    // These say which steps were run, and steps are matched by number.
    return one.key == trace::config_keys::train_iters ||
           one.key == trace::config_keys::first_step || (!one.a && !run_a.is_whole()) ||
           (!one.b && !run_b.is_whole());
  });
  if (!config.empty()) {
    result.config = finding_of("The runs are configured differently", config);
    result.config->advice = "Give both runs the same settings; only the layout may differ.";
  }

  const std::vector<Difference> layout = differences(a.layout(), b.layout());
  const auto microbatch = std::ranges::find(layout, "micro_batch_size", &Difference::key);
  if (config.empty() && microbatch != layout.end() && microbatch->a && microbatch->b &&
      find_value(a.config(), "moe_aux_loss_coeff").value_or(0.0) != Value(0.0)) {
    result.config = finding_of(
        "The auxiliary loss balances experts within each microbatch, so it depends on their size",
        {*microbatch});
    result.config->advice =
        "Compare at one microbatch size, or with the auxiliary loss turned off.";
  }

  std::vector<Difference> versions = differences(a.libraries(), b.libraries());
  // Which libraries are loaded at all depends on the layout.
  std::erase_if(versions, [](const Difference& one) { return !one.a || !one.b; });
  for (const Difference& variable : differences(a.environment(), b.environment())) {
    if (!describes_launch(variable.key)) versions.push_back(variable);
  }
  if (!versions.empty()) result.versions = finding_of("Versions or environment differ", versions);

  result.same_layout = run_a.world_size() == run_b.world_size() && same_groups(run_a, run_b) &&
                       std::ranges::none_of(layout, cuts_the_work);
  if (!result.config) result.config = describe_dropout(a, b, result.same_layout);
  // Another host may have another processor, on which libraries choose other code.
  result.repeatable = result.same_layout && layout.empty() && config.empty() && versions.empty() &&
                      differences(a.hardware(), b.hardware()).empty() && a.host() == b.host() &&
                      find_integer(a.layout(), trace::layout_keys::deterministic) == 1;
  return result;
}

}  // namespace rankscope::analysis
