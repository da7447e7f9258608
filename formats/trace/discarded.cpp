#include "formats/trace/discarded.h"

#include <algorithm>
#include <utility>

#include "formats/trace/retention.h"

namespace rankscope::trace {
namespace {

bool lies_between_ranges(const Discarded& discarded, const ChunkSummary& chunk) {
  bool before = false;
  bool after = false;
  for (const StreamRange& range : discarded.streams()) {
    if (range.stream() != chunk.stream()) continue;
    if (range.begin() < chunk.stream_end() && chunk.stream_begin() < range.end()) return false;
    (range.begin() < chunk.stream_begin() ? before : after) = true;
  }
  return before && after;
}

// The chunk for whose sake Retention spared some steps of the middle, or null.
const ChunkSummary* spared_chunk(const Process& process) {
  const Discarded& discarded = process.header.discarded();
  const ChunkSummary* first = nullptr;
  for (const ChunkSummary& chunk : process.chunks) {
    if ((chunk.anomalies() & alarming_anomalies) == 0 ||
        chunk.first_step() <= discarded.first_step())
      continue;
    if (first == nullptr || chunk.first_step() < first->first_step()) first = &chunk;
  }
  if (first == nullptr || !lies_between_ranges(discarded, *first)) return nullptr;
  return first->last_step() < discarded.last_step() ? first : nullptr;
}

}  // namespace

void StepSpans::add(StepSpan span) {
  if (span.first < 0 || span.last < span.first) return;
  const auto begin = std::ranges::lower_bound(spans_, span.first - 1, {}, &StepSpan::last);
  auto end = begin;
  for (; end != spans_.end() && end->first - 1 <= span.last; ++end) {
    span = {std::min(span.first, end->first), std::max(span.last, end->last)};
  }
  if (end - begin == 1) {
    *begin = span;
  } else {
    spans_.insert(spans_.erase(begin, end), span);
  }
}

bool StepSpans::overlaps(StepSpan span) const {
  const auto at = std::ranges::lower_bound(spans_, span.first, {}, &StepSpan::last);
  return at != spans_.end() && at->first <= span.last;
}

StepSpans discarded_steps(const Process& process) {
  StepSpans steps;
  const Discarded& discarded = process.header.discarded();
  if (!process.header.has_discarded() || discarded.first_step() < 0) return steps;
  if (const ChunkSummary* spared = spared_chunk(process)) {
    steps.add({discarded.first_step(), spared->first_step() - spared_steps_before - 1});
    steps.add({spared->last_step() + 1, discarded.last_step()});
  } else {
    steps.add({discarded.first_step(), discarded.last_step()});
  }
  return steps;
}

std::vector<StreamRange> unannounced(const Discarded& discarded, const StreamRange& range) {
  std::vector<std::pair<uint64_t, uint64_t>> announced{{range.end(), range.end()}};
  for (const StreamRange& other : discarded.streams()) {
    if (other.stream() == range.stream() && other.begin() < std::min(other.end(), range.end()))
      announced.emplace_back(other.begin(), other.end());
  }
  std::ranges::sort(announced);
  std::vector<StreamRange> rest;
  uint64_t reached = range.begin();
  for (const auto& [begin, end] : announced) {
    if (begin > reached) {
      StreamRange& part = rest.emplace_back(range);
      part.set_begin(reached);
      part.set_end(begin);
    }
    reached = std::max(reached, end);
  }
  return rest;
}

}  // namespace rankscope::trace
