#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>

#include "formats/trace/conventions.h"
#include "viewer/diff/optimizer/inputs.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

using Updates = std::map<std::string, Update>;

// The two weights of `other` that are one in `own`.
std::optional<std::pair<const Update*, const Update*>> find_untied(const Updates& own,
                                                                   const Updates& other) {
  const auto weight_named = [&](const std::string& name) {
    const auto found = other.find(name);
    return found == other.end() || found->second.weight() == nullptr ? nullptr : &found->second;
  };
  for (const auto& [name, update] : own) {
    const auto tied = update.setting(trace::scope_keys::tied);
    const Update* first = tied ? weight_named(name) : nullptr;
    if (first == nullptr) continue;
    const Ranks holders = first->weight()->holders();
    const std::string names = text_of(*tied);
    for (const auto alias : absl::StrSplit(names, ',')) {
      const Update* second = weight_named(std::string(alias));
      // Stages of a pipeline cannot share a tensor, and tie their copies by summing the gradients.
      if (second != nullptr && second != first && !own.contains(second->full_name()) &&
          without(holders, second->weight()->holders()) != holders)
        return std::pair(first, second);
    }
  }
  return std::nullopt;
}

bool is_trained(const Update& update) {
  return has_optimizer(update) && update.gradient() != nullptr &&
         update.number(trace::scope_keys::lr) != 0;
}

Ranks ranks_without_optimizer(const Update& update) {
  Ranks ranks;
  if (update.result == nullptr) return ranks;
  // Where its replicas still agree, another rank updates it for all.
  const bool is_served = has_optimizer(update) && update.result->shards.size() == 1 &&
                         update.result->shards.front().copies_agree();
  for (const Event& piece : update.result->copies()) {
    if (!is_served && find_value(settings_of(piece), trace::scope_keys::optimizer) ==
                          Value(std::string(trace::scope_keys::no_optimizer)))
      add_rank(ranks, piece.rank());
  }
  return ranks;
}

Ranks ranks_that_hold(const Update& update) {
  return update.weight() == nullptr ? Ranks() : update.weight()->holders();
}

struct Untrained {
  Affected weights;
  bool frozen = false;
};

// Of the weights that `own` trains, those that `other` leaves alone for the first one's reason.
Untrained find_untrained(const UpdatePairs& updates, bool in_b, const UpdateMemory& memory,
                         const Overrides& overrides) {
  const Updates& own = in_b ? updates.a : updates.b;
  const Updates& other = in_b ? updates.b : updates.a;
  // A frozen weight is known by the lack of its update, so nothing else may be lacking.
  const bool shows_all =
      updates.steps.pairing.whole && !updates.circumstances.sparse && !updates.pairs.empty();
  Untrained found;
  for (const auto& [name, update] : own) {
    if (!memory.weights.contains(name) || update.result == nullptr) continue;
    const auto same = other.find(name);
    const bool known = same != other.end();
    const bool frozen =
        shows_all &&
        (!known || (same->second.result == nullptr && same->second.gradient() == nullptr));
    Ranks ranks = known ? ranks_without_optimizer(same->second) : Ranks();
    if ((!frozen && ranks.empty()) || (!found.weights.empty() && frozen != found.frozen) ||
        !is_trained(update) || !ranks_without_optimizer(update).empty() ||
        overrides.limit_for(update.result->key.site, update.result->key.name))
      continue;
    if (!in_b) ranks = ranks_that_hold(update);
    if (in_b && frozen && known) ranks = ranks_that_hold(same->second);
    found.frozen = frozen;
    found.weights.add(in_b && known ? same->second : update, ranks);
  }
  return found;
}

}  // namespace

std::optional<Untied> compare_tying(const UpdatePairs& updates) {
  for (const bool in_a : {true, false}) {
    const auto names = in_a ? find_untied(updates.a, updates.b) : find_untied(updates.b, updates.a);
    if (!names) continue;
    const auto [first, second] = *names;
    Affected affected;
    affected.add(*second, ranks_that_hold(in_a ? *second : updates.b.at(first->full_name())));
    Clue clue = updates.clue(Kind::divergence, affected);
    Finding& finding = clue.finding;
    finding.message =
        fmt::format("{} and {} are tied in {}, and are two weights in {}", first->full_name(),
                    second->full_name(), in_a ? "A" : "B", in_a ? "B" : "A");
    finding.details = {"Apart, each gets only its own part of the gradient."};
    finding.evidence = {{"tied", std::vector{first->full_name(), second->full_name()}}};
    finding.advice =
        "Tie them after anything that replaces parameters: loading, resizing, sharding, or a move "
        "from the meta device.";
    return Untied{std::move(clue), {first->site, second->site}};
  }
  return std::nullopt;
}

std::optional<Clue> compare_trained_weights(const UpdatePairs& updates, const UpdateMemory& memory,
                                            const Overrides& overrides) {
  for (const bool in_b : {true, false}) {
    const auto [affected, frozen] = find_untrained(updates, in_b, memory, overrides);
    if (affected.empty()) continue;
    Clue clue = updates.clue(Kind::update, affected);
    Finding& finding = clue.finding;
    const Update& first = *affected.weights.front();
    std::tie(finding.place.site, finding.place.tensor) = std::pair(first.site, first.name);
    const int64_t others = std::ssize(affected.weights) - 1;
    finding.message =
        fmt::format("{} {} updated in {}, but {} in {}", first.full_name(),
                    others > 0 ? fmt::format("and {} are", counted(others, "other weight")) : "is",
                    in_b ? "A" : "B", frozen ? "frozen" : "held by no optimizer",
                    in_b ? updates.name_b(affected) : "A");
    finding.advice = frozen ? "Check what sets requires_grad."
                            : "Check which parameters the optimizer is given, and make it after "
                              "anything that replaces them.";
    return clue;
  }
  return std::nullopt;
}

}  // namespace rankscope::analysis
