// Two runs, or two ranks, in the step at the cursor.
#include <fmt/format.h>

#include <array>

#include "viewer/diff/describe/resumption.h"
#include "viewer/findings/phrases.h"
#include "viewer/gui/data/inspect/contrast.h"
#include "viewer/gui/data/inspect/tensor.h"
#include "viewer/gui/panes/diff_plot.h"
#include "viewer/gui/panes/inspector_heat_map.h"
#include "viewer/gui/widgets/table_view.h"

namespace rankscope::gui {
namespace {

using inspect::StepErrors;
using inspect::TensorError;

enum View { along_model, by_token, side_by_side, settings };
constexpr const char* view_names[] = {"Error", "Layer by token", "A, B, B − A", "Settings"};

// A comparison holds a whole step of both runs in memory.
constexpr uint64_t step_bytes = uint64_t{256} << 20;

inspect::Pair pair_of(const Session& session) {
  return {source_of(session.a), source_of(session.b), session.request.ranks, session.request.exact,
          analysis::step_shift(session.report)};
}

std::string name_of_side(const Session& session, Side side) {
  const char* letter = side == Side::a ? "A" : "B";
  if (const auto& ranks = session.request.ranks) {
    return fmt::format("{}: rank {}", letter, side == Side::a ? ranks->first : ranks->second);
  }
  return fmt::format("{}: {} ({})", letter, session.run(side).name, session.run(side).layout);
}

// The selection's tensor, or one of its site, or else the first beyond the noise, or the worst.
size_t choose(const std::vector<TensorError>& tensors, const Selection& selection) {
  const analysis::Place& place = selection.place;
  const auto best = std::ranges::min_element(tensors, {}, [&](const TensorError& one) {
    const bool at_site = one.tensor.site == place.site && one.tensor.phase == place.phase;
    return std::tuple(!one.tensor.is_at(place), selection.finding && !one.exceeds(), !at_site,
                      !one.exceeds(), one.exceeds() ? 0 : -one.error);
  });
  return best - tensors.begin();
}

class DiffPane final : public Pane {
 public:
  void update(Frame& frame) override {
    const analysis::Finding* finding = newly_selected_finding(frame, opened_);
    if (finding == nullptr) return;
    if (finding->kind == analysis::Kind::config) {
      view_ = settings;
    } else if (view_ == settings) {
      view_ = along_model;
    }
  }

  void draw(Frame& frame) override {
    choice(frame, "diff.view", view_names, view_);
    frame.probe.show("diff.view", view_names[view_]);
    const int64_t step = step_in_view(frame);
    if (view_ == settings) return draw_settings(frame, step);
    if (!frame.session->examined) return empty_state(frame, "diff.empty", "Comparing…");
    const auto errors =
        latest(frame, "diff.empty", errors_, fmt::format("{} {}", frame.session->generation, step),
               [session = frame.session, step](Job& job) {
                 return inspect::compare_step(pair_of(*session), session->report, step,
                                              effort_of(job, step_bytes));
               });
    if (!errors) return;
    if (errors->tensors.empty()) return empty_state(frame, "diff.empty", errors->note);
    follow_selection(frame, errors);
    if (view_ == along_model) draw_errors(frame);
    if (view_ == by_token) draw_token_map(frame);
    if (view_ == side_by_side) draw_side_by_side(frame);
  }

  [[nodiscard]] std::string as_text(const Frame& /*frame*/) const override {
    if (view_ == settings) return table_text(setting_table_, setting_list_.order());
    if (!shown_) return "";
    std::string text = "Phase\tTensor\tError\tAllowed\n";
    for (const TensorError& one : shown_->tensors) {
      text +=
          fmt::format("{}\t{}\t{}\t{}\n", analysis::name_of(one.tensor.phase), one.tensor.title(),
                      one.non_finite ? "NaN" : inspect::number_text(one.error),
                      one.allowed ? inspect::number_text(*one.allowed) : "");
    }
    return text;
  }

 private:
  void follow_selection(const Frame& frame, const std::shared_ptr<const StepErrors>& errors) {
    if (errors == shown_ && frame.state.revision == revision_) return;
    shown_ = errors;
    revision_ = frame.state.revision;
    const Selection& selection = frame.state.selection;
    const auto picked = std::ranges::find(errors->tensors, picked_, &TensorError::tensor);
    const bool kept =
        picked != errors->tensors.end() && picked_.is_at(selection.place) && !selection.finding;
    selected_ = kept ? picked - errors->tensors.begin() : choose(errors->tensors, selection);
  }

  void select(Frame& frame, size_t index) {
    const TensorError& tensor = shown_->tensors[index];
    picked_ = tensor.tensor;
    frame.state.select_in_b({.rank = tensor.rank, .place = place_of(tensor.tensor, shown_->step)});
  }

