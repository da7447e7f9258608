#include "viewer/gui/data/inspect/batch.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"
#include "viewer/gui/data/inspect/batch_share.h"
#include "viewer/gui/data/inspect/grid.h"
#include "viewer/gui/data/inspect/slices.h"
#include "viewer/model/whole_values.h"

namespace rankscope::inspect {
namespace {

using analysis::Event;
using analysis::Token;
using trace::Record;

bool is_tokens(const Record& record) {
  return plain_name(record.tensor().name()) == trace::tensor_names::tokens;
}

// Only integers keep their values at the fingerprint level. Then the labels stand in for the mask,
// if they count as many tokens as it does.
void mark_counted(std::vector<Slot>& slots, const std::vector<Event>& masks) {
  const auto labelled = [](const Slot& slot) { return !slot.padding && slot.label >= 0; };
  const auto valid = std::ranges::find_if(masks, is_valid_mask);
  const trace::Fingerprint& print =
      valid == masks.end() ? trace::Fingerprint::default_instance() : valid->fingerprint();
  const uint64_t ones = print.count() - print.zero_count();
  const bool by_labels =
      print.count() == 0 || std::cmp_equal(std::ranges::count_if(slots, labelled), ones);
  for (Slot& slot : slots) {
    if (slot.mask) {
      slot.counts = *slot.mask != 0;
    } else if (slot.label && by_labels) {
      slot.counts = labelled(slot);
    } else if (print.count() > 0 && (ones == 0 || ones == print.count())) {
      slot.counts = ones > 0 && !slot.padding;
    }
  }
}

// In the rank's own order. Without a placement, each row is a sample.
std::vector<Slot> slots_of(const BatchShare& share) {
  const Event tokens = share.all(trace::tensor_names::tokens).front();
  const trace::Placement& placement = tokens.tensor().placement();
  const analysis::WholeValues ids = analysis::piece_values(tokens, {most_slots});
  std::vector<int64_t> keys;
  if (analysis::has_tokens(placement) && analysis::whole_columns(placement) == 1) {
    keys = analysis::row_keys(placement);
  } else {
    for (size_t i = 0; i < ids.values.size(); ++i) {
      keys.push_back(
          Token{0, static_cast<int64_t>(i / ids.columns), static_cast<int64_t>(i % ids.columns)}
              .key());
    }
  }
  if (keys.size() > most_slots) return {};
  const std::vector<double> labels = share.values(trace::tensor_names::labels, keys.size());
  const std::vector<double> positions = share.values(trace::tensor_names::positions, keys.size());
  const std::vector<double> attended =
      share.values(trace::tensor_names::attention_mask, keys.size());
  const std::vector<Event> masks = share.all(trace::tensor_names::loss_mask);
  const std::vector<double> mask = masks.empty()
                                       ? std::vector<double>()
                                       : analysis::piece_values(masks.back(), {most_slots}).values;
  std::vector<Slot> slots(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto integer = [&](const std::vector<double>& values) -> std::optional<int64_t> {
      if (values.size() != keys.size() || !(std::abs(values[i]) < 9e18)) return std::nullopt;
      return static_cast<int64_t>(values[i]);
    };
    slots[i] = {keys[i],
                tokens.rank(),
                keys[i] < 0 || integer(attended) == 0,
                integer(ids.values),
                integer(labels),
                integer(positions)};
    if (mask.size() == keys.size()) slots[i].mask = mask[i];
  }
  mark_counted(slots, masks);
  return slots;
}

// Padding has no key. It goes after the sequence of the token that precedes it on its rank.
std::vector<Slot> undo_split(const std::vector<std::vector<Slot>>& shares,
                             std::vector<size_t>& starts) {
  std::map<int64_t, const Slot*> real;
  for (const std::vector<Slot>& share : shares) {
    for (const Slot& slot : share) {
      if (slot.key >= 0) real.emplace(slot.key, &slot);
    }
  }
  std::map<int64_t, std::vector<const Slot*>> sequences;
  const Slot* previous = nullptr;
  for (const auto& [key, slot] : real) {
    const bool continues = previous != nullptr &&
                           Token::from_key(key).sample == Token::from_key(previous->key).sample &&
                           (slot->padding || !slot->position || !previous->position ||
                            *slot->position == *previous->position + 1);
    if (!continues) sequences[key];
    sequences.rbegin()->second.push_back(slot);
    previous = slot;
  }
  if (sequences.empty()) sequences[0];
  // A zigzag split gives a sequence's end to the first rank.
  for (const std::vector<Slot>& share : std::ranges::reverse_view(shares)) {
    auto sequence = sequences.begin();
    for (const Slot& slot : share) {
      if (slot.key >= 0) sequence = std::prev(sequences.upper_bound(slot.key));
      if (slot.key < 0) sequence->second.push_back(&slot);
    }
  }
  std::vector<Slot> slots;
  for (const auto& [first, members] : sequences) {
    starts.push_back(slots.size());
    for (const Slot* slot : members) slots.push_back(*slot);
  }
  return slots;
}

// The rank itself if it can, and otherwise the first that recorded token ids.
std::optional<Event> find_tokens(const analysis::Step& step, std::optional<int64_t> rank,
                                 std::optional<int64_t> microbatch) {
  std::optional<Event> best;
  const auto distance = [&](const Event& event) {
    return std::pair(event.rank() != rank, event.record->microbatch() != microbatch);
  };
  for (const analysis::RankStep& rank_step : step.rank_steps) {
    for (const Record& record : rank_step.records()) {
      const Event event{&rank_step, &record};
      if (is_tokens(record) && (!best || distance(event) < distance(*best))) best = event;
    }
  }
  return best;
}

}  // namespace

std::string Slot::describe() const {
  const Token token = Token::from_key(key);
  std::string text = key < 0 ? "Padding"
                             : fmt::format("Sample {}, position {}{}", token.sample, token.position,
                                           padding ? " (padding)" : "");
  text += fmt::format(", on rank {}", rank);
  if (id) text += fmt::format("\nToken id {}", *id);
  if (label) text += fmt::format("\nLabel {}", *label);
  if (position) text += fmt::format("\nPosition id {}", *position);
  if (mask) text += "\nLoss mask " + number_text(*mask);
  return text;
}

bool describes_batch(std::string_view name) {
  constexpr std::string_view names[] = {
      trace::tensor_names::tokens,         trace::tensor_names::labels,
      trace::tensor_names::positions,      trace::tensor_names::loss_mask,
      trace::tensor_names::attention_mask, trace::tensor_names::documents,
      trace::tensor_names::cu_seqlens,     trace::tensor_names::cu_seqlens_padded};
  return std::ranges::find(names, plain_name(name)) != std::end(names);
}

BatchStrip load_batch(const Source& source, int64_t step, std::optional<int64_t> rank,
                      std::optional<int64_t> microbatch, const Effort& effort) {
  const analysis::Run run(*source.reader, source.attempt);
  const Slice slice{
      .keep = [](const Record& record) { return describes_batch(record.tensor().name()); },
      .values = true};
  const auto load_group = [&](int64_t member) {
    const trace::Header* header = run.header_of(member);
    const trace::Group* group =
        header == nullptr ? nullptr : analysis::find_group(*header, trace::dimensions::cp);
    analysis::Ranks ranks{member};
    if (group != nullptr) {
      for (const uint32_t other : group->ranks()) analysis::add_rank(ranks, other);
    }
    return std::pair(load_slice(run, processes_of(run, ranks), step, slice, effort), ranks);
  };
  auto [group, members] = load_group(rank.value_or(0));
  std::optional<Event> tokens = find_tokens(group, rank, microbatch);
  if (!tokens) {
    const analysis::Step others =
        load_slice(run, affordable_processes(run, step, rank, effort.bytes), step,
                   {.keep = is_tokens}, effort);
    if (const auto elsewhere = find_tokens(others, rank, microbatch)) {
      std::tie(group, members) = load_group(elsewhere->rank());
      tokens = find_tokens(group, elsewhere->rank(), microbatch);
    }
  }
  if (!tokens) {
    return {.problem = fmt::format("Step {} has no tensor named tokens or input_ids, so its batch "
                                   "cannot be drawn.",
                                   step)};
  }

  BatchStrip strip{.microbatch = tokens->record->microbatch()};
  for (const Record& record : tokens->rank_step->records()) {
    if (is_tokens(record)) analysis::add_rank(strip.microbatches, record.microbatch());
  }
  const bool keyed = analysis::has_tokens(tokens->tensor().placement());
  std::vector<BatchShare> shares;
  std::vector<std::vector<Slot>> local;
  analysis::Ranks ranks;
  for (const analysis::RankStep& rank_step : group.rank_steps) {
    const BatchShare share{&rank_step, strip.microbatch};
    if (share.all(trace::tensor_names::tokens).empty() ||
        (!keyed && &rank_step != tokens->rank_step))
      continue;
    shares.push_back(share);
    local.push_back(slots_of(share));
    analysis::add_rank(ranks, rank_step.rank());
  }
  std::vector<size_t> starts;
  strip.slots = undo_split(local, starts);
  if (strip.slots.empty()) return {.problem = "The trace does not hold this batch's token ids."};
  add_lanes(strip, shares, starts);
  strip.caption = fmt::format("Step {}, microbatch {}, on {}", step, strip.microbatch,
                              analysis::name_ranks(ranks));
  strip.absent = analysis::without(members, ranks);
  return strip;
}

}  // namespace rankscope::inspect
