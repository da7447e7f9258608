// The result of running the selected operation again.
#include <fmt/format.h>

#include <utility>

#include "formats/base/terminal.h"
#include "viewer/findings/phrases.h"
#include "viewer/gui/data/rerun.h"
#include "viewer/gui/widgets/table_view.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

std::string_view verdict_of(const Rerun& result) {
  if (result.at_fault == "nothing") return "It agrees with the float64 reference.";
  return result.at_fault == "inputs" ? "The operation's inputs are at fault, not its kernel."
                                     : "The kernel is at fault, not its inputs.";
}

class RerunPane : public Pane {
 public:
  void update(Frame& frame) override {
    State& state = frame.state;
    if (!std::exchange(state.rerun, false)) return;
    state.tab = Tab::rerun;
    if (!can_rerun(state.selection)) return;
    arguments_ = rerun_arguments(frame.session->path(state.side), state.selection);
    command_ = "rankscope replay";
    for (const std::string& word : arguments_) command_ += " " + text::shell_word(word);
    result_.emplace();
  }

  void draw(Frame& frame) override {
    const Selection& selection = frame.state.selection;
    const bool possible = can_rerun(selection);
    if (button(frame, "rerun.start", "Re-run", possible)) frame.state.rerun = true;
    ImGui::SameLine();
    fitted(possible ? describe(selection.place) : "Select an operation first.", frame.theme.faint);
    if (!result_) {
      empty_state(frame, "rerun.empty",
                  "Re-run (R) runs the selected operation alone, on its recorded inputs, and says "
                  "whether its kernel or its inputs are at fault. It needs a trace of rankscope "
                  "train that holds those inputs.");
      return;
    }
    ImGui::Separator();
    const Rerun* result = result_->get(
        frame.jobs, command_, [arguments = arguments_](Job& job) { return rerun(arguments, job); });
    if (result != nullptr) {
      draw_result(frame, *result);
    } else if (!result_->error().empty()) {
      heading(frame.theme, "It could not be judged.");
      paragraph(result_->error());
      frame.probe.show("rerun.error", result_->error());
    } else {
      ImGui::AlignTextToFramePadding();
      label("Running…");
      ImGui::SameLine();
      if (button(frame, "rerun.cancel", "Cancel")) result_.reset();
    }
    ImGui::PushFont(frame.theme.mono, 0);
    paragraph(command_, frame.theme.faint);
    ImGui::PopFont();
  }

  [[nodiscard]] std::string as_text(const Frame& /*frame*/) const override {
    if (!result_) return {};
    const auto& result = result_->last();
    if (!result) return fmt::format("{}\n{}\n", command_, result_->error());
    return fmt::format("{}\n{}\n{}\n{}\n{}", command_, verdict_of(*result), result->operation,
                       result->message, table_text(result->errors));
  }

 private:
  void draw_result(Frame& frame, const Rerun& result) {
    ImGui::PushFont(frame.theme.bold, 0);
    paragraph(verdict_of(result),
              result.at_fault == "nothing" ? frame.theme.good : frame.theme.error);
    ImGui::PopFont();
    frame.probe.show("rerun.verdict", verdict_of(result));
    paragraph(result.operation);
    if (!result.message.empty()) paragraph(result.message, frame.theme.faint);
    if (result.errors.rows.empty()) return;
    view_.draw(frame, "rerun.errors", result.errors,
               {.filter = false, .height = TableView::height_of(result.errors.rows.size())});
  }

  std::vector<std::string> arguments_;
  std::string command_;
  std::optional<Lazy<Rerun>> result_;
  TableView view_;
};

}  // namespace

std::unique_ptr<Pane> make_rerun_pane() { return std::make_unique<RerunPane>(); }

}  // namespace rankscope::gui
