// The answers that never wait. Those that may are in queries.cpp.
#include "viewer/gui/data/timeline/model.h"

#include <algorithm>

#include "viewer/gui/data/timeline/store.h"

namespace rankscope::timeline {
namespace {

RankState state_in(const Slice& slice, Time time) {
  const Segment* segment = slice.segment_at(time);
  if (segment == nullptr) return {Health::healthy};
  const Span& span = slice.spans[segment->span];
  const Label& label = *span.label;
  RankState state{Health::healthy, label.caption()};
  if (label.caption() != label.site && !label.site.empty()) state.doing += " at " + label.site;
  if (segment->activity != Activity::waiting) return state;
  state.health = Health::waiting;
  if (span.waited_for >= 0) state.doing += ", for rank " + std::to_string(span.waited_for);
  return state;
}

// For a page whose slices are not there, or too large to hold together.
RankState state_in(const Survey& survey, size_t rank, Time time) {
  const double share =
      static_cast<double>(time - survey.time.begin) / static_cast<double>(survey.time.length());
  const size_t bin = std::min(static_cast<size_t>(share * static_cast<double>(survey.bins(0))),
                              survey.bins(0) - 1);
  const RankBin& cell = survey.levels[0][bin * survey.ranks.size() + rank];
  const bool waiting = cell.shares[static_cast<size_t>(Activity::waiting)] > 127;
  return {waiting ? Health::waiting : Health::healthy};
}

}  // namespace

Model::Model(std::shared_ptr<const trace::Reader> reader, Options options, const Model* earlier)
    : store_(std::make_unique<Store>(std::move(reader), std::move(options),
                                     earlier != nullptr ? earlier->store_.get() : nullptr)) {}

Model::~Model() = default;

uint32_t Model::attempt() const { return store_->outline().attempt; }

int64_t Model::world_size() const { return std::ssize(store_->outline().ranks); }

std::pair<int64_t, int64_t> Model::recorded_ranks() const {
  const auto& ranks = store_->outline().ranks;
  const auto is_recorded = [](const Outline::Rank& rank) { return rank.process.has_value(); };
  return {std::ranges::find_if(ranks, is_recorded) - ranks.begin(),
          ranks.rend() - std::find_if(ranks.rbegin(), ranks.rend(), is_recorded)};
}

Interval Model::range() const { return store_->snapshot()->range; }

std::shared_ptr<const std::vector<StepTime>> Model::steps() const {
  const auto snapshot = store_->snapshot();
  return {snapshot, &snapshot->steps};
}

std::optional<StepTime> Model::step_at(Time time) const {
  const auto all = steps();
  if (all->empty()) return std::nullopt;
  auto latest = all->end() - 1;
  while (latest != all->begin() && latest->time.begin > time) --latest;
  return *latest;
}

std::optional<StepTime> Model::find_step(int64_t step) const {
  const auto all = steps();
  const auto found = std::ranges::lower_bound(*all, step, {}, &StepTime::step);
  return found != all->end() && found->step == step ? std::optional(*found) : std::nullopt;
}

std::optional<Time> Model::death_of(int64_t rank) const {
  return rank >= 0 && rank < world_size() ? store_->snapshot()->deaths[rank] : std::nullopt;
}

std::vector<RankState> Model::states_at(Time time) const {
  const auto snapshot = store_->snapshot();
  std::vector<RankState> states(world_size());
  for (size_t rank = 0; rank < states.size(); ++rank) {
    if (store_->outline().ranks[rank].process) states[rank].health = Health::healthy;
  }
  double cache_share = 0;
  for (size_t page = 0; page < snapshot->pages.size(); ++page) {
    if (!snapshot->pages[page].time.holds(time)) continue;
    const Survey* survey = snapshot->pages[page].survey.get();
    if (survey == nullptr) {
      store_->ask_for_survey(page);
      continue;
    }
    std::vector<SlicePointer> slices(states.size());
    cache_share += store_->cache_share(page, world_size());
    if (cache_share < most_cache_share) slices = store_->peek(page, 0, world_size());
    for (size_t rank = 0; rank < states.size(); ++rank) {
      const Survey::Rank& own = survey->ranks[rank];
      if (!own.time || !own.time->holds(time)) continue;
      RankState now = slices[rank] ? state_in(*slices[rank], time) : state_in(*survey, rank, time);
      if (std::ranges::any_of(own.non_finite, [&](Interval bad) { return bad.holds(time); }))
        now.health = Health::non_finite;
      if (now.health > states[rank].health || states[rank].doing.empty())
        states[rank] = {std::max(now.health, states[rank].health), std::move(now.doing)};
    }
  }
  for (size_t rank = 0; rank < states.size(); ++rank) {
    const auto death = snapshot->deaths[rank];
    if (death && *death <= time) states[rank].health = Health::dead;
  }
  return states;
}

Status Model::status() const { return store_->status(); }

uint64_t Model::revision() const { return store_->revision(); }

void Model::wait() const { store_->wait(); }

}  // namespace rankscope::timeline