  void draw_selected(Frame& frame) const {
    const TensorError& one = shown_->tensors[selected_];
    const std::string title = one.tensor.title();
    const std::string verdict = moment_of(one.tensor, shown_->step) + ": " + describe(one);
    heading(frame.theme, title);
    same_line_if_fits(em(12));
    fitted(verdict, one.exceeds() ? frame.theme.error : frame.theme.faint);
    frame.probe.show("diff.tensor", title);
    frame.probe.show("diff.verdict", verdict);
  }

  void draw_errors(Frame& frame) {
    const Theme& theme = frame.theme;
    const auto beyond = std::ranges::count_if(shown_->tensors, &TensorError::exceeds);
    const bool has_band = std::ranges::any_of(
        shown_->tensors, [](const TensorError& one) { return one.allowed > 0; });
    legend_entry(frame, theme.series[0], "relative error");
    if (has_band) legend_entry(frame, with_alpha(theme.good, 0.35F), "noise band");
    if (beyond > 0)
      legend_entry(frame, theme.error,
                   fmt::format("{} {}", beyond, has_band ? "beyond it" : "wrong"));
    frame.probe.show("diff.beyond", fmt::to_string(beyond));
    frame.probe.show("diff.band", has_band ? "yes" : "no");
    draw_selected(frame);
    if (!shown_->note.empty()) fitted(shown_->note, theme.faint);
    if (const auto clicked = draw_error_plot(frame, *shown_, selected_, plot_window_)) {
      select(frame, *clicked);
    }
  }

  void draw_token_map(Frame& frame) {
    const bool both =
        shown_->projected.grid && shown_->projected.tensors != shown_->every_tensor.tensors;
    const inspect::TokenMap& map = both && rows_ == 0 ? shown_->projected : shown_->every_tensor;
    if (!map.grid) {
      return empty_state(frame, "diff.empty",
                         shown_->whole
                             ? "No tensor compared in this step says which tokens it holds."
                             : shown_->note);
    }
    if (both) {
      constexpr const char* rows[] = {"Layers", "All tensors"};
      same_line_if_fits(em(12));
      ImGui::Dummy({em(0.5F), 0});
      ImGui::SameLine();
      if (choice(frame, "diff.rows", rows, rows_)) map_view_.down = {};
      hint("Layers have an error for each token. Other tensors have one for each band of tokens.");
    }
    same_line_if_fits(em(18));
    label("Relative error", frame.theme.faint);
    ImGui::SameLine();
    // Far enough down for a bug to stand beside the noise of fp32.
    const inspect::Scale scale = inspect::Scale::of(*map.grid, map.grid->high > 1e-4 ? 6 : 2);
    draw_scale(frame, scale, map.grid.get());
    draw_selected(frame);
    HeatMap::Options options{ImGui::GetContentRegionAvail(), scale};
    if (const auto row = std::ranges::find(map.tensors, selected_); row != map.tensors.end()) {
      options.marked_row = row - map.tensors.begin();
    }
    if (const auto cell = token_map_.draw(frame, "diff.tokens", map.grid, map_view_, options)) {
      select(frame, map.tensors[map.grid->y_of(*cell)]);
    }
  }

  void draw_side_by_side(Frame& frame) {
    const Selection& selection = frame.state.selection;
    const inspect::Query query{shown_->tensors[selected_].tensor, shown_->step,
                               frame.session->request.ranks ? std::nullopt : selection.rank,
                               selection.place.microbatch};
    constexpr const char* scales[] = {"Linear", "Log"};
    ImGui::SameLine(0, em(1.2F));
    choice(frame, "diff.scale", scales, logarithmic_);
    draw_selected(frame);
    if (std::exchange(viewed_, query.tensor) != query.tensor) side_view_ = {};
    const inspect::SideBySide* sides = sides_.get_afresh(
        frame.jobs, fmt::format("{} {}", frame.session->generation, key_of(query)),
        [pair = pair_of(*frame.session), query](Job& job) {
          return inspect::load_side_by_side(pair, query, effort_of(job, step_bytes));
        });
    if (sides == nullptr) return pending(frame, "diff.empty", sides_);
    if (!sides->problem.empty()) return empty_state(frame, "diff.empty", sides->problem);
    frame.probe.show("diff.caption", sides->caption);

    inspect::Scale shared = inspect::Scale::of(*sides->a, 6 * logarithmic_);
    shared.top = std::max(shared.top, inspect::Scale::of(*sides->b, 0).top);
    shared.is_signed = shared.is_signed || sides->b->low < 0;
    const inspect::Scale apart{inspect::Scale::of(*sides->difference, 0).top, true, shared.decades};
    const std::array grids{sides->a, sides->b, sides->difference};
    const std::array<std::string, 3> titles{name_of_side(*frame.session, Side::a),
                                            name_of_side(*frame.session, Side::b), "B − A"};
    constexpr const char* names[] = {"diff.a", "diff.b", "diff.difference"};
    const ImVec2 room = ImGui::GetContentRegionAvail();
    const float line = ImGui::GetTextLineHeightWithSpacing();
    const float below = line + (sides->flags.empty() ? 0 : ImGui::GetFrameHeightWithSpacing());
    const float gutter = HeatMap::gutter_of(*sides->a);
    const float width = (room.x - gutter - em(1.6F)) / 3;
    for (size_t i = 0; i < grids.size(); ++i) {
      const float own_gutter = i == 0 ? gutter : 0;
      const inspect::Scale& scale = i == 2 ? apart : shared;
      if (i > 0) ImGui::SameLine(0, em(0.8F));
      ImGui::BeginGroup();
      ImGui::SetCursorPosX(ImGui::GetCursorPosX() + own_gutter);
      fitted(titles[i], 0, width);
      side_maps_[i].draw(frame, names[i], grids[i], side_view_,
                         {{width + own_gutter, room.y - below - 2 * line}, scale, own_gutter});
      ImGui::SetCursorPosX(ImGui::GetCursorPosX() + own_gutter);
      draw_scale(frame, scale, nullptr);
      ImGui::EndGroup();
    }
    const bool wrong = sides->a->non_finite + sides->b->non_finite > 0;
    fitted(sides->caption + (wrong ? " Orange is NaN or Inf." : ""), frame.theme.faint);
    if (!sides->flags.empty()) draw_capture_advice(frame, "diff.capture", sides->flags, false);
  }

