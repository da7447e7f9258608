#include <nlohmann/json.hpp>

#include "viewer/gui/app/window.h"
#include "viewer/gui/data/replace_file.h"

namespace rankscope::gui {
namespace {

using nlohmann::json;

template <typename Number>
json or_null(const std::optional<Number>& number) {
  return number ? json(*number) : json();
}

}  // namespace

void write_probe_file(const std::filesystem::path& file, App& app, bool resting) {
  const State& state = app.state();
  const analysis::Place& place = state.selection.place;
  const ImGuiIO& io = ImGui::GetIO();
  json targets = json::object();
  for (const auto& [name, box] : app.probe().targets) targets[name] = {box.x, box.y, box.z, box.w};
  const json frame = {
      {"frame", ImGui::GetFrameCount()},
      {"settled", resting && app.settled()},
      {"title", app.title()},
      {"size", {io.DisplaySize.x, io.DisplaySize.y}},
      {"font_size", ImGui::GetStyle().FontSizeBase * ImGui::GetStyle().FontScaleDpi},
      {"theme", app.settings().dark ? "dark" : "light"},
      {"mouse", {io.MousePos.x, io.MousePos.y}},
      {"mouse_down", ImGui::IsAnyMouseDown()},
      {"typing", io.WantTextInput},
      {"side", state.side == Side::a ? "a" : "b"},
      {"tab", name_of(state.tab)},
      {"playing", state.playing},
      {"cursor", {{"step", state.cursor.step}, {"fraction", state.cursor.fraction}}},
      {"selection",
       {{"rank", or_null(state.selection.rank)},
        {"step", or_null(place.step)},
        {"microbatch", or_null(place.microbatch)},
        {"phase", name_of(place.phase)},
        {"site", place.site},
        {"tensor", place.tensor},
        {"record", state.selection.record},
        {"finding", or_null(state.selection.finding)}}},
      {"shown", app.probe().shown},
      {"targets", targets}};
  replace_file(file, frame.dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace rankscope::gui
