// Which times and ranks the timeline shows. Plain data, with no window behind it.
#pragma once

#include <algorithm>

#include "viewer/gui/data/timeline/moments.h"

namespace rankscope::gui {

struct Viewport {
  timeline::Interval time{0, 1};
  double first_rank = 0;
  double ranks = 1;  // how many are in view

  // Shows that long a stretch with `moment` at `share` of its width, as far as the run allows.
  void place(timeline::Time moment, double share, double length, timeline::Interval run) {
    constexpr double shortest = 100;
    const auto whole = static_cast<double>(run.length());
    length = std::max(std::min(length, whole * 1.02), shortest);
    // A little room beyond the ends keeps what lies there off the edge.
    const double margin = std::max(length - whole, std::min(length / 10, whole / 100));
    const double into = static_cast<double>(moment - run.begin) - share * length;
    const double least = length > whole ? (whole - length) / 2 : -margin;
    const double most = length > whole ? least : whole + margin - length;
    time.begin = run.begin + static_cast<timeline::Time>(std::clamp(into, least, most));
    time.end = time.begin + static_cast<timeline::Time>(length);
  }

  void show(timeline::Interval wanted, timeline::Interval run) {
    place(wanted.begin + wanted.length() / 2, 0.5, static_cast<double>(wanted.length()) * 1.02,
          run);
  }

  // What is at `share` of the width stays there.
  void zoom(double factor, double share, timeline::Interval run) {
    const auto length = static_cast<double>(time.length());
    place(time.begin + static_cast<timeline::Time>(share * length), share, length * factor, run);
  }

  void pan(double widths, timeline::Interval run) {
    place(time.begin, -widths, static_cast<double>(time.length()), run);
  }

  // The same for ranks: shows `count` of them, with `rank` at `share` of the height.
  void place_ranks(double rank, double share, double count, int64_t world) {
    const auto all = static_cast<double>(world);
    ranks = std::min(count, all);
    first_rank = std::clamp(rank - share * ranks, 0.0, all - ranks);
  }
};

}  // namespace rankscope::gui
