#include "viewer/profile/balance.h"

#include <fmt/format.h>

#include <algorithm>

#include "viewer/findings/phrases.h"

namespace rankscope::profile {
namespace {

using namespace analysis;

// Loads are uneven if the largest is this many times their mean.
constexpr double uneven_factor = 1.2;

constexpr auto value_in = [](const auto& entry) { return entry.second; };

Finding imbalance(std::string cause, double factor, std::string site) {
  return {.kind = Kind::config,
          .severity = Severity::warning,
          .confidence = Confidence::likely,
          .place = {.site = std::move(site)},
          .evidence = {{"cause", std::move(cause)}, {"factor", factor}}};
}

}  // namespace

void Balance::add(const StepCalls& calls, const Cluster& cluster) {
  std::map<Operation, std::vector<TimedCall>> relatives;
  for (const auto& [operation, all] : calls) {
    for (const auto& [rank, own] : all.by_rank) relatives[all.family].push_back(typical(own));
  }
  std::map<Operation, double> paces;
  for (const auto& [family, members] : relatives) paces[family] = typical(members).pace();

  std::map<int64_t, std::map<int64_t, Load>> loads;  // by stage and rank
  for (const auto& [operation, all] : calls) {
    const double pace = paces[all.family];
    for (const auto& [rank, own] : all.by_rank) {
      double seconds = 0;
      for (const TimedCall& call : own) seconds += call.work * pace;
      Load& load = loads[cluster.at(rank).stage][rank];
      load.seconds += seconds;
      load.sites[all.family.site] += seconds;
    }
  }

  const auto add_to = [](Load& sum, const Load& load, double weight) {
    sum.seconds += weight * load.seconds;
    for (const auto& [site, seconds] : load.sites) sum.sites[site] += weight * seconds;
  };
  ++steps_;
  for (const auto& [stage, ranks] : loads) {
    Load mean;
    for (const auto& [rank, load] : ranks)
      add_to(mean, load, 1 / static_cast<double>(ranks.size()));
    const auto& [fullest, most] = *std::ranges::max_element(
        ranks, {}, [](const auto& entry) { return entry.second.seconds; });
    add_to(stages_[stage], mean, 1);
    add_to(excess_, most, 1);
    add_to(excess_, mean, -1);
    excess_by_rank_[fullest] += most.seconds - mean.seconds;
  }
}

std::optional<Finding> Balance::uneven_ranks() const {
  double mean = 0;
  for (const auto& [stage, load] : stages_) mean += load.seconds;
  if (excess_.seconds <= (uneven_factor - 1) * mean) return std::nullopt;
  const double factor = 1 + excess_.seconds / mean;
  const std::string& site = std::ranges::max_element(excess_.sites, {}, value_in)->first;
  const auto& [rank, own_excess] = *std::ranges::max_element(excess_by_rank_, {}, value_in);
  // Where the packs are uneven, the experts of all ranks share the extra tokens.
  const bool experts = site.ends_with(".experts");

  Finding finding = imbalance(experts ? "uneven-experts" : "uneven-packs", factor, site);
  finding.message =
      fmt::format("The {} uneven: a step's fullest rank has {:.2f} times the mean work",
                  experts ? "experts' loads are" : "packs are", factor);
  finding.details = {
      own_excess > 0.75 * excess_.seconds
          ? fmt::format("It is mostly rank {}. This is extra work, not a slow device.", rank)
          : "It changes from step to step. This is extra work, not a slow device."};
  finding.evidence.emplace_back("fullest_rank", rank);
  finding.advice =
      experts ? "Raise the load-balancing loss (--moe-aux-loss-coeff), or put busy experts on "
                "different ranks."
              : "Give the ranks equal tokens and equal sums of squared sequence lengths, which is "
                "what attention costs.";
  return finding;
}

std::optional<Finding> Balance::uneven_stages() const {
  if (stages_.size() < 2) return std::nullopt;
  const auto [lightest, fullest] = std::ranges::minmax_element(
      stages_, {}, [](const auto& entry) { return entry.second.seconds; });
  double mean = 0;
  for (const auto& [stage, load] : stages_)
    mean += load.seconds / static_cast<double>(stages_.size());
  if (fullest->second.seconds <= uneven_factor * mean) return std::nullopt;

  std::map<std::string, double> extra = fullest->second.sites;
  for (const auto& [site, seconds] : lightest->second.sites) extra[site] -= seconds;
  const auto& [site, seconds] = *std::ranges::max_element(extra, {}, value_in);
  const auto per_step = [&](double sum) { return seconds_text(sum / static_cast<double>(steps_)); };
  const double factor = fullest->second.seconds / mean;
  Finding finding = imbalance("uneven-stages", factor, site);
  finding.message = fmt::format("The stages are uneven: stage {} has {:.2f} times the mean work",
                                fullest->first, factor);
  finding.details = {fmt::format(
      "At equal speed it needs {} a step, and stage {} needs {}. {} of the gap is at {}.",
      per_step(fullest->second.seconds), lightest->first, per_step(lightest->second.seconds),
      per_step(seconds), site)};
  finding.evidence.emplace_back("fullest_stage", fullest->first);
  finding.advice = fmt::format("Move layers from stage {} to stage {}: the slowest sets the pace.",
                               fullest->first, lightest->first);
  return finding;
}

std::vector<Finding> Balance::findings() const {
  std::vector<Finding> findings;
  if (auto finding = uneven_ranks()) findings.push_back(std::move(*finding));
  if (auto finding = uneven_stages()) findings.push_back(std::move(*finding));
  return findings;
}

}  // namespace rankscope::profile
