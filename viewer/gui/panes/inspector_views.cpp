#include "viewer/gui/panes/inspector_views.h"

#include <fmt/format.h>
#include <implot.h>

#include <cmath>
#include <cstdio>

#include "viewer/findings/phrases.h"

namespace rankscope::gui {
namespace {

using inspect::number_text;
using inspect::Statistics;

constexpr ImPlotFlags plot_flags =
    ImPlotFlags_NoMenus | ImPlotFlags_NoMouseText | ImPlotFlags_NoBoxSelect | ImPlotFlags_NoTitle;

std::string count_text(uint64_t count) {
  return analysis::with_commas(static_cast<int64_t>(count));
}

std::string non_finite_text(const Statistics& statistics) {
  std::string text;
  const auto add = [&](uint64_t count, std::string_view what) {
    if (count > 0)
      text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count_text(count), what);
  };
  add(statistics.nans, "NaN");
  add(statistics.infinity_allowed ? 0 : statistics.infinities, "Inf");
  add(statistics.padding_non_finite, "NaN or Inf in padding");
  return text;
}

Cell number_cell(double value) {
  return {.text = number_text(value), .number = std::isnan(value) ? 0 : value};
}

int format_number(double value, char* text, int size, void* /*unused*/) {
  return std::snprintf(text, size, "%.4g", value);
}

double peak_of(const Statistics& statistics) {
  return std::max(std::abs(statistics.min), std::abs(statistics.max));
}

template <typename Measure>
void plot_line(const char* name, const inspect::History& history, ImU32 colour,
               const Measure& measure) {
  std::vector<double> steps;
  std::vector<double> values;
  for (const auto& [step, statistics] : history.points) {
    steps.push_back(static_cast<double>(step));
    values.push_back(measure(statistics));
  }
  const ImVec4 ink = ImColor(colour);
  ImPlot::SetNextLineStyle(ink);
  if (steps.size() <= 40) ImPlot::SetNextMarkerStyle(ImPlotMarker_Circle, IMPLOT_AUTO, ink, 1, ink);
  ImPlot::PlotLine(name, steps.data(), values.data(), static_cast<int>(steps.size()));
}

std::string area_text(const inspect::Area& area) {
  return (area.is_sum ? "sum over " : "") + analysis::name_ranks(area.ranks);
}

}  // namespace

std::vector<Figure> figures_of(const Statistics& statistics) {
  const std::string terms = statistics.of_terms ? " of terms" : "";
  const auto tone = [](bool wrong) { return wrong ? Tone::error : Tone::plain; };
  std::vector<Figure> figures{
      {"Elements", count_text(statistics.count)},
      {"Min" + terms, number_text(statistics.min)},
      {"Max" + terms, number_text(statistics.max)},
      {"Mean", number_text(statistics.mean)},
      {statistics.of_terms ? "RMS, about" : "RMS", number_text(statistics.rms)},
      {"Zeros" + terms, count_text(statistics.zeros)},
      {"NaN", count_text(statistics.nans), tone(statistics.nans > 0)},
      {statistics.infinity_allowed ? "Inf, intended" : "Inf", count_text(statistics.infinities),
       tone(statistics.infinities > 0 && !statistics.infinity_allowed)}};
  if (statistics.padding > 0) figures.push_back({"Padding", count_text(statistics.padding)});
  if (statistics.padding_non_finite > 0) {
    figures.push_back({"  not finite", count_text(statistics.padding_non_finite), Tone::error});
  }
  return figures;
}

void draw_figures(Frame& frame, const Statistics& statistics, float width) {
  ImGui::BeginGroup();
  const float left = ImGui::GetCursorScreenPos().x;
  for (const Figure& figure : figures_of(statistics)) {
    const float top = ImGui::GetCursorScreenPos().y;
    const float used = text_size(figure.text).x;
    draw_fitted({left, top}, width - used - em(0.4F), frame.theme.faint, figure.name);
    draw_text({left + width - used, top}, colour_of(frame.theme, figure.tone), figure.text);
    ImGui::Dummy({width, em()});
    frame.probe.show("inspector.figure." + figure.name, figure.text);
  }
  ImGui::EndGroup();
}

