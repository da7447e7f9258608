// Loss, gradient norm, memory and every other recorded metric, over the steps.
#include <fmt/format.h>
#include <implot.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"
#include "viewer/gui/panes/common.h"
#include "viewer/gui/widgets/table_view.h"

namespace rankscope::gui {
namespace {

using tables::Metric;

struct Curve {
  Metric metric;
  size_t run = 0;
  std::vector<double> bad_steps;  // where it is NaN or Inf
};

struct Plot {
  std::string name;
  std::vector<Curve> curves;
};

struct Plots {
  std::vector<Plot> plots;
  Table table;
  std::vector<int64_t> steps;  // of the table's rows
};

bool is_bytes(std::string_view name) { return name.ends_with("_bytes"); }

std::string title_of(const std::string& name) {
  static const std::map<std::string, std::string> titles{
      {trace::metric_names::loss, "Loss"},
      {trace::metric_names::grad_norm, "Gradient norm"},
      {trace::metric_names::live_bytes, "Live memory"},
      {trace::metric_names::peak_bytes, "Peak memory"},
      {trace::metric_names::lr, "Learning rate"},
      {trace::metric_names::seconds, "Seconds"},
      {trace::metric_names::tokens, "Tokens"}};
  const auto at = titles.find(name);
  return at == titles.end() ? name : at->second;
}

std::string value_text(const Metric& metric, double value) {
  if (std::isnan(value)) return "NaN";
  return is_bytes(metric.name) && std::isfinite(value) ? analysis::bytes_text(value)
                                                       : fmt::format("{:.5g}", value);
}

// ImGui cannot make a table much wider.
constexpr size_t most_columns = 256;

void tabulate(Plots& plots, bool two_runs) {
  plots.table.columns = {{"Step"}};
  std::map<int64_t, std::vector<Cell>> rows;
  for (const Plot& plot : plots.plots) {
    for (const auto& [metric, run, bad_steps] : plot.curves) {
      if (plots.table.columns.size() == most_columns) break;
      plots.table.columns.push_back(
          {title_of(plot.name) + (two_runs ? (run == 0 ? " A" : " B") : "")});
      for (size_t i = 0; i < metric.steps.size(); ++i) {
        std::vector<Cell>& row = rows[static_cast<int64_t>(metric.steps[i])];
        row.resize(plots.table.columns.size());
        const double value = metric.most[i];
        row.back() = {value_text(metric, value), std::isfinite(value) ? Tone::plain : Tone::error,
                      value};
      }
    }
  }
  for (auto& [step, row] : rows) {
    row.front() = count_cell(step);
    plots.steps.push_back(step);
    plots.table.rows.push_back(std::move(row));
  }
}

Plots read_plots(const Session& session, const inspect::Effort& effort) {
  Plots plots;
  for (size_t run = 0; run < (session.compares_runs() ? 2 : 1); ++run) {
    for (Metric& metric : tables::metrics_of(source_of(run == 0 ? session.a : session.b), effort)) {
      auto plot = std::ranges::find(plots.plots, metric.name, &Plot::name);
      if (plot == plots.plots.end()) plot = plots.plots.insert(plot, {metric.name});
      Curve& curve = plot->curves.emplace_back(Curve{std::move(metric), run});
      for (size_t i = 0; i < curve.metric.steps.size(); ++i) {
        if (!std::isfinite(curve.metric.most[i])) curve.bad_steps.push_back(curve.metric.steps[i]);
      }
    }
  }
  tabulate(plots, session.compares_runs());
  return plots;
}

std::optional<size_t> index_of(const Metric& metric, double step) {
  const auto at = std::ranges::lower_bound(metric.steps, step);
  if (at == metric.steps.end() || *at != step) return std::nullopt;
  return at - metric.steps.begin();
}

// "5.54", or "A 5.54, B 5.61".
std::string values_at(const Plot& plot, double step, bool two_runs, bool with_ranks) {
  std::string text;
  for (const auto& [metric, run, bad_steps] : plot.curves) {
    const auto i = index_of(metric, step);
    if (!i) continue;
    if (!text.empty()) text += with_ranks ? "\n" : ", ";
    if (two_runs) text += run == 0 ? "A " : "B ";
    const bool spread = with_ranks && metric.least[*i] < metric.most[*i];
    if (spread) text += value_text(metric, metric.least[*i]) + " to ";
    text += value_text(metric, metric.most[*i]);
    if (spread) text += fmt::format(" (rank {})", metric.rank_of_most[*i]);
  }
  return text;
}

int format_bytes(double value, char* buffer, int size, void* /*data*/) {
  return std::snprintf(buffer, size, "%s", value < 0 ? "" : analysis::bytes_text(value).c_str());
}

// Of the steps in view. Memory starts at 0, and a constant gets room in proportion to itself.
ImPlotRange value_range(const Plot& plot, const ImPlotRange& steps) {
  double least = is_bytes(plot.name) ? 0 : INFINITY;
  double most = -least;
  for (const Curve& curve : plot.curves) {
    const Metric& metric = curve.metric;
    for (size_t i = 0; i < metric.steps.size(); ++i) {
      if (!steps.Contains(metric.steps[i]) || !std::isfinite(metric.most[i])) continue;
      least = std::min(least, metric.least[i]);
      most = std::max(most, metric.most[i]);
    }
  }
  if (least > most || (least == 0 && most == 0)) return {-1, 1};
  const double margin = 0.1 * (least < most ? most - least : std::abs(most));
  return {least - margin, most + margin};
}

void select_step(State& state, int64_t step) {
  state.select({.rank = state.selection.rank, .place = {.step = step}});
}

void draw_curve(const Theme& theme, const Curve& curve, bool two_runs) {
  const Metric& metric = curve.metric;
  const auto count = static_cast<int>(metric.steps.size());
  const ImVec4 colour = ImColor(theme.series.at(curve.run));
  const char* name = curve.run == 0 ? "A" : "B";
  if (curve.bad_steps.empty()) {
    ImPlot::SetNextFillStyle(colour, 0.2F);
    ImPlot::PlotShaded(name, metric.steps.data(), metric.least.data(), metric.most.data(), count);
  }
  // A stays visible beneath a B that equals it.
  const bool beneath = two_runs && curve.run == 0;
  ImPlot::SetNextLineStyle(colour, em(beneath ? 0.22F : 0.1F));
  if (count <= 60)
    ImPlot::SetNextMarkerStyle(beneath ? ImPlotMarker_Square : ImPlotMarker_Circle,
                               em(beneath ? 0.3F : 0.17F), colour, 0, colour);
  ImPlot::PlotLine(name, metric.steps.data(), metric.most.data(), count);
  ImPlot::SetNextLineStyle(ImColor(theme.non_finite), em(0.3F));
  ImPlot::PlotInfLines("##bad", curve.bad_steps.data(), static_cast<int>(curve.bad_steps.size()));
}

class PlotsPane : public Pane {
 public:
  void draw(Frame& frame) override {
    const auto plots = latest(
        frame, "plots.empty", plots_, std::to_string(frame.session->generation),
        [session = frame.session](Job& job) { return read_plots(*session, effort_of(job)); });
    if (!plots) return;
    if (plots->plots.empty()) {
      empty_state(frame, "plots.empty",
                  "The trace holds no metric, such as the loss. They come at the end of a step.");
      return;
    }
    choice(frame, "plots.view", std::array{"Plots", "Table"}, as_table_);
    ImGui::SameLine();
    if (as_table_ == 1) {
      draw_table(frame, *plots);
      return;
    }
    if (frame.session->compares_runs()) {
      badge("A", frame.theme.series[0]);
      ImGui::SameLine();
      badge("B", frame.theme.series[1]);
      ImGui::SameLine();
    }
    fitted("Over the steps; a band spans the ranks. Click to go to a step.", frame.theme.faint);
    ImGui::BeginChild("grid");
    draw_grid(frame, *plots);
    ImGui::EndChild();
  }

