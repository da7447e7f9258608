// What to draw of a stretch of time, at a cost that follows the pixels and not the records.
#pragma once

#include "viewer/gui/data/timeline/model.h"
#include "viewer/gui/data/timeline/slice.h"

namespace rankscope::timeline {

struct View {
  Interval time;
  int columns = 1;

  [[nodiscard]] double column_of(Time moment) const {
    return static_cast<double>(moment - time.begin) * columns / static_cast<double>(time.length());
  }
  [[nodiscard]] Time time_of(double column) const {
    return time.begin + static_cast<Time>(column * static_cast<double>(time.length()) / columns);
  }
  bool operator==(const View&) const = default;
};

inline constexpr int whole_share = 8;

// Neighbouring columns that look alike.
struct Patch {
  int first = 0;
  int end = 0;
  uint8_t shares[3] = {};  // of `whole_share`, by `Activity`
  bool unread = false;
};

struct MarkedColumns {
  int first = 0;
  int end = 0;
  uint8_t marks = 0;
  bool approximate = false;  // from a chunk's summary: it lies somewhere in these columns
};

// One or more neighbouring ranks: their mean activity, and the marks of any of them.
struct Band {
  int64_t first_rank = 0;
  int64_t ranks = 1;
  std::vector<Patch> patches;
  std::vector<MarkedColumns> marks;
  std::optional<Time> first_death;
  bool absent = false;  // none of them left a trace
};

std::vector<Band> picture_bands(const Model& model, const View& view, int64_t first_rank,
                                int64_t ranks, int64_t ranks_a_band);

// One span, or several that are too narrow to tell apart.
struct Box {
  Interval time;
  const Span* span = nullptr;  // the first
  size_t count = 1;
};

// One rank's nested scopes.
struct Flame {
  struct Row {
    Lane lane;
    std::vector<Box> boxes;
    // Marked spans that may be lost in a box with others, to draw on top in this order.
    std::vector<Box> marked;
  };

  std::vector<Row> rows;
  std::vector<Box> work;             // the wide ones of the stretches that a band shows
  std::vector<SlicePointer> slices;  // which the boxes point into
  bool too_wide = false;             // the view holds more than there is room to decode
  bool complete = true;
};

// With `nested` false, only `work` is filled.
std::vector<Flame> picture_flames(const Model& model, const View& view, int64_t first_rank,
                                  int64_t ranks, bool nested);

}  // namespace rankscope::timeline
