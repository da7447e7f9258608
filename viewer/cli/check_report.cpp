#include <absl/strings/str_join.h>
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>

#include "formats/base/terminal.h"
#include "viewer/cli/check_report.h"
#include "viewer/findings/phrases.h"
#include "viewer/report/json.h"

namespace rankscope::cli {
namespace {

using analysis::counted;
using check::Axis;
using check::Layout;
using report::field;
using report::Json;
using report::or_null;

constexpr int64_t most_rows = 16;

std::string layout_text(const check::Result& result) {
  const Layout& layout = *result.layout;
  const auto grid = [&](std::initializer_list<const char*> axes) {
    check::Words parts;
    for (const char* axis : axes) parts.push_back(fmt::format("{} {}", axis, layout.size(axis)));
    return absl::StrJoin(parts, " x ");
  };
  std::string text =
      fmt::format("{} = {}", counted(layout.world, "rank"), grid({"tp", "cp", "dp", "pp"}));
  if (layout.axes.back().name == "edp")
    text += "; for experts, " + grid({"etp", "ep", "edp", "pp"});
  if (result.sequence_parallel) text += "; sequence parallel";
  if (layout.virtual_stages > 1)
    text += fmt::format("; {} virtual stages a rank", layout.virtual_stages);
  if (layout.microbatches)
    text += fmt::format("; {} a step", counted(*layout.microbatches, "microbatch"));
  return text;
}

std::string members_text(const std::vector<int64_t>& members, const Axis& axis, bool verbose) {
  if (axis.stride == 1) return fmt::format("{}-{}", members.front(), members.back());
  if (members.size() > 4 && !verbose)
    return fmt::format("{},{},...,{}", members[0], members[1], members.back());
  return absl::StrJoin(members, ",");
}

std::string map_text(const Layout& layout, const report::TextStyle& style) {
  std::vector<Axis> axes;
  std::ranges::copy_if(layout.axes, std::back_inserter(axes),
                       [](auto& axis) { return axis.size > 1; });
  std::string out;
  for (const Axis& axis : axes) {
    const auto groups = axis.groups(layout.world);
    std::string line;
    size_t shown = 0;
    for (; shown < groups.size() && (style.verbose || line.size() < 48); ++shown) {
      line += fmt::format("{}[{}]", shown == 0 ? "" : " ",
                          members_text(groups[shown], axis, style.verbose));
    }
    if (shown < groups.size()) line += fmt::format(" and {} more", groups.size() - shown);
    out += field(fmt::format("  {} groups", axis.name), line, style);
  }
  if (axes.empty() || (layout.world > most_rows && !style.verbose)) return out;
  // Ranks run across the page while they fit.
  for (int64_t first = 0; first < layout.world; first += most_rows) {
    const auto row = [&](std::string_view label, const Axis& axis) {
      out += fmt::format("  {:10}", label);
      for (int64_t rank = first; rank < std::min(first + most_rows, layout.world); ++rank) {
        out += fmt::format(" {:>{}}", axis.coordinate(rank),
                           std::max<size_t>(std::to_string(layout.world).size(), 2));
      }
      out += "\n";
    };
    out += "\n";
    row("rank", {"", layout.world, 1});
    for (const Axis& axis : axes) row(axis.name, axis);
  }
  return out;
}

std::string attention_text(const check::Attention& attention, const report::TextStyle& style) {
  std::string out = field("Attention", attention.problem, style);
  // Otherwise a finding has given the reasons.
  if (attention.selection.selected.empty()) return out;
  for (const backends::Candidate& candidate : attention.selection.candidates) {
    if (style.verbose || !candidate.refused())
      out += field("", candidate.name + ": " + check::describe(candidate), style);
  }
  return out;
}

Json json_of(const check::Layout& layout, bool sequence_parallel) {
  Json json = {{"world_size", layout.world}};
  Json groups = Json::object();
  for (const check::Axis& axis : layout.axes) {
    json[axis.name] = axis.size;
    if (axis.size > 1) groups[axis.name] = axis.groups(layout.world);
  }
  json["sequence_parallel"] = sequence_parallel;
  json["virtual_stages"] = layout.virtual_stages;
  json["microbatches"] = or_null(layout.microbatches);
  json["groups"] = std::move(groups);
  return json;
}

Json json_of(const check::Attention& attention) {
  Json candidates = Json::array();
  for (const backends::Candidate& candidate : attention.selection.candidates) {
    candidates.push_back({{"name", candidate.name},
                          {"reasons", candidate.reason_texts()},
                          {"conditions", candidate.conditions}});
  }
  return {{"problem", attention.problem}, {"candidates", candidates}};
}

}  // namespace

std::string to_text(const check::Result& result, const report::TextStyle& style) {
  std::string facts;
  if (!result.place.empty()) {
    facts +=
        field("Command",
              fmt::format("{} at {}, read as {}", result.program.empty() ? "flags" : result.program,
                          result.place, result.framework),
              style);
  } else if (result.layout) {
    facts += field("Flags", "read as " + result.framework, style);
  }
  for (const auto& [label, names, note] :
       {std::tuple{"Unknown", &result.unknown, ""},
        {"Not set", &result.taken_as_unset, ", so the script's defaults apply"},
        {"Environment", &result.from_environment, ""}}) {
    if (!names->empty()) facts += field(label, check::listed(*names) + note, style);
  }
  for (const check::DataSummary& data : result.data) {
    facts += field("Data",
                   fmt::format("{}: {}, {}, {}, largest id {}", data.path, data.format,
                               counted(data.sequences, "sequence"), counted(data.tokens, "token"),
                               analysis::with_commas(data.largest_id)),
                   style);
  }
  if (result.attention) facts += attention_text(*result.attention, style);
  if (result.layout) {
    facts += field("World size", "from " + result.world_source, style);
    facts += field("Layout", layout_text(result), style) + map_text(*result.layout, style);
  }
  if (result.small_run) {
    const std::string& differences = result.small_run->differences;
    // On one line, so that it can be copied.
    facts += fmt::format("\nThis layout with a small model{}:\n  {}\n",
                         differences.empty() ? "" : " (" + differences + ")",
                         text::printable(result.small_run->command));
  }
  return report::to_text(result.report, style) + (facts.empty() ? "" : "\n") + facts;
}

std::string to_json(const check::Result& result) {
  Json json = report::json_of(result.report);
  json["framework"] = or_null(result.framework);
  json["program"] = or_null(result.program);
  json["place"] = or_null(result.place);
  json["unknown"] = result.unknown;
  json["taken_as_unset"] = result.taken_as_unset;
  json["from_environment"] = result.from_environment;
  json["layout"] = result.layout ? json_of(*result.layout, result.sequence_parallel) : Json();
  json["attention"] = result.attention ? json_of(*result.attention) : Json();
  Json& all = json["data"] = Json::array();
  for (const check::DataSummary& data : result.data) {
    all.push_back({{"path", data.path},
                   {"format", data.format},
                   {"sequences", data.sequences},
                   {"tokens", data.tokens},
                   {"largest_id", data.largest_id}});
  }
  json["train_command"] = result.small_run ? Json(result.small_run->command) : Json();
  return report::to_string(json);
}

}  // namespace rankscope::cli