  void tabulate_settings(const Frame& frame) {
    setting_table_ = {.columns = {{"Kind"},
                                  {"Name"},
                                  {name_of_side(*frame.session, Side::a), true},
                                  {name_of_side(*frame.session, Side::b), true}}};
    setting_rows_.clear();
    for (const inspect::ContrastRow& row : contrast_->rows) {
      if (!row.differs() && equal_too_ == 0) continue;
      const Tone tone = !row.differs() ? Tone::faint : row.significant ? Tone::error : Tone::plain;
      const auto cell = [&](const std::string& text) {
        return text.empty() ? Cell{"none", Tone::faint} : Cell{text, tone};
      };
      setting_table_.rows.push_back(
          {{row.section, Tone::faint}, {row.name}, cell(row.a), cell(row.b)});
      setting_rows_.push_back(&row);
    }
  }

  void draw_settings(Frame& frame, int64_t step) {
    constexpr const char* filters[] = {"Differences", "Everything"};
    ImGui::SameLine(0, em(1.2F));
    const bool changed = choice(frame, "diff.equal", filters, equal_too_);
    const auto contrast = latest(frame, "diff.empty", contrasts_,
                                 fmt::format("{} {}", frame.session->generation, step),
                                 [pair = pair_of(*frame.session), step](Job& job) {
                                   return inspect::contrast(pair, step, effort_of(job));
                                 });
    if (!contrast) return;
    if (std::exchange(contrast_, contrast) != contrast || changed) tabulate_settings(frame);
    if (!contrast->note.empty()) fitted(contrast->note, frame.theme.warning);
    if (setting_table_.rows.empty()) {
      return empty_state(
          frame, "diff.empty",
          fmt::format("The settings are equal, and so are step {}'s launches and back ends.",
                      step));
    }
    const auto clicked = setting_list_.draw(frame, "diff.settings", setting_table_, {});
    if (!clicked || !setting_rows_[*clicked]->rank) return;
    const inspect::ContrastRow& row = *setting_rows_[*clicked];
    frame.state.select_in_b({row.rank, row.place, row.record});
  }

  int view_ = along_model;
  uint64_t opened_ = 0;  // the selection whose finding chose the view
  uint64_t revision_ = 0;

  Lazy<StepErrors> errors_;
  std::shared_ptr<const StepErrors> shown_;
  size_t selected_ = 0;
  // The last one clicked. A place does not tell the two sides of a reduction apart.
  inspect::TensorName picked_;
  inspect::Window plot_window_;

  HeatMap token_map_;
  HeatView map_view_;
  int rows_ = 0;

  Lazy<inspect::SideBySide> sides_;
  std::array<HeatMap, 3> side_maps_;
  HeatView side_view_;
  inspect::TensorName viewed_;
  int logarithmic_ = 0;

  Lazy<inspect::Contrast> contrasts_;
  std::shared_ptr<const inspect::Contrast> contrast_;
  std::vector<const inspect::ContrastRow*> setting_rows_;
  Table setting_table_;
  TableView setting_list_;
  int equal_too_ = 0;
};

}  // namespace

std::unique_ptr<Pane> make_diff_pane() { return std::make_unique<DiffPane>(); }

}  // namespace rankscope::gui
