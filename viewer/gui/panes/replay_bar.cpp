// Play, step and scrub. The timeline carries out what this asks for.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "viewer/findings/phrases.h"
#include "viewer/gui/data/rerun.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

constexpr std::array speeds{4, 20, 100};  // operations a second

// The cursor's share of the run. Steps count alike, and a trace without steps is one step.
double share_of(const std::vector<int64_t>& steps, int64_t step, double fraction) {
  if (steps.empty()) return fraction;
  const auto index = static_cast<double>(std::ranges::lower_bound(steps, step) - steps.begin());
  return std::min((index + fraction) / static_cast<double>(steps.size()), 1.0);
}

Cursor cursor_at(const std::vector<int64_t>& steps, double share) {
  if (steps.empty()) return {.fraction = std::clamp(share, 0.0, 1.0)};
  const double at = std::clamp(share, 0.0, 1.0) * static_cast<double>(steps.size());
  const size_t index = std::min(static_cast<size_t>(at), steps.size() - 1);
  return {.step = steps[index], .fraction = at - static_cast<double>(index)};
}

// Drawn, because not every font has these signs. `>` and `<` are arrows, and `|` is a bar.
bool icon_button(Frame& frame, const std::string& name, std::string_view shapes,
                 std::string_view tip) {
  const bool clicked = ImGui::Button(("##" + name).c_str(), {em(2), ImGui::GetFrameHeight()});
  frame.probe.item(name);
  hint(tip);
  const auto width_of = [](char shape) { return em(shape == '|' ? 0.3F : 0.55F); };
  const ImVec2 min = ImGui::GetItemRectMin();
  const float y = min.y + ImGui::GetFrameHeight() / 2;
  const float half = em(0.33F);
  float x = min.x + em();
  for (const char shape : shapes) x -= width_of(shape) / 2;
  ImDrawList& list = *ImGui::GetWindowDrawList();
  for (const char shape : shapes) {
    const float end = x + width_of(shape);
    if (shape == '|') {
      const float left = std::round(x + em(0.06F));
      list.AddRectFilled({left, y - half}, {left + std::round(em(0.16F)), y + half},
                         frame.theme.text);
    } else if (shape == '>') {
      list.AddTriangleFilled({x, y - half}, {end, y}, {x, y + half}, frame.theme.text);
    } else {
      list.AddTriangleFilled({end, y - half}, {end, y + half}, {x, y}, frame.theme.text);
    }
    x = end;
  }
  return clicked;
}

std::string position_text(const Frame& frame) {
  const State& state = frame.state;
  const auto& ranks = frame.run().ranks;
  std::string text = describe(state.selection.place);
  const std::optional<int64_t> rank = state.selection.rank;
  if (rank && *rank >= 0 && *rank < std::ssize(ranks))
    text = ranks[*rank].name + (text.empty() ? "" : ", ") + text;
  return text.empty() ? "Nothing is selected" : text;
}

class ReplayBar : public Pane {
 public:
  void update(Frame& frame) override {
    if (!frame.state.playing) {
      due_ = 1;
      return;
    }
    frame.again = true;
    // Playing waits for the records; it does not race to catch up afterwards.
    if (frame.state.has_requests()) return;
    due_ += std::min(ImGui::GetIO().DeltaTime, 0.25F) * static_cast<float>(speeds[speed_]);
    for (; due_ >= 1; --due_) frame.state.moves.push_back({});
  }

  void draw(Frame& frame) override {
    draw_buttons(frame);
    ImGui::SameLine();
    draw_scrubber(frame);

    const State& state = frame.state;
    const std::string time =
        state.cursor.step < 0
            ? ""
            : fmt::format("{} into step {}", analysis::seconds_text(state.cursor.seconds),
                          state.cursor.step);
    const float room = ImGui::GetContentRegionAvail().x - text_size(time).x;
    const float left = ImGui::GetCursorPosX();
    fitted(position_text(frame), 0, std::max(room - em(), em()));
    frame.probe.show("replay.position", position_text(frame));
    ImGui::SameLine(left + room);
    label(time, frame.theme.faint);
  }

  [[nodiscard]] std::string as_text(const Frame& frame) const override {
    return position_text(frame) + "\n";
  }

