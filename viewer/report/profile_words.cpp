#include "viewer/report/profile_words.h"

#include <absl/strings/str_join.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "viewer/findings/phrases.h"

namespace rankscope::report {
namespace {

using namespace analysis;
using profile::Entry;
using profile::Profile;
using profile::RankProfile;
using profile::Times;

std::string shares(const std::vector<Entry>& entries, const Profile& run, size_t most) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < std::min(entries.size(), most); ++i)
    parts.push_back(entries[i].name + " " + percent(entries[i].times.total(), run.times.total()));
  return absl::StrJoin(parts, ", ");
}

std::string pipeline_fact(const profile::Pipeline& pipeline) {
  const auto [least, most] = std::ranges::minmax(pipeline.compute);
  return fmt::format("bubble {} (ideal {} for {}, {}); stages compute {} to {}",
                     percent(pipeline.bubble, 1), percent(pipeline.ideal_bubble, 1),
                     counted(pipeline.stages, "stage"),
                     counted(pipeline.microbatches, "microbatch"), duration(least), duration(most));
}

std::string balance_fact(const Profile& run) {
  std::vector<std::string> parts;
  if (run.token_imbalance)
    parts.push_back(
        fmt::format("the fullest rank has {:.2f} times the mean tokens", *run.token_imbalance));
  if (!run.experts.empty()) {
    const auto& worst = *std::ranges::max_element(run.experts, {}, &profile::ExpertLoad::imbalance);
    parts.push_back(fmt::format("the busiest expert has {:.2f} times the mean, at {}",
                                worst.imbalance, worst.site));
  }
  return absl::StrJoin(parts, "; ");
}

std::string memory_fact(const Profile& run) {
  std::vector<std::string> parts;
  for (const auto& [word, metric] :
       {std::pair{"live", &RankProfile::live_bytes}, {"peak", &RankProfile::peak_bytes}}) {
    double most = -1;
    int64_t fullest = 0;
    for (const RankProfile& rank : run.ranks) {
      for (const double bytes : (rank.*metric).values) {
        if (bytes > most) fullest = rank.rank;
        most = std::max(most, bytes);
      }
    }
    if (most >= 0)
      parts.push_back(fmt::format("{} up to {} (rank {})", word, bytes_text(most), fullest));
  }
  return absl::StrJoin(parts, ", ");
}

}  // namespace

std::array<std::pair<std::string_view, double>, 4> parts_of(const Times& times) {
  return {{{"compute", times.compute},
           {"communication", times.communication},
           {"waiting", times.waiting},
           {"other", times.other}}};
}

std::string duration(double seconds) { return seconds > 0 ? seconds_text(seconds) : "-"; }

std::string difference(double from_seconds, double to_seconds) {
  if (from_seconds == to_seconds) return "-";
  return (to_seconds > from_seconds ? "+" : "-") + duration(std::abs(to_seconds - from_seconds));
}

std::string percent(double part, double whole) {
  const double share = 100 * part / whole;
  return fmt::format("{:.{}f}%", share, share > 0 && share < 9.95 ? 1 : 0);
}

std::vector<const RankProfile*> ranks_by_interest(const Profile& run, size_t room) {
  std::vector<const RankProfile*> ranks;
  for (const RankProfile& rank : run.ranks) ranks.push_back(&rank);
  if (ranks.size() > room)
    std::ranges::stable_sort(ranks, std::greater(), &RankProfile::waited_for);
  return ranks;
}

std::vector<std::pair<std::string_view, std::string>> profile_facts(const Profile& run) {
  std::vector<std::string> times;
  for (const auto& [name, seconds] : parts_of(run.times))
    times.push_back(fmt::format("{} {}", name, percent(seconds, run.times.total())));
  std::vector<std::pair<std::string_view, std::string>> facts = {
      {"Time", absl::StrJoin(times, ", ")},
      {"Phases", shares(run.phases, run, run.phases.size())},
      {"Kernels", shares(run.kernels, run, 3)},
      {"Waits", run.waits.empty()
                    ? ""
                    : fmt::format("longest: rank {} for rank {}, {} a step", run.waits[0].rank,
                                  run.waits[0].waits_for, duration(run.waits[0].seconds))},
      {"Pipeline", run.pipeline ? pipeline_fact(*run.pipeline) : ""},
      {"Balance", balance_fact(run)},
      {"Memory", memory_fact(run)}};
  std::erase_if(facts, [](const auto& fact) { return fact.second.empty(); });
  return facts;
}

}  // namespace rankscope::report
