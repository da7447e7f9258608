// All ranks over time: a bar of tools above the chart.
#include <fmt/format.h>

#include "viewer/gui/panes/timeline_chart.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

using timeline::Model;
using timeline::Time;
using Landing = TimelineReplay::Landing;

class TimelinePane : public Pane {
 public:
  void update(Frame& frame) override {
    replay_.update(frame);
    if (!replay_.model()) return;
    const timeline::Interval run = replay_.model()->range();
    if (const auto landing = replay_.take_landing()) follow(*landing);
    // Until someone zooms in, the view grows with the run.
    if (!whole_run_ || chart_.viewport.time == *whole_run_) {
      chart_.viewport.show(run, run);
      whole_run_ = chart_.viewport.time;
    }
  }

  void draw(Frame& frame) override {
    if (!replay_.model()) return pending(frame, "timeline", replay_.error(), -1);
    draw_tools(frame);
    if (keys_are_free()) use_keys(frame);
    chart_.draw(frame, replay_, search_);
    if (replay_.item()) frame.probe.show("timeline.selected", describe(*replay_.item()));
  }

  [[nodiscard]] std::string as_text(const Frame& frame) const override {
    std::string text = replay_.item() ? describe(*replay_.item()) + "\n\n" : "";
    for (size_t rank = 0; rank < frame.state.ranks.size(); ++rank) {
      const RankState& state = frame.state.ranks[rank];
      text += fmt::format("rank {}\t{}\t{}\n", rank, name_of(state.health), state.doing);
    }
    return text;
  }

  [[nodiscard]] std::vector<Shortcut> shortcuts() const override {
    return {{"Wheel, W, S", "Zoom the timeline"},
            {"Drag, A, D", "Pan it"},
            {"Ctrl+wheel", "Zoom its ranks"},
            {"Shift+wheel", "Scroll its ranks or scopes"},
            {"Z, Shift+Z", "Zoom to the selection, or the whole run"},
            {"/, Ctrl+F", "Search it"},
            {"F3, Shift+F3", "Next or previous match"}};
  }

 private:
  void follow(const Landing& landing) {
    Viewport& view = chart_.viewport;
    const timeline::Interval run = replay_.model()->range();
    if (landing.item) chart_.reveal(landing.item->rank);
    if (landing.context > 0) {
      // A long operation that ends at the cursor lies to its left.
      const double before = static_cast<double>(landing.time - landing.item->time.begin) /
                            static_cast<double>(landing.context);
      view.place(landing.time, std::min(std::max(before + 0.15, 0.4), 0.9),
                 static_cast<double>(landing.context), run);
      whole_run_ = {0, 0};
    } else if (!view.time.holds(landing.time)) {
      view.place(landing.time, landing.time > view.time.end ? 0.2 : 0.8,
                 static_cast<double>(view.time.length()), run);
    }
  }

  void show_run(Frame& frame) {
    frame.again = true;
    whole_run_.reset();
    chart_.show_all_ranks();
  }

  void show_selection() {
    const Model& model = *replay_.model();
    const auto step = model.step_at(replay_.time());
    const Time fallback = (step ? step->time : model.range()).length() / 200;
    const timeline::Interval time =
        replay_.item() ? replay_.item()->time : timeline::Interval{replay_.time(), replay_.time()};
    const Time margin = time.length() > 0 ? time.length() : fallback;
    chart_.viewport.show({time.begin - margin, time.end + margin}, model.range());
    chart_.reveal(replay_.position().rank);
  }

  void find(Frame& frame, bool forward) {
    if (search_.empty()) return;
    frame.state.playing = false;
    frame.again = searched_ = true;
    replay_.pick([text = search_, from = replay_.position(), forward,
                  width = chart_.viewport.time.length()](const Model& model,
                                                         const std::atomic<bool>& stop) {
      const auto item = model.search(text, from, forward, [&] { return stop.load(); });
      if (!item) return Landing{};
      // A match too narrow to see is zoomed to.
      const Time length = item->time.length();
      return Landing{item, item->time.begin, length > 0 && length < width / 200 ? 30 * length : 0};
    });
  }