std::string alert_of(const inspect::TensorDetail& detail) {
  analysis::Ranks outliers;
  analysis::Ranks in_padding;
  for (const inspect::ShardRow& piece : detail.pieces) {
    for (const int64_t rank : piece.ranks) {
      if (piece.is_outlier) analysis::add_rank(outliers, rank);
      if (piece.statistics.padding_non_finite > 0) analysis::add_rank(in_padding, rank);
    }
  }
  const std::string counts = non_finite_text(detail.statistics);
  if (!detail.statistics.first_non_finite.empty()) {
    return fmt::format("{}; the first at {}", counts, detail.statistics.first_non_finite);
  }
  if (!counts.empty()) return fmt::format("{}, on {}", counts, analysis::name_ranks(in_padding));
  return outliers.empty() ? "" : "Replicas differ on " + analysis::name_ranks(outliers);
}

Table table_of(const inspect::Catalog& catalog) {
  constexpr const char* phases[] = {"", "data", "fwd", "bwd", "opt"};
  Table table{.columns = {{.name = "Tensor", .stretch = true, .sites = true}, {""}}};
  std::vector<inspect::TensorName> names;
  for (const inspect::Entry& entry : catalog.entries) names.push_back(entry.tensor);
  const std::vector<std::string> titles = inspect::short_titles(names);
  for (const inspect::Entry& entry : catalog.entries) {
    Cell remark{phases[static_cast<size_t>(entry.tensor.phase)], Tone::faint};
    Tone tone = Tone::plain;
    if (entry.non_finite || entry.padding_non_finite) {
      tone = entry.non_finite ? Tone::error : Tone::warning;
      remark = {entry.has_nan ? "NaN" : "Inf", tone};
    }
    table.rows.push_back({{titles[table.rows.size()], tone}, remark});
  }
  return table;
}

Table table_of(const std::vector<inspect::ShardRow>& pieces) {
  Table table{.columns = {{"Ranks"}, {"Microbatch"}, {"Holds", true}, {"RMS"}, {"State"}}};
  for (const inspect::ShardRow& piece : pieces) {
    Cell state{non_finite_text(piece.statistics), Tone::error};
    if (state.text.empty() && piece.is_outlier) state.text = "differs";
    if (state.text.empty()) {
      state = {piece.is_term ? "term" : piece.ranks.size() > 1 ? "replicas" : "shard", Tone::faint};
    }
    table.rows.push_back(
        {{.text = analysis::list_of(piece.ranks), .number = static_cast<double>(piece.ranks[0])},
         piece.microbatch < 0 ? Cell() : number_cell(static_cast<double>(piece.microbatch)),
         {piece.holds},
         number_cell(piece.statistics.rms),
         state});
  }
  return table;
}

