#include <algorithm>
#include <iterator>
#include <map>

#include "viewer/gui/data/timeline/picture.h"
#include "viewer/gui/data/timeline/store.h"

namespace rankscope::timeline {
namespace {

// A box needs this many columns to stand alone.
constexpr double narrowest_box = 3;

Time shortest_box(const View& view) {
  return std::max<Time>(view.time_of(narrowest_box) - view.time.begin, 1);
}

// Appends boxes for things that are in order and do not overlap. Each search skips a box's width.
template <typename Thing, typename TimeOf, typename SpanOf>
void fold(const View& view, const std::vector<Thing>& things, const TimeOf& time_of,
          const SpanOf& span_of, std::vector<Box>& boxes) {
  const Time least = shortest_box(view);
  auto at = std::ranges::partition_point(
      things, [&](const Thing& one) { return time_of(one).end < view.time.begin; });
  while (at != things.end() && time_of(*at).begin <= view.time.end) {
    Box box{time_of(*at), span_of(*at)};
    const Time limit = box.time.begin + least;
    auto next = at + 1;
    if (box.time.end < limit) {
      next = std::partition_point(next, things.end(),
                                  [&](const Thing& one) { return time_of(one).end < limit; });
      box.time.end = time_of(*(next - 1)).end;
      box.count = next - at;
    }
    Box* last = boxes.empty() ? nullptr : &boxes.back();
    if (box.count > 1 && last != nullptr && last->count > 1 &&
        box.time.begin - last->time.end < least / 3) {
      last->time.end = box.time.end;
      last->count += box.count;
    } else {
      boxes.push_back(box);
    }
    at = next;
  }
}

using RowsByPlace = std::map<std::pair<Lane, uint32_t>, Flame::Row>;

void add_boxes(const View& view, const Slice& slice, Flame& flame, RowsByPlace* rows) {
  if (rows == nullptr) {
    fold(
        view, slice.segments, [](const Segment& one) { return one.time; },
        [&](const Segment& one) { return &slice.spans[one.span]; }, flame.work);
    return;
  }
  const auto time_of = [&](uint32_t i) { return slice.spans[i].time; };
  const auto span_of = [&](uint32_t i) { return &slice.spans[i]; };
  for (const Slice::Row& row : slice.rows) {
    Flame::Row& shown = (*rows)[{row.lane, row.depth}];
    shown.lane = row.lane;
    fold(view, row.spans, time_of, span_of, shown.boxes);
    for (const std::vector<uint32_t>& marked : row.marked) {
      std::vector<Box> boxes;
      fold(view, marked, time_of, span_of, boxes);
      std::ranges::copy_if(boxes, std::back_inserter(shown.marked), [&](const Box& box) {
        return box.count > 1 || box.time.length() < shortest_box(view);
      });
    }
  }
}

}  // namespace

std::vector<Flame> picture_flames(const Model& model, const View& view, int64_t first_rank,
                                  int64_t ranks, bool nested) {
  Store& store = model.store();
  const auto snapshot = store.snapshot();
  std::vector<size_t> pages;
  double cache_share = 0;
  for (size_t number = 0; number < snapshot->pages.size(); ++number) {
    if (!snapshot->pages[number].time.meets(view.time)) continue;
    pages.push_back(number);
    cache_share += store.cache_share(number, ranks);
  }
  // Where a page is only a few boxes wide, they would show nothing that the bands do not.
  const bool too_wide = (cache_share > most_cache_share / 2 && std::ssize(pages) * ranks > 2) ||
                        std::ssize(pages) * 32 > view.columns + 64;
  std::vector<Flame> flames(ranks, Flame{.too_wide = too_wide});
  if (too_wide) return flames;

  std::vector<RowsByPlace> rows(ranks);
  for (const size_t page : pages) {
    std::vector<SlicePointer> slices = store.peek(page, first_rank, ranks);
    for (size_t i = 0; i < slices.size(); ++i) {
      flames[i].complete = flames[i].complete && slices[i];
      if (!slices[i]) continue;
      add_boxes(view, *slices[i], flames[i], nested ? &rows[i] : nullptr);
      flames[i].slices.push_back(std::move(slices[i]));
    }
  }
  for (size_t i = 0; i < flames.size(); ++i) {
    std::erase_if(flames[i].work, [](const Box& box) { return box.count > 1; });
    // A few rows keep their places while empty; a deep stack's would push the rest out of sight.
    constexpr size_t few_rows = 6;
    for (auto& [place, row] : rows[i]) {
      if (!row.boxes.empty() || rows[i].size() <= few_rows)
        flames[i].rows.push_back(std::move(row));
    }
  }
  return flames;
}

}  // namespace rankscope::timeline
