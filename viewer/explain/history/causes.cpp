#include "viewer/explain/history/causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "viewer/explain/history/origins.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/events.h"

namespace rankscope::analysis {
namespace {

using Cause = std::optional<Finding>;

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

Cause schedule(const Onset& onset, int64_t most_steps) {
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

Cause update(const Onset& onset) {
  if (!precedes(onset.update, onset, at_once)) return std::nullopt;
  const Surge& surge = *onset.update;
  return spike(
      "update", {.step = surge.step, .phase = Phase::optimizer, .site = surge.site},
      fmt::format("The weights move {:.3g} times as far as usual in step {}, most of all in {}",
                  surge.to / surge.from, surge.step, surge.site),
      "Look for state that the optimizer lost, a second moment that has decayed below "
      "the gradients, or code that writes to these weights.");
}

Cause router(const Onset& onset, int64_t most_steps) {
  if (!onset.collapse || onset.view.step.number - onset.collapse->since > most_steps)
    return std::nullopt;
  return describe_collapse(*onset.collapse);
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
      fmt::format("{} on {}{} {}", numbered("Sample", numbers), who(onset.view, ranks),
                  bad.size() > 1 ? "" : dataset_origin(bad.front().piece, {.sample = numbers[0]}),
                  complaint),
      "Look at that data, and drop or mend it. Clipping bounds the harm of the next such sample.");
  finding.ranks = ranks;
  finding.evidence.insert(finding.evidence.end(),
                          {{"sample", bad.front().sample}, {"samples", numbers}});
  return finding;
}

// The few samples that stand far above the rest, if the rest lie below `usual`.
std::span<const SampleValue> outliers(std::span<const SampleValue> values, double usual) {
  if (values.size() < 2 || values.front().value <= usual) return {};
  const double middle = values[values.size() / 2].value;
  const double bar = std::max(usual, middle + (values.front().value - middle) / 3);
  const auto rest = std::ranges::find_if(values, [&](const auto& one) { return one.value <= bar; });
  const std::span bad(values.begin(), rest);
  return middle <= usual && 2 * bad.size() <= values.size() ? bad : std::span<const SampleValue>();
}

std::span<const SampleValue> samples_with_high_loss(const Onset& onset) {
  const Window& worst = onset.worst_samples;
  if (!worst.is_settled()) return {};
  return outliers(onset.samples, worst.highest() + (worst.highest() - worst.median()) / 2);
}

// They are all that their ranks hold, and more than one.
bool fill_their_ranks(std::span<const SampleValue> bad, std::span<const SampleValue> all) {
  const auto is_beside = [&](const SampleValue& one) { return one.ranks == bad.front().ranks; };
  return bad.size() > 1 && std::ranges::all_of(bad, is_beside) &&
         4 * bad.size() >= 3 * static_cast<size_t>(std::ranges::count_if(all, is_beside));
}

Cause bad_losses(const Onset& onset) {
  const auto bad = samples_with_high_loss(onset);
  if (bad.empty()) return std::nullopt;
  const Place place{.step = onset.view.step.number, .phase = Phase::data, .site = "batch"};
  if (!fill_their_ranks(bad, onset.samples)) {
    return blame_samples(onset, bad, place,
                         fmt::format("{} {:.3g}, where a step's worst is usually {:.3g}",
                                     bad.size() > 1 ? "have losses of up to" : "has a loss of",
                                     bad.front().value, onset.worst_samples.median()));
  }
  Finding finding = spike(
      "rank", {.step = place.step, .phase = Phase::forward},
      fmt::format("Only on {}, the samples' losses reach {:.3g}",
                  who(onset.view, bad.front().ranks), bad.front().value),
      "No tensor changed in size. Look at that rank's share of the data, and then at its device.");
  finding.ranks = bad.front().ranks;
  finding.confidence = Confidence::unknown;
  return finding;
}

std::string describe_size(const Jump& jump) {
  return fmt::format("{:.3g} times as large as usual", jump.factor);
}

Cause bad_input(const Onset& onset, const std::optional<Jump>& jump) {
  if (!jump || role_of(*jump->track->tensor) != trace::TENSOR_ROLE_DATA) return std::nullopt;
  const Place place = place_of(*jump->pieces.front().record);
  const std::vector<SampleValue> sizes = sample_sizes(*jump->track->tensor);
  // One projection a sample may be several times the typical one by chance.
  const auto bad = sizes.empty() ? sizes : outliers(sizes, 4 * sizes[sizes.size() / 2].value);
  if (const auto high = samples_with_high_loss(onset); !bad.empty() || !high.empty()) {
    return blame_samples(onset, (bad.empty() ? high : bad).first(1), place,
                         fmt::format("makes {} {}", place.tensor, describe_size(*jump)));
  }
  Finding finding =
      spike("batch", place,
            fmt::format("The batch's {} on {} is {}", place.tensor,
                        who(onset.view, ranks_of(jump->pieces)), describe_size(*jump)),
            "Look at that data, and at how it is normalised.");
  if (jump->on_some_ranks) finding.ranks = ranks_of(jump->pieces);
  return finding;
}

Cause describe_jump(const Onset& onset, const std::optional<Jump>& jump, bool on_some_ranks) {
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
  if (!on_some_ranks) return finding;
  finding.ranks = ranks;
  finding.victims = without(onset.view.run.ranks(), ranks);
  return finding;
}

// A sample that the model has never seen the like of changes its activations, but not by much.
bool may_follow_from_sample(const Onset& onset, const Jump& jump) {
  const auto bad = samples_with_high_loss(onset);
  if (bad.empty() || fill_their_ranks(bad, onset.samples)) return false;
  const bool forward = jump.track->tensor->key.phase <= Phase::forward;
  return std::abs(std::log(jump.factor)) < std::log(3.0) || !forward;
}

Cause growth(const Onset& onset) {
  const auto found = find_growth(onset.sizes);
  if (!found) return std::nullopt;
  Place place = origin_of(found->track->tensor->first());
  place.microbatch.reset();
  const int64_t since = onset.view.step.number - found->steps;
  Finding finding = spike(
      found->ends_in_softmax ? "attention" : "activation", place,
      fmt::format("{} of {}{} has grown {:.3g} times since step {}", place.tensor, place.site,
                  found->ends_in_softmax ? ", which makes attention's logits," : "", found->factor,
                  since),
      found->ends_in_softmax
          ? "Normalise queries and keys, or cap the logits, and go back to before the growth."
          : "Go back to before the growth, with more weight decay, a lower rate or a norm there.");
  finding.details = {
      fmt::format("Its root mean square went {:.3g}.", fmt::join(found->sizes, ", "))};
  finding.evidence.insert(finding.evidence.end(),
                          {{"growing_since", since}, {"trend", found->sizes}});
  return finding;
}

}  // namespace

Finding describe_collapse(const Collapse& collapse) {
  Finding finding = spike(
      "router", {.step = collapse.since, .phase = Phase::forward, .site = collapse.site},
      fmt::format("{} collapses in step {}: its load is that of {:.1f} experts, after {:.1f}",
                  collapse.site, collapse.since, collapse.experts_now, collapse.experts_before),
      "Check the balancing loss or bias, and that the router computes in fp32.");
  finding.evidence.emplace_back("experts",
                                std::vector{collapse.experts_before, collapse.experts_now});
  return finding;
}

Finding find_cause(const Onset& onset) {
  std::optional<Jump> forward = find_jump(onset.sizes, Phase::forward);
  std::optional<Jump> backward = find_jump(onset.sizes, Phase::backward);
  Cause input = bad_input(onset, forward);
  for (std::optional<Jump>* jump : {&forward, &backward}) {
    if (*jump && may_follow_from_sample(onset, **jump)) jump->reset();
  }
  // In the order of the dataflow, which begins with earlier steps. What lies further back than
  // `at_once` may be a coincidence, and so yields to what this step shows.
  for (Cause& cause :
       std::vector{schedule(onset, at_once), std::move(input), describe_jump(onset, forward, true),
                   router(onset, at_once), growth(onset), update(onset),
                   describe_jump(onset, forward, false), bad_losses(onset),
                   describe_jump(onset, backward, true), schedule(onset, in_the_end),
                   router(onset, in_the_end), describe_jump(onset, backward, false)}) {
    if (cause) return std::move(*cause);
  }
  Finding finding = spike(
      "unknown", {.step = onset.view.step.number}, "No sample, rank, layer or setting stands out",
      "Look for a change in the data as a whole, or lower the learning rate or Adam's beta2.");
  finding.confidence = Confidence::unknown;
  return finding;
}

}  // namespace rankscope::analysis
