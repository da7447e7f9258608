#include "viewer/gui/panes/timeline_chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

using namespace timeline;
using Landing = TimelineReplay::Landing;

// In ems.
constexpr float thinnest_band = 0.2F;
constexpr float tallest_rank = 1.6F;
constexpr float nested_strip = 0.45F;

// More cells than this would add cost, and nothing that the eye could use.
constexpr int64_t most_cells = 40'000;

// Clips to a rectangle while it lives.
class Clip {
 public:
  Clip(ImVec2 min, ImVec2 max) { ImGui::GetWindowDrawList()->PushClipRect(min, max, true); }
  Clip(const Clip&) = delete;
  Clip& operator=(const Clip&) = delete;
  ~Clip() { ImGui::GetWindowDrawList()->PopClipRect(); }
};

std::string name_of(const Band& band) {
  return band.ranks == 1
             ? fmt::format("rank {}", band.first_rank)
             : fmt::format("ranks {}-{}", band.first_rank, band.first_rank + band.ranks - 1);
}

std::string describe_column(const Band& band, int column) {
  if (band.absent) return name_of(band) + " left no trace";
  const auto patch = std::ranges::upper_bound(band.patches, column, {}, &Patch::end);
  if (patch == band.patches.end() || patch->first > column)
    return name_of(band) + "\nin no recorded operation";
  if (patch->unread) return name_of(band) + "\nnot read yet";
  std::string text = name_of(band);
  constexpr const char* names[] = {"compute", "waiting", "transfer"};
  for (size_t kind = 0; kind < 3; ++kind) {
    const int share = patch->shares[kind];
    if (share > 0)
      text += share == whole_share
                  ? fmt::format("\n{}", names[kind])
                  : fmt::format("\nabout {}% {}", share * 100 / whole_share, names[kind]);
  }
  return text;
}

}  // namespace

float TimelineChart::y_of(double rank) const {
  const double y = layout_.ranks_top + (rank - viewport.first_rank) * layout_.rank_height;
  return static_cast<float>(std::round(std::clamp(y, -1e5, 1e5)));
}

std::pair<float, float> TimelineChart::strip_of(int64_t first_rank, int64_t ranks) const {
  const float top = y_of(static_cast<double>(first_rank));
  if (nest_all) return {top, top + std::round(em(nested_strip))};
  const float bottom = y_of(static_cast<double>(first_rank + ranks));
  return {top, bottom - (layout_.rank_height >= em(0.4F) ? std::round(em(0.07F)) : 0)};
}

void TimelineChart::lay_out(const Model& model) {
  const int64_t world = model.world_size();
  // Profilers are often run on a few ranks only.
  const auto [first, end] = model.recorded_ranks();
  const ImVec2 min = ImGui::GetItemRectMin();
  const ImVec2 max = ImGui::GetItemRectMax();
  Layout& at = layout_;
  at = {.gutter = min.x,
        .left = std::round(min.x + em(4.6F)),
        .right = std::floor(max.x),
        .top = min.y,
        .ranks_top = std::round(min.y + em(1.3F)),
        .bottom = max.y,
        .row_height = std::round(em(1.13F))};
  const float height = at.bottom - at.ranks_top;
  const float rows = static_cast<float>(most_rows_) * at.row_height;
  const auto all = static_cast<double>(world);
  at.ranks_bottom = at.scopes_top = at.bottom;
  double count = all_ranks_ ? static_cast<double>(end - first) : viewport.ranks;
  if (all_ranks_ && !nest_all) viewport.first_rank = static_cast<double>(first);
  if (nest_all) {
    at.rank_height = rows + std::round(em(nested_strip + 0.4F));
    count = height / at.rank_height;
  } else {
    const float gap = std::round(em(0.4F));
    const float needed = static_cast<float>(end - first) * std::round(em(tallest_rank));
    const float room = std::round(std::min(needed, std::max(height - gap - rows, height * 0.42F)));
    at.ranks_bottom = at.ranks_top + room;
    at.scopes_top = at.ranks_bottom + gap;
    count =
        std::clamp<double>(count, std::min<double>(room / std::round(em(tallest_rank)), all), all);
    at.rank_height = static_cast<float>(room / count);
  }
  viewport.place_ranks(viewport.first_rank, 0, count, world);
  if (!reveal_) return;
  const auto rank = static_cast<double>(*std::exchange(reveal_, std::nullopt));
  if (rank < viewport.first_rank || rank + 1 > viewport.first_rank + viewport.ranks)
    viewport.place_ranks(viewport.ranks > 2 ? rank + 0.5 : rank, viewport.ranks > 2 ? 0.5 : 0,
                         count, world);
}