std::optional<int64_t> draw_history(Frame& frame, const inspect::History& history, int64_t step,
                                    ImVec2 size, bool fit) {
  const Theme& theme = frame.theme;
  double least = HUGE_VAL;
  double most = 0;
  for (const auto& point : history.points) {
    const double peak = peak_of(point.statistics);
    if (peak > 0) least = std::min(least, peak);
    most = std::max(most, peak);
  }
  // A linear axis would flatten all that leads up to an overflow.
  const bool logarithmic = most > 1000 * least;
  if (fit) ImPlot::SetNextAxisToFit(ImAxis_Y1);
  if (!ImPlot::BeginPlot("##history", size, plot_flags)) return std::nullopt;
  const auto first = static_cast<double>(history.points.front().step);
  const auto last = static_cast<double>(history.points.back().step);
  const double margin = std::max(0.5, (last - first) / 40);
  ImPlot::SetupAxes(nullptr, nullptr, 0, ImPlotAxisFlags_AutoFit | ImPlotAxisFlags_RangeFit);
  ImPlot::SetupAxisLimits(ImAxis_X1, first - margin, last + margin,
                          fit ? ImPlotCond_Always : ImPlotCond_Once);
  ImPlot::SetupAxisFormat(ImAxis_X1, format_step);
  ImPlot::SetupAxisFormat(ImAxis_Y1, format_number);
  if (logarithmic) ImPlot::SetupAxisScale(ImAxis_Y1, ImPlotScale_Log10);
  ImPlot::SetupLegend(ImPlotLocation_North,
                      ImPlotLegendFlags_Outside | ImPlotLegendFlags_Horizontal);
  const auto on_axis = [&](double value) { return logarithmic && value == 0 ? NAN : value; };
  if (logarithmic) {
    plot_line("largest magnitude", history, theme.series[3],
              [&](const Statistics& one) { return on_axis(peak_of(one)); });
  } else {
    plot_line("max", history, theme.series[3], [](const Statistics& one) { return one.max; });
    plot_line("min", history, theme.series[7], [](const Statistics& one) { return one.min; });
    plot_line("mean", history, theme.series[2], [](const Statistics& one) { return one.mean; });
  }
  plot_line("RMS", history, theme.series[0],
            [&](const Statistics& one) { return on_axis(one.rms); });
  const auto is_bad = [](const auto& point) { return !non_finite_text(point.statistics).empty(); };
  if (std::ranges::any_of(history.points, is_bad)) {
    ImPlot::SetNextLineStyle(ImColor(theme.non_finite));
    ImPlot::PlotDummy("NaN, Inf");
  }

  const ImVec2 corner = ImPlot::GetPlotPos();
  const ImVec2 end{corner.x + ImPlot::GetPlotSize().x, corner.y + ImPlot::GetPlotSize().y};
  const auto x_of = [](int64_t at) { return ImPlot::PlotToPixels(static_cast<double>(at), 1.0).x; };
  ImDrawList& list = *ImPlot::GetPlotDrawList();
  ImPlot::PushPlotClipRect();
  const inspect::History::Point* nearest = &history.points.front();
  const float mouse = ImGui::GetMousePos().x;
  float marked_to = -1;
  for (const auto& point : history.points) {
    const float x = x_of(point.step);
    if (std::abs(x - mouse) < std::abs(x_of(nearest->step) - mouse)) nearest = &point;
    if (!is_bad(point) || x < marked_to) continue;
    list.AddRectFilled({x - em(0.1F), corner.y}, {x + em(0.1F), end.y},
                       with_alpha(theme.non_finite, 0.8F));
    marked_to = x + em(0.1F);
  }
  list.AddLine({x_of(step), corner.y}, {x_of(step), end.y}, with_alpha(theme.cursor, 0.5F));
  ImPlot::PopPlotClipRect();
  frame.probe.area("inspector.history.first", {x_of(history.points.front().step) - 2, corner.y},
                   {x_of(history.points.front().step) + 2, end.y});
  std::optional<int64_t> clicked;
  if (ImPlot::IsPlotHovered()) {
    std::string text = fmt::format("Step {}", nearest->step);
    for (const Figure& figure : figures_of(nearest->statistics)) {
      text += fmt::format("\n{}: {}", figure.name, figure.text);
    }
    tooltip(text);
    if (was_clicked()) clicked = nearest->step;
  }
  ImPlot::EndPlot();
  return clicked;
}

