// A zoomable picture of a grid. Where cells share a pixel, the one that stands out most is drawn.
#pragma once

#include "viewer/gui/panes/common.h"

namespace rankscope::gui {

// Maps that share one of these zoom together.
struct HeatView {
  inspect::Window across;
  inspect::Window down;
};

class HeatMap {
 public:
  struct Options {
    ImVec2 size;  // with the axes
    inspect::Scale scale;
    float gutter = -1;  // for the labels of rows; 0 leaves them out, and -1 fits them
    std::optional<size_t> marked_row;
  };

  // Returns the cell that was clicked. The probe gets NAME, NAME.window, NAME.non_finite (bins
  // drawn as such), NAME.peak (the cell drawn that stands out most) and NAME.hover.
  std::optional<size_t> draw(Frame& frame, std::string_view name,
                             const std::shared_ptr<const inspect::Grid>& grid, HeatView& view,
                             const Options& options);

  static float gutter_of(const inspect::Grid& grid);

 private:
  struct Reduced {
    std::shared_ptr<const inspect::Grid> grid;
    inspect::Picture picture;
  };

  void refresh(Frame& frame, const std::shared_ptr<const inspect::Grid>& grid, inspect::Bins across,
               inspect::Bins down);
  void paint(const Theme& theme, const inspect::Scale& scale);
  void draw_cells(Frame& frame, std::string_view name, const Mapping& across, const Mapping& down);

  Lazy<Reduced> lazy_;
  std::shared_ptr<const Reduced> reduced_;
  std::vector<ImU32> colours_;  // of the bins; empty if they have to be worked out
  inspect::Scale scale_;
  bool dark_ = true;
};

// A colour bar with its ends, and entries for what else the grid holds. Starts a line.
void draw_scale(const Frame& frame, const inspect::Scale& scale, const inspect::Grid* grid);

}  // namespace rankscope::gui