  [[nodiscard]] std::string as_text(const Frame& /*frame*/) const override {
    return plots_.last() ? table_text(plots_.last()->table, view_.order()) : "";
  }

  [[nodiscard]] std::vector<Shortcut> shortcuts() const override {
    return {{"Ctrl+wheel, Ctrl+drag", "Zoom or pan the plots' steps"},
            {"Double click", "Show all steps"}};
  }

 private:
  void draw_table(Frame& frame, const Plots& plots) {
    const auto at = std::ranges::find(plots.steps, frame.state.cursor.step);
    std::optional<size_t> selected;
    if (at != plots.steps.end()) selected = at - plots.steps.begin();
    if (const auto row = view_.draw(frame, "plots", plots.table, {.selected = selected}))
      select_step(frame.state, plots.steps[*row]);
  }

  void draw_grid(Frame& frame, const Plots& plots) {
    // The step in which a run died has no metrics, but belongs in the picture.
    const std::vector<int64_t>& steps = frame.run().steps;
    const auto first = static_cast<double>(plots.steps.front());
    const auto last =
        static_cast<double>(std::max(plots.steps.back(), steps.empty() ? 0 : steps.back()));
    const double margin = std::max(0.3, 0.02 * (last - first));
    const ImPlotRange whole(first - margin, last + margin);
    if (!zoomed_) range_ = whole;
    const ImPlotRange before = range_;
    const ImVec2 room = ImGui::GetContentRegionAvail();
    const ImVec2 gap = ImGui::GetStyle().ItemSpacing;
    const size_t columns = std::clamp<size_t>(static_cast<size_t>(room.x / em(18)), 1,
                                              std::min<size_t>(plots.plots.size(), 3));
    const size_t rows = (plots.plots.size() + columns - 1) / columns;
    const float in_view = std::clamp(std::floor(room.y / em(8.5F)), 1.0F, static_cast<float>(rows));
    const ImVec2 size{(room.x + gap.x) / columns - gap.x,
                      std::max((room.y + gap.y) / in_view - gap.y, em(7))};
    for (size_t i = 0; i < plots.plots.size(); ++i) {
      if (i % columns != 0) ImGui::SameLine();
      ImGui::PushID(static_cast<int>(i));
      ImGui::BeginGroup();
      draw_plot(frame, plots.plots[i], size);
      ImGui::EndGroup();
      ImGui::PopID();
    }
    if (range_.Min != before.Min || range_.Max != before.Max) zoomed_ = true;
    if (ImGui::IsWindowHovered() && ImGui::IsMouseDoubleClicked(ImGuiMouseButton_Left))
      zoomed_ = false;
  }

