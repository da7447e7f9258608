#include "viewer/report/plots.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "viewer/findings/phrases.h"
#include "viewer/report/markup.h"

namespace rankscope::report {
namespace {

using namespace analysis;

// Non-finite values get a lane above the plot, and zeros on a log scale one below it.
constexpr double left = 76;
constexpr double lane = 10;
constexpr double top = 28;
constexpr double bottom = 196;
constexpr double zero_lane = 212;
constexpr double label_line = 234;
constexpr double height = 242;
constexpr double narrow = 470;
constexpr double wide = 964;
constexpr double margin = 16;
constexpr size_t line_styles = 6;
constexpr size_t most_dots = 40;

// 1, 2 or 5 times a power of ten.
double round_up(double value) {
  const double power = std::pow(10.0, std::floor(std::log10(value)));
  for (const double digit : {1, 2, 5}) {
    if (digit * power >= value) return digit * power;
  }
  return 10 * power;
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     escaped(text));
}

std::string rule(std::string_view style, double x1, double y1, double x2, double y2) {
  return fmt::format(R"(<path class="{}" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)", style, x1, y1, x2,
                     y2);
}

std::string dot(std::string_view style, double x, double y, std::string_view title) {
  return fmt::format(
      R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="2.4"><title>{}</title></circle>)", style, x,
      y, escaped(title));
}

std::string cross(double x, double y, std::string_view title) {
  return fmt::format(
      R"(<path class="cross" d="M{:.1f} {:.1f}l7 7m0 -7l-7 7"><title>{}</title></path>)", x - 3.5,
      y - 3.5, escaped(title));
}

std::string key(std::string_view shape, std::string_view text) {
  return fmt::format(R"(<span><svg width="26" height="12">{}</svg>{}</span>)", shape,
                     escaped(text));
}

std::string figure(std::string_view title, double width, std::string_view drawing,
                   std::string_view legend) {
  return fmt::format(
      R"(<figure class="{0}"><figcaption>{1}</figcaption><svg class="plot" role="img" aria-label="{1}" viewBox="0 0 {2} {3}">{4}</svg><div class="legend">{5}</div></figure>)"
      "\n",
      width == wide ? "wide" : "narrow", escaped(title), width, height, drawing, legend);
}

class Scale {
 public:
  Scale(const std::vector<double>& values, Unit unit, bool logarithmic) : unit_(unit) {
    double low = HUGE_VAL;
    double high = -HUGE_VAL;
    double lowest_positive = HUGE_VAL;
    for (const double value : values) {
      has_non_finite_ = has_non_finite_ || !std::isfinite(value);
      if (!std::isfinite(value)) continue;
      low = std::min(low, value);
      high = std::max(high, value);
      if (value > 0) lowest_positive = std::min(lowest_positive, value);
    }
    if (low > high) low = high = 0;
    logarithmic_ = logarithmic || (unit == Unit::number && low > 0 && high > 200 * low);
    if (logarithmic_) {
      has_zero_ = low <= 0;
      low = high > 0 ? std::log10(lowest_positive) : -8;
      high = high > 0 ? std::log10(high) : 0;
      tick_ = std::max(1.0, std::ceil((high - low) / 6));
    } else {
      if (unit != Unit::number) low = std::min(low, 0.0);
      // The limit keeps the difference of two values finite.
      low = std::clamp(low, -1e300, 1e300);
      high = std::clamp(high, -1e300, 1e300);
      const double span = std::max({high - low, std::abs(high) * 1e-3, 1e-300});
      tick_ = low == 0 && high == 0 ? 1
              : unit == Unit::bytes ? std::exp2(std::ceil(std::log2(span / 5)))
                                    : round_up(span / 5);
    }
    low_ = std::floor(low / tick_) * tick_;
    ticks_ = std::max(1, static_cast<int>(std::ceil((high - low_) / tick_)));
  }

  [[nodiscard]] double y(double value) const {
    if (!std::isfinite(value)) return lane;
    if (logarithmic_ && value <= 0) return zero_lane;
    const double place = ((logarithmic_ ? std::log10(value) : value) - low_) / (ticks_ * tick_);
    return bottom - std::clamp(place, 0.0, 1.0) * (bottom - top);
  }

