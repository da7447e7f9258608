// A page's summary over all ranks: clock offsets, last arrivals, typical sizes, and a downsampled
// picture. It is kept after the page's slices have been evicted.
#pragma once

#include <functional>
#include <unordered_map>

#include "viewer/gui/data/timeline/outline.h"

namespace rankscope::timeline {

// One rank in one bin of time: its shares of 255 by `Activity`, and its marks.
struct RankBin {
  uint8_t shares[3] = {};
  uint8_t marks = 0;
};

struct Survey {
  // The last member to come to a collective, or one that never came.
  struct Arrival {
    uint64_t link = 0;
    Time time = 0;
    int32_t rank = -1;
    int32_t absent = -1;
  };

  // The sizes of the spans of one label.
  struct Sizes {
    double log_sum = 0;
    int64_t count = 0;
    float largest = 0;
    int64_t largest_rank = 0;
    Time largest_time = 0;

    void add(const Sizes& other);
  };

  struct Rank {
    Time shift = 0;  // from its wall clock to the common one
    std::optional<Interval> time;
    std::vector<Interval> non_finite;  // from the first such tensor of a step to the step's end
    uint8_t marks = 0;
  };

  Interval time;
  std::vector<StepTime> steps;
  std::vector<Rank> ranks;
  std::vector<Arrival> arrivals;                  // by link
  std::unordered_map<const Label*, Sizes> sizes;  // of every label in the page
  // Each level has half the bins of the one before, down to one. Within a bin, by rank.
  std::vector<std::vector<RankBin>> levels;

  [[nodiscard]] size_t bins(size_t level) const { return levels[level].size() / ranks.size(); }
  // Gives a decoded slice its waits and spikes, and finishes it.
  void finish(Slice& slice, int64_t rank) const;
};

struct SurveyOptions {
  size_t bins = 1;  // a power of two
  // Whether all slices of the page fit in memory together. If not, they are decoded twice.
  bool hold_slices = true;
  std::function<bool()> cancelled;
  std::function<void(int64_t rank, Slice&&)> offer;  // called from any thread
};

// Null if it was cancelled.
std::shared_ptr<const Survey> survey_page(const Outline& outline, Labels& labels, size_t page,
                                          const SurveyOptions& options);

// The first tensor that is much larger throughout a page than in the one before.
std::optional<RankMark> find_surge(const Survey& before, const Survey& survey);

// The ranks that should take part in a rank's call.
std::vector<int64_t> members_of(const Outline& outline, int64_t rank, const Label& call,
                                int32_t peer);

}  // namespace rankscope::timeline
