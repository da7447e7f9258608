#include "viewer/explain/history/spikes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/explain/audit/linear.h"
#include "viewer/explain/history/origins.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

namespace metrics = trace::metric_names;

// Harm to the weights shows in the loss within these steps, and less is too few to judge recovery.
constexpr int64_t steps_to_tell = 10;
constexpr size_t losses_to_tell = 5;
constexpr size_t most_spikes = 5;
// A loss near zero leaps by large factors. A rise matters by its share of where the loss began.
constexpr double material = 0.01;
// Losses have long tails, so a spike must clear their whole band by more than its width.
constexpr double least_excess = 1.25;
// A distance from a copy of the model begins at zero, and rises by any factor before it is this.
constexpr double plainly_high = 1;

// Before clipping, if the trace has that.
std::optional<double> gradient_norm(const StepView& view, std::span<const Update> updates) {
  if (const auto stated = view.step.metric(metrics::grad_norm)) return stated;
  double squares = 0;
  for (const Update& update : updates) {
    const WholeTensor* gradient = update.reduced != nullptr ? update.reduced : update.gradient();
    if (is_measured(gradient)) squares += Totals(*gradient).squares;
  }
  return squares > 0 ? std::optional(std::sqrt(squares)) : std::nullopt;
}

std::optional<double> if_finite(std::optional<double> value) {
  return value && std::isfinite(*value) ? value : std::nullopt;
}

}  // namespace

bool Spikes::Episode::is_back() const { return median_of({latest.begin(), latest.end()}) <= bar; }

void Spikes::follow_rate(const StepView& view, std::span<const Update> updates) {
  std::optional<double> rate;
  for (const Update& update : updates) rate = std::max(rate, update.number(trace::scope_keys::lr));
  if (rates_.empty())
    maximises_ =
        std::ranges::any_of(updates, [](auto& one) { return one.number("maximize") == 1; });
  if (!rate) rate = view.step.metric(metrics::lr);
  if (!rate) return;
  const double highest_before = highest_rate_;
  if (*rate > highest_rate_) {
    if (!ramp_ || step_ - ramp_->step > 1)
      ramp_ = {step_, highest_rate_ > 0 ? highest_rate_ : *rate};
    ramp_->step = step_;
    ramp_->to = highest_rate_ = *rate;
  }
  // By then a warm-up from zero no longer doubles in a step.
  constexpr size_t recent = 4;
  const bool goes_on = rate_surge_ && step_ - rate_surge_->step < std::ssize(rates_);
  if (rates_.size() == recent && *rate > 2 * std::ranges::max(rates_) && !goes_on) {
    rate_surge_ = {
        .step = step_, .from = rates_.back(), .to = *rate, .is_record = *rate > 2 * highest_before};
    losses_before_surge_ = losses_;
  }
  if (rates_.size() == recent) rates_.pop_front();
  rates_.push_back(*rate);
}

void Spikes::follow_movement(const Movement& movement) {
  if (movements_.is_settled() && movement.distance > 4 * movements_.highest())
    update_surge_ = {movement.step, movements_.median(), movement.distance, movement.furthest};
  movements_.add(movement.distance);
}

bool Spikes::follows_record_rate() const {
  return rate_surge_ && rate_surge_->is_record && step_ - rate_surge_->step <= steps_to_do_harm;
}

const Window& Spikes::usual_losses() const {
  return follows_record_rate() && losses_before_surge_.is_settled() ? losses_before_surge_
                                                                    : losses_;
}

double Spikes::excess_of(double loss, const Window& usual) const {
  return usual.excess(loss, is_signed_ ? 10 * largest_loss_
                                       : std::max(material * first_loss_, 0.08 * usual.median()));
}

std::optional<std::string> Spikes::symptom_of(const Vitals& now) const {
  if (now.loss && losses_.size() > 0) {
    const bool explodes = !is_signed_ && *now.loss > std::max(5 * largest_loss_, plainly_high);
    if (explodes || excess_of(*now.loss, usual_losses()) > least_excess)
      return fmt::format("the loss goes from {:.3g} to {:.3g}", usual_losses().latest(), *now.loss);
  }
  const bool has_source =
      now.backward && (now.backward->on_some_ranks || now.backward->factor > 20);
  // A norm's tail is longer still, and near a minimum it leaps without harm.
  if (now.gradient_norm && gradient_norms_.is_settled() &&
      *now.gradient_norm > 3.5 * gradient_norms_.highest() &&
      (has_source || follows_record_rate() ||
       *now.gradient_norm > std::max(8 * gradient_norms_.median(), highest_usual_norm_))) {
    return fmt::format("the gradient norm goes from {:.3g} to {:.3g}", gradient_norms_.median(),
                       *now.gradient_norm);
  }
  if (now.forward && now.forward->factor > 10 &&
      std::log(now.forward->factor) > 12 * now.forward->track->noise)
    return "";
  return std::nullopt;
}

