#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"
#include "viewer/gui/data/inspect/batch_share.h"
#include "viewer/gui/data/inspect/grid.h"

namespace rankscope::inspect {
namespace {

using analysis::counted;
using analysis::Event;
using analysis::Token;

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

std::optional<Lane> mask_lane(const std::vector<Slot>& slots,
                              const std::vector<BatchShare>& shares) {
  std::map<int64_t, std::string> invalid;
  std::map<int64_t, std::string> totals;
  for (const BatchShare& share : shares) {
    for (const Event& mask : share.all(trace::tensor_names::loss_mask)) {
      const trace::Fingerprint& print = mask.fingerprint();
      totals.try_emplace(
          mask.rank(),
          fmt::format("{} of {} count", print.count() - print.zero_count(), print.count()));
      if (is_valid_mask(mask)) continue;
      invalid.try_emplace(mask.rank(), fmt::format("{} to {} at {}", number_text(print.min()),
                                                   number_text(print.max()), mask.record->site()));
    }
  }
  Lane lane = lane_of("Loss mask", slots.size(), [&](size_t i) -> std::optional<Span> {
    const Slot& slot = slots[i];
    if (slot.mask ? *slot.mask != 0 && *slot.mask != 1
                  : !slot.padding && invalid.contains(slot.rank))
      return Span{.ink = Ink::wrong, .text = "not 0 or 1", .rank = slot.rank};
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
  for (const auto& [rank, range] : invalid) {
    lane.summary += fmt::format("; on rank {} the mask spans {}", rank, range);
  }
  return lane;
}

Lane split_lane(const std::vector<Slot>& slots, const std::vector<BatchShare>& shares) {
  std::map<int64_t, int64_t> places;
  std::map<int64_t, int64_t> counting;
  for (const BatchShare& share : shares) places.emplace(share.rank_step->rank(), places.size());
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

}  // namespace

void add_lanes(BatchStrip& strip, const std::vector<BatchShare>& shares,
               const std::vector<size_t>& starts) {
  const std::vector<Slot>& slots = strip.slots;
  strip.lanes.push_back(sequence_lane(slots, starts));
  std::map<std::vector<int64_t>, analysis::Ranks> declared;
  for (const BatchShare& share : shares) {
    if (const auto offsets = share.offsets(trace::tensor_names::cu_seqlens)) {
      analysis::add_rank(declared[*offsets], share.rank_step->rank());
    }
  }
  for (const auto& [offsets, ranks] : declared) {
    strip.lanes.push_back(offsets_lane(slots, offsets, ranks, ranks.size() == shares.size()));
  }
  if (auto lane = mask_lane(slots, shares)) strip.lanes.push_back(std::move(*lane));
  if (shares.size() > 1) strip.lanes.push_back(split_lane(slots, shares));
  const auto vocabulary = analysis::find_integer(shares.front().rank_step->header().config(),
                                                 trace::config_keys::vocab_size);
  if (auto lane = vocabulary ? vocabulary_lane(slots, *vocabulary) : std::nullopt) {
    strip.lanes.push_back(std::move(*lane));
  }
}

}  // namespace rankscope::inspect
