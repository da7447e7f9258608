// The timeline's chart: a ruler, all ranks, and the selected rank's scopes below them.
#pragma once

#include "viewer/gui/data/timeline_viewport.h"
#include "viewer/gui/panes/timeline_paint.h"
#include "viewer/gui/panes/timeline_replay.h"

namespace rankscope::gui {

class TimelineChart {
 public:
  Viewport viewport;
  bool nest_all = false;  // every rank shows its scopes, and not only the selected one

  // Fills what is left of the window. The replay must have its model.
  void draw(Frame& frame, TimelineReplay& replay, std::string_view search);

  // Scrolls to the rank, with the next frame.
  void reveal(int64_t rank) { reveal_ = rank; }
  void show_all_ranks() { all_ranks_ = true; }

 private:
  // In screen coordinates. The chart's parts follow each other from the top.
  struct Layout {
    float gutter = 0;
    float left = 0;
    float right = 0;
    float top = 0;
    float ranks_top = 0;
    float ranks_bottom = 0;
    float scopes_top = 0;
    float bottom = 0;
    float row_height = 0;
    float rank_height = 0;

    [[nodiscard]] float width() const { return right - left; }
  };

  // What the pictures were made for.
  struct Scene {
    const timeline::Model* model = nullptr;
    uint64_t revision = 0;
    timeline::View view;
    int64_t first_rank = 0;
    int64_t ranks = 0;
    int64_t ranks_a_band = 1;
    int64_t selected_rank = 0;
    bool nest_all = false;
    bool named = false;  // ranks are tall enough for the names of their work
    bool operator==(const Scene&) const = default;
  };

  void lay_out(const timeline::Model& model);
  void navigate(const timeline::Model& model, bool hovered, bool active);
  void take_pictures(const timeline::Model& model, int64_t selected_rank);
  void draw_ranks(TimelinePainter& painter);
  // Of the band that holds the rank, or of all.
  void draw_marks(TimelinePainter& painter, std::optional<int64_t> rank) const;
  void draw_rank_names(TimelinePainter& painter) const;
  void draw_waits(const TimelinePainter& painter, ImU32 colour) const;
  void draw_members(Frame& frame, TimelinePainter& painter, const TimelineReplay& replay,
                    const std::optional<timeline::Item>& call);
  void draw_scopes(Frame& frame, TimelinePainter& painter, const TimelineReplay& replay);
  void point_at(Frame& frame, TimelineReplay& replay, const std::optional<TimelineHover>& hover);
  void tell_probe(Frame& frame, const TimelinePainter& painter) const;

  [[nodiscard]] float y_of(double rank) const;
  // Top and bottom of what shows the rank's activity.
  [[nodiscard]] std::pair<float, float> strip_of(int64_t first_rank, int64_t ranks = 1) const;

  Layout layout_;
  Scene scene_;
  std::shared_ptr<const timeline::Model> pictured_;  // owns the labels of the pictures
  std::vector<timeline::Band> bands_;
  std::vector<timeline::Flame> flames_;  // of the ranks in view
  timeline::Flame scopes_;
  size_t most_rows_ = 3;  // so far, so that the layout holds still
  float scopes_scroll_ = 0;
  uint64_t scrolled_for_ = 0;  // the selection's revision
  bool all_ranks_ = true;
  std::optional<int64_t> reveal_;
  Lazy<std::vector<timeline::Item>> members_;
};

}  // namespace rankscope::gui
