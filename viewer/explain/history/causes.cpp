#include "viewer/explain/history/causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "viewer/findings/phrases.h"
#include "viewer/model/events.h"

namespace rankscope::analysis {
namespace {

// A change to all weights shows within a few steps, though it may take many to do harm.
constexpr int64_t at_once = 3;
constexpr int64_t in_the_end = 64;

Finding spike(const char* cause, Place place, std::string message, std::string advice) {
  return {.kind = Kind::spike,
          .confidence = Confidence::likely,
          .place = std::move(place),
          .message = std::move(message),
          .evidence = {{"cause", cause}},
          .advice = std::move(advice)};
}

// An update acts on the step after it.
bool precedes(const std::optional<Surge>& surge, const Onset& onset, int64_t most_steps) {
  const int64_t step = onset.view.step.number;
  return surge && surge->step < step && step - surge->step <= most_steps;
}

std::optional<Finding> schedule(const Onset& onset, int64_t most_steps) {
  if (!precedes(onset.rate, onset, most_steps)) return std::nullopt;
  const Surge& rate = *onset.rate;
  Finding finding =
      spike("schedule", {.step = rate.step, .phase = Phase::optimizer, .site = "optimizer"},
            fmt::format("The learning rate jumps from {:.3g} to {:.3g} in step {}", rate.from,
                        rate.to, rate.step),
            "Check the scheduler: its restarts, its total of steps, and its state after loading.");
  finding.evidence.emplace_back("lr", std::vector{rate.from, rate.to});
  return finding;
}

// The run may only have reached a rate that it cannot bear, or have begun with one.
std::optional<Finding> high_rate(const Onset& onset) {
  if (!precedes(onset.ramp, onset, static_cast<int64_t>(Window::settled))) return std::nullopt;
  const Surge& ramp = *onset.ramp;
  Finding finding = spike(
      "schedule", {.step = onset.view.step.number, .phase = Phase::optimizer, .site = "optimizer"},
      ramp.from < ramp.to ? fmt::format("The learning rate has just risen from {:.3g} to {:.3g}",
                                        ramp.from, ramp.to)
                          : fmt::format("The run begins at a learning rate of {:.3g}", ramp.to),
      "Lower the rate's peak, or warm up for longer.");
  finding.evidence.emplace_back("lr", std::vector{ramp.from, ramp.to});
  return finding;
}

std::optional<Finding> update(const Onset& onset) {
  if (!precedes(onset.update, onset, at_once)) return std::nullopt;
  const Surge& surge = *onset.update;
  return spike(
      "update", {.step = surge.step, .phase = Phase::optimizer, .site = surge.site},
      fmt::format("The weights move {:.3g} times as far as usual in step {}, most of all in {}",
                  surge.to / surge.from, surge.step, surge.site),
      "Look for state that the optimizer lost, a second moment that has decayed below "
      "the gradients, or code that writes to these weights.");
}

Finding blame_samples(const Onset& onset, std::span<const SampleValue> bad, Place place,
                      const std::string& complaint) {
  std::vector<int64_t> numbers;
  Ranks ranks;
  for (const SampleValue& one : bad) {
    add_rank(numbers, one.sample);
    add_ranks(ranks, one.ranks);
  }
  place.microbatch = bad.front().piece.record->microbatch();
  Finding finding = spike(
      "sample", std::move(place),
      fmt::format("{}{} on {} {}", numbered("Sample", numbers),
                  bad.size() > 1 ? "" : dataset_origin(bad.front().piece, {.sample = numbers[0]}),
                  who(onset.view, ranks), complaint),
      "Look at that data, and drop or mend it. Clipping bounds the harm of the next such sample.");
  finding.ranks = ranks;
  finding.details = {fmt::format("Sample {} is row {} of microbatch {} on {}.", bad.front().sample,
                                 row_of(bad.front()), bad.front().piece.record->microbatch(),
                                 name_ranks(bad.front().ranks))};
  finding.evidence.insert(finding.evidence.end(),
                          {{"sample", bad.front().sample}, {"samples", numbers}});
  return finding;
}

// The few samples that stand far above the rest, if the rest lie near or below `usual`.
std::span<const SampleValue> outliers(std::span<const SampleValue> values, double usual) {
  if (values.size() < 2 || values.front().value <= usual) return {};
  const double middle = values[values.size() / 2].value;
  const double bar = std::max(usual, middle + (values.front().value - middle) / 3);
  const auto rest = std::ranges::find_if(values, [&](const auto& one) { return one.value <= bar; });
  const std::span bad(values.begin(), rest);
  const bool are_alone = middle - usual <= (values.front().value - usual) / 10;
  return are_alone && 2 * bad.size() <= values.size() ? bad : std::span<const SampleValue>();
}

std::vector<SampleValue> suspect_samples(const Onset& onset) {
  const Window& worst = onset.worst_samples;
  // The largest of many healthy samples' gradients is a few times the median.
  constexpr double most_gradient = 6;
  const std::vector<SampleValue> values =
      worst.is_settled() ? onset.samples : sample_gradients(onset.view);
  const auto bad = outliers(values, worst.is_settled() ? worst.highest() : most_gradient);
  // The others must not bear most of the rise.
  const double usual = onset.mean_samples.highest();
  if (worst.is_settled() &&
      mean_of(std::span(values).subspan(bad.size())) - usual > (mean_of(values) - usual) / 3 &&
      mean_of(values) > usual)
    return {};
  return {bad.begin(), bad.end()};
}

// They are all that their ranks hold, and more than one.
bool fill_their_ranks(std::span<const SampleValue> bad, const Onset& onset) {
  const auto is_beside = [&](const SampleValue& one) { return one.ranks == bad.front().ranks; };
  const std::vector<SampleValue> all =
      onset.samples.empty() ? sample_gradients(onset.view) : onset.samples;
  return bad.size() > 1 && std::ranges::all_of(bad, is_beside) &&
         4 * bad.size() >= 3 * static_cast<size_t>(std::ranges::count_if(all, is_beside));
}

std::optional<Finding> bad_samples(const Onset& onset, std::span<const SampleValue> bad) {
  if (bad.empty()) return std::nullopt;
  const Place place{.step = onset.view.step.number, .phase = Phase::data, .site = "batch"};
  const std::string measure =
      onset.worst_samples.is_settled()
          ? fmt::format("a loss of {:.3g}, where a step's worst is usually {:.3g}",
                        bad.front().value, onset.worst_samples.median())
          : fmt::format("{:.3g} times the median sample's gradient", bad.front().value);
  if (!fill_their_ranks(bad, onset))
    return blame_samples(onset, bad, place, (bad.size() > 1 ? "reach " : "has ") + measure);
  Finding finding = spike(
      "rank", {.step = place.step, .phase = Phase::forward},
      fmt::format("Only the samples on {} are hit, with up to {}",
                  who(onset.view, bad.front().ranks), measure),
      "No tensor changed in size. Look at that rank's share of the data, and then at its device.");
  finding.ranks = bad.front().ranks;
  finding.confidence = Confidence::unknown;
  return finding;
}

std::string describe_size(const Jump& jump) {
  return fmt::format("{:.3g} times as large as usual", jump.factor);
}

std::optional<Finding> bad_input(const Onset& onset, std::span<const SampleValue> suspects) {
  const std::optional<Jump>& jump = onset.forward;
  if (!jump || role_of(*jump->track->tensor) != trace::TENSOR_ROLE_DATA) return std::nullopt;
  const Place place = place_of(*jump->pieces.front().record);
  const std::vector<SampleValue> sizes = sample_sizes(*jump->track->tensor);
  // One projection a sample may be several times the typical one by chance.
  const auto large = outliers(sizes, sizes.empty() ? 0 : 6 * sizes[sizes.size() / 2].value);
  if (!large.empty() || !suspects.empty()) {
    return blame_samples(
        onset, (large.empty() ? suspects : large).first(1), place,
        fmt::format("makes the batch's {} {}", place.tensor, describe_size(*jump)));
  }
  Finding finding =
      spike("batch", place,
            fmt::format("The batch's {} on {} is {}", place.tensor,
                        who(onset.view, ranks_of(jump->pieces)), describe_size(*jump)),
            "Look at that data, and at how it is normalised.");
  if (jump->on_some_ranks) finding.ranks = ranks_of(jump->pieces);
  return finding;
}

std::optional<Finding> describe_jump(const Onset& onset, const std::optional<Jump>& jump,
                                     bool on_some_ranks) {
  if (!jump || jump->on_some_ranks != on_some_ranks) return std::nullopt;
  const Place place = origin_of(jump->pieces.front());
  const Ranks ranks = ranks_of(jump->pieces);
  Finding finding = spike(
      on_some_ranks                   ? "rank"
      : place.phase == Phase::forward ? "activation"
                                      : "gradient",
      place,
      fmt::format("{} of {} is {}{}", place.tensor, place.site, describe_size(*jump),
                  on_some_ranks ? ", only on " + who(onset.view, ranks) : ""),
      on_some_ranks ? "Run that step's batch again on another device, and check this one's health."
                    : fmt::format("Look in {} for what changed in this step.", place.site));
  finding.details = {"Its inputs do not account for that."};
  finding.evidence.emplace_back("factor", jump->factor);
  if (!on_some_ranks && ranks.size() > 1) return finding;
  finding.ranks = ranks;
  finding.victims = without(onset.view.run.ranks(), ranks);
  return finding;
}

}  // namespace

Finding describe_growth(const Growth& growth, int64_t step) {
  const int64_t since = step - growth.steps;
  std::vector<double> sizes;
  for (int64_t back = growth.steps + 1; back > 0; back -= growth.steps / 4 + 1)
    sizes.push_back(std::exp(growth.track->earlier(back)));
  sizes.push_back(std::exp(growth.track->earlier(0)));
  Place place = origin_of(growth.track->tensor->first());
  place.microbatch.reset();
  place.step = since;
  Finding finding = spike(
      growth.ends_in_softmax ? "attention" : "activation", place,
      fmt::format("{} of {}{} grows {:.3g} times from step {} to {}", place.tensor, place.site,
                  growth.ends_in_softmax ? ", which makes attention's logits," : "",
                  growth.factor(), since, step),
      growth.ends_in_softmax
          ? "Normalise queries and keys, or cap the logits, and go back to before the growth."
          : "Go back to before the growth, with more weight decay, a lower rate or a norm there.");
  finding.details = {fmt::format("Its root mean square went {:.3g}.", fmt::join(sizes, ", "))};
  finding.evidence.insert(finding.evidence.end(), {{"factor", growth.factor()}, {"trend", sizes}});
  return finding;
}

Finding describe_relapse(const Relapse& relapse, bool maximises, const Finding* drift) {
  const Place optimizer{.step = relapse.since, .phase = Phase::optimizer, .site = "optimizer"};
  Finding finding =
      maximises ? spike("update", optimizer, "The optimizer maximises", "Check the loss's sign.")
      : relapse.is_under_rising_rate()
          ? spike("schedule", optimizer,
                  fmt::format("The learning rate rises from {:.3g} to {:.3g}", relapse.rate_then,
                              relapse.rate_later),
                  "Lower the rate's peak.")
      : drift != nullptr
          ? *drift
          : spike("unknown", {.step = relapse.since}, "No single step stands out",
                  "Check the sign of the loss and of each of its terms, and for a change in the "
                  "data. Then lower the learning rate.");
  finding.message += fmt::format(": from step {} on, the loss climbs from {:.3g}, to end at {:.3g}",
                                 relapse.since, relapse.best, relapse.end);
  const bool has_cause = maximises || relapse.is_under_rising_rate() || drift != nullptr;
  finding.severity =
      relapse.is_grave && (has_cause || relapse.is_total) ? Severity::error : Severity::warning;
  finding.evidence.insert(
      finding.evidence.end(),
      {{"lowest_loss", relapse.best}, {"last_loss", relapse.end}, {"recovered", int64_t{0}}});
  return finding;
}

Finding describe_shift(int64_t step, const std::string& symptom) {
  Finding finding =
      spike("objective", {.step = step, .phase = Phase::forward, .site = "loss"},
            "Neither the samples' cross-entropy nor the gradients change, but " + symptom,
            "Look for another term of the loss, or a factor on it, that changes in this step.");
  finding.severity = Severity::warning;
  return finding;
}

Finding describe_collapse(const Collapse& collapse) {
  Finding finding = spike(
      "router", {.step = collapse.since, .phase = Phase::forward, .site = collapse.site},
      fmt::format("From step {}, {} collapses from {:.1f} experts in use to {:.1f}", collapse.since,
                  collapse.site, collapse.experts_before, collapse.experts_now),
      "Check the balancing loss or bias, and that the router computes in fp32.");
  finding.evidence.emplace_back("experts",
                                std::vector{collapse.experts_before, collapse.experts_now});
  return finding;
}

Cause find_cause(const Onset& onset) {
  const std::vector<SampleValue> suspects = suspect_samples(onset);
  // A sample that the model has never seen the like of changes its gradients, and its activations
  // a little.
  const bool has_odd_samples = !suspects.empty() && !fill_their_ranks(suspects, onset);
  std::optional<Jump> forward = onset.forward;
  if (has_odd_samples && forward && std::abs(std::log(forward->factor)) < std::log(3.0))
    forward.reset();
  // Without losses, the suspects are only those whose gradients a fault has hit.
  const bool is_by_loss = onset.worst_samples.is_settled();
  // A rate that is too high swells activations too, but not this much in one step.
  constexpr double far_leap = 50;
  if (auto finding = schedule(onset, steps_to_do_harm);
      finding && onset.rate && onset.rate->is_record)
    return {std::move(*finding), true, true};
  // In the order of the dataflow, which begins with earlier steps. What lies further back than
  // `at_once` may be a coincidence, and so yields to what this step shows.
  for (auto& [finding, is_original] : std::vector<std::pair<std::optional<Finding>, bool>>{
           {bad_input(onset, suspects), true},
           {describe_jump(onset, forward, true), true},
           {schedule(onset, at_once), true},
           {has_odd_samples || (forward && forward->factor > far_leap) ? std::nullopt
                                                                       : high_rate(onset),
            true},
           {update(onset), false},
           {describe_jump(onset, forward, false), false},
           {is_by_loss ? bad_samples(onset, suspects) : std::nullopt, false},
           {describe_jump(onset, onset.backward, true), true},
           {bad_samples(onset, suspects), false},
           {schedule(onset, in_the_end), true},
           {describe_jump(onset, onset.backward, false), false}}) {
    if (finding) return {std::move(*finding), is_original};
  }
  Finding finding = spike(
      "unknown", {.step = onset.view.step.number},
      "No single sample, rank, layer or setting stands out",
      "Look for a change in the data as a whole, or lower the learning rate or Adam's beta2.");
  finding.confidence = Confidence::unknown;
  return {std::move(finding)};
}

}  // namespace rankscope::analysis
