// The run's choices of back end, with every reason against every candidate.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "viewer/findings/phrases.h"
#include "viewer/gui/panes/common.h"
#include "viewer/gui/widgets/table_view.h"

namespace rankscope::gui {
namespace {

struct Choices {
  std::vector<tables::Decisions> groups;
  Table table;
};

Cell chosen_cell(const tables::Decisions& decisions) {
  if (decisions.chosen.empty()) return {"none can run", Tone::error};
  if (decisions.fell_back) return {decisions.chosen + " (fallback)", Tone::warning};
  return {decisions.chosen};
}

Table tabulate(const std::vector<tables::Decisions>& groups) {
  Table table{{{"Subject"}, {"Sites", true}, {"Requested"}, {"Chosen"}, {"Ranks"}, {"Times"}}};
  for (const tables::Decisions& each : groups) {
    table.rows.push_back({{each.subject},
                          {each.sites},
                          each.requested.empty() ? Cell{"any", Tone::faint} : Cell{each.requested},
                          chosen_cell(each),
                          {analysis::list_of(each.ranks)},
                          count_cell(each.count)});
  }
  return table;
}

std::string facts_text(const analysis::Evidence& facts) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : facts) parts.push_back(name + " " + analysis::text_of(value));
  return fmt::to_string(fmt::join(parts, ", "));
}

// A name, and what is said about it.
struct Line {
  std::string name;
  Tone tone = Tone::faint;
  std::vector<std::string> texts;
};

std::vector<Line> lines_of(const tables::Decisions& decisions) {
  std::vector<Line> lines;
  for (const tables::Candidate& candidate : decisions.candidates) {
    if (candidate.refusals.empty()) {
      const bool chosen = candidate.name == decisions.chosen;
      lines.push_back({candidate.name,
                       chosen ? Tone::good : Tone::plain,
                       {chosen ? "chosen" : "usable, but not chosen"}});
    } else {
      lines.push_back({candidate.name, Tone::error, candidate.refusals});
      for (std::string& text : lines.back().texts) text.insert(0, "refused: ");
    }
  }
  if (!decisions.facts.empty())
    lines.push_back({"Problem", Tone::faint, {facts_text(decisions.facts)}});
  if (!decisions.libraries.empty())
    lines.push_back({"Versions", Tone::faint, {facts_text(decisions.libraries)}});
  return lines;
}

std::string lines_text(const tables::Decisions& decisions) {
  Table table{{{"Candidate"}, {"Reason"}}};
  for (const Line& line : lines_of(decisions)) {
    for (const std::string& text : line.texts) table.rows.push_back({{line.name}, {text}});
  }
  return table_text(table);
}

class BackendsPane : public Pane {
 public:
  void draw(Frame& frame) override {
    const auto read = [source = source_of(frame.run())](Job& job) {
      const auto groups = tables::decisions_in(source, effort_of(job));
      return Choices{groups, tabulate(groups)};
    };
    const auto choices = latest(frame, "backends.empty", choices_, frame.run_key(), read);
    if (!choices) return;
    if (choices->groups.empty())
      return empty_state(frame, "backends.empty", "The trace holds no choice of a back end.");
    follow_finding(frame, *choices);
    const size_t rows = choices->groups.size();
    if (const auto row = view_.draw(frame, "backends", choices->table,
                                    {.filter = rows > 1,
                                     .height = TableView::height_of(std::min<size_t>(rows, 4)),
                                     .selected = selected_})) {
      const tables::Decisions& group = choices->groups[selected_ = *row];
      select_example(frame.state, group.first, group.ranks);
    }
    draw_reasons(frame, choices->groups[selected_]);
  }

  [[nodiscard]] std::string as_text(const Frame& /*frame*/) const override {
    const auto& choices = choices_.last();
    if (!choices || selected_ >= choices->groups.size()) return {};
    return table_text(choices->table, view_.order()) + "\n" +
           lines_text(choices->groups[selected_]);
  }

 private:
  void follow_finding(const Frame& frame, const Choices& choices) {
    const Selection& selection = frame.state.selection;
    selected_ = std::min(selected_, choices.groups.size() - 1);
    if (!selection.finding) return;
    const auto at = std::ranges::find_if(choices.groups, [&](const tables::Decisions& each) {
      return each.first.place.site == selection.place.site &&
             (!selection.rank || analysis::has_rank(each.ranks, *selection.rank));
    });
    if (at != choices.groups.end()) selected_ = at - choices.groups.begin();
  }

  static void draw_reasons(Frame& frame, const tables::Decisions& decisions) {
    if (frame.probe.enabled) frame.probe.show("backends.reasons", lines_text(decisions));
    const std::vector<Line> lines = lines_of(decisions);
    float width = 0;
    for (const Line& line : lines) width = std::max(width, text_size(line.name).x);
    width = std::min(width, em(14));
    ImGui::Spacing();
    ImGui::BeginChild("reasons");
    for (const Line& line : lines) {
      ImGui::Separator();
      fitted(line.name, colour_of(frame.theme, line.tone), width);
      ImGui::SameLine(width + em());
      ImGui::BeginGroup();
      for (const std::string& text : line.texts)
        paragraph(text, line.tone == Tone::faint ? frame.theme.faint : 0);
      ImGui::EndGroup();
    }
    ImGui::EndChild();
  }

  Lazy<Choices> choices_;
  TableView view_;
  size_t selected_ = 0;
};

}  // namespace

std::unique_ptr<Pane> make_backends_pane() { return std::make_unique<BackendsPane>(); }

}  // namespace rankscope::gui
