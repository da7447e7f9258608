// What the chunk summaries alone tell of a run. Its steps are cut into pages, the unit of reading.
#pragma once

#include <memory>

#include "viewer/gui/data/timeline/slice.h"

namespace rankscope::trace {
class Reader;
}

namespace rankscope::timeline {

struct RankMark {
  int64_t rank = 0;
  Marked marked;
};

// Times here go by the hosts' wall clocks, not yet corrected by collectives.
struct Outline {
  // Records outside any step belong to the last page of their chunk.
  struct ChunkPages {
    uint32_t first = 1;
    uint32_t last = 0;
  };

  struct Rank {
    std::optional<size_t> process;  // in the reader
    uint64_t clock = 0;             // its own time at time 0
    std::vector<ChunkPages> chunks;
    size_t last_page = 0;
    Time end = 0;              // its last sign of life
    std::optional<Time> died;  // unless it ended well or may still be running

    bool ended_well = false;

    [[nodiscard]] Time time_of(uint64_t time_ns) const;
  };

  struct Page {
    std::vector<int64_t> steps;
    std::optional<Interval> time;
    uint64_t records = 0;  // of all ranks; an estimate where chunks reach beyond it
    uint64_t chunks = 0;
    std::vector<RankMark> marks;  // each is somewhere within its time
  };

  // With `earlier`, times keep their meaning.
  Outline(std::shared_ptr<const trace::Reader> source, std::optional<uint32_t> wanted_attempt,
          const Outline* earlier);

  // The page that has the step, or else the nearest.
  [[nodiscard]] size_t page_of(int64_t step) const;
  // Indices into the chunks of the rank's process.
  [[nodiscard]] std::vector<size_t> chunks_of(size_t page, int64_t rank) const;
  // Whether both have the same records for the page, and no more can come.
  [[nodiscard]] bool shares_page(const Outline& earlier, size_t page) const;

  std::shared_ptr<const trace::Reader> reader;
  uint32_t attempt = 0;
  uint64_t origin_unix_ns = 0;
  std::vector<Rank> ranks;  // for the whole world
  size_t recorded_ranks = 0;
  std::vector<Page> pages;  // never empty
};

// Ordered but not finished: on the rank's wall clock, and with no waits yet.
Slice decode_slice(const Outline& outline, Labels& labels, size_t page, int64_t rank);

// The marks for bits of `Record.anomalies`.
uint8_t marks_of(uint32_t anomalies);

}  // namespace rankscope::timeline
