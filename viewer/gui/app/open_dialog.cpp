#include "viewer/gui/app/open_dialog.h"

#include <fmt/format.h>
#include <imgui_stdlib.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/trace/folder.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

namespace fs = std::filesystem;

// Enough to mark traces, without walking through a dataset of a million files.
constexpr int files_to_look_at = 64;
constexpr size_t folders_to_look_into = 2000;

bool holds_trace(const fs::path& folder) {
  std::error_code error;
  int seen = 0;
  for (fs::directory_iterator at(folder, error), end;
       !error && at != end && seen++ < files_to_look_at; at.increment(error)) {
    if (at->path().extension() == trace::segment_extension) return true;
  }
  return false;
}

fs::path expanded(const std::string& typed) {
  const char* home = std::getenv("HOME");
  if (home == nullptr || (typed != "~" && !typed.starts_with("~/"))) return typed;
  return home + typed.substr(1);
}

}  // namespace

void OpenDialog::show(std::string purpose, const fs::path& folder) {
  purpose_ = std::move(purpose);
  appearing_ = true;
  ++showings_;
  enter(folder);
}

void OpenDialog::enter(const fs::path& folder) {
  folder_ = folder;
  typed_ = (folder / "").string();
}

OpenDialog::Listing OpenDialog::list(const fs::path& folder, const Job& job) {
  Listing listing{folder};
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end && !job.cancelled;
       at.increment(error)) {
    std::error_code ignored;
    Entry entry{at->path().filename().string(), at->is_directory(ignored)};
    entry.trace =
        entry.folder && listing.entries.size() < folders_to_look_into && holds_trace(at->path());
    listing.entries.push_back(std::move(entry));
  }
  if (error) throw InputError(fmt::format("cannot list {}: {}", folder.string(), error.message()));
  std::ranges::sort(listing.entries, {}, [](const Entry& entry) {
    return std::tuple(!entry.folder, entry.name.starts_with('.'), std::string_view(entry.name));
  });
  return listing;
}

// Returns whether a trace or a file was opened.
bool OpenDialog::draw_entries(const Listing& listing, const Theme& theme, Probe& probe) {
  bool chosen = false;
  ImGuiListClipper clipper;
  clipper.Begin(static_cast<int>(listing.entries.size()));
  while (clipper.Step()) {
    for (int i = clipper.DisplayStart; i < clipper.DisplayEnd; ++i) {
      const Entry& entry = listing.entries[i];
      const fs::path path = listing.folder / entry.name;
      const ImVec2 at = ImGui::GetCursorScreenPos();
      const float width = ImGui::GetContentRegionAvail().x - em(4);
      ImGui::PushID(path.c_str());
      // A second click opens, however late: over a slow display, double clicks get lost.
      const bool twice = typed_ == path.string();
      if (ImGui::Selectable("##entry", twice)) {
        typed_ = path.string();
        if (twice && entry.folder && !entry.trace) enter(path);
        chosen = twice && (entry.trace || !entry.folder);
      }
      ImGui::PopID();
      probe.item("dialog.entry." + entry.name);
      draw_fitted(at, width, entry.folder ? 0 : theme.faint,
                  entry.name + (entry.folder ? "/" : ""));
      if (entry.trace) draw_text({at.x + width + em(0.5F), at.y}, theme.accent, "trace");
    }
  }
  return chosen;
}

std::optional<fs::path> OpenDialog::draw(Jobs& jobs, const Theme& theme, Probe& probe) {
  const bool appearing = std::exchange(appearing_, false);
  if (appearing) ImGui::OpenPopup("open");
  if (!begin_dialog("open", {em(46), em(30)})) return std::nullopt;
  heading(theme, purpose_);
  probe.show("dialog", purpose_);

  if (button(probe, "dialog.up", "Up", folder_.has_relative_path())) enter(folder_.parent_path());
  ImGui::SameLine();
  ImGui::SetNextItemWidth(-1);
  if (appearing) ImGui::SetKeyboardFocusHere();
  bool chosen = ImGui::InputText("##path", &typed_, ImGuiInputTextFlags_EnterReturnsTrue);
  probe.item("dialog.path");
  probe.show("dialog.path", typed_);
  if (ImGui::IsItemEdited() && typed_.ends_with('/') && expanded(typed_).is_absolute())
    folder_ = expanded(typed_).parent_path();

  ImGui::PushStyleColor(ImGuiCol_ChildBg, theme.background);
  ImGui::BeginChild("entries", {0, -ImGui::GetFrameHeightWithSpacing()},
                    ImGuiChildFlags_AlwaysUseWindowPadding);
  ImGui::PopStyleColor();
  if (const Listing* listing =
          listing_.get(jobs, fmt::format("{} {}", showings_, folder_.string()),
                       [folder = folder_](Job& job) { return list(folder, job); })) {
    chosen = draw_entries(*listing, theme, probe) || chosen;
    if (listing->entries.empty()) label("This folder is empty.", theme.faint);
  } else {
    paragraph(listing_.error().empty() ? "Reading…" : listing_.error(), theme.faint);
  }
  ImGui::EndChild();

  chosen = (button(probe, "dialog.open", "Open", !typed_.empty()) || chosen) && !typed_.empty();
  ImGui::SameLine();
  const bool cancelled =
      button(probe, "dialog.cancel", "Cancel") || ImGui::IsKeyPressed(ImGuiKey_Escape);
  ImGui::SameLine();
  fitted("A trace folder, profiler traces or Flight Recorder dumps", theme.faint);
  if (chosen || cancelled) ImGui::CloseCurrentPopup();
  ImGui::EndPopup();
  return chosen ? std::optional(folder_ / expanded(typed_)) : std::nullopt;
}

}  // namespace rankscope::gui
