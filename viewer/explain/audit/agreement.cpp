#include "viewer/explain/audit/agreement.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "formats/trace/conventions.h"
#include "viewer/explain/clues.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/events.h"

namespace rankscope::analysis {
namespace {

template <typename Key>
Sides sides_by(const StepView& view, std::vector<Event> events, const Key& key) {
  return largest_first(group_events(view, std::move(events), key));
}

Ranks ranks_in(const Sides& sides) {
  Ranks all;
  for (const std::vector<Event>& side : sides) add_ranks(all, ranks_of(side));
  return all;
}

// Settings are there before any weight differs by them.
uint64_t time_of_first_update(const StepView& view) {
  uint64_t time = UINT64_MAX;
  for (const Update& update : updates_of(view.assembly)) {
    if (update.result == nullptr) continue;
    for (const Event& copy : update.result->copies())
      time = std::min(time, view.causality.time_of(copy) - 1);
  }
  return time;
}

Clue describe_setting(const StepView& view, const Update& update, const std::string& key,
                      const Sides& sides) {
  const Event& first = sides.back().front();
  Clue clue{{.kind = Kind::update,
             .place = {.step = view.step.number, .phase = Phase::optimizer, .site = "optimizer"}},
            time_of_first_update(view)};
  const auto said = [&](const Event& piece) {
    return text_of(*find_value(settings_of(piece), key));
  };
  Finding& finding = clue.finding;
  finding.message = fmt::format(
      "The optimizer's {} differs between ranks that update {}: {} on {}, and {} on {}",
      key == trace::scope_keys::lr              ? "learning rate"
      : key == trace::scope_keys::grad_factor   ? "clipping"
      : key == trace::scope_keys::update_number ? "state, by its count of updates,"
                                                : key,
      update.full_name(), said(sides.front().front()), name_ranks(ranks_of(sides.front())),
      said(first), name_ranks(ranks_of(sides.back())));
  finding.evidence = {{"setting", key}};
  finding.advice = "Step the scheduler, and load the optimizer's state, on every rank alike.";
  blame_outvoted(sides, finding);
  return clue;
}

// The buffer of that rank as the step ends, or else this one, which then has not changed.
uint64_t final_hash(const StepView& view, const WholeTensor& buffer, const Event& copy) {
  TensorKey key = buffer.key;
  key.phase = Phase::optimizer;
  if (const WholeTensor* later = view.assembly.find(key)) {
    for (const Event& one : later->copies()) {
      if (one.rank() == copy.rank()) return one.fingerprint().hash();
    }
  }
  return copy.fingerprint().hash();
}

bool looks_drawn(const trace::Fingerprint& print) {
  return print.count() >= 64 && print.min() < 0 && print.max() > 0 &&
         2 * print.zero_count() < print.count();
}

}  // namespace

std::optional<Clue> find_differing_settings(const StepView& view, std::span<const Update> updates) {
  for (const Update& update : updates) {
    const WholeTensor* result = update.result;
    // Unplaced weights may be each rank's own. Equal copies have had the same update.
    if (result == nullptr || result->is_local() || result->pending ||
        (result->shards.size() == 1 && result->shards.front().copies_agree()))
      continue;
    std::vector<Event> pieces;
    for (const Shard& shard : result->shards) {
      const auto end = shard.copies_agree() ? shard.copies.begin() + 1 : shard.copies.end();
      std::copy_if(shard.copies.begin(), end, std::back_inserter(pieces),
                   [](const Event& piece) { return piece.fingerprint().count() > 0; });
    }
    if (pieces.empty()) continue;
    const Attributes& settings = settings_of(pieces.front());
    for (const Event& piece : pieces) {
      for (const trace::Attribute& setting : settings_of(piece)) {
        const std::string& key = setting.key();
        if (setting.has_text() ||
            find_value(settings, key).value_or(value_of(setting)) == value_of(setting))
          continue;
        std::vector<Event> stating;
        std::ranges::copy_if(result->copies(), std::back_inserter(stating), [&](const Event& copy) {
          return find_value(settings_of(copy), key).has_value();
        });
        const auto value = [&](const Event& copy) { return find_value(settings_of(copy), key); };
        return describe_setting(view, update, key, sides_by(view, std::move(stating), value));
      }
    }
  }
  return std::nullopt;
}

std::optional<Clue> find_differing_buffer(const StepView& view) {
  if (!view.step.finished()) return std::nullopt;
  for (const auto& [key, buffer] : view.assembly.tensors()) {
    if (key.phase != Phase::none) break;
    // Integers often say which rank or experts these are.
    if (role_of(buffer) != trace::TENSOR_ROLE_BUFFER || buffer.pending ||
        epsilon_of(buffer.sample().dtype()) == 0)
      continue;
    std::map<uint32_t, std::vector<Event>> by_group;
    for (const Event& copy : buffer.copies()) {
      const trace::Group* group = find_group(copy.header(), trace::dimensions::dp);
      // One that the job writes to, or that DDP broadcasts, may begin as anything.
      if (group != nullptr && group->ranks_size() > 1 &&
          final_hash(view, buffer, copy) == copy.fingerprint().hash())
        by_group[group->ranks(0)].push_back(copy);
    }
    for (auto& [first, copies] : by_group) {
      const Sides sides = sides_by(view, std::move(copies),
                                   [](const Event& copy) { return copy.fingerprint().hash(); });
      if (sides.size() < 2) continue;
      Clue clue = clue_at(view, sides.back(), Kind::replica_mismatch);
      Finding& finding = clue.finding;
      finding.message = fmt::format("The buffer {} of {} differs between {}, which are replicas",
                                    key.name, key.site, name_ranks(ranks_in(sides)));
      for (const std::vector<Event>& side : {sides.front(), sides.back()}) {
        const trace::Fingerprint& print = side.front().fingerprint();
        finding.details.push_back(fmt::format("On {} it spans {:.3g} to {:.3g}.",
                                              name_ranks(ranks_of(side)), print.min(),
                                              print.max()));
      }
      finding.advice =
          "A checkpoint lacks buffers that are not persistent, and to_empty() leaves them "
          "unwritten. Compute them on every rank.";
      blame_outvoted(sides, finding);
      return clue;
    }
  }
  return std::nullopt;
}

std::optional<Clue> find_equal_shards(const StepView& view, std::span<const Update> updates,
                                      bool were_updated) {
  for (const Update& update : updates) {
    const WholeTensor* weight = were_updated ? update.weight() : update.before;
    if (weight == nullptr || update.result == nullptr || weight->is_local() || weight->pending ||
        weight->shards.size() < 2)
      continue;
    // The hash depends on where a shard lies, and these do not.
    const auto content = [](const Event& piece) {
      const trace::Fingerprint& print = piece.fingerprint();
      return std::tuple(print.count(), print.min(), print.max(), print.zero_count());
    };
    const Event& first = weight->first();
    const auto is_equal = [&](const Shard& shard) {
      const trace::Fingerprint& print = shard.first().fingerprint();
      const double squares = first.fingerprint().sum_of_squares();
      return content(shard.first()) == content(first) &&
             std::abs(print.sum_of_squares() - squares) <= 1e-6 * squares &&
             std::abs(print.sum() - first.fingerprint().sum()) <= 1e-4 * std::sqrt(squares);
    };
    if (!looks_drawn(first.fingerprint()) || !std::ranges::all_of(weight->shards, is_equal))
      continue;
    return Clue{
        {.kind = Kind::update,
         .severity = were_updated ? Severity::error : Severity::warning,
         .confidence = Confidence::likely,
         .place = {.step = view.run.steps().front(), .site = update.site, .tensor = update.name},
         .message =
             fmt::format("The {} shards of {} start equal{}", weight->shards.size(),
                         update.full_name(), were_updated ? ", and updates keep them so" : ""),
         .evidence = {{"holders", weight->holders()}},
         .advice = "Seed each shard by its place in the whole, or cut it from one whole tensor."},
        view.causality.time_of(first)};
  }
  return std::nullopt;
}

}  // namespace rankscope::analysis