 private:
  void draw_buttons(Frame& frame) {
    State& state = frame.state;
    const auto step = [&](const char* name, const char* shapes, const char* tip, Move move) {
      ImGui::PushItemFlag(ImGuiItemFlags_ButtonRepeat, true);
      if (icon_button(frame, std::string("replay.") + name, shapes, tip)) state.move(move);
      ImGui::PopItemFlag();
      ImGui::SameLine(0, em(0.15F));
    };
    step("step_back", "|<<", "Previous step (Ctrl+Left)", {Stride::step, false});
    step("microbatch_back", "<<", "Previous microbatch (Shift+Left)", {Stride::microbatch, false});
    step("back", "<|", "Previous operation (Left)", {Stride::operation, false});
    ImGui::PushStyleColor(ImGuiCol_Button, ImGui::GetColorU32(ImGuiCol_ButtonActive));
    if (icon_button(frame, "replay.play", state.playing ? "||" : ">", "Play or pause (Space)"))
      state.playing = !state.playing;
    ImGui::PopStyleColor();
    ImGui::SameLine(0, em(0.15F));
    step("forward", "|>", "Next operation (Right)", {Stride::operation, true});
    step("microbatch_forward", ">>", "Next microbatch (Shift+Right)", {Stride::microbatch, true});
    step("step_forward", ">>|", "Next step (Ctrl+Right)", {Stride::step, true});

    ImGui::SameLine();
    if (button(frame, "replay.speed", fmt::format("{}/s", speeds[speed_])))
      speed_ = (speed_ + 1) % speeds.size();
    hint("Operations a second while playing; click for another speed");
    ImGui::SameLine();
    const analysis::Report& report = frame.session->report;
    if (button(frame, "replay.next_finding", "Next finding", !report.findings.empty()))
      state.select_other_finding(report, true);
    hint("Next finding (N); P goes back");
    ImGui::SameLine();
    if (button(frame, "replay.rerun", "Re-run", can_rerun(state.selection))) state.rerun = true;
    hint("Run the selected operation again, against a float64 reference (R)");
  }

  static void draw_scrubber(Frame& frame) {
    const std::vector<int64_t>& steps = frame.run().steps;
    const ImVec2 min = ImGui::GetCursorScreenPos();
    const float width = std::max(ImGui::GetContentRegionAvail().x, em(2));
    const float height = ImGui::GetFrameHeight();
    ImGui::InvisibleButton("scrubber", {width, height});
    frame.probe.item("replay.scrubber");
    const ImGuiIO& io = ImGui::GetIO();
    const Cursor pointed = cursor_at(steps, (io.MousePos.x - min.x) / width);
    if (ImGui::IsItemActivated() || (ImGui::IsItemActive() && io.MouseDelta.x != 0))
      frame.state.go_to(pointed);
    if (ImGui::IsItemHovered() && !steps.empty()) tooltip(fmt::format("step {}", pointed.step));

    const Theme& theme = frame.theme;
    const auto x_of = [&](int64_t step, double fraction) {
      return std::floor(min.x + width * static_cast<float>(share_of(steps, step, fraction)));
    };
    const Cursor shown = frame.state.seek.value_or(frame.state.cursor);
    const float x = x_of(shown.step, shown.fraction);
    const float bottom = min.y + height;
    ImDrawList& list = *ImGui::GetWindowDrawList();
    list.AddRectFilled(min, {min.x + width, bottom}, theme.raised, em(0.2F));
    list.AddRectFilled(min, {x, bottom}, with_alpha(theme.accent, 0.22F), em(0.2F));
    size_t stride = 1;
    const float label_width =
        text_size(fmt::format("step {}", steps.empty() ? 0 : steps.back())).x + em();
    for (size_t i = 0; stride < steps.size() && width * stride / steps.size() < label_width; ++i)
      stride = i % 3 == 1 ? stride / 2 * 5 : stride * 2;
    for (size_t i = 0; i < steps.size(); i += stride) {
      const float at = x_of(steps[i], 0);
      if (i > 0) list.AddLine({at, min.y}, {at, bottom}, theme.line);
      if (at + label_width - em(0.5F) > min.x + width) break;
      draw_text({at + em(0.35F), min.y + (height - em()) / 2}, theme.faint,
                fmt::format("step {}", steps[i]));
    }
    // Backwards, so that errors end up on top.
    for (const auto& finding : std::views::reverse(frame.session->report.findings)) {
      if (!finding.place.step) continue;
      const float from = x_of(*finding.place.step, 0);
      list.AddRectFilled({from, bottom - em(0.2F)},
                         {std::max(x_of(*finding.place.step, 1), from + em(0.2F)), bottom},
                         theme.of(finding.severity));
    }
    list.AddRectFilled({x - em(0.1F), min.y - em(0.1F)}, {x + em(0.1F), bottom + em(0.1F)},
                       theme.cursor, em(0.1F));
  }

  size_t speed_ = 1;
  float due_ = 1;
};

}  // namespace

std::unique_ptr<Pane> make_replay_bar() { return std::make_unique<ReplayBar>(); }

}  // namespace rankscope::gui
