// What the panes that show tables have in common.
#pragma once

#include "viewer/findings/phrases.h"
#include "viewer/gui/data/jobs.h"
#include "viewer/gui/data/session.h"
#include "viewer/gui/data/table.h"
#include "viewer/gui/data/tables/scan.h"

namespace rankscope::gui {

// A pass over the run that reports to the job, and stops when that is cancelled.
inline tables::Source source_of(const OpenRun& run, Job& job) {
  return {*run.reader, run.attempt, [&job](double share) {
            job.progress = static_cast<float>(share);
            return !job.cancelled;
          }};
}

inline Cell count_cell(int64_t count) {
  return {analysis::with_commas(count), Tone::plain, static_cast<double>(count)};
}

// Stays on the selected rank if it is one of `ranks`.
inline Selection selection_of(const tables::Example& example, const analysis::Ranks& ranks,
                              std::optional<int64_t> selected) {
  if (selected && *selected != example.rank && analysis::has_rank(ranks, *selected))
    return {.rank = selected, .place = example.place};
  return {.rank = example.rank, .place = example.place, .record = example.record};
}

}  // namespace rankscope::gui