void TimelineChart::navigate(const Model& model, bool hovered, bool active) {
  const ImGuiIO& io = ImGui::GetIO();
  const Layout& at = layout_;
  const ImVec2 grabbed = io.MouseClickedPos[ImGuiMouseButton_Left];
  const bool drags =
      active && ImGui::IsMouseDragging(ImGuiMouseButton_Left) && grabbed.y >= at.ranks_top;
  const bool in_scopes = (drags ? grabbed.y : io.MousePos.y) >= at.scopes_top;
  float scroll = drags ? -io.MouseDelta.y : 0;
  if (drags) viewport.pan(-io.MouseDelta.x / at.width(), model.range());
  if (hovered && io.MouseWheelH != 0) viewport.pan(-0.1 * io.MouseWheelH, model.range());
  if (hovered && io.MouseWheel != 0) {
    const double factor = std::pow(0.75, io.MouseWheel);
    if (io.KeyCtrl && !nest_all) {
      const double share =
          std::clamp((io.MousePos.y - at.ranks_top) / (at.ranks_bottom - at.ranks_top), 0.0F, 1.0F);
      const double count = std::max<double>(viewport.ranks * factor,
                                            (at.ranks_bottom - at.ranks_top) / em(tallest_rank));
      viewport.place_ranks(viewport.first_rank + share * viewport.ranks, share, count,
                           model.world_size());
      all_ranks_ = viewport.ranks >= static_cast<double>(model.world_size());
    } else if (io.KeyShift || io.MousePos.x < at.left) {
      scroll = -io.MouseWheel * em(2.5F);
    } else {
      viewport.zoom(factor, (io.MousePos.x - at.left) / at.width(), model.range());
    }
  }
  if (in_scopes) {
    scopes_scroll_ += scroll;
  } else {
    viewport.first_rank += scroll / at.rank_height;
  }
}

void TimelineChart::take_pictures(const Model& model, int64_t selected_rank) {
  const int64_t world = model.world_size();
  Scene scene{&model, model.revision()};
  scene.ranks_a_band = std::max<int64_t>(
      static_cast<int64_t>(std::ceil(em(thinnest_band) / layout_.rank_height - 0.01)), 1);
  scene.first_rank =
      static_cast<int64_t>(viewport.first_rank) / scene.ranks_a_band * scene.ranks_a_band;
  scene.ranks =
      std::min(static_cast<int64_t>(std::ceil(viewport.first_rank + viewport.ranks)), world) -
      scene.first_rank;
  const int64_t bands = scene.ranks / scene.ranks_a_band + 1;
  const float column_width = em(scene.ranks > 64 ? 0.133F : 0.0667F);
  const auto columns =
      static_cast<int64_t>(layout_.width() / std::max(std::round(column_width), 1.0F));
  scene.view = {viewport.time,
                static_cast<int>(std::max<int64_t>(
                    std::min(columns, std::max<int64_t>(most_cells / bands, 256)), 1))};
  scene.selected_rank = std::clamp<int64_t>(selected_rank, 0, std::max<int64_t>(world - 1, 0));
  scene.nest_all = nest_all;
  scene.named = layout_.rank_height >= em(0.6F);
  if (scene == scene_) return;
  scene_ = scene;
  bands_ = picture_bands(model, scene.view, scene.first_rank, scene.ranks, scene.ranks_a_band);
  const View fine{viewport.time, std::max(static_cast<int>(layout_.width() / em(0.0667F)), 1)};
  flames_.clear();
  if (scene.named) flames_ = picture_flames(model, fine, scene.first_rank, scene.ranks, nest_all);
  scopes_ = nest_all ? Flame{}
                     : std::move(picture_flames(model, fine, scene.selected_rank, 1, true).front());
  most_rows_ = std::max(most_rows_, scopes_.rows.size());
  for (const Flame& flame : flames_) most_rows_ = std::max(most_rows_, flame.rows.size());
}

