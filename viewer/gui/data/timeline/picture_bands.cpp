#include <algorithm>
#include <span>
#include <utility>

#include "viewer/gui/data/timeline/picture.h"
#include "viewer/gui/data/timeline/store.h"

namespace rankscope::timeline {
namespace {

constexpr int64_t most_sampled_ranks = 256;

// Of one band in one column.
struct Sum {
  float shares[3] = {};
  uint8_t marks = 0;
  uint8_t approximate_marks = 0;
};

// Sums the activity of bands of ranks by column.
class Canvas {
 public:
  Canvas(const View& view, int64_t first_rank, int64_t ranks, int64_t ranks_a_band)
      : view_(view),
        scale_(view.columns / static_cast<double>(view.time.length())),
        first_rank_(first_rank),
        ranks_(ranks),
        ranks_a_band_(ranks_a_band),
        bands_((ranks + ranks_a_band - 1) / ranks_a_band),
        sums_(bands_ * view.columns),
        unread_(view.columns) {}

  void add_unread(const Outline::Page& page) {
    if (page.time && page.time->meets(view_.time)) {
      const auto [first, end] = columns_of(*page.time);
      std::fill(unread_.begin() + first, unread_.begin() + end, true);
    }
    for (const RankMark& mark : page.marks) add_mark(mark, &Sum::approximate_marks);
  }

  void add_mark(const RankMark& mark, uint8_t Sum::* kind = &Sum::marks) {
    const int64_t index = mark.rank - first_rank_;
    if (index < 0 || index >= ranks_ || !mark.marked.time.meets(view_.time)) return;
    Sum* sums = &sums_[index / ranks_a_band_ * view_.columns];
    const auto [first, end] = columns_of(mark.marked.time);
    for (int column = first; column < end; ++column) sums[column].*kind |= mark.marked.marks;
  }

  // From the coarsest level whose bins are no wider than two columns.
  void add_survey(const Survey& survey, const std::vector<SlicePointer>& slices) {
    const double left = place_of(survey.time.begin);
    const double width = place_of(survey.time.end) - left;
    size_t level = 0;
    while (level + 1 < survey.levels.size() &&
           width <= 1.5 * static_cast<double>(survey.bins(level + 1)))
      ++level;
    const auto bins = static_cast<double>(survey.bins(level));
    const double bin_width = std::max(width / bins, 1e-9);
    const auto bin_at = [&](double column) {
      return static_cast<size_t>(std::clamp((column - left) / bin_width, 0.0, bins - 1));
    };
    for (size_t bin = bin_at(0); bin <= bin_at(view_.columns); ++bin) {
      const RankBin* cells = &survey.levels[level][bin * survey.ranks.size() + first_rank_];
      const double from = left + static_cast<double>(bin) * bin_width;
      for (int64_t band = 0; band < bands_; ++band) {
        uint32_t totals[3] = {};
        uint8_t marks = 0;
        for (int64_t i = band * ranks_a_band_; i < end_of(band); ++i) {
          if (!slices.empty() && slices[i]) continue;
          for (size_t kind = 0; kind < 3; ++kind) totals[kind] += cells[i].shares[kind];
          marks |= cells[i].marks;
        }
        if ((totals[0] | totals[1] | totals[2] | marks) == 0) continue;
        spread(band, from, from + bin_width, [&](Sum& sum, float part) {
          for (size_t kind = 0; kind < 3; ++kind)
            sum.shares[kind] += part * static_cast<float>(totals[kind]) * (1.0F / 255);
          sum.marks |= marks;
        });
      }
    }
  }

  // A band's colour is a mean, which some of its ranks give well enough. Marks come from all.
  void add_slices(const std::vector<SlicePointer>& slices) {
    const auto most = static_cast<size_t>(std::max<int64_t>(most_sampled_ranks / bands_, 2));
    std::vector<const Slice*> in_view;
    for (int64_t band = 0; band < bands_; ++band) {
      in_view.clear();
      for (int64_t i = band * ranks_a_band_; i < end_of(band); ++i) {
        const Slice* slice = slices[i].get();
        if (slice == nullptr || !slice->time || !slice->time->meets(view_.time)) continue;
        in_view.push_back(slice);
        for (const Marked& marked : slice->marked) add_mark({first_rank_ + i, marked});
      }
      const size_t count = std::min(in_view.size(), most);
      for (size_t i = 0; i < count; ++i) {
        add_activity(*in_view[(2 * i + 1) * in_view.size() / (2 * count)], band,
                     static_cast<float>(in_view.size()) / static_cast<float>(count));
      }
    }
  }

  void add_activity(const Slice& slice, int64_t band, float weight) {
    const auto first = std::ranges::partition_point(
        slice.segments, [&](const Segment& one) { return one.time.end <= view_.time.begin; });
    const auto end = std::partition_point(first, slice.segments.end(), [&](const Segment& one) {
      return one.time.begin < view_.time.end;
    });
    if (end - first > 4 * view_.columns) {
      // Marks are kept apart, so a sample loses nothing that matters.
      for (int column = 0; column < view_.columns; ++column) {
        if (const Segment* segment = slice.segment_at(view_.time_of(column + 0.5)))
          sums_[band * view_.columns + column].shares[static_cast<size_t>(segment->activity)] +=
              weight;
      }
    } else {
      for (const Segment& segment : std::span(first, end)) {
        spread(band, place_of(segment.time.begin), place_of(segment.time.end),
               [weight, kind = static_cast<size_t>(segment.activity)](Sum& sum, float part) {
                 sum.shares[kind] += weight * part;
               });
      }
    }
  }

