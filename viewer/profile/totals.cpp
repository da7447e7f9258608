#include "viewer/profile/totals.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace rankscope::profile {
namespace {

using namespace analysis;

void count(Entry& entry, const Times& times, double weight) {
  entry.calls += weight;
  entry.times.add(times, weight);
}

// The largest over the mean.
std::optional<double> imbalance_of(const std::vector<int64_t>& counts) {
  const int64_t sum = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  if (sum == 0) return std::nullopt;
  return static_cast<double>(std::ranges::max(counts) * std::ssize(counts)) /
         static_cast<double>(sum);
}

}  // namespace

void Totals::add(const std::vector<RankTiming>& timings, const Cluster& cluster) {
  ++steps_;
  const double weight = 1 / static_cast<double>(timings.size());
  for (const RankTiming& timing : timings) {
    times_.add(timing.times, weight);
    RankProfile& rank = ranks_[timing.rank_step->rank()];
    rank.times.add(timing.times);
    rank.clock_offset = timing.clock_offset;
    add_spans(timing, cluster, weight);
    for (const Span& kernel : timing.kernels)
      count(kernels_[kernel.record->launch().kernel()], kernel.times, weight);
  }
  add_loads(timings);
}

void Totals::add_spans(const RankTiming& timing, const Cluster& cluster, double weight) {
  const int64_t rank = timing.rank_step->rank();
  for (const Span& span : timing.spans) {
    const Record& record = *span.record;
    microbatches_ = std::max<int64_t>(microbatches_, int64_t{record.microbatch()} + 1);
    const std::string_view phase = name_of(phase_of(record));
    count(phases_[std::string(phase.empty() ? "(no phase)" : phase)], span.times, weight);
    count(sites_[record.site().empty() ? "(no site)" : record.site()], span.times, weight);
    if (!record.has_collective()) continue;
    const trace::Collective& call = record.collective();
    count(collectives_[fmt::format("{} in {}", name_of(call.kind()), call.group())], span.times,
          weight);
    const auto last = cluster.find(span.waited_for);
    if (last == cluster.end() || span.times.waiting == 0) continue;
    waits_[{rank, span.waited_for}] += span.times.waiting;
    ranks_[span.waited_for].waited_for += span.times.waiting;
    if (last->second.stage != cluster.at(rank).stage) bubble_ += weight * span.times.waiting;
  }
}

void Totals::add_loads(const std::vector<RankTiming>& timings) {
  std::vector<int64_t> tokens;
  ExpertTokens experts;
  for (const RankTiming& timing : timings) {
    add_expert_tokens(*timing.rank_step, experts);
    // Middle stages may load no batch.
    if (const int64_t own = count_tokens(*timing.rank_step); own > 0) {
      tokens.push_back(own);
      ranks_[timing.rank_step->rank()].tokens += static_cast<double>(own);
    }
  }
  if (tokens.size() > 1) {
    token_imbalance_ += *imbalance_of(tokens);
    ++steps_with_tokens_;
  }
  for (const auto& [site, counts] : experts) {
    const auto imbalance = imbalance_of(counts);
    if (!imbalance) continue;
    Router& router = routers_[site];
    router.imbalance += *imbalance;
    ++router.steps;
    router.tokens.resize(std::max(router.tokens.size(), counts.size()));
    for (size_t expert = 0; expert < counts.size(); ++expert)
      router.tokens[expert] += counts[expert];
  }
}

std::vector<Entry> Totals::means_of(const Entries& entries) const {
  std::vector<Entry> means;
  const double share = 1 / static_cast<double>(steps_);
  for (const auto& [name, sum] : entries) {
    means.push_back({name, sum.calls * share});
    means.back().times.add(sum.times, share);
  }
  std::ranges::stable_sort(means, std::greater(),
                           [](const Entry& one) { return one.times.total(); });
  return means;
}

std::optional<Pipeline> Totals::pipeline_of(const Profile& profile) const {
  std::map<int64_t, Entry> stages;
  for (const RankProfile& rank : profile.ranks) count(stages[rank.stage], rank.times, 1);
  if (stages.size() < 2) return std::nullopt;
  Pipeline pipeline{.stages = std::ssize(stages),
                    .microbatches = std::max<int64_t>(microbatches_, 1),
                    .bubble = bubble_ / times_.total()};
  pipeline.ideal_bubble = static_cast<double>(pipeline.stages - 1) /
                          static_cast<double>(pipeline.microbatches + pipeline.stages - 1);
  for (const auto& [stage, sum] : stages) pipeline.compute.push_back(sum.times.compute / sum.calls);
  return pipeline;
}

void Totals::fill(Profile& profile) const {
  profile.steps = steps_;
  if (steps_ == 0) return;
  const double share = 1 / static_cast<double>(steps_);
  profile.times.add(times_, share);
  for (RankProfile& rank : profile.ranks) {
    const auto sum = ranks_.find(rank.rank);
    if (sum == ranks_.end()) continue;
    rank.times.add(sum->second.times, share);
    rank.waited_for = sum->second.waited_for * share;
    rank.tokens = sum->second.tokens * share;
    rank.clock_offset = sum->second.clock_offset;
  }

  Entries families;
  for (const auto& [site, sum] : sites_) {
    Entry& family = families[site_family(site)];
    family.calls += sum.calls;
    family.times.add(sum.times);
  }
  profile.phases = means_of(phases_);
  profile.sites = means_of(sites_);
  profile.site_families = means_of(families);
  profile.kernels = means_of(kernels_);
  profile.collectives = means_of(collectives_);

  for (const auto& [pair, seconds] : waits_)
    profile.waits.push_back({pair.first, pair.second, seconds * share});
  std::ranges::stable_sort(profile.waits, std::greater(), &Wait::seconds);
  profile.pipeline = pipeline_of(profile);
  if (steps_with_tokens_ > 0)
    profile.token_imbalance = token_imbalance_ / static_cast<double>(steps_with_tokens_);
  for (const auto& [site, router] : routers_) {
    profile.experts.push_back(
        {site, router.tokens, router.imbalance / static_cast<double>(router.steps)});
  }
}

}  // namespace rankscope::profile