void TimelineChart::draw_ranks(TimelinePainter& painter) {
  const Layout& at = layout_;
  for (size_t i = 0; nest_all && i < flames_.size(); ++i) {
    const Clip clip({at.gutter, at.ranks_top}, {at.right, at.ranks_bottom});
    const int64_t rank = scene_.first_rank + static_cast<int64_t>(i);
    const float top = strip_of(rank).second + std::round(em(0.1F));
    painter.flame(flames_[i], rank, top, at.row_height, fmt::format("rank {}", rank));
    if (flames_[i].too_wide)
      draw_text({at.left + em(0.3F), top}, ImGui::GetColorU32(ImGuiCol_TextDisabled),
                "Zoom in to see its scopes");
  }
  const Clip clip({at.left, at.ranks_top}, {at.right, at.ranks_bottom});
  for (size_t i = 0; i < bands_.size(); ++i) {
    const auto [top, bottom] = strip_of(bands_[i].first_rank, bands_[i].ranks);
    painter.band(bands_[i], top, bottom);
    if (i < flames_.size()) painter.boxes(flames_[i].work, bands_[i].first_rank, top, bottom);
  }
  draw_marks(painter, std::nullopt);
}

void TimelineChart::draw_marks(TimelinePainter& painter, std::optional<int64_t> rank) const {
  const Clip clip({layout_.left, layout_.ranks_top}, {layout_.right, layout_.ranks_bottom});
  for (const Band& band : bands_) {
    if (rank && (*rank < band.first_rank || *rank >= band.first_rank + band.ranks)) continue;
    const auto [top, bottom] = strip_of(band.first_rank, band.ranks);
    painter.marks(band, top, bottom);
  }
}

void TimelineChart::draw_rank_names(TimelinePainter& painter) const {
  const Layout& at = layout_;
  const Clip clip({at.gutter, at.ranks_top}, {at.right, at.ranks_bottom});
  const auto middle_of = [&](int64_t rank) {
    const float y = y_of(static_cast<double>(rank) + 0.5);
    return at.rank_height >= em()
               ? y
               : std::clamp(y, at.ranks_top + em(0.5F),
                            std::max(at.ranks_bottom - em(0.5F), at.ranks_top + em(0.5F)));
  };
  const int64_t end = scene_.first_rank + scene_.ranks;
  const bool in_view = scene_.first_rank <= scene_.selected_rank && scene_.selected_rank < end;
  int64_t stride = 1;
  while (static_cast<float>(stride) * at.rank_height < em(stride == 1 ? 0.9F : 1.5F)) stride *= 2;
  for (int64_t rank = (scene_.first_rank + stride - 1) / stride * stride; rank < end;
       rank += stride) {
    const bool crowds =
        in_view && std::abs(middle_of(rank) - middle_of(scene_.selected_rank)) < em(0.88F);
    if (!crowds)
      painter.gutter_text(fmt::format("rank {}", rank), middle_of(rank),
                          ImGui::GetColorU32(ImGuiCol_TextDisabled));
  }
  if (!in_view) return;
  const ImU32 ink = ImGui::GetColorU32(ImGuiCol_Text);
  painter.gutter_text(fmt::format("rank {}", scene_.selected_rank), middle_of(scene_.selected_rank),
                      ink);
  const float y = y_of(static_cast<double>(scene_.selected_rank) + 0.5);
  ImGui::GetWindowDrawList()->AddTriangleFilled({at.left - em(0.3F), y - em(0.25F)}, {at.left, y},
                                                {at.left - em(0.3F), y + em(0.25F)}, ink);
}

