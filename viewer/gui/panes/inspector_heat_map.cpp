#include "viewer/gui/panes/inspector_heat_map.h"

#include <fmt/format.h>

#include <cmath>

namespace rankscope::gui {
namespace {

using inspect::Bins;
using inspect::Grid;
using inspect::Picture;

// Bounds the time to build a frame, however large the pane.
constexpr float most_bins = 24000;
// More cells than this are reduced in the background.
constexpr size_t cells_in_a_frame = size_t{1} << 17;
// Beyond it, outlines around each NaN would hide the rest.
constexpr size_t most_outlines = 200;

// Blue to yellow, since orange means a NaN.
ImU32 colour_at(const Theme& theme, const inspect::Scale& scale, float share) {
  if (!scale.is_signed) return sequential_colour(share);
  return mix(mix(theme.background, theme.text, 0.12F), theme.series[share < 0 ? 0 : 4],
             std::abs(share));
}

// The unit is said once, on the first label.
std::string tick_text(const inspect::Ruler& ruler, size_t cell, bool first) {
  return first && !ruler.unit.empty() && !ruler.tokens ? ruler.unit + " " + ruler.tick(cell)
                                                       : ruler.tick(cell);
}

void draw_bottom_axis(const Theme& theme, const Grid& grid, const Picture& picture,
                      const Mapping& across, float top, float bottom) {
  ImDrawList& list = *ImGui::GetWindowDrawList();
  const float right = across.start + across.length;
  float free_from = across.start;
  const auto put = [&](size_t cell, const std::string& text) {
    const float x = std::max(across.pixel(cell), across.start);
    if (x < free_from || x + text_size(text).x + em(0.2F) > right) return;
    list.AddLine({x, bottom}, {x, bottom + em(0.5F)}, theme.faint);
    draw_text({x + em(0.2F), bottom + em(0.15F)}, theme.faint, text);
    free_from = x + text_size(text).x + em(0.8F);
  };
  const auto samples = static_cast<float>(picture.samples.size());
  if (samples > 2 && samples < across.length) {
    for (const auto& [cell, sample] : picture.samples) {
      put(cell, free_from == across.start || across.length / samples > em(6)
                    ? fmt::format("sample {}", sample)
                    : fmt::to_string(sample));
    }
  } else if (grid.x.size > 1 || !grid.x.unit.empty()) {
    const size_t stride = across.stride(em(grid.x.names.empty() ? 3.5F : 4.5F));
    const size_t first = across.cell(across.start);
    put(first, grid.x.tokens && across.length > em(24) ? grid.x.describe(first)
                                                       : tick_text(grid.x, first, true));
    for (size_t cell = (first / stride + 1) * stride; across.pixel(cell) < right - 1;
         cell += stride) {
      put(cell, grid.x.tick(cell));
    }
  }
  for (size_t i = 1; samples < across.length / em() && i < picture.samples.size(); ++i) {
    const float x = std::round(across.pixel(picture.samples[i].first));
    if (x > across.start && x < right) list.AddLine({x, top}, {x, bottom}, theme.background);
  }
}

void draw_left_axis(const Theme& theme, const Grid& grid, const Mapping& down, float right,
                    float gutter, size_t marked) {
  const auto top_of = [&](size_t row) {
    const float middle = (down.pixel(row) + down.pixel(row + 1)) / 2;
    return std::clamp(middle - em(0.5F), down.start,
                      std::max(down.start + down.length - em(), down.start));
  };
  const auto put = [&](size_t row, const std::string& text, ImU32 colour) {
    const float width = std::min(text_size(text).x, gutter - em(0.4F));
    draw_fitted({right - em(0.4F) - width, top_of(row)}, width + 1, colour, text);
  };
  const size_t first = down.cell(down.start);
  const size_t last = down.cell(down.start + down.length);
  const bool shown = marked >= first && marked <= last;
  if (shown) put(marked, grid.y.tick(marked), theme.accent);
  const size_t stride = down.stride(em(1.05F));
  float free_from = down.start;
  for (size_t row = (first + stride - 1) / stride * stride; row <= last; row += stride) {
    if (top_of(row) < free_from || (shown && std::abs(top_of(row) - top_of(marked)) < em())) {
      continue;
    }
    put(row, tick_text(grid.y, row, free_from == down.start), theme.faint);
    free_from = top_of(row) + em();
  }
}

}  // namespace

float HeatMap::gutter_of(const Grid& grid) {
  if (grid.y.size == 1 && grid.y.unit.empty() && grid.y.names.empty()) return 0;
  const float width = text_size(tick_text(grid.y, grid.y.size - 1, true)).x;
  return grid.y.names.empty() ? width + em(0.5F) : em(15);
}

void HeatMap::refresh(Frame& frame, const std::shared_ptr<const Grid>& grid, Bins across,
                      Bins down) {
  if (reduced_ && reduced_->grid == grid && reduced_->picture.x == across &&
      reduced_->picture.y == down) {
    return;
  }
  const auto work = [=](Job&) { return Reduced{grid, inspect::reduce(*grid, across, down)}; };
  std::shared_ptr<const Reduced> next;
  if (across.count * down.count <= cells_in_a_frame) {
    Job unwatched;
    next = std::make_shared<const Reduced>(work(unwatched));
  } else {
    lazy_.get(frame.jobs,
              fmt::format("{} {} {} {} {} {} {}", fmt::ptr(grid.get()), across.first, across.count,
                          across.step, down.first, down.count, down.step),
              work);
    if (lazy_.last() && lazy_.last()->grid == grid) next = lazy_.last();
  }
  // Until the next picture is there, the last is stretched.
  if (next == reduced_ || (!next && reduced_->grid == grid)) return;
  reduced_ = next;
  colours_.clear();
}

void HeatMap::paint(const Theme& theme, const inspect::Scale& scale) {
  if (!colours_.empty() && scale == scale_ && theme.dark == dark_) return;
  scale_ = scale;
  dark_ = theme.dark;
  colours_.clear();
  for (const size_t cell : reduced_->picture.cells) {
    const double value = cell == Picture::nothing ? 0 : reduced_->grid->cells[cell];
    colours_.push_back(std::isfinite(value) ? colour_at(theme, scale, scale.share(value))
                                            : theme.non_finite);
  }
}

void HeatMap::draw_cells(Frame& frame, std::string_view name, const Mapping& across,
                         const Mapping& down) {
  const Grid& grid = *reduced_->grid;
  const Picture& picture = reduced_->picture;
  const auto edges_of = [](const Bins& bins, const Mapping& mapping) {
    std::vector<float> edges;
    for (size_t i = 0; i <= bins.size(); ++i) {
      edges.push_back(std::round(mapping.pixel(bins.first + std::min(i * bins.step, bins.count))));
    }
    return edges;
  };
  const std::vector<float> xs = edges_of(picture.x, across);
  const std::vector<float> ys = edges_of(picture.y, down);
  const bool numbers = picture.x.step == 1 && picture.y.step == 1 &&
                       across.cell_size() > em(4.6F) && down.cell_size() > em(1.1F);
  ImDrawList& list = *ImGui::GetWindowDrawList();
  std::vector<ImVec4> wrong;
  size_t peak = Picture::nothing;
  ImVec4 peak_box;
  for (size_t y = 0, bin = 0; y + 1 < ys.size(); ++y) {
    for (size_t x = 0; x + 1 < xs.size(); ++x, ++bin) {
      const size_t cell = picture.cells[bin];
      if (cell == Picture::nothing) continue;
      const double value = grid.cells[cell];
      const ImVec4 box{xs[x], ys[y], xs[x + 1], ys[y + 1]};
      list.AddRectFilled({box.x, box.y}, {box.z, box.w}, colours_[bin]);
      if (!std::isfinite(value)) wrong.push_back(box);
      if (frame.probe.enabled &&
          (peak == Picture::nothing || inspect::stands_out(value, grid.cells[peak]))) {
        peak = cell;
        peak_box = box;
      }
      if (!numbers) continue;
      const std::string text = inspect::number_text(value);
      draw_text({(box.x + box.z - text_size(text).x) / 2, (box.y + box.w - em()) / 2},
                ink_on(colours_[bin]), text);
    }
  }
  for (size_t i = 0; !numbers && wrong.size() <= most_outlines && i < 2 * wrong.size(); ++i) {
    // All outlines first, so that neighbours share one.
    const ImVec4 box = wrong[i % wrong.size()];
    const bool outline = i < wrong.size();
    const float border = outline ? em(0.1F) : 0;
    const float wider = std::max(em(0.45F) - (box.z - box.x), 0.0F) / 2 + border;
    const float higher = std::max(em(0.45F) - (box.w - box.y), 0.0F) / 2 + border;
    list.AddRectFilled({box.x - wider, box.y - higher}, {box.z + wider, box.w + higher},
                       outline ? frame.theme.cursor : frame.theme.non_finite);
  }
  if (peak == Picture::nothing) return;
  frame.probe.show(fmt::format("{}.non_finite", name), fmt::to_string(wrong.size()));
  frame.probe.show(fmt::format("{}.peak", name),
                   grid.describe(peak) + ": " + inspect::number_text(grid.cells[peak]));
  frame.probe.area(fmt::format("{}.peak", name), {peak_box.x, peak_box.y},
                   {peak_box.z, peak_box.w});
}

std::optional<size_t> HeatMap::draw(Frame& frame, std::string_view name,
                                    const std::shared_ptr<const Grid>& grid, HeatView& view,
                                    const Options& options) {
  const Theme& theme = frame.theme;
  const float gutter = options.gutter < 0 ? gutter_of(*grid) : options.gutter;
  const ImVec2 origin = ImGui::GetCursorScreenPos();
  const ImVec2 at{std::round(origin.x + gutter), origin.y};
  const ImVec2 size{std::max(options.size.x - gutter, em()),
                    std::max(options.size.y - em(1.25F), em(0.8F))};
  const ImVec2 end{at.x + size.x, at.y + size.y};
  ImGui::BeginGroup();
  ImGui::SetCursorScreenPos(at);
  const ZoomAxis rows{view.down, grid->y.size};
  const bool clicked = zoom_area(frame, name, size, {view.across, grid->x.size}, &rows);
  const bool hovered = ImGui::IsItemHovered();
  ImGui::SetCursorScreenPos(origin);
  ImGui::Dummy({gutter + size.x, size.y + em(1.25F)});
  ImGui::EndGroup();

  const Mapping across{view.across.within(grid->x.size), at.x, size.x};
  const Mapping down{view.down.within(grid->y.size), at.y, size.y};
  const float bin = std::max(em(0.15F), std::sqrt(size.x * size.y / most_bins));
  refresh(frame, grid,
          Bins::covering(across.window, grid->x.size, static_cast<size_t>(size.x / bin)),
          Bins::covering(down.window, grid->y.size, static_cast<size_t>(size.y / bin)));
  ImDrawList& list = *ImGui::GetWindowDrawList();
  list.AddRect({at.x - 1, at.y - 1}, {end.x + 1, end.y + 1}, theme.line);
  if (!reduced_) return std::nullopt;
  paint(theme, options.scale);
  ImGui::PushClipRect(at, end, true);
  draw_cells(frame, name, across, down);
  if (options.marked_row) {
    list.AddRect({at.x, down.pixel(*options.marked_row) - em(0.15F)},
                 {end.x, down.pixel(*options.marked_row + 1) + em(0.15F)}, theme.cursor);
  }
  ImGui::PopClipRect();
  const Picture& picture = reduced_->picture;
  draw_bottom_axis(theme, *grid, picture, across, at.y, end.y);
  if (gutter > 0 && gutter_of(*grid) > 0)
    draw_left_axis(theme, *grid, down, at.x, gutter, options.marked_row.value_or(SIZE_MAX));
  frame.probe.show(fmt::format("{}.window", name),
                   fmt::format("{} x {}", picture.x.count, picture.y.count));

  const size_t x = across.cell(ImGui::GetMousePos().x) - picture.x.first;
  const size_t y = down.cell(ImGui::GetMousePos().y) - picture.y.first;
  if (!hovered || x >= picture.x.count || y >= picture.y.count) return std::nullopt;
  const size_t cell = picture.cells[y / picture.y.step * picture.x.size() + x / picture.x.step];
  std::string text = "Padding, or not in the trace";
  if (cell != Picture::nothing) {
    text = grid->describe(cell) + "\n" + inspect::number_text(grid->cells[cell]);
    if (const size_t shared = picture.x.step * picture.y.step; shared > 1) {
      text += fmt::format(", the largest of {} here", shared);
    }
  }
  tooltip(text);
  frame.probe.show(fmt::format("{}.hover", name), text);
  return clicked && cell != Picture::nothing ? std::optional(cell) : std::nullopt;
}

void draw_scale(const Frame& frame, const inspect::Scale& scale, const Grid* grid) {
  const auto end_text = [](double value) {
    return value == std::trunc(value) ? inspect::number_text(value) : fmt::format("{:.2g}", value);
  };
  const double least = scale.decades > 0 ? scale.top * std::pow(10.0, -scale.decades) : 0;
  label(end_text(scale.is_signed && scale.top > 0 ? -scale.top : least), frame.theme.faint);
  const float top = ImGui::GetItemRectMin().y + em(0.17F);
  ImGui::SameLine(0, em(0.3F));
  const float left = ImGui::GetCursorScreenPos().x;
  constexpr int steps = 24;
  const float width = em(4.8F) / steps;
  for (int i = 0; i < steps; ++i) {
    const float share = static_cast<float>(i) / (steps - 1);
    const float x = left + static_cast<float>(i) * width;
    ImGui::GetWindowDrawList()->AddRectFilled(
        {x, top}, {x + width + 0.5F, top + em(0.7F)},
        colour_at(frame.theme, scale, scale.is_signed ? 2 * share - 1 : share));
  }
  ImGui::Dummy({em(4.8F), em()});
  ImGui::SameLine(0, em(0.3F));
  label(end_text(scale.top), frame.theme.faint);
  if (grid != nullptr && grid->non_finite > 0) {
    legend_entry(frame, frame.theme.non_finite, "NaN or Inf");
  }
}

}  // namespace rankscope::gui
