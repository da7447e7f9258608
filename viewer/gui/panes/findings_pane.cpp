// The report's findings. The open one shows its evidence, and each part of that is a link.
#include <fmt/format.h>

#include "viewer/findings/phrases.h"
#include "viewer/gui/widgets/widgets.h"
#include "viewer/report/text.h"

namespace rankscope::gui {
namespace {

using analysis::Finding;

constexpr size_t most_rank_links = 8;
constexpr size_t hops_at_first = 3;

std::string title_of(const Session& session, size_t index) {
  const std::string_view title = report::label_of(session.report.findings[index], index == 0);
  if (title != "Cause") return std::string(title);
  return session.examined ? "Root cause" : "First guess";
}

class FindingsPane : public Pane {
 public:
  void draw(Frame& frame) override {
    const Session& session = *frame.session;
    const auto& findings = session.report.findings;
    heading(frame.theme, "Findings");
    frame.probe.show("findings.count", std::to_string(findings.size()));
    if (findings.empty()) {
      empty_state(frame, "findings.empty",
                  session.examined ? session.report.summary : "The run has not been examined yet.");
      return;
    }
    ImGui::SameLine();
    label(std::to_string(findings.size()), frame.theme.faint);
    ImGui::BeginChild("cards");
    for (size_t index = 0; index < findings.size(); ++index) draw_card(frame, index);
    scrolled_to_ = frame.state.open_finding;
    ImGui::EndChild();
  }

  [[nodiscard]] std::string as_text(const Frame& frame) const override {
    analysis::Report report = frame.session->report;
    report.agreement.reset();
    return report::to_text(report, {.verbose = true});
  }

 private:
  void draw_card(Frame& frame, size_t index) {
    const Finding& finding = frame.session->report.findings[index];
    const bool open = frame.state.open_finding == index;
    const ImVec2 top = ImGui::GetCursorScreenPos();
    const float width = ImGui::GetContentRegionAvail().x;
    if (open && scrolled_to_ != index && !ImGui::IsWindowHovered())
      ImGui::SetScrollY(ImGui::GetCursorPosY());

    // The card's height is known only afterwards, and its fill belongs behind the text.
    ImDrawList& list = *ImGui::GetWindowDrawList();
    list.ChannelsSplit(2);
    list.ChannelsSetCurrent(1);
    ImGui::PushID(static_cast<int>(index));
    ImGui::Indent(em(0.7F));
    const bool hovered = draw_summary(frame, index, open);
    if (open) draw_evidence(frame, finding, index);
    ImGui::Unindent(em(0.7F));
    ImGui::PopID();
    const float bottom = ImGui::GetCursorScreenPos().y + em(0.1F);
    list.ChannelsSetCurrent(0);
    if (open || hovered)
      list.AddRectFilled(top, {top.x + width, bottom}, frame.theme.raised, em(0.2F));
    list.AddRectFilled(top, {top.x + em(0.2F), bottom}, frame.theme.of(finding.severity));
    list.ChannelsMerge();
    ImGui::Dummy({0, em(0.2F)});
  }

  // Returns whether the mouse is over it.
  static bool draw_summary(Frame& frame, size_t index, bool open) {
    const Finding& finding = frame.session->report.findings[index];
    const ImVec2 at = ImGui::GetCursorScreenPos();
    const float width = std::max(ImGui::GetContentRegionAvail().x - em(0.3F), em());
    ImGui::PushFont(frame.theme.bold, 0);
    const std::string title = title_of(*frame.session, index);
    const float title_width = text_size(title).x + em(0.5F);
    draw_text({at.x, at.y + em(0.3F)}, frame.theme.of(finding.severity), title);
    ImGui::PopFont();
    draw_fitted({at.x + title_width, at.y + em(0.3F)}, width - title_width, frame.theme.faint,
                report::kind_text(finding));
    draw_text({at.x, at.y + em(1.6F)}, 0, finding.message, width);
    if (ImGui::InvisibleButton("card", {width, em(1.6F) + text_size(finding.message, width).y}))
      frame.state.select_finding(frame.session->report, index);
    if (frame.probe.enabled) {
      frame.probe.item(fmt::format("findings.row.{}", index));
      frame.probe.show(fmt::format("findings.row.{}", index), title + ": " + finding.message);
    }
    return !open && ImGui::IsItemHovered();
  }