// From the end of each long wait to the rank whose arrival ended it.
void TimelineChart::draw_waits(const TimelinePainter& painter, ImU32 colour) const {
  ImDrawList& list = *ImGui::GetWindowDrawList();
  for (size_t i = 0; i < flames_.size(); ++i) {
    for (const Box& box : flames_[i].work) {
      const Span& call = *box.span;
      const float x = painter.x_of(box.time.end);
      if (call.waited_for < 0 || box.time.end != call.time.begin + call.waited || call.marks != 0 ||
          x - painter.x_of(box.time.begin) < em())
        continue;
      const float to = y_of(call.waited_for + 0.5);
      list.AddLine({x, y_of(static_cast<double>(scene_.first_rank + i) + 0.5)}, {x, to}, colour,
                   em(0.07F));
      list.AddCircleFilled({x + 0.5F, to}, em(0.17F), colour);
    }
  }
}

void TimelineChart::draw_members(Frame& frame, TimelinePainter& painter,
                                 const TimelineReplay& replay, const std::optional<Item>& call) {
  if (!call || call->kind != ItemKind::collective) return;
  const auto* members = members_.get(
      frame.jobs, fmt::format("{}{} {}", frame.run_key(), call->rank, call->id),
      [model = replay.model(), item = *call](Job& /*job*/) { return model->members_of(item); });
  if (members == nullptr) return;
  frame.probe.show("timeline.members", std::to_string(members->size()));
  std::optional<ImVec2> last;
  for (const Item& member : *members) {
    const auto [top, bottom] = strip_of(member.rank);
    const ImVec2 begin{painter.x_of(member.time.begin), (top + bottom) / 2};
    if (last && begin.y - last->y < em(thinnest_band)) continue;
    painter.outline(member.time, top, std::max(bottom, top + em(0.1F)), frame.theme.cursor);
    if (last) ImGui::GetWindowDrawList()->AddLine(*last, begin, frame.theme.cursor, em(0.08F));
    last = begin;
  }
}

void TimelineChart::draw_scopes(Frame& frame, TimelinePainter& painter,
                                const TimelineReplay& replay) {
  const Layout& at = layout_;
  const float height = at.bottom - at.scopes_top;
  const float needed = static_cast<float>(scopes_.rows.size()) * at.row_height;
  for (size_t row = 0;
       replay.item() && scrolled_for_ != frame.state.revision && row < scopes_.rows.size(); ++row) {
    // Tensors are in the last row, and scrolling there would hide their operation.
    const auto is_selected = [&](const Box& box) { return box.span->id == replay.item()->id; };
    if (std::ranges::none_of(scopes_.rows[row].boxes, is_selected)) continue;
    const float y = static_cast<float>(row) * at.row_height;
    if (!is_point(replay.item()->kind))
      scopes_scroll_ = std::min(std::max(scopes_scroll_, y + at.row_height - height), y);
    scrolled_for_ = frame.state.revision;
  }
  scopes_scroll_ = std::round(std::clamp(scopes_scroll_, 0.0F, std::max(needed - height, 0.0F)));
  const Clip clip({at.gutter, at.scopes_top}, {at.right, at.bottom});
  ImDrawList& list = *ImGui::GetWindowDrawList();
  list.AddRectFilled({at.left, at.scopes_top}, {at.right, at.bottom}, frame.theme.raised);
  painter.flame(scopes_, scene_.selected_rank, at.scopes_top - scopes_scroll_, at.row_height,
                fmt::format("rank {}", scene_.selected_rank));
  if (scopes_.rows.empty()) {
    draw_text({at.left + em(0.4F), at.scopes_top + em(0.1F)}, frame.theme.faint,
              scopes_.too_wide   ? "Zoom in to see its scopes: turn the wheel, or press Z"
              : scopes_.complete ? "Nothing was recorded here"
                                 : "Reading…");
  }
  if (needed <= height) return;
  const float top = at.scopes_top + height * scopes_scroll_ / needed;
  list.AddRectFilled({at.gutter, top}, {at.gutter + em(0.2F), top + height * height / needed},
                     frame.theme.faint, em(0.1F));
}