  [[nodiscard]] std::string text(double value) const {
    if (value == 0) return "0";
    return unit_ == Unit::seconds ? seconds_text(value)
           : unit_ == Unit::bytes ? bytes_text(value)
                                  : fmt::format("{:.5g}", value);
  }

  [[nodiscard]] std::string grid(double right) const {
    std::string out;
    const auto add = [&](double level, const std::string& name) {
      out += rule("grid", left, level, right, level) + label(left - 8, level + 4, "end", name);
    };
    for (int i = 0; i <= ticks_; ++i) {
      const double value = (std::round(low_ / tick_) + i) * tick_;
      add(bottom - (bottom - top) * i / ticks_, logarithmic_ && value != 0
                                                    ? fmt::format("1e{:.0f}", value)
                                                    : text(logarithmic_ ? 1 : value));
    }
    if (has_non_finite_) add(lane, "NaN, Inf");
    if (has_zero_) add(zero_lane, "0");
    return out;
  }

  [[nodiscard]] bool has_non_finite() const { return has_non_finite_; }

 private:
  Unit unit_;
  bool logarithmic_ = false;
  bool has_non_finite_ = false;
  bool has_zero_ = false;
  double low_ = 0;
  double tick_ = 1;
  int ticks_ = 1;
};

struct Axis {
  double first = HUGE_VAL;
  double last = -HUGE_VAL;
  double right = 0;

  [[nodiscard]] double x(double value) const {
    const double place = last > first ? (value - first) / (last - first) : 0.5;
    return left + 8 + place * (right - left - 16);
  }
};

// Each pixel column keeps its lowest and highest value, and whether any was not finite.
std::string draw_line(const Series& line, size_t style, const Axis& axis, const Scale& scale) {
  struct Column {
    double low = HUGE_VAL;
    double high = -HUGE_VAL;
    std::string title;
    std::string non_finite;
  };
  std::map<int64_t, Column> columns;
  for (size_t i = 0; i < line.values.size(); ++i) {
    const double value = line.values[i];
    Column& column = columns[std::llround(axis.x(static_cast<double>(line.steps[i])))];
    std::string& title = std::isfinite(value) ? column.title : column.non_finite;
    if (title.empty())
      title = fmt::format("{}, step {}: {}", line.name, line.steps[i], scale.text(value));
    if (!std::isfinite(value)) continue;
    column.low = std::min(column.low, value);
    column.high = std::max(column.high, value);
  }
  std::string path;
  std::string marks;
  bool joined = false;
  for (const auto& [pixel, column] : columns) {
    const auto x = static_cast<double>(pixel);
    if (!column.title.empty()) {
      path += fmt::format("{}{} {:.1f}", joined ? 'L' : 'M', pixel, scale.y(column.low));
      if (column.high > column.low) path += fmt::format("V{:.1f}", scale.y(column.high));
      if (columns.size() <= most_dots || !joined)
        marks += dot(fmt::format("dot c{}", style), x, scale.y(column.high), column.title);
    }
    if (!column.non_finite.empty()) marks += cross(x, lane, column.non_finite);
    joined = !column.title.empty();
  }
  // Dashes could fall on a spike.
  return fmt::format(R"(<path class="line c{0}{1}" d="{2}"/>{3})", style,
                     columns.size() <= most_dots ? fmt::format(" d{}", style) : "", path, marks);
}

// Names each stretch of one phase that is wide enough for it.
std::string draw_phases(const std::vector<TensorAgreement>& tensors, const Axis& axis) {
  std::string out;
  for (size_t first = 0, end = 0; first < tensors.size(); first = end) {
    const Phase phase = tensors[first].place.phase;
    while (end < tensors.size() && tensors[end].place.phase == phase) ++end;
    const double from = std::max(left, axis.x(static_cast<double>(first) - 0.5));
    const double to = std::min(axis.right, axis.x(static_cast<double>(end) - 0.5));
    if (to - from < 56) continue;
    out += rule("grid", from, top, from, label_line) + rule("grid", to, top, to, label_line) +
           label((from + to) / 2, label_line, "middle",
                 phase == Phase::none ? "weights" : name_of(phase));
  }
  return out;
}

}  // namespace