void Spikes::remember(const Vitals& now) {
  if (now.loss) {
    if (calm_losses_.empty()) first_loss_ = *now.loss;
    losses_.add(*now.loss);
    if (std::ssize(calm_losses_) == Track::memory) calm_losses_.pop_front();
    calm_losses_.emplace_back(step_, *now.loss);
    largest_loss_ = std::max(largest_loss_, std::abs(*now.loss));
    is_signed_ |= *now.loss < 0 || first_loss_ == 0;
  }
  if (!now.samples.empty()) {
    worst_samples_.add(now.samples.front().value);
    mean_samples_.add(mean_of(now.samples));
  }
  if (now.gradient_norm) {
    gradient_norms_.add(*now.gradient_norm);
    if (gradient_norms_.is_settled())
      highest_usual_norm_ = std::max(highest_usual_norm_, gradient_norms_.median());
  }
}

// A term was added to the loss: nothing that it is made of, or that is made from it, has changed.
bool Spikes::is_only_shifted(const Vitals& now) const {
  if (now.samples.empty() || !mean_samples_.is_settled() || !now.loss || !now.gradient_norm)
    return false;
  return mean_of(now.samples) - mean_samples_.latest() < (*now.loss - losses_.latest()) / 8 &&
         *now.gradient_norm <= 1.5 * gradient_norms_.band().second && !now.forward && !now.backward;
}

void Spikes::open_episode(Cause cause, std::string symptom, const Window& before) {
  const double usual = before.median();
  const double slack =
      std::max({before.band().second - usual, material * first_loss_, 0.1 * std::abs(usual)});
  episode_ = {.cause = std::move(cause),
              .symptom = std::move(symptom),
              .first = step_,
              .before = before,
              .bar = usual + slack};
}

void Spikes::begin_episode(const Onset& onset, std::string symptom) {
  Cause cause = find_cause(onset);
  if (episode_) {
    // An episode's aftermath is no news, but a new fault must not hide in it.
    const bool is_specific = cause.is_original || !cause.finding.ranks.empty();
    const bool has_calmed = cause.is_original && episode_->last_high < step_ - 1;
    const bool is_far_worse =
        !episode_->cause.is_original &&
        onset.view.step.metric(metrics::loss) > 5 * std::max(episode_->peak, episode_->bar);
    if (!is_specific || cause.finding.place.step <= episode_->first ||
        !(has_calmed || is_far_worse))
      return;
    end_episode();
  }
  open_episode(std::move(cause), std::move(symptom), usual_losses());
}

// The window follows a loss that rises step by step. A drift says where the rise began.
void Spikes::follow_drift() {
  const Drift* drift = drifts_.under_way_in(step_);
  if (drift == nullptr || drift->until != step_ || is_signed_) return;
  Window before;
  for (const auto& [step, loss] : calm_losses_) {
    if (step < drift->since && step >= drift->since - static_cast<int64_t>(Window::length))
      before.add(loss);
    if (step < drift->since || step <= last_episode_ || excess_of(loss, before) <= least_excess)
      continue;
    open_episode({drift->finding},
                 fmt::format("the loss goes from {:.3g} to {:.3g}", before.latest(), loss), before);
    episode_->first = episode_->last_high = step;
    episode_->peak = loss;
    episode_->is_of_drift = true;
    episode_->severity = excess_of(loss, before);
    return;
  }
}

void Spikes::follow_episode(const Vitals& now) {
  Episode& episode = *episode_;
  ++episode.steps;
  episode.last = step_;
  const double norm = gradient_norms_.highest();
  episode.severity = std::max({episode.severity, excess_of(now.loss.value_or(0), episode.before),
                               norm > 0 ? (now.gradient_norm.value_or(0) / norm - 1) / 3 : 0,
                               now.forward ? now.forward->factor / 8 : 0});
  if (now.loss) {
    if (episode.latest.size() == losses_to_tell) episode.latest.pop_front();
    episode.latest.push_back(*now.loss);
    episode.peak = std::max(episode.peak, *now.loss);
    if (*now.loss > episode.bar) episode.last_high = step_;
  }
  if (episode.steps < steps_to_tell || !episode.is_back() || episode.last_high == step_) return;
  // A norm that stays higher is no new spike in every step.
  if (now.gradient_norm) gradient_norms_.add(*now.gradient_norm);
  end_episode();
}

void Spikes::end_episode() {
  last_episode_ = step_;
  recovered_.push_back(std::move(*episode_));
  episode_.reset();
  std::ranges::stable_sort(recovered_, std::greater(), &Episode::severity);
  if (recovered_.size() <= most_spikes) return;
  recovered_.pop_back();
  ++further_spikes_;
}

