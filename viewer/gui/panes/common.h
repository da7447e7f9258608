// What the panes under the tabs share: background reads, selections and zoomable axes.
#pragma once

#include <algorithm>
#include <memory>

#include "viewer/gui/data/inspect/grid.h"
#include "viewer/gui/data/tables/tables.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {

inspect::Source source_of(const OpenRun& run);
inspect::Effort effort_of(Job& job, uint64_t bytes = inspect::Effort().bytes);

// Null unless a finding was selected after the revision `seen`, which this then advances.
const analysis::Finding* newly_selected_finding(const Frame& frame, uint64_t& seen);

// That of the selection, or else of the cursor, or else the run's last.
int64_t step_in_view(const Frame& frame);

// "step 3, forward".
std::string moment_of(const inspect::TensorName& tensor, int64_t step);

// For a `Lazy` key.
std::string key_of(const inspect::Query& query);

analysis::Place place_of(const inspect::TensorName& tensor, int64_t step, int64_t microbatch = -1);

// Stays on the selected rank if it is one of `ranks`.
void select_example(State& state, const tables::Example& example, const analysis::Ranks& ranks);

// In place of a value that is not there: its error, or its progress.
template <typename Value>
void pending(Frame& frame, std::string_view name, const Lazy<Value>& lazy) {
  pending(frame, name, lazy.error(), lazy.progress());
}

// The value for the key, or while that is being read the one before. Otherwise draws why there is
// none.
template <typename Value, typename Work>
std::shared_ptr<const Value> latest(Frame& frame, std::string_view name, Lazy<Value>& lazy,
                                    const std::string& key, Work&& work) {
  lazy.get(frame.jobs, key, std::forward<Work>(work));
  if (!lazy.last()) pending(frame, name, lazy);
  return lazy.last();
}

// Says which flags capture the values, beside a button that copies them.
void draw_capture_advice(Frame& frame, std::string_view name, const std::string& flags,
                         bool wrapped);

// An item that fills `size`, and zooms with the wheel, pans with a drag and resets on a double
// click. `down` may be null. True if it was clicked and not dragged.
struct ZoomAxis {
  inspect::Window& window;
  size_t size;
};
bool zoom_area(Frame& frame, std::string_view name, ImVec2 size, ZoomAxis across,
               const ZoomAxis* down = nullptr);

// Where a window's cells lie on the screen.
struct Mapping {
  inspect::Window window;
  float start = 0;
  float length = 1;

  [[nodiscard]] float pixel(size_t cell) const {
    return start + static_cast<float>((static_cast<double>(cell) - window.begin) / window.length() *
                                      length);
  }
  [[nodiscard]] size_t cell(float at) const {
    const double inside = window.begin + (at - start) / length * window.length();
    return static_cast<size_t>(std::clamp(inside, window.begin, window.end - 1e-6));
  }
  [[nodiscard]] float cell_size() const { return length / static_cast<float>(window.length()); }
  // A power of two, of cells that take at least `room`.
  [[nodiscard]] size_t stride(float room) const;
};

// For ImPlot: labels only whole steps.
int format_step(double value, char* text, int size, void* unused);

// The text with a square of the colour before it, on the current line if it fits.
void legend_entry(const Frame& frame, ImU32 colour, std::string_view text);

}  // namespace rankscope::gui