std::string line_plot(const std::vector<Series>& lines, const PlotOptions& options) {
  std::vector<double> values;
  Axis axis{.right = narrow - margin};
  for (const Series& line : lines) {
    values.insert(values.end(), line.values.begin(), line.values.end());
    for (const int64_t step : line.steps) {
      axis.first = std::min(axis.first, static_cast<double>(step));
      axis.last = std::max(axis.last, static_cast<double>(step));
    }
  }
  if (values.empty()) return {};
  const Scale scale(values, options.unit, options.logarithmic);
  std::string drawing = scale.grid(axis.right) + label(left - 8, label_line, "end", "step");
  const double stride = round_up(std::max((axis.last - axis.first) / 6, 1.0));
  for (int i = 0; i <= 6; ++i) {
    const double step = (std::ceil(axis.first / stride) + i) * stride;
    if (step <= axis.last)
      drawing += label(axis.x(step), label_line, "middle", fmt::format("{:.0f}", step));
  }

  std::string legend;
  for (size_t i = 0; i < lines.size(); ++i) {
    const size_t style = i % line_styles;
    drawing += draw_line(lines[i], style, axis, scale);
    if (lines.size() > 1)
      legend += key(rule(fmt::format("line c{0} d{0}", style), 0, 6, 22, 6), lines[i].name);
  }
  const auto marked = static_cast<double>(options.marked_step.value_or(-1));
  if (axis.first <= marked && marked <= axis.last) {
    drawing += rule("mark", axis.x(marked), top - 8, axis.x(marked), zero_lane + 6);
    legend += key(rule("mark", 11, 0, 11, 12), "step of the cause");
  }
  if (scale.has_non_finite()) legend += key(cross(11, 6, ""), "not finite");
  return figure(options.title, narrow, drawing, legend);
}

std::string error_plot(const std::vector<TensorAgreement>& tensors, const Place* cause) {
  if (tensors.empty()) return {};
  std::vector<double> values;
  for (const TensorAgreement& tensor : tensors) {
    values.push_back(tensor.error);
    // A limit above 1 allows anything, and would only flatten the rest.
    if (tensor.allowed > 0) values.push_back(std::min(tensor.allowed, 1.0));
  }
  const Scale scale(values, Unit::number, true);
  const Axis axis{0, static_cast<double>(tensors.size() - 1), wide - margin};

  // Each pixel column keeps its largest error within the limit, and its largest beyond it.
  std::map<std::pair<int64_t, bool>, const TensorAgreement*> shown;
  std::string mark;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorAgreement& tensor = tensors[i];
    const double x = axis.x(static_cast<double>(i));
    const TensorAgreement*& worst = shown[{std::llround(x), exceeds(tensor)}];
    if (worst == nullptr || scale.y(tensor.error) < scale.y(worst->error)) worst = &tensor;
    if (cause != nullptr && mark.empty() && exceeds(tensor) && tensor.place.site == cause->site &&
        tensor.place.phase == cause->phase) {
      mark = rule("mark", x, top - 8, x, zero_lane + 6);
    }
  }

  const double half = std::max(0.5, (axis.x(1) - axis.x(0)) / 2);
  std::string band = fmt::format("M{} {}", left, zero_lane);
  std::string points;
  for (const auto& [column, tensor] : shown) {
    const auto x = static_cast<double>(column.first);
    band += fmt::format("V{:.1f}H{:.1f}", std::max(top, scale.y(tensor->allowed)),
                        tensors.size() == 1 ? axis.right : std::min(x + half, axis.right));
    const std::string title = fmt::format("{}: {:.2e}, allowed {:.2e}", describe(tensor->place),
                                          tensor->error, tensor->allowed);
    const double y = scale.y(tensor->error);
    points += column.second ? cross(x, y, title) : dot("dot c0", x, y, title);
  }
  std::string legend = key(R"(<rect class="band" width="22" height="12"/>)", "allowed") +
                       key(dot("dot c0", 11, 6, ""), "within the limit") +
                       key(cross(11, 6, ""), "beyond it");
  if (!mark.empty()) legend += key(rule("mark", 11, 0, 11, 12), "the cause, " + cause->site);
  const auto step = tensors.front().place.step;
  return figure(fmt::format("Relative error of each tensor{}, in execution order",
                            step ? fmt::format(" in step {}", *step) : ""),
                wide,
                fmt::format(R"(<path class="band" d="{}V{}Z"/>)", band, zero_lane) +
                    scale.grid(axis.right) + draw_phases(tensors, axis) + mark + points,
                legend);
}

}  // namespace rankscope::report