void Spikes::add_step(const StepView& view, bool is_new, std::span<const Update> updates,
                      const std::optional<Movement>& movement) {
  step_ = view.step.number;
  sizes_.measure(view, is_new);
  drifts_.add_step(view, sizes_);
  const bool skipped = view.step.metric(metrics::skipped) == 1;
  const Vitals now{if_finite(view.step.metric(metrics::loss)), sample_losses(view),
                   skipped ? std::nullopt : if_finite(gradient_norm(view, updates)),
                   find_jump(sizes_, Phase::forward), find_jump(sizes_, Phase::backward)};
  // The trainer's movement is that of the step before, and must count for this one's spike.
  const bool is_late = movement && movement->step < step_;
  if (is_late) follow_movement(*movement);
  auto symptom = episode_ && episode_->steps > steps_to_tell ? std::nullopt : symptom_of(now);
  if (symptom && !episode_ && is_only_shifted(now)) {
    if (!shift_) shift_ = describe_shift(step_, *symptom);
    losses_ = {};
    course_ = {};
  } else if (symptom) {
    begin_episode({view, now.forward, now.backward, now.samples, worst_samples_, mean_samples_,
                   rate_surge_, ramp_, update_surge_},
                  std::move(*symptom));
  }
  if (movement && !is_late) follow_movement(*movement);
  follow_rate(view, updates);
  sizes_.absorb();
  if (now.loss) course_.add(step_, *now.loss, rates_.empty() ? 0 : rates_.back());
  if (episode_) {
    follow_episode(now);
  } else {
    remember(now);
    follow_drift();
  }
}

// A drift may become plain only after the loss has broken.
Finding Spikes::cause_of(const Episode& episode) const {
  const Drift* drift = drifts_.under_way_in(episode.first);
  const Finding& own = episode.cause.finding;
  if (drift == nullptr || episode.cause.is_certain) return own;
  const int64_t begins = own.place.step.value_or(episode.first);
  // A jump of the rate sets off drifts at once, or else has nothing to do with them.
  if (episode.cause.is_original && begins < episode.first)
    return drift->since < begins || drift->since > begins + steps_to_tell ? drift->finding : own;
  if (episode.cause.is_original) return own;
  // A lasting change of size looks like a growth that began in that very step.
  const bool came_first = episode.is_of_drift || drift->is_collapse() || drift->since < begins ||
                          own.confidence == Confidence::unknown;
  return came_first ? drift->finding : own;
}

Finding Spikes::describe(const Episode& episode, std::optional<bool> recovered) const {
  Finding finding = cause_of(episode);
  const bool is_later = finding.place.step != episode.first;
  if (!episode.symptom.empty()) finding.message += ": " + episode.symptom;
  if (!episode.symptom.empty() && is_later)
    finding.message += fmt::format(" in step {}", episode.first);
  finding.severity = recovered.value_or(true) ? Severity::warning : Severity::error;
  const std::vector<double> before = episode.before.values();
  if (!before.empty() && !episode.latest.empty()) {
    const std::vector<double> last(before.end() - std::min<int64_t>(std::ssize(before), 6),
                                   before.end());
    finding.details.push_back(
        fmt::format("The losses before it were {:.3g}.", fmt::join(last, ", ")));
    finding.evidence.insert(finding.evidence.end(),
                            {{"losses_before", last}, {"highest_loss", episode.peak}});
  }
  if (!recovered) {
    finding.details.emplace_back("The trace ends too soon to tell whether the run recovers.");
    std::vector<int64_t> steps;
    for (int64_t step = episode.first; step <= step_; ++step) steps.push_back(step);
    finding.unjudged = {Unjudged::steps, steps};
    return finding;
  }
  finding.evidence.emplace_back("recovered", int64_t{*recovered});
  if (episode.latest.empty()) return finding;
  finding.details.push_back(
      !*recovered
          ? fmt::format(
                "The run did not recover: the loss reached {:.3g}, and was {:.3g} in step {}.",
                episode.peak, episode.latest.back(), step_)
      : episode.last_high < 0
          ? "The loss stayed in its range."
          : fmt::format("The run recovered: the loss reached {:.3g}, and was back by step {}.",
                        episode.peak, episode.last_high + 1));
  return finding;
}

std::optional<bool> Spikes::has_recovered(const Episode& last, bool overflowed) const {
  // No run comes back soon from far above where it began.
  const bool is_lost = !last.latest.empty() && last.latest.back() > 10 * largest_loss_;
  if (overflowed || is_lost || (last.steps >= steps_to_tell && !last.is_back())) return false;
  constexpr int64_t calm_steps = 3;
  if (last.steps >= calm_steps && last.is_back() && last.last_high <= step_ - calm_steps)
    return true;
  return std::nullopt;
}