  void draw_tools(Frame& frame) {
    const Model& model = *replay_.model();
    if (std::exchange(focus_search_, false)) ImGui::SetKeyboardFocusHere();
    if (text_field(frame, "timeline.search", "Search (/)", search_, em(7.5F))) searched_ = false;
    hint(
        "A site, an operation, a kernel, a tensor, or \"nan\". Enter or F3 finds the next; with "
        "Shift, the previous.");
    for (const ImGuiKeyChord shift : {ImGuiMod_None, ImGuiMod_Shift}) {
      const bool entered = ImGui::IsItemDeactivated() && (is_pressed(shift | ImGuiKey_Enter) ||
                                                          is_pressed(shift | ImGuiKey_KeypadEnter));
      if (entered || is_pressed(shift | ImGuiKey_F3)) find(frame, shift == ImGuiMod_None);
    }

    ImGui::SameLine();
    if (button(frame, "timeline.run", "Run")) show_run(frame);
    hint("Show the whole run (Shift+Z)");
    ImGui::SameLine(0, em(0.15F));
    const auto step = model.find_step(frame.state.cursor.step);
    if (button(frame, "timeline.step", "Step", step.has_value()))
      chart_.viewport.show(step->time, model.range());
    hint("Show the cursor's step");
    ImGui::SameLine(0, em(0.15F));
    if (button(frame, "timeline.selection", "Selection")) show_selection();
    hint("Zoom to the selection (Z)");
    ImGui::SameLine();
    if (ImGui::Checkbox("Nest all", &chart_.nest_all)) chart_.reveal(replay_.position().rank);
    frame.probe.item("timeline.nest_all");
    hint("Show the scopes of every rank, and not only of the selected one");

    const timeline::Status status = model.status();
    std::string note;
    if (status.read < 1) note = fmt::format("{:.0f}% read", 100 * status.read);
    if (searched_ && replay_.picking()) note = "Searching…";
    if (searched_ && replay_.found_nothing()) note = "No match";
    if (!status.error.empty()) note = "Reading stopped: " + status.error;
    if (!note.empty()) {
      ImGui::SameLine();
      label(note, frame.theme.warning);
      frame.probe.show("timeline.note", note);
    }
    timeline_legend(frame.theme);
  }

  void use_keys(Frame& frame) {
    const ImGuiIO& io = ImGui::GetIO();
    if (is_pressed(ImGuiMod_Ctrl | ImGuiKey_F) ||
        (!io.KeyCtrl && io.InputQueueCharacters.contains('/')))
      frame.again = focus_search_ = true;
    Viewport& view = chart_.viewport;
    const timeline::Interval run = replay_.model()->range();
    const double cursor = static_cast<double>(replay_.time() - view.time.begin) /
                          static_cast<double>(view.time.length());
    const double share = cursor >= 0 && cursor <= 1 ? cursor : 0.5;
    if (is_pressed(ImGuiKey_W)) view.zoom(0.7, share, run);
    if (is_pressed(ImGuiKey_S)) view.zoom(1 / 0.7, share, run);
    if (is_pressed(ImGuiKey_A)) view.pan(-0.15, run);
    if (is_pressed(ImGuiKey_D)) view.pan(0.15, run);
    if (is_pressed(ImGuiKey_Z, false)) show_selection();
    if (is_pressed(ImGuiMod_Shift | ImGuiKey_Z, false)) show_run(frame);
  }

  TimelineReplay replay_;
  TimelineChart chart_;
  std::optional<timeline::Interval> whole_run_;  // the view, when it last showed everything
  std::string search_;
  bool searched_ = false;
  bool focus_search_ = false;
};

}  // namespace

std::unique_ptr<Pane> make_timeline_pane() { return std::make_unique<TimelinePane>(); }

}  // namespace rankscope::gui
