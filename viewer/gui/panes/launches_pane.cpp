// The kernel launches of the cursor's step, against their device's limits.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "viewer/findings/phrases.h"
#include "viewer/gui/data/inspect/contrast.h"
#include "viewer/gui/panes/common.h"
#include "viewer/gui/widgets/table_view.h"

namespace rankscope::gui {
namespace {

using analysis::with_commas;

struct StepLaunches {
  int64_t step = 0;
  std::vector<tables::Launches> groups;
  Table table;
};

std::string limit_text(const tables::Limit& limit) {
  if (limit.value < limit.least)
    return fmt::format("{} {}, below {}", limit.name, limit.value, limit.least);
  const bool round_bytes = limit.name == "shared bytes" && !limit.broken();
  if (round_bytes) {
    return fmt::format("shared {:.3g} of {} KiB", static_cast<double>(limit.value) / 1024,
                       limit.most / 1024);
  }
  return fmt::format("{} {} of {}", limit.name, with_commas(limit.value), with_commas(limit.most));
}

Cell limit_cell(const tables::Launches& launches) {
  const tables::Limit* limit = launches.nearest_limit();
  if (limit != nullptr && limit->broken()) return {limit_text(*limit), Tone::error, INFINITY, 1};
  if (!launches.error.empty()) return {launches.error, Tone::error, INFINITY};
  if (limit == nullptr) return {"-", Tone::faint};
  return {limit_text(*limit), Tone::plain, limit->share(), static_cast<float>(limit->share())};
}

Cell size_cell(const std::vector<int64_t>& sizes) {
  double product = 1;
  for (const int64_t size : sizes) product *= static_cast<double>(size);
  return {inspect::extent_text(sizes), Tone::plain, product};
}

// A long list would take the room of the other columns.
Cell ranks_cell(const analysis::Ranks& ranks) {
  const std::string list = analysis::list_of(ranks);
  return {list.size() <= 9 ? list : analysis::counted(std::ssize(ranks), "rank")};
}

Table tabulate(const std::vector<tables::Launches>& groups) {
  Table table{{{"Kernel", true},
               {.name = "Site", .stretch = true, .sites = true},
               {"Ranks"},
               {"Calls"},
               {"Grid"},
               {"Block"},
               {"Target"},
               {"Nearest limit"}}};
  for (const tables::Launches& each : groups) {
    table.rows.push_back({{each.kernel, each.error.empty() ? Tone::plain : Tone::error},
                          {each.first.place.site},
                          ranks_cell(each.ranks),
                          count_cell(each.count),
                          size_cell(each.grid),
                          size_cell(each.block),
                          {each.target},
                          limit_cell(each)});
  }
  return table;
}

// The selected launch, or else the selected operation's first that has limits, or else its first.
std::optional<size_t> find_selected(const StepLaunches& launches, const Selection& selection) {
  std::optional<size_t> found;
  for (size_t i = 0; i < launches.groups.size(); ++i) {
    const tables::Launches& each = launches.groups[i];
    if (selection.rank == each.first.rank && selection.record == each.first.record) return i;
    const bool better = !found || (launches.groups[*found].limits.empty() && !each.limits.empty());
    if (better && each.first.place.site == selection.place.site &&
        each.first.place.phase == selection.place.phase &&
        (!selection.rank || analysis::has_rank(each.ranks, *selection.rank)))
      found = i;
  }
  return found;
}

class LaunchesPane : public Pane {
 public:
  void draw(Frame& frame) override {
    const int64_t step = frame.state.cursor.step;
    const auto read = [source = source_of(frame.run()), step](Job& job) {
      const auto groups = tables::launches_in(source, step, effort_of(job));
      return StepLaunches{step, groups, tabulate(groups)};
    };
    const auto launches =
        latest(frame, "launches.empty", launches_, frame.run_key() + std::to_string(step), read);
    if (!launches) return;
    if (launches->groups.empty()) {
      return empty_state(
          frame, "launches.empty",
          fmt::format("The trace holds no kernel launch in step {}.", launches->step));
    }
    follow_selection(frame.state, *launches);
    const float below = 2 * ImGui::GetTextLineHeightWithSpacing() + ImGui::GetStyle().ItemSpacing.y;
    const float height = ImGui::GetContentRegionAvail().y - ImGui::GetFrameHeightWithSpacing();
    if (const auto row =
            view_.draw(frame, "launches", launches->table,
                       {.height = std::max(height - below, em(4)), .selected = selected_})) {
      const tables::Launches& group = launches->groups[*row];
      select_example(frame.state, group.first, group.ranks);
      selected_ = row;
      clicked_in_ = launches->table.id;
    }
    draw_details(frame, *launches);
  }

  [[nodiscard]] std::string as_text(const Frame& /*frame*/) const override {
    return launches_.last() ? table_text(launches_.last()->table, view_.order()) : "";
  }

 private:
  // A row that was clicked stays selected while the selection is at its site.
  void follow_selection(const State& state, const StepLaunches& launches) {
    const std::pair seen(launches.table.id, state.revision);
    if (std::exchange(matched_for_, seen) == seen) return;
    if (clicked_in_ == launches.table.id &&
        launches.groups[*selected_].first.place.site == state.selection.place.site)
      return;
    selected_ = find_selected(launches, state.selection);
    clicked_in_ = 0;
  }

  void draw_details(Frame& frame, const StepLaunches& launches) const {
    if (!selected_) {
      fitted(
          fmt::format("The launches of step {}. Select one to see all its limits.", launches.step),
          frame.theme.faint);
      return;
    }
    const tables::Launches& each = launches.groups[*selected_];
    const std::string_view phase = name_of(each.first.place.phase);
    const std::string summary = fmt::format(
        "{}, {}{}on {}, {} shared{}: {}", each.kernel, phase, phase.empty() ? "" : ", ",
        analysis::name_ranks(each.ranks),
        analysis::bytes_text(static_cast<double>(each.shared_bytes)),
        each.planned ? ", planned and not run" : "", each.error.empty() ? "accepted" : each.error);
    fitted(summary, each.error.empty() ? 0 : frame.theme.error);
    frame.probe.show("launches.selected", summary);
    std::vector<std::string> limits;
    for (const tables::Limit& limit : each.limits) {
      if (limit.value != 1) limits.push_back(limit_text(limit));
    }
    fitted(each.limits.empty() ? "No limits are known for this target."
                               : fmt::to_string(fmt::join(limits, "  ·  ")),
           frame.theme.faint);
  }

  Lazy<StepLaunches> launches_;
  TableView view_;
  std::optional<size_t> selected_;
  std::pair<uint64_t, uint64_t> matched_for_;  // a table's id and a selection's revision
  uint64_t clicked_in_ = 0;                    // a table's id
};

}  // namespace

std::unique_ptr<Pane> make_launches_pane() { return std::make_unique<LaunchesPane>(); }

}  // namespace rankscope::gui