// The spikes of a run that is falling apart are effects, and none that they follow has passed.
void Spikes::add_relapse(const Relapse& relapse, std::vector<Finding>& findings) const {
  const bool is_ramp = relapse.is_under_rising_rate();
  const Episode* start = nullptr;
  const auto consider = [&](const Episode& episode) {
    if (episode.last_high >= 0 && episode.first <= relapse.since + steps_to_tell &&
        episode.last >= relapse.since - steps_to_tell &&
        (start == nullptr || episode.first < start->first))
      start = &episode;
  };
  std::ranges::for_each(recovered_, consider);
  if (episode_) consider(*episode_);
  const bool has_cause = start != nullptr && (start->cause.is_original || !is_ramp);
  if (has_error(findings) && (!is_ramp || (episode_ && episode_->cause.is_certain))) return;
  // Harder data, a moving target and a schedule's restart all cost some of the gain.
  if (!relapse.is_grave && (has_cause || !is_ramp)) return;
  const Drift* drift = drifts_.under_way_in(relapse.since);
  Finding finding = has_cause ? describe(*start, false)
                              : describe_relapse(relapse, maximises_,
                                                 drift == nullptr ? nullptr : &drift->finding);
  if (has_error(findings)) finding.severity = Severity::error;
  if (!has_cause && is_ramp && rate_surge_ &&
      std::abs(relapse.since - rate_surge_->step) <= steps_to_tell) {
    finding.place.step = rate_surge_->step;
    finding.severity = Severity::error;
  }
  const int64_t first = std::min(relapse.since, has_cause ? start->first : relapse.since);
  std::erase_if(findings, [&](const Finding& other) {
    return other.severity == Severity::error ||
           other.place.step >= std::min(first, finding.place.step.value_or(first));
  });
  findings.insert(findings.begin(), std::move(finding));
}

std::vector<Finding> Spikes::conclude(bool overflowed) const {
  std::vector<Finding> findings;
  std::vector<Episode> episodes = recovered_;
  // Of the large ones, the first may have led to the others.
  const auto large = std::ranges::find_if(episodes, [&](const Episode& episode) {
    return 4 * episode.severity < recovered_.front().severity;
  });
  std::ranges::sort(episodes.begin(), large, {}, &Episode::first);
  for (const Episode& episode : episodes) {
    // To be back where an untrained model was is no recovery.
    const bool at_start = !episode.before.is_settled() && course_.has_learnt_nothing();
    findings.push_back(describe(episode, !at_start));
  }
  if (further_spikes_ > 0) {
    findings.back().details.push_back(
        fmt::format("{} came and passed too.", counted(further_spikes_, "smaller spike")));
  }
  if (episode_) {
    const bool is_worst =
        recovered_.empty() || episode_->severity > 4 * recovered_.front().severity;
    Finding& last = *findings.insert(is_worst ? findings.begin() : findings.end(),
                                     describe(*episode_, has_recovered(*episode_, overflowed)));
    if (overflowed) last.details.emplace_back("Then values became NaN or Inf.");
    episodes.push_back(*episode_);
  }
  const auto relapse = course_.find_relapse();
  if (relapse) add_relapse(*relapse, findings);
  if (shift_) findings.push_back(*shift_);
  const int64_t spikes = std::ssize(findings);
  for (const Drift& drift : drifts_.all()) {
    const auto tells_of_it = [&](const Episode& episode) {
      return drift.since <= episode.last && drift.until >= episode.first;
    };
    const auto is_collapse_behind_it = [&](const Drift& other) {
      return other.is_collapse() && !drift.is_collapse() &&
             other.finding.place.site == drift.finding.place.site;
    };
    if (!drift.is_grave || (relapse && drift.until >= relapse->since) ||
        std::ranges::any_of(episodes, tells_of_it) ||
        std::ranges::any_of(drifts_.all(), is_collapse_behind_it))
      continue;
    Finding& finding = findings.emplace_back(drift.finding);
    finding.severity = Severity::warning;
    finding.details.emplace_back("The loss shows no spike so far.");
  }
  if (auto dead = sizes_.find_dead_layer()) {
    if (course_.has_learnt_nothing()) {
      dead->severity = Severity::error;
      dead->details.emplace_back("The loss ends no lower than it began.");
    }
    findings.push_back(std::move(*dead));
  }
  std::ranges::stable_sort(findings.begin() + spikes, findings.end(), {},
                           [](const Finding& finding) { return finding.place.step; });
  return findings;
}

}  // namespace rankscope::analysis