  void draw_plot(Frame& frame, const Plot& plot, ImVec2 size) {
    const bool two_runs = frame.session->compares_runs();
    const auto step = static_cast<double>(frame.state.cursor.step);
    const std::string now = values_at(plot, step, two_runs, false);
    const bool bad = std::ranges::any_of(plot.curves, [&](const Curve& curve) {
      return std::ranges::binary_search(curve.bad_steps, step);
    });
    fitted(title_of(plot.name), 0, size.x * 0.6F);
    const float used = ImGui::GetItemRectSize().x + ImGui::GetStyle().ItemSpacing.x;
    ImGui::SameLine();
    fitted(now, bad ? frame.theme.error : frame.theme.faint, size.x - used);
    frame.probe.show("plots." + plot.name, now);

    // Without Ctrl, the wheel scrolls the grid.
    const ImPlotFlags flags =
        ImPlotFlags_CanvasOnly | (ImGui::GetIO().KeyCtrl ? 0 : ImPlotFlags_NoInputs);
    if (!ImPlot::BeginPlot("##plot", {size.x, size.y - ImGui::GetTextLineHeightWithSpacing()},
                           flags))
      return;
    const ImPlotRange values = value_range(plot, range_);
    ImPlot::SetupAxisLimits(ImAxis_Y1, values.Min, values.Max, ImPlotCond_Always);
    ImPlot::SetupAxisLinks(ImAxis_X1, &range_.Min, &range_.Max);
    ImPlot::SetupAxisFormat(ImAxis_X1, format_step);
    if (is_bytes(plot.name)) {
      // Ticks at powers of two read as round figures.
      const double tick = std::exp2(std::ceil(std::log2(std::max(values.Max / 4, 1.0))));
      ImPlot::SetupAxisFormat(ImAxis_Y1, format_bytes);
      ImPlot::SetupAxisTicks(ImAxis_Y1, 0, 4 * tick, 5);
    }
    for (const Curve& curve : plot.curves) draw_curve(frame.theme, curve, two_runs);
    ImPlot::SetNextLineStyle(ImColor(with_alpha(frame.theme.cursor, 0.6F)), em(0.07F));
    ImPlot::PlotInfLines("##cursor", &step, 1);

    const ImVec2 min = ImPlot::GetPlotPos();
    const ImVec2 max{min.x + ImPlot::GetPlotSize().x, min.y + ImPlot::GetPlotSize().y};
    const bool hovered = ImGui::IsWindowHovered() && ImGui::IsMouseHoveringRect(min, max);
    const double pointed = std::round(ImPlot::GetPlotMousePos().x) + 0.0;
    ImPlot::EndPlot();
    frame.probe.area("plots." + plot.name, min, max);
    const std::string there = hovered ? values_at(plot, pointed, two_runs, true) : "";
    if (there.empty()) return;
    tooltip(fmt::format("step {:.0f}\n{}", pointed, there));
    if (ImGui::IsMouseClicked(ImGuiMouseButton_Left) && !ImGui::GetIO().KeyCtrl)
      select_step(frame.state, static_cast<int64_t>(pointed));
  }

  Lazy<Plots> plots_;
  TableView view_;
  int as_table_ = 0;
  ImPlotRange range_;
  bool zoomed_ = false;
};

}  // namespace

std::unique_ptr<Pane> make_plots_pane() { return std::make_unique<PlotsPane>(); }

}  // namespace rankscope::gui
