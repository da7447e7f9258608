#include "viewer/gui/data/state.h"

#include <array>

namespace rankscope::gui {
namespace {

std::optional<Tab> tab_for(const analysis::Finding& finding, bool diff) {
  switch (finding.kind) {
    case analysis::Kind::launch_config:
      return Tab::launches;
    case analysis::Kind::no_backend:
    case analysis::Kind::backend_fallback:
      return Tab::backends;
    case analysis::Kind::straggler:
      return Tab::profile;
    case analysis::Kind::out_of_memory:
      return Tab::plots;
    case analysis::Kind::divergence:
      return Tab::diff;
    default:
      if (!finding.place.site.empty()) return Tab::inspector;
      return diff ? std::optional(Tab::diff) : std::nullopt;
  }
}

}  // namespace

void State::select(Selection next) {
  select_here(std::move(next));
  locate = true;
  playing = false;
  seek.reset();
  moves.clear();
}

void State::select_in_b(Selection next) {
  side = Side::b;
  select(std::move(next));
}

void State::select_here(Selection next) {
  selection = std::move(next);
  ++revision;
}

void State::move(Move by) {
  playing = false;
  moves.push_back(by);
}

void State::go_to(Cursor at) {
  playing = false;
  locate = false;
  moves.clear();
  seek = at;
}

void State::select_rank(int64_t rank) {
  selection.rank = rank;
  selection.record = 0;
  selection.finding.reset();
  ++revision;
  seek = cursor;
}

void State::select_finding(const analysis::Report& report, size_t index) {
  const analysis::Finding& finding = report.findings.at(index);
  const analysis::Ranks& named = finding.ranks.empty() ? finding.victims : finding.ranks;
  select_in_b({.rank = named.empty() ? std::nullopt : std::optional(named.front()),
               .place = finding.place,
               .finding = index});
  open_finding = index;
  tab = tab_for(finding, report.agreement.has_value()).value_or(tab);
}

void State::select_other_finding(const analysis::Report& report, bool forward) {
  const size_t count = report.findings.size();
  if (count == 0) return;
  const size_t from = open_finding.value_or(forward ? count - 1 : 0);
  select_finding(report, (from + (forward ? 1 : count - 1)) % count);
}

std::string_view name_of(Health health) {
  constexpr std::array names{"no trace", "healthy", "waiting", "diverged", "non-finite", "dead"};
  return names.at(static_cast<size_t>(health));
}

std::string_view name_of(Tab tab) {
  constexpr std::array names{"inspector", "diff",  "launches", "backends",
                             "profile",   "plots", "rerun"};
  return names.at(static_cast<size_t>(tab));
}

}  // namespace rankscope::gui