void TimelineChart::point_at(Frame& frame, TimelineReplay& replay,
                             const std::optional<TimelineHover>& hover) {
  const ImGuiIO& io = ImGui::GetIO();
  const Layout& at = layout_;
  const double column = (io.MousePos.x - at.left) / at.width() * scene_.view.columns;
  const Time time = column < 0 ? replay.time() : scene_.view.time_of(column);
  const bool clicked = was_clicked();
  const bool scrubs =
      ImGui::IsItemActive() && io.MouseClickedPos[ImGuiMouseButton_Left].y < at.ranks_top;
  const auto seek = [&](int64_t rank) {
    frame.state.playing = false;
    replay.pick([rank, time](const Model& model, const std::atomic<bool>& /*stop*/) {
      return Landing{model.operation_at(rank, time), time};
    });
    frame.again = true;
  };
  if (scrubs && (ImGui::IsItemActivated() || io.MouseDelta.x != 0)) seek(scene_.selected_rank);
  if (scrubs || io.MousePos.y < at.ranks_top || ImGui::IsMouseDragging(ImGuiMouseButton_Left))
    return;

  const auto rank =
      static_cast<int64_t>(viewport.first_rank + (io.MousePos.y - at.ranks_top) / at.rank_height);
  const auto index = static_cast<size_t>((rank - scene_.first_rank) / scene_.ranks_a_band);
  const Band* band =
      io.MousePos.y < at.ranks_bottom && index < bands_.size() ? &bands_[index] : nullptr;
  const double reach = em(0.25F) / at.width() * scene_.view.columns;
  uint8_t marks = 0;
  for (size_t i = 0; band != nullptr && !(hover && nest_all) && i < band->marks.size(); ++i) {
    if (band->marks[i].first - reach <= column && column <= band->marks[i].end + reach)
      marks |= band->marks[i].marks;
  }

  std::string text;
  if (marks != 0 && !(hover && (hover->item.marks & marks) == mark_slow)) {
    text = fmt::format("{}\n{}\nClick to select the first", name_of(*band), describe_marks(marks));
    const Interval near{scene_.view.time_of(column - reach - 2),
                        scene_.view.time_of(column + reach + 2)};
    if (clicked) {
      replay.pick([near, first = band->first_rank, count = band->ranks](
                      const Model& model, const std::atomic<bool>& /*stop*/) {
        auto item = model.first_marked(first, count, near);
        if (!item) item = model.operation_at(first, near.end);
        return Landing{item, item ? item->time.end : near.end};
      });
      frame.again = true;
    }
  } else if (hover) {
    text = hover->count > 1 ? fmt::format("The first of {}:\n", hover->count) : "";
    text += describe(hover->item);
    if (clicked) {
      frame.state.playing = false;
      replay.land(frame,
                  {hover->item, std::clamp(time, hover->item.time.begin, hover->item.time.end)});
    }
    if (ImGui::IsMouseDoubleClicked(ImGuiMouseButton_Left) && hover->item.time.length() > 0)
      viewport.show(hover->item.time, replay.model()->range());
  } else {
    if (band != nullptr && column >= 0) text = describe_column(*band, static_cast<int>(column));
    if (clicked) seek(band != nullptr ? rank : scene_.selected_rank);
  }
  if (text.empty()) return;
  tooltip(text);
  frame.probe.show("timeline.tooltip", text);
}