std::optional<size_t> draw_areas(Frame& frame, const inspect::TensorDetail& detail, float height) {
  const Theme& theme = frame.theme;
  const ImVec2 at = ImGui::GetCursorScreenPos();
  const ImVec2 size{std::max(ImGui::GetContentRegionAvail().x, 1.0F), height};
  const bool clicked = ImGui::InvisibleButton("inspector.areas", size);
  frame.probe.item("inspector.areas");
  const bool hovered = ImGui::IsItemHovered();
  ImDrawList& list = *ImGui::GetWindowDrawList();
  list.AddRect(at, {at.x + size.x, at.y + size.y}, theme.line);
  const std::optional<int64_t> rank = frame.state.selection.rank;
  const inspect::Area* under = nullptr;
  for (const inspect::Area& area : detail.areas) {
    const bool own = rank && analysis::has_rank(area.ranks, *rank);
    const ImU32 hues[] = {theme.compute, theme.transfer, theme.series[3], theme.series[4],
                          theme.series[7]};
    const ImU32 hue = area.non_finite ? theme.non_finite : hues[area.ranks[0] % std::ssize(hues)];
    const ImU32 fill = own || area.non_finite ? hue : mix(theme.background, hue, 0.4F);
    for (inspect::Block block : area.blocks) {
      if (detail.tokens)
        block = {block.first_column, block.last_column, block.first_row, block.last_row};
      const ImVec2 min{std::round(at.x + block.first_column * size.x),
                       std::round(at.y + block.first_row * size.y)};
      const ImVec2 max{std::max(std::round(at.x + block.last_column * size.x) - 1, min.x + 1),
                       std::max(std::round(at.y + block.last_row * size.y) - 1, min.y + 1)};
      list.AddRectFilled(min, max, fill);
      if (hovered && ImGui::IsMouseHoveringRect(min, {max.x + 1, max.y + 1})) under = &area;
      if (max.y - min.y < em() || max.x - min.x < em(0.7F)) continue;
      for (const std::string& text : {area_text(area), analysis::list_of(area.ranks)}) {
        const float width = text_size(text).x;
        if (width + em(0.1F) > max.x - min.x) continue;
        draw_text({(min.x + max.x - width) / 2, (min.y + max.y - em()) / 2}, ink_on(fill), text);
        break;
      }
    }
  }
  if (under == nullptr) return std::nullopt;
  tooltip(area_text(*under) + "\n" + detail.pieces[under->pieces.front()].holds);
  return clicked ? std::optional(under->pieces.front()) : std::nullopt;
}

void draw_histogram(Frame& frame, const inspect::Histogram& histogram, ImVec2 size) {
  const Theme& theme = frame.theme;
  const ImVec2 at = ImGui::GetCursorScreenPos();
  ImGui::Dummy(size);
  frame.probe.item("inspector.histogram");
  const auto bins = static_cast<float>(histogram.counts.size());
  const double tallest = *std::ranges::max_element(histogram.counts);
  const float top = at.y + em(1.2F);
  const float bottom = at.y + size.y - em(1.25F);
  const float width = size.x / bins;
  const auto edge = [&](size_t bin) {
    const double half = histogram.width / 2 * static_cast<double>(bin);
    return histogram.low + half + half;
  };
  ImDrawList& list = *ImGui::GetWindowDrawList();
  double total = 0;
  for (size_t bin = 0; bin < histogram.counts.size(); ++bin) {
    const double count = histogram.counts[bin];
    total += count;
    const float left = at.x + static_cast<float>(bin) * width;
    const bool hovered =
        ImGui::IsItemHovered() && ImGui::IsMouseHoveringRect({left, at.y}, {left + width, bottom});
    if (hovered) {
      tooltip(fmt::format("{} from {} to {}", analysis::counted(std::llround(count), "element"),
                          number_text(edge(bin)), number_text(edge(bin + 1))));
    }
    if (count == 0) continue;
    // Logarithmic, so that a single outlier has a bar.
    const auto share = static_cast<float>(std::log(2 * count) / std::log(2 * tallest));
    list.AddRectFilled({std::round(left), bottom - share * (bottom - top)},
                       {std::round(left + width), bottom}, hovered ? theme.accent : theme.compute);
  }
  list.AddLine({at.x, bottom}, {at.x + size.x, bottom}, theme.faint);
  draw_fitted(at, size.x, theme.faint, "Counts, log scale");
  const std::string high = fmt::format("{:.3g}", edge(histogram.counts.size()));
  draw_text({at.x, bottom + em(0.15F)}, theme.faint, fmt::format("{:.3g}", histogram.low));
  draw_text({at.x + size.x - text_size(high).x, bottom + em(0.15F)}, theme.faint, high);
  frame.probe.show("inspector.histogram", number_text(total));
}

}  // namespace rankscope::gui
