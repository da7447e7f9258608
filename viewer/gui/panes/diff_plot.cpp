#include "viewer/gui/panes/diff_plot.h"

#include <fmt/format.h>

#include <cmath>
#include <span>

namespace rankscope::gui {
namespace {

using inspect::TensorError;
using Tensors = std::span<const TensorError>;

// Logarithmic, with a line of its own below for no error and above for a NaN.
class ErrorAxis {
 public:
  ErrorAxis(Tensors tensors, float top, float bottom) : top_(top), bottom_(bottom) {
    double least = HUGE_VAL;
    double most = 0;
    for (const TensorError& tensor : tensors) {
      has_nan_ = has_nan_ || is_nan(tensor);
      for (const double value : {tensor.error, std::min(tensor.allowed.value_or(0), 1.0)}) {
        if (!(value > 0) || std::isinf(value)) continue;
        least = std::min(least, value);
        most = std::max(most, value);
      }
    }
    high_ = most > 0 ? static_cast<int>(std::ceil(std::log10(most))) : 0;
    low_ = most > 0 ? static_cast<int>(std::floor(std::log10(least))) : -8;
    low_ = std::min(std::max(low_, -16), high_ - 2);
  }

  [[nodiscard]] float y_of(double error) const {
    if (!(error > 0)) return bottom_ - em(0.5F);
    const double share = std::clamp((std::log10(error) - low_) / (high_ - low_), 0.0, 1.0);
    return std::lerp(bottom_ - em(1.6F), top_ + em(has_nan_ ? 1.6F : 0.5F),
                     static_cast<float>(share));
  }
  [[nodiscard]] float y_of(const TensorError& tensor) const {
    return is_nan(tensor) ? top_ + em(0.5F) : y_of(tensor.error);
  }

  void draw(const Theme& theme, float left, float right) const {
    const auto line = [&](float y, const std::string& text, ImU32 colour) {
      ImGui::GetWindowDrawList()->AddLine({left, y}, {right, y}, with_alpha(theme.line, 0.7F));
      draw_text({left - em(0.4F) - text_size(text).x, y - em(0.5F)}, colour, text);
    };
    const float decade = std::abs(y_of(std::pow(10.0, low_)) - y_of(std::pow(10.0, low_ + 1)));
    const int stride = static_cast<int>(std::ceil(em(1.3F) / std::max(decade, 0.1F)));
    for (int power = high_; power >= low_; power -= stride) {
      line(y_of(std::pow(10.0, power)), power == 0 ? "1" : fmt::format("1e{}", power), theme.faint);
    }
    line(y_of(0.0), "0", theme.faint);
    if (has_nan_) line(top_ + em(0.5F), "NaN", theme.error);
  }

 private:
  static bool is_nan(const TensorError& tensor) {
    return tensor.non_finite || !std::isfinite(tensor.error);
  }

