#include "viewer/inspect/batch.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "viewer/analysis/explain/batch.h"
#include "viewer/analysis/whole_values.h"
#include "viewer/analysis/words.h"
#include "viewer/inspect/grid.h"
#include "viewer/inspect/slices.h"

namespace rankscope::inspect {
namespace {

using analysis::counted;
using analysis::Event;
using analysis::Token;
using trace::Record;

constexpr uint64_t most_slots = uint64_t{1} << 21;

// Under the trainer's name, where a model's keyword is another.
std::string_view plain_name(std::string_view name) {
  if (name == "input_ids") return "tokens";
  return name == "position_ids" ? "positions" : name;
}

bool is_tokens(const Record& record) { return plain_name(record.tensor().name()) == "tokens"; }

// What one rank recorded of one microbatch.
struct Share {
  const analysis::Timeline* timeline = nullptr;
  int64_t microbatch = 0;

  [[nodiscard]] std::vector<Event> all(std::string_view name) const {
    std::vector<Event> found;
    for (const Record& record : timeline->records()) {
      if (record.has_tensor() && record.microbatch() == microbatch &&
          plain_name(record.tensor().name()) == name) {
        found.push_back({timeline, &record});
      }
    }
    return found;
  }

  // Of the first tensor of that name that has `count` values.
  [[nodiscard]] std::vector<double> values(std::string_view name, size_t count) const {
    for (const Event& event : all(name)) {
      std::vector<double> values = analysis::piece_values(event, {most_slots}).values;
      if (values.size() == count) return values;
    }
    return {};
  }