void TimelineChart::tell_probe(Frame& frame, const TimelinePainter& painter) const {
  if (!frame.probe.enabled) return;
  const Layout& at = layout_;
  frame.probe.area("timeline.ruler", {at.left, at.top}, {at.right, at.ranks_top});
  frame.probe.area("timeline.ranks", {at.left, at.ranks_top}, {at.right, at.ranks_bottom});
  frame.probe.show("timeline.view", fmt::format("{} {}", viewport.time.begin, viewport.time.end));
  frame.probe.show("timeline.ranks", fmt::format("{} {}", scene_.first_rank, scene_.ranks));
  frame.probe.show("timeline.boxes", std::to_string(painter.boxes_drawn()));
  uint8_t marks = 0;
  for (const Band& band : bands_) {
    const auto [top, bottom] = strip_of(band.first_rank, band.ranks);
    frame.probe.area(fmt::format("timeline.rank.{}", band.first_rank), {at.left, top},
                     {at.right, bottom});
    for (const MarkedColumns& marked : band.marks) marks |= marked.marks;
    const auto bad = std::ranges::find_if(
        band.marks, [](const MarkedColumns& one) { return (one.marks & mark_non_finite) != 0; });
    if (bad == band.marks.end()) continue;
    const float x = painter.x_of(scene_.view.time_of(bad->first));
    frame.probe.area(fmt::format("timeline.nan.{}", band.first_rank), {x - 1, top},
                     {x + 1, bottom});
  }
  frame.probe.show("timeline.marks", describe_marks(marks));
}

void TimelineChart::draw(Frame& frame, TimelineReplay& replay, std::string_view search) {
  const Model& model = *replay.model();
  const ImVec2 room = ImGui::GetContentRegionAvail();
  if (room.x < em(8) || room.y < em(3) || model.world_size() == 0) return;
  ImGui::InvisibleButton("chart", room);
  ImGui::SetItemKeyOwner(ImGuiKey_MouseWheelY);
  const bool hovered = ImGui::IsItemHovered();
  const bool active = ImGui::IsItemActive();
  const size_t rows_before = most_rows_;
  lay_out(model);
  navigate(model, hovered, active);
  lay_out(model);
  if (std::exchange(pictured_, replay.model()) != replay.model()) scene_ = {};
  take_pictures(model, frame.state.selection.rank.value_or(replay.position().rank));
  frame.again = frame.again || most_rows_ != rows_before;

  const Layout& at = layout_;
  TimelinePainter painter(frame, scene_.view, at.gutter, at.left, at.width());
  painter.highlight(replay.item() ? &*replay.item() : nullptr, search);
  painter.ruler(*model.steps(), at.top, at.ranks_top - em(0.1F), at.ranks_bottom);
  draw_ranks(painter);
  std::optional<TimelineHover> hover = painter.take_hovered();
  if (!nest_all) {
    draw_rank_names(painter);
    draw_scopes(frame, painter, replay);
    if (ImGui::GetMousePos().y >= at.scopes_top) hover = painter.take_hovered();
  }
  if (!hovered || ImGui::GetMousePos().x < at.left) hover.reset();
  {
    const Clip clip({at.left, at.ranks_top}, {at.right, at.ranks_bottom});
    draw_waits(painter, frame.theme.text);
    draw_members(frame, painter, replay,
                 hover && hover->item.kind == ItemKind::collective ? hover->item : replay.item());
  }
  if (viewport.time.holds(replay.time())) {
    const float x = painter.x_of(replay.time());
    ImDrawList& list = *ImGui::GetWindowDrawList();
    list.AddRectFilled({x, at.ranks_top}, {x + std::round(em(0.07F)), at.bottom},
                       frame.theme.cursor);
    // The cursor opens on the NaN, and must not cover it.
    draw_marks(painter, scene_.selected_rank);
    const ImVec2 centre{x + em(0.035F), y_of(static_cast<double>(scene_.selected_rank) + 0.5)};
    if (at.rank_height < em(0.6F) && centre.y >= at.ranks_top && centre.y <= at.ranks_bottom)
      list.AddCircle(centre, em(0.42F), frame.theme.cursor, 0, em(0.1F));
    list.AddTriangleFilled({x - em(0.3F), at.ranks_top - em(0.3F)},
                           {x + em(0.37F), at.ranks_top - em(0.3F)},
                           {x + em(0.035F), at.ranks_top + em(0.1F)}, frame.theme.cursor);
  }
  if (hovered || active) point_at(frame, replay, hover);
  tell_probe(frame, painter);
  const Status status = model.status();
  const bool stale = model.revision() != scene_.revision;
  frame.busy = frame.busy || status.busy || stale;
  frame.probe.show("timeline.complete", status.behind || stale ? "no" : "yes");
}

}  // namespace rankscope::gui