  float top_;
  float bottom_;
  int low_ = 0;
  int high_ = 0;
  bool has_nan_ = false;
};

// `layers.3` for `layers.3.attn.qkv`.
std::string_view block_of(std::string_view site) {
  const size_t digit = site.find_first_of("0123456789");
  return site.substr(0, digit == std::string_view::npos ? digit : site.find('.', digit));
}

// Calls `visit(first, end)` for each run of tensors with one key.
template <typename Key, typename Visit>
void for_each_run(Tensors tensors, size_t first, size_t end, const Key& key, const Visit& visit) {
  for (size_t next = first; first < end; first = next) {
    while (next < end && key(tensors[next]) == key(tensors[first])) ++next;
    visit(first, next);
  }
}

void draw_sections(const Theme& theme, Tensors tensors, const Mapping& across, size_t first,
                   size_t end, float top, float bottom) {
  ImDrawList& list = *ImGui::GetWindowDrawList();
  const float right = across.start + across.length;
  const auto left_of = [&](size_t index) { return std::max(across.pixel(index), across.start); };
  float free_from = across.start;
  const bool by_site = across.cell_size() > em(2);
  const auto block = [&](const TensorError& one) {
    return by_site ? std::string_view(one.tensor.site) : block_of(one.tensor.site);
  };
  for_each_run(tensors, first, end, block, [&](size_t from, size_t to) {
    const std::string_view text = block(tensors[from]);
    const float x = left_of(from);
    const float width = text_size(text).x;
    // A layer's name goes before that of a single tensor.
    const bool minor = to - from < 3 && !by_site && left_of(to) - x < width;
    if (minor || x < free_from || x + width > right) return;
    list.AddLine({x, bottom}, {x, bottom + em(0.5F)}, theme.faint);
    draw_text({x + em(0.2F), bottom + em(0.15F)}, theme.faint, text);
    free_from = x + width + em(0.6F);
  });
  const auto phase = [](const TensorError& one) {
    return one.is_weight && one.tensor.phase == analysis::Phase::none
               ? "weights"
               : analysis::name_of(one.tensor.phase);
  };
  for_each_run(tensors, first, end, phase, [&](size_t from, size_t to) {
    const std::string_view text = phase(tensors[from]);
    const float x = left_of(from);
    list.AddLine({x, top - em(1.1F)}, {x, bottom}, theme.line);
    if (text_size(text).x + em(0.5F) < std::min(across.pixel(to), right) - x) {
      draw_text({x + em(0.3F), top - em(1.15F)}, theme.faint, text);
    }
  });
}

}  // namespace

std::string describe(const TensorError& tensor) {
  if (tensor.non_finite) return "finite on one side only";
  std::string error =
      tensor.error == 0 ? "no difference" : fmt::format("error {:.2g}", tensor.error);
  if (!tensor.allowed || tensor.error == 0) return error;
  if (*tensor.allowed == 0) return error + ", where every bit must agree";
  return fmt::format("{}, where rounding and its inputs explain up to {:.2g}", error,
                     *tensor.allowed);
}

std::optional<size_t> draw_error_plot(Frame& frame, const inspect::StepErrors& errors,
                                      size_t selected, inspect::Window& window) {
  const Theme& theme = frame.theme;
  const Tensors tensors = errors.tensors;
  const ImVec2 origin = ImGui::GetCursorScreenPos();
  const ImVec2 room = ImGui::GetContentRegionAvail();
  const ImVec2 at{origin.x + em(3), origin.y + em(1.2F)};
  const ImVec2 size{std::max(room.x - em(3), em()), std::max(room.y - em(2.5F), em(4))};
  const ImVec2 end{at.x + size.x, at.y + size.y};
  ImGui::SetCursorScreenPos(at);
  const bool clicked = zoom_area(frame, "diff.plot", size, {window, tensors.size()});
  const bool hovered = ImGui::IsItemHovered();
  const Mapping across{window.within(tensors.size()), at.x, size.x};
  const size_t first = across.cell(at.x);
  const size_t last = across.cell(end.x) + 1;
  const ErrorAxis axis(tensors, at.y, end.y);
  ImDrawList& list = *ImGui::GetWindowDrawList();
  axis.draw(theme, at.x, end.x);
  draw_sections(theme, tensors, across, first, last, at.y, end.y);
  list.AddRect(at, end, theme.line);

  ImGui::PushClipRect(at, end, true);
  const auto point_of = [&](size_t i) {
    return ImVec2{(across.pixel(i) + across.pixel(i + 1)) / 2, axis.y_of(tensors[i])};
  };
  for (size_t i = first; i < last; ++i) {
    if (!(tensors[i].allowed > 0)) continue;
    list.AddRectFilled({std::round(across.pixel(i)), axis.y_of(*tensors[i].allowed)},
                       {std::round(across.pixel(i + 1)), end.y}, with_alpha(theme.good, 0.22F));
  }
  const ImVec2 mouse = ImGui::GetMousePos();
  const auto distance = [&](size_t i) {
    return std::hypot(point_of(i).x - mouse.x, (point_of(i).y - mouse.y) / 2);
  };
  size_t nearest = first;
  const float radius = std::clamp(across.cell_size() / 2, em(0.11F), em(0.22F));
  for (const bool faults : {false, true}) {
    for (size_t i = first; i < last; ++i) {
      if (tensors[i].exceeds() != faults) continue;
      if (hovered && distance(i) < distance(nearest)) nearest = i;
      const ImVec2 point = point_of(i);
      if (faults) {
        list.AddNgonFilled(point, em(0.33F), theme.error, 4);
      } else {
        list.AddRectFilled({point.x - radius, point.y - radius},
                           {point.x + radius, point.y + radius}, theme.series[0]);
      }
    }
  }
  const ImVec2 mark = point_of(selected);
  list.AddLine({mark.x, at.y}, {mark.x, end.y}, with_alpha(theme.cursor, 0.35F));
  list.AddCircle(mark, em(0.5F), theme.cursor, 0, em(0.1F));
  if (hovered) list.AddCircle(point_of(nearest), em(0.4F), theme.faint);
  ImGui::PopClipRect();
  frame.probe.area("diff.selected", {mark.x - 2, mark.y - 2}, {mark.x + 2, mark.y + 2});
  frame.probe.show("diff.plot.window", fmt::to_string(last - first));
  if (!hovered) return std::nullopt;
  tooltip(tensors[nearest].tensor.title() + "\n" + describe(tensors[nearest]));
  return clicked ? std::optional(nearest) : std::nullopt;
}

}  // namespace rankscope::gui