  // The last is the one that a kernel was given.
  [[nodiscard]] std::optional<std::vector<int64_t>> offsets(std::string_view name) const {
    const std::vector<Event> events = all(name);
    if (events.empty()) return std::nullopt;
    if (events.back().tensor().has_fingerprint() && events.back().fingerprint().count() == 0) {
      return std::vector<int64_t>();
    }
    return timeline->integers(*events.back().record);
  }
};

bool is_valid(const Event& mask) {
  return analysis::count_non_finite(mask.tensor()) == 0 && analysis::is_binary(mask.fingerprint());
}

// Only integers keep their values at the fingerprint level. Then the labels stand in for the mask,
// if they count as many tokens as it does.
void mark_counted(std::vector<Slot>& slots, const std::vector<Event>& masks) {
  const auto labelled = [](const Slot& slot) { return !slot.padding && slot.label >= 0; };
  const auto valid = std::ranges::find_if(masks, is_valid);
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
std::vector<Slot> slots_of(const Share& share) {
  const Event tokens = share.all("tokens").front();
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
  const std::vector<double> labels = share.values("labels", keys.size());
  const std::vector<double> positions = share.values("positions", keys.size());
  const std::vector<double> attended = share.values("attention_mask", keys.size());
  const std::vector<Event> masks = share.all("loss_mask");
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

// Joins neighbours for which `span_of(index)` gives the same.
template <typename SpanOf>
Lane lane_of(std::string name, size_t slots, const SpanOf& span_of) {
  Lane lane{.name = std::move(name)};
  for (size_t i = 0; i < slots; ++i) {
    std::optional<Span> next = span_of(i);
    if (!next) continue;
    if (Span* last = lane.spans.empty() ? nullptr : &lane.spans.back();
        last != nullptr && last->end == i && last->ink == next->ink &&
        last->series == next->series && last->text == next->text) {
      ++last->end;
      continue;
    }
    next->begin = i;
    next->end = i + 1;
    lane.spans.push_back(std::move(*next));
  }
  return lane;
}

int64_t slots_in(const Lane& lane, Ink ink) {
  size_t count = 0;
  for (const Span& span : lane.spans) count += span.ink == ink ? span.end - span.begin : 0;
  return static_cast<int64_t>(count);
}

Lane sequence_lane(const std::vector<Slot>& slots, const std::vector<size_t>& starts) {
  Lane lane = lane_of("Sequences", slots.size(), [&](size_t i) {
    if (slots[i].padding) return Span{.ink = Ink::padding, .text = "padding"};
    return Span{.series = std::ranges::upper_bound(starts, i) - starts.begin() - 1};
  });
  for (Span& span : lane.spans) {
    if (span.ink == Ink::series) span.text = counted(span.end - span.begin, "token");
  }
  const int64_t padding = slots_in(lane, Ink::padding);
  lane.summary = fmt::format("{}, {} and {} padding", counted(std::ssize(starts), "sequence"),
                             counted(slots_in(lane, Ink::series), "token"),
                             padding == 0 ? "no" : analysis::with_commas(padding) + " of");
  return lane;
}

// The sequences that a kernel would see. Offsets count the real tokens.
Lane offsets_lane(const std::vector<Slot>& slots, const std::vector<int64_t>& offsets,
                  const analysis::Ranks& ranks, bool on_all) {
  int64_t token = -1;
  const bool sorted = std::ranges::is_sorted(offsets);
  Lane lane =
      lane_of(on_all ? "cu_seqlens" : "cu_seqlens, " + analysis::name_ranks(ranks), slots.size(),
              [&](size_t i) -> std::optional<Span> {
                if (slots[i].padding) return std::nullopt;
                ++token;
                const auto next = sorted ? std::ranges::upper_bound(offsets, token) : offsets.end();
                if (next == offsets.begin() || next == offsets.end()) {
                  return Span{.ink = Ink::wrong, .text = "in no sequence", .rank = ranks[0]};
                }
                return Span{.series = next - offsets.begin() - 1,
                            .text = fmt::format("{} to {}", next[-1], next[0]),
                            .rank = ranks[0]};
              });
  const auto shown = std::span(offsets).first(std::min<size_t>(offsets.size(), 12));
  lane.summary =
      fmt::format("[{}{}]", fmt::join(shown, ", "), shown.size() < offsets.size() ? ", ..." : "");
  return lane;
}

std::optional<Lane> mask_lane(const std::vector<Slot>& slots, const std::vector<Share>& shares) {
  std::map<int64_t, std::string> spoilt;
  std::map<int64_t, std::string> totals;
  for (const Share& share : shares) {
    for (const Event& mask : share.all("loss_mask")) {
      const trace::Fingerprint& print = mask.fingerprint();
      totals.try_emplace(
          mask.rank(),
          fmt::format("{} of {} count", print.count() - print.zero_count(), print.count()));
      if (is_valid(mask)) continue;
      spoilt.try_emplace(mask.rank(), fmt::format("{} to {} at {}", number_text(print.min()),
                                                  number_text(print.max()), mask.record->site()));
    }
  }
  Lane lane = lane_of("Loss mask", slots.size(), [&](size_t i) -> std::optional<Span> {
    const Slot& slot = slots[i];
    if (slot.mask && *slot.mask != 0 && *slot.mask != 1) {
      return Span{.ink = Ink::wrong, .text = "not 0 or 1", .rank = slot.rank};
    }
    if (!slot.mask && !slot.padding && spoilt.contains(slot.rank)) {
      return Span{.ink = Ink::wrong, .text = "not 0 or 1", .rank = slot.rank};
    }
    if (slot.counts) {
      return *slot.counts ? Span{.ink = Ink::counted, .text = "counted"}
                          : Span{.ink = Ink::ignored, .text = "ignored"};
    }
    if (!totals.contains(slot.rank)) return std::nullopt;
    return Span{.ink = Ink::unknown, .text = totals.at(slot.rank), .rank = slot.rank};
  });
  if (lane.spans.empty()) return std::nullopt;
  lane.summary = slots_in(lane, Ink::unknown) > 0
                     ? "--level full records which tokens count"
                     : counted(std::ranges::count(slots, true, &Slot::counts), "counted token");
  for (const auto& [rank, range] : spoilt) {
    lane.summary += fmt::format("; on rank {} the mask spans {}", rank, range);
  }
  return lane;
}

Lane split_lane(const std::vector<Slot>& slots, const std::vector<Share>& shares) {
  std::map<int64_t, int64_t> places;
  std::map<int64_t, int64_t> counting;
  for (const Share& share : shares) places.emplace(share.timeline->rank(), places.size());
  Lane lane = lane_of("CP split", slots.size(), [&](size_t i) {
    const Slot& slot = slots[i];
    counting[slot.rank] += slot.counts.value_or(!slot.padding) ? 1 : 0;
    return Span{
        .series = places[slot.rank], .text = fmt::format("rank {}", slot.rank), .rank = slot.rank};
  });
  analysis::Ranks ranks;
  analysis::Ranks idle;
  for (const auto& [rank, place] : places) ranks.push_back(rank);
  for (const auto& [rank, count] : counting) {
    if (count == 0) idle.push_back(rank);
  }
  lane.summary = analysis::name_ranks(ranks);
  if (!idle.empty()) lane.summary += "; no counted token on " + analysis::name_ranks(idle);
  return lane;
}

std::optional<Lane> vocabulary_lane(const std::vector<Slot>& slots, int64_t vocabulary) {
  Lane lane = lane_of("Token ids", slots.size(), [&](size_t i) -> std::optional<Span> {
    const Slot& slot = slots[i];
    if (slot.padding || !slot.id || (*slot.id >= 0 && *slot.id < vocabulary)) return std::nullopt;
    return Span{.ink = Ink::wrong, .text = fmt::to_string(*slot.id), .rank = slot.rank};
  });
  if (lane.spans.empty()) return std::nullopt;
  lane.summary =
      fmt::format("{} outside the vocabulary of {}", counted(slots_in(lane, Ink::wrong), "id"),
                  analysis::with_commas(vocabulary));
  const Span& first = lane.spans.front();
  lane.summary += fmt::format(": {} at position {}{}", first.text,
                              Token::from_key(slots[first.begin].key).position,
                              lane.spans.size() > 1 ? ", ..." : "");
  return lane;
}

void add_lanes(BatchStrip& strip, const std::vector<Share>& shares,
               const std::vector<size_t>& starts) {
  const std::vector<Slot>& slots = strip.slots;
  strip.lanes.push_back(sequence_lane(slots, starts));
  std::map<std::vector<int64_t>, analysis::Ranks> declared;
  for (const Share& share : shares) {
    if (const auto offsets = share.offsets("cu_seqlens")) {
      analysis::add_rank(declared[*offsets], share.timeline->rank());
    }
  }
  for (const auto& [offsets, ranks] : declared) {
    strip.lanes.push_back(offsets_lane(slots, offsets, ranks, ranks.size() == shares.size()));
  }
  if (auto lane = mask_lane(slots, shares)) strip.lanes.push_back(std::move(*lane));
  if (shares.size() > 1) strip.lanes.push_back(split_lane(slots, shares));
  const auto vocabulary =
      analysis::find_integer(shares.front().timeline->header().config(), "vocab_size");
  if (auto lane = vocabulary ? vocabulary_lane(slots, *vocabulary) : std::nullopt) {
    strip.lanes.push_back(std::move(*lane));
  }
}

// The rank itself if it can, and otherwise the first that recorded token ids.
std::optional<Event> find_tokens(const analysis::Step& step, std::optional<int64_t> rank,
                                 std::optional<int64_t> microbatch) {
  std::optional<Event> best;
  const auto distance = [&](const Event& event) {
    return std::pair(event.rank() != rank, event.record->microbatch() != microbatch);
  };
  for (const analysis::Timeline& timeline : step.timelines) {
    for (const Record& record : timeline.records()) {
      const Event event{&timeline, &record};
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
  constexpr std::string_view names[] = {"tokens",     "labels",           "positions",
                                        "loss_mask",  "attention_mask",   "documents",
                                        "cu_seqlens", "cu_seqlens_padded"};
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
    const trace::Group* group = header == nullptr ? nullptr : analysis::find_group(*header, "cp");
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
  for (const Record& record : tokens->timeline->records()) {
    if (is_tokens(record)) analysis::add_rank(strip.microbatches, record.microbatch());
  }
  const bool keyed = analysis::has_tokens(tokens->tensor().placement());
  std::vector<Share> shares;
  std::vector<std::vector<Slot>> local;
  analysis::Ranks ranks;
  for (const analysis::Timeline& timeline : group.timelines) {
    const Share share{&timeline, strip.microbatch};
    if (share.all("tokens").empty() || (!keyed && &timeline != tokens->timeline)) continue;
    shares.push_back(share);
    local.push_back(slots_of(share));
    analysis::add_rank(ranks, timeline.rank());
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