  [[nodiscard]] std::vector<Band> finish(const Outline& outline, const Snapshot& snapshot) const {
    std::vector<Band> bands;
    for (int64_t number = 0; number < bands_; ++number) {
      const int64_t first = number * ranks_a_band_;
      Band& band = bands.emplace_back(Band{first_rank_ + first, end_of(number) - first});
      int64_t recorded = 0;
      for (int64_t rank = band.first_rank; rank < band.first_rank + band.ranks; ++rank) {
        recorded += outline.ranks[rank].process ? 1 : 0;
        if (const auto death = snapshot.deaths[rank])
          band.first_death = std::min(band.first_death.value_or(*death), *death);
      }
      band.absent = recorded == 0;
      for (int column = 0; column < view_.columns && !band.absent; ++column)
        add_column(band, column, sums_[number * view_.columns + column],
                   static_cast<float>(recorded));
    }
    return bands;
  }

 private:
  [[nodiscard]] int64_t end_of(int64_t band) const {
    return std::min((band + 1) * ranks_a_band_, ranks_);
  }

  [[nodiscard]] double place_of(Time time) const {
    return static_cast<double>(time - view_.time.begin) * scale_;
  }

  // The first column and the one after the last; never an empty range.
  [[nodiscard]] std::pair<int, int> columns_of(Interval time) const {
    const auto column = [&](Time moment) {
      return static_cast<int>(std::clamp(place_of(moment), 0.0, view_.columns - 1.0));
    };
    return {column(time.begin), column(time.end) + 1};
  }

  // Calls `add(sum, part)` with the part of each column that lies between two places.
  template <typename Add>
  void spread(int64_t band, double from, double to, const Add& add) {
    Sum* sums = &sums_[band * view_.columns];
    auto at = static_cast<float>(std::clamp<double>(from, 0, view_.columns));
    const auto end = static_cast<float>(std::clamp<double>(to, 0, view_.columns));
    int column = std::min(static_cast<int>(at), view_.columns - 1);
    for (; static_cast<float>(column + 1) < end; at = static_cast<float>(++column))
      add(sums[column], static_cast<float>(column + 1) - at);
    add(sums[column], end - at);
  }

  void add_column(Band& band, int column, const Sum& sum, float ranks) const {
    Patch patch{column, column + 1};
    // Rounding the running total keeps the parts from adding up to more than the whole.
    float total = 0;
    int given = 0;
    for (size_t kind = 0; kind < 3; ++kind) {
      total += sum.shares[kind];
      const float rounded_up = total * (whole_share / ranks) + 0.5F;
      const int reached = std::min(static_cast<int>(rounded_up), whole_share);
      patch.shares[kind] = reached - std::exchange(given, reached);
    }
    patch.unread = given == 0 && unread_[column];
    Patch* last = band.patches.empty() ? nullptr : &band.patches.back();
    if (last != nullptr && last->end == column && last->unread == patch.unread &&
        std::ranges::equal(last->shares, patch.shares)) {
      ++last->end;
    } else if (given > 0 || patch.unread) {
      band.patches.push_back(patch);
    }

    const bool approximate = sum.marks == 0;
    const uint8_t marks = approximate ? sum.approximate_marks : sum.marks | sum.approximate_marks;
    if (marks == 0) return;
    MarkedColumns* before = band.marks.empty() ? nullptr : &band.marks.back();
    if (before != nullptr && before->end == column && before->marks == marks &&
        before->approximate == approximate) {
      ++before->end;
    } else {
      band.marks.push_back({column, column + 1, marks, approximate});
    }
  }

  View view_;
  double scale_;
  int64_t first_rank_;
  int64_t ranks_;
  int64_t ranks_a_band_;
  int64_t bands_;
  std::vector<Sum> sums_;
  std::vector<bool> unread_;
};

}  // namespace

std::vector<Band> picture_bands(const Model& model, const View& view, int64_t first_rank,
                                int64_t ranks, int64_t ranks_a_band) {
  Store& store = model.store();
  const auto snapshot = store.snapshot();
  Canvas canvas(view, first_rank, ranks, ranks_a_band);
  std::vector<size_t> unread;
  double cache_share = 0;
  for (size_t number = 0; number < snapshot->pages.size(); ++number) {
    const Snapshot::Page& page = snapshot->pages[number];
    if (page.surge) canvas.add_mark(*page.surge);
    if (!page.survey) canvas.add_unread(store.outline().pages[number]);
    if (!page.time.meets(view.time)) continue;
    if (!page.survey) {
      unread.push_back(number);
      continue;
    }
    const double width = view.column_of(page.time.end) - view.column_of(page.time.begin);
    const bool too_coarse = width > 2.5 * static_cast<double>(page.survey->bins(0));
    std::vector<SlicePointer> slices;
    if (too_coarse && cache_share + store.cache_share(number, ranks) < most_cache_share) {
      cache_share += store.cache_share(number, ranks);
      slices = store.peek(number, first_rank, ranks);
    }
    if (!slices.empty()) canvas.add_slices(slices);
    if (slices.empty() || std::ranges::count(slices, nullptr) > 0)
      canvas.add_survey(*page.survey, slices);
  }
  // In a wide view, the sweep's order is as good as any.
  if (unread.size() <= 8) {
    for (const size_t number : unread) store.ask_for_survey(number);
  }
  return canvas.finish(store.outline(), *snapshot);
}

}  // namespace rankscope::timeline
