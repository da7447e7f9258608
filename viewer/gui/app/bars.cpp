// What surrounds the panes: the menus, the verdict, errors, and the page for when nothing is open.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "viewer/gui/app/app.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

std::string name_and_layout(const OpenRun& run) {
  return fmt::format("{} ({})", run.name, run.layout);
}

std::string paths_of(const Request& request) {
  return request.a.string() + (request.b.empty() ? "" : "\n" + request.b.string());
}

}  // namespace

void App::draw_menus(const Menus& menus) {
  if (!ImGui::BeginMenuBar()) return;
  for (const Menu& menu : menus) {
    if (!ImGui::BeginMenu(menu.name.c_str())) {
      probe_.item("menu." + menu.name);
      continue;
    }
    for (const Command& command : menu.commands) {
      if (ImGui::MenuItem(command.text.c_str(), command.keys_text.c_str(), command.checked,
                          command.enabled))
        command.run();
      probe_.item("menu." + command.text);
    }
    if (menu.name == "File" && !settings_.recent.empty()) {
      ImGui::SeparatorText("Recent");
      draw_recent(true);
    }
    ImGui::EndMenu();
  }
  if (session_) {
    std::string text = name_and_layout(session_->a);
    if (session_->compares_runs())
      text = fmt::format("A: {}     B: {}", text, name_and_layout(session_->b));
    const bool copied = shows_notice();
    if (copied) text = "Copied to the clipboard";
    const float room = ImGui::GetContentRegionAvail().x - em(0.3F);
    ImGui::SetCursorPosX(ImGui::GetCursorPosX() + std::max(0.0F, room - text_size(text).x));
    fitted(text, copied ? theme_.good : theme_.faint);
    hint(paths_of(session_->request));
    probe_.show("status.title", text);
  }
  ImGui::EndMenuBar();
}

void App::draw_recent(bool in_menu) {
  for (size_t i = 0; i < settings_.recent.size(); ++i) {
    const Request& request = settings_.recent[i];
    const std::string name = fmt::format("recent.{}", i);
    const ImVec2 at = ImGui::GetCursorScreenPos();
    const float width = in_menu ? em(30) : ImGui::GetContentRegionAvail().x;
    if (ImGui::Selectable(("##" + name).c_str(), false, 0, {width, 0})) open(request);
    probe_.item(name);
    probe_.show(name, name_of(request));
    hint(paths_of(request));
    const float used = std::min(text_size(name_of(request)).x, width);
    draw_fitted(at, width, 0, name_of(request));
    draw_fitted({at.x + used + em(), at.y}, width - used - em(), theme_.faint,
                request.a.parent_path().string());
  }
}

void App::draw_activity() {
  const std::string activity = loader_.activity();
  probe_.show("status.activity", activity);
  ImGui::AlignTextToFramePadding();
  fitted(activity + "…", theme_.faint, em(16));
  if (const float progress = loader_.progress(); progress >= 0) {
    ImGui::SameLine();
    ImGui::ProgressBar(progress, {em(7), 0});
  }
  ImGui::SameLine();
  if (button(probe_, "status.cancel", "Cancel")) loader_.cancel();
}

void App::draw_error() {
  if (loader_.error().empty()) return;
  probe_.show("status.error", loader_.error());
  const bool dismissed = button(probe_, "status.dismiss", "Dismiss");
  ImGui::SameLine();
  paragraph(loader_.error(), theme_.error);
  if (dismissed) loader_.dismiss_error();
}

void App::draw_status(Frame& frame) {
  const Session& session = *session_;
  const bool active = !loader_.activity().empty();
  const bool live = (session.a.alive || session.b.alive) && loader_.following();
  const auto& findings = session.report.findings;
  const bool warns =
      session.report.verdict == analysis::Verdict::ok &&
      std::ranges::count(findings, analysis::Severity::warning, &analysis::Finding::severity) > 0;
  std::string_view verdict = active ? "examining" : "not examined";
  ImU32 colour = theme_.other;
  if (session.examined) {
    verdict = warns ? "warning" : name_of(session.report.verdict);
    colour = warns ? theme_.warning : theme_.of(session.report.verdict);
  }
  std::string summary = session.report.summary;
  if (!session.examined && !active)
    summary = "The examination was cut short; F5 runs it again. " + summary;
  probe_.show("status.verdict", verdict);
  probe_.show("status.summary", summary);

  float tools =
      active ? text_size(loader_.activity()).x + em(loader_.progress() < 0 ? 7 : 14.5F) : 0;
  if (live) tools += text_size("following").x + em(1.4F);
  if (session.compares_runs()) tools += button_width("Show A") + button_width("Show B") + em(0.6F);
  ImGui::AlignTextToFramePadding();
  ImGui::PushFont(theme_.bold, 0);
  badge(verdict, colour);
  ImGui::PopFont();
  ImGui::SameLine();
  const float room = std::max(ImGui::GetContentRegionAvail().x - tools, em(4));
  const float tools_at = ImGui::GetCursorPosX() + room + em(0.4F);
  fitted(summary, 0, room);
  if (tools == 0) return;
  ImGui::SameLine(tools_at);
  if (active) {
    draw_activity();
    ImGui::SameLine();
  }
  if (live) {
    badge("following", theme_.accent);
    hint("The trace is still being written, and is read again as it grows.");
    probe_.show("status.following", "yes");
    ImGui::SameLine();
  }
  int side = state_.side == Side::a ? 0 : 1;
  if (!session.compares_runs()) {
    ImGui::Dummy({});
  } else if (choice(frame, "status.side", std::array{"Show A", "Show B"}, side)) {
    switch_side(side == 0 ? Side::a : Side::b);
  }
}

void App::draw_welcome() {
  const ImVec2 room = ImGui::GetContentRegionAvail();
  const float width = std::min(room.x, em(36));
  ImGui::SetCursorPos({(room.x - width) / 2, ImGui::GetCursorPosY() + room.y * 0.2F});
  ImGui::BeginChild("welcome", {width, 0});
  ImGui::PushFont(theme_.bold, ImGui::GetStyle().FontSizeBase * 2);
  label("Rankscope");
  ImGui::PopFont();
  paragraph("Drop a trace folder here to open it, or two to compare them.", theme_.faint);
  ImGui::Dummy({0, em(0.5F)});
  if (!loader_.activity().empty()) {
    draw_activity();
  } else if (button(probe_, "welcome.open", "Open a trace…")) {
    show_dialog(false);
  }
  draw_error();
  if (!settings_.recent.empty()) {
    ImGui::Dummy({0, em(0.5F)});
    ImGui::SeparatorText("Recent");
    draw_recent(false);
  }
  ImGui::EndChild();
}

}  // namespace rankscope::gui