  static void begin_field(const Frame& frame, std::string_view name) {
    label(name, frame.theme.faint);
    ImGui::SameLine(text_size("Victims").x + em(1.3F));
    ImGui::BeginGroup();
  }

  static void draw_ranks(Frame& frame, const char* field, const char* name,
                         const analysis::Ranks& ranks, size_t index) {
    if (ranks.empty()) return;
    const Finding& finding = frame.session->report.findings[index];
    const auto& known = frame.session->b.ranks;
    frame.probe.show(name, analysis::name_ranks(ranks));
    begin_field(frame, field);
    const bool few = ranks.size() <= most_rank_links;
    if (few && ranks.size() > 1) label("ranks");
    for (size_t i = 0; i < (few ? ranks.size() : 1); ++i) {
      std::string text = analysis::name_ranks(ranks);
      if (ranks.size() == 1 && ranks[0] >= 0 && ranks[0] < std::ssize(known)) {
        text = known[ranks[0]].name;
      } else if (few && ranks.size() > 1) {
        text = fmt::format("{}{}", ranks[i], i + 1 < ranks.size() ? "," : "");
        same_line_if_fits(text_size(text).x + 1);
      }
      if (link(frame, fmt::format("{}.{}", name, ranks[i]), text))
        frame.state.select_in_b({.rank = ranks[i], .place = finding.place, .finding = index});
    }
    ImGui::EndGroup();
  }

  void draw_path(Frame& frame, const Finding& finding, size_t index) {
    if (finding.path.empty()) return;
    begin_field(frame, "Path");
    const bool whole = whole_path_ || finding.path.size() <= hops_at_first + 1;
    for (size_t i = 0; i < (whole ? finding.path.size() : hops_at_first); ++i) {
      const analysis::Hop& hop = finding.path[i];
      const std::string name = fmt::format("findings.hop.{}", i);
      const std::string text =
          fmt::format("{}. to {} by {}{}{}", i + 1, analysis::name_ranks(hop.ranks), hop.carrier,
                      hop.place.site.empty() ? "" : " at ", hop.place.site);
      frame.probe.show(name, text);
      if (link(frame, name, text) && !hop.ranks.empty())
        frame.state.select_in_b({hop.ranks.front(), hop.place, hop.record, index});
    }
    if (!whole) {
      whole_path_ = link(frame, "findings.more_hops",
                         fmt::format("{} more…", finding.path.size() - hops_at_first));
    }
    ImGui::EndGroup();
  }

  void draw_evidence(Frame& frame, const Finding& finding, size_t index) {
    if (const std::string where = describe(finding.place); !where.empty()) {
      begin_field(frame, "Where");
      frame.probe.show("findings.where", where);
      if (link(frame, "findings.where", where))
        frame.state.select_finding(frame.session->report, index);
      ImGui::EndGroup();
    }
    draw_ranks(frame, "At fault", "findings.ranks", finding.ranks, index);
    draw_ranks(frame, "Victims", "findings.victims", finding.victims, index);
    if (!finding.advice.empty()) {
      begin_field(frame, "Next");
      paragraph(finding.advice, frame.theme.good);
      frame.probe.show("findings.advice", finding.advice);
      ImGui::EndGroup();
    }
    draw_path(frame, finding, index);
    std::string details;
    for (const std::string& line : finding.details) {
      // The path above says the same, with links.
      if (!finding.path.empty() && line.starts_with("It spread ")) continue;
      paragraph(line, frame.theme.faint);
      details += line + "\n";
    }
    frame.probe.show("findings.details", details);
  }

  std::optional<size_t> scrolled_to_;
  bool whole_path_ = false;
};

}  // namespace

std::unique_ptr<Pane> make_findings_pane() { return std::make_unique<FindingsPane>(); }

}  // namespace rankscope::gui
