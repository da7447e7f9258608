// Draws the timeline's pictures into the current window.
#pragma once

#include "viewer/gui/data/timeline/picture.h"
#include "viewer/gui/widgets/pane.h"

namespace rankscope::gui {

// A box under the mouse.
struct TimelineHover {
  timeline::Item item;
  size_t count = 1;
};

class TimelinePainter {
 public:
  // The view fills the width from `left`. The gutter for names lies before that.
  TimelinePainter(const Frame& frame, const timeline::View& view, float gutter, float left,
                  float width);

  [[nodiscard]] float x_of(timeline::Time time) const;

  // Steps, or times within a step; with grid lines down to `floor`.
  void ruler(const std::vector<timeline::StepTime>& steps, float top, float bottom, float floor);
  void band(const timeline::Band& band, float top, float bottom);
  // Over every band, since each is drawn larger than it is.
  void marks(const timeline::Band& band, float top, float bottom);
  void boxes(const std::vector<timeline::Box>& boxes, int64_t rank, float top, float bottom);
  // With the title and the lanes' names in the gutter.
  void flame(const timeline::Flame& flame, int64_t rank, float top, float row_height,
             std::string_view title);
  void outline(timeline::Interval time, float top, float bottom, ImU32 colour);
  void gutter_text(std::string_view text, float middle, ImU32 colour);

  // The selected item gets an outline wherever it is drawn.
  void highlight(const timeline::Item* item, std::string_view search) {
    selected_ = item;
    search_ = search;
  }
  // Of the boxes drawn since the last call.
  std::optional<TimelineHover> take_hovered() { return std::exchange(hovered_, std::nullopt); }
  [[nodiscard]] size_t boxes_drawn() const { return boxes_drawn_; }

 private:
  void box(const timeline::Box& box, int64_t rank, float top, float bottom);
  void marked_box(const timeline::Box& box, int64_t rank, float top, float bottom);
  void point(const timeline::Box& box, float top, float bottom);
  [[nodiscard]] float x_of_column(int column) const;

  const Theme& theme_;
  ImDrawList& list_;
  timeline::View view_;
  float gutter_;
  float left_;
  float width_;
  float pixel_;                // the thinnest line
  std::vector<ImU32> blends_;  // by a patch's shares
  const timeline::Item* selected_ = nullptr;
  std::string_view search_;
  std::optional<TimelineHover> hovered_;
  size_t boxes_drawn_ = 0;
};

// As many entries as fit on the current line.
void timeline_legend(const Theme& theme);

}  // namespace rankscope::gui
